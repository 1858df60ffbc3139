"""Compute a model's outputs on many rows, using all devices."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jqsim.engine import devices
from jqsim.engine.ports import pad_rows
from jqsim.formats.arrays import spool
from jqsim.training.data.rows import Rows
from jqsim.training.run.depthwise import with_fast_depthwise

_ROWS_PER_DEVICE = 128


class TreeLayout:
    """Converts a tree of variables to a list of plain arrays, and back.

    A file can hold such a list, and `jit` takes it without walking the tree at each call. A random key becomes its
    raw data, so the layout remembers which generator each key had.
    """

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._generators = [jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in leaves]

    @staticmethod
    def flatten(tree: Any) -> list[Any]:
        return [jax.random.key_data(leaf) if _is_key(leaf) else _as_jax(leaf) for leaf in jax.tree.leaves(tree)]

    def unflatten(self, arrays: list[Any]) -> Any:
        leaves = [
            jax.random.wrap_key_data(array, impl=generator) if generator else array
            for array, generator in zip(map(_as_jax, arrays), self._generators, strict=True)
        ]
        return jax.tree.unflatten(self._structure, leaves)


def _as_jax(leaf: Any) -> jax.Array:
    """`jnp.asarray` would compile a program for each shape."""
    return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


class Evaluator:
    """Runs `function(model, x)` in evaluation mode. It compiles once, and uses the model's variables at each call.

    The function returns a list of arrays. The first is the one that is scored.
    """

    def __init__(self, model: nnx.Module, function: Callable[..., list[Any]]) -> None:
        model.eval()
        self.model = model
        self._mesh = devices.all_devices()
        definition, state = nnx.split(with_fast_depthwise(model))
        layout = TreeLayout(state)

        def forward(arrays: list[Any], x: jax.Array) -> list[Any]:
            current = nnx.merge(definition, layout.unflatten(arrays), copy=True)
            return devices.gathered(function(current, x), self._mesh)

        self._forward = jax.jit(forward)

    def __call__(self, rows: Rows) -> list[np.ndarray]:
        batch_size = min(_ROWS_PER_DEVICE, math.ceil(len(rows) / jax.device_count())) * jax.device_count()
        state = devices.copied(TreeLayout.flatten(nnx.state(self.model)), self._mesh)
        results: list[np.ndarray] = []
        for start in range(0, len(rows), batch_size):
            x = rows[start : start + batch_size]
            outputs = devices.to_host(self._forward(state, devices.by_rows(pad_rows(x, batch_size), self._mesh)))
            if not results:
                results = [spool((len(rows), *y.shape[1:]), y.dtype) for y in outputs]
            for result, y in zip(results, outputs, strict=True):
                result[start : start + len(x)] = y[: len(x)]
        return results
