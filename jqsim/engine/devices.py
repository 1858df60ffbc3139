"""Spread rows over all of JAX's devices, in this process and in any others of its cluster."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

ROWS = "rows"


def all_devices() -> Mesh | None:
    """Return a mesh of all devices, or None if there is only one device."""
    return Mesh(np.array(jax.devices()), (ROWS,), axis_types=(AxisType.Auto,)) if jax.device_count() > 1 else None


def _place(tree: Any, sharding: NamedSharding) -> Any:
    """Place arrays on the mesh. Every process holds the whole of each array, and gives its own devices their parts."""
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), to_host(tree))


def by_rows(tree: Any, mesh: Mesh | None) -> Any:
    """Shards each array along its first axis, whose length must be a multiple of the count of devices."""
    return _place(tree, NamedSharding(mesh, jax.P(ROWS))) if mesh else tree


def copied(tree: Any, mesh: Mesh | None) -> Any:
    return _place(tree, NamedSharding(mesh, jax.P())) if mesh else jax.device_put(tree)


def gathered(tree: Any, mesh: Mesh | None) -> Any:
    """Under `jit`, puts the whole of each array on every device, so that every process can read it."""
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, jax.P())) if mesh else tree


def to_host(tree: Any) -> Any:
    return jax.tree.map(np.asarray, tree)
