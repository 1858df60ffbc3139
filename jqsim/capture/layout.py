"""Lowering rules for primitives that only move elements."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jqsim.capture.context import Rule, Site
from jqsim.capture.tracing import Value
from jqsim.ir.draft import Layer
from jqsim.ir.expressions import apply


def _reshape(site: Site) -> Layer:
    order = site.step.params.get("dimensions") if site.step.name == "reshape" else None
    return site.reshape(site.transpose(site.operand(), order) if order else site.operand(), site.value.shape)


def unexpanded(site: Site, value: Value) -> Layer:
    """The result of a `broadcast_in_dim`, with length 1 on the axes that it expands."""
    assert value.step is not None
    x, axes = site.lower(value.step.inputs[0]), value.step.params["broadcast_dimensions"]
    sizes = dict(zip(axes, x.shape, strict=True))
    return site.reshape(
        site.transpose(x, np.argsort(axes).tolist()), [sizes.get(i, 1) for i in range(len(value.shape))]
    )


def _broadcast(site: Site) -> Layer:
    x = unexpanded(site, site.value)
    return site.tile(x, [full // size for full, size in zip(site.value.shape, x.shape, strict=True)])


def _slice(site: Site) -> Layer:
    steps = site.param("strides") or itertools.repeat(1)
    ranges = map(range, site.param("start_indices"), site.param("limit_indices"), steps)
    return site.slice(site.operand(), dict(enumerate(ranges)))


def _reverse(site: Site) -> Layer:
    return site.slice(site.operand(), {axis: range(site.value.shape[axis])[::-1] for axis in site.param("dimensions")})


def _split(site: Site) -> Layer:
    axis, part = site.param("axis"), site.step.outputs.index(site.value)
    sizes = site.step.params.get("sizes") or [1] * len(site.step.outputs)
    kept = range(sum(sizes[:part]), sum(sizes[: part + 1]))
    return site.reshape(site.slice(site.operand(), {axis: kept}), site.value.shape)


def _index(site: Site) -> Layer:
    """A gather at fixed indices. Run on element numbers, it shows what it takes along each axis."""
    indices = [site.known(i) for i in range(1, len(site.step.inputs))]
    x = site.operand()
    (taken,) = site.step.run(jnp.arange(math.prod(x.shape), dtype=jnp.float32).reshape(x.shape), *indices)
    if not np.isfinite(taken).all():
        raise site.refuse("an index is out of range", "Keep the indices inside the array.")
    flat = np.asarray(taken, np.int64).ravel()
    places = np.unravel_index(np.asarray(taken, np.int64), x.shape)
    picks = []
    for place in places:
        varies = [slice(None) if np.ptp(place, axis).any() else 0 for axis in range(place.ndim)]
        picks.append(place[tuple(varies)].ravel())
    if math.prod(map(len, picks)) != len(flat) or (np.ravel_multi_index(np.ix_(*picks), x.shape).ravel() != flat).any():
        x, picks = site.reshape(x, [math.prod(x.shape)]), [flat]
    for axis, pick in enumerate(picks):
        x = site.take(x, pick, axis)
    return site.reshape(x, site.value.shape)


def _pad(site: Site) -> Layer:
    x, fill, config = site.operand(), site.operand(1), site.param("padding_config")
    if isinstance(fill, Layer) or any(interior for _, _, interior in config):
        raise site.refuse("it pads between elements, or with a computed value", "Pad the edges with a constant.")
    return site.pad(
        x, [(low, high) for low, high, _ in config], *([] if fill.scalar == 0 else [apply(jnp.ravel, fill)])
    )


def _parts(site: Site) -> list[Any]:
    return [site.lower(x) for x in site.step.inputs if math.prod(x.shape)]


def _stack(site: Site) -> Layer:
    axis, shape = site.param("axis"), site.value.shape
    return site.concatenate([site.reshape(x, (*shape[:axis], 1, *shape[axis + 1 :])) for x in _parts(site)], axis)


RULES: dict[str, Rule] = {
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda site: site.transpose(site.operand(), site.param("permutation")),
    "broadcast_in_dim": _broadcast,
    "tile": lambda site: site.tile(site.operand(), site.param("reps")),
    "slice": _slice,
    "rev": _reverse,
    "split": _split,
    "unstack": _split,
    "gather": _index,
    "dynamic_slice": _index,
    "pad": _pad,
    "concatenate": lambda site: site.concatenate(_parts(site), site.param("dimension")),
    "stack": _stack,
}
