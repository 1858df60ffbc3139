"""ONNX's operators that move elements, or make arrays from shapes."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jqsim.errors import require
from jqsim.importers import layouts
from jqsim.importers.layouts import Operator, in_plain_layout, on_images, permuted, stored
from jqsim.importers.onnx.tensors import numbers
from jqsim.importers.steps import check_shape


def _reshape(x: Any, shape: Any, allowzero: int = 0) -> Any:
    sizes = numbers(shape, "shape")
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)])


def _flatten(x: Any, axis: int = 1) -> Any:
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(x: Any, axes: Any = None) -> Any:
    """Without axes, the rows' own axis would go only if there is one row. It stays, unless this is a constant."""
    first = 0 if isinstance(x, np.ndarray) else 1
    ones = [axis for axis in range(first, len(x.shape)) if x.shape[axis] == 1]
    return x.reshape(np.squeeze(np.broadcast_to(0, x.shape), tuple(numbers(axes, "axes", ones))).shape)


def _unsqueeze(x: Any, axes: Any) -> Any:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), numbers(axes, "axes")).shape)


def _transpose(x: Any, perm: list[int] | None = None) -> Any:
    array, order = stored(x)
    require(perm is None or sorted(perm) == sorted(order), f"{perm} is no order of its axes")
    return permuted(array, order[::-1] if perm is None else [order[axis] for axis in perm])


def _concatenate(*operands: Any, axis: int) -> Any:
    order = next((x.order for x in operands if isinstance(x, layouts.Permuted)), stored(operands[0])[1])
    return permuted(jnp.concatenate([layouts.stored_as(x, order) for x in operands], order[axis]), order)


def _split(x: Any, split: Any = None, axis: int = 0, num_outputs: int = 1) -> tuple[Any, ...]:
    (array, order), length = stored(x), x.shape[axis]
    equal = np.diff(np.minimum(np.arange(num_outputs + 1) * math.ceil(length / num_outputs), length)).tolist()
    return tuple(permuted(part, order) for part in lax.split(array, numbers(split, "sizes", equal), order[axis]))


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    array, order = stored(x)
    starts, ends = numbers(starts, "starts"), numbers(ends, "ends")
    axes, steps = numbers(axes, "axes", range(len(starts))), numbers(steps, "steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.shape[axis]
        kept = range(length)[max(start, -length) : end : step]
        if step < 0:
            array = jnp.flip(array, order[axis])
            kept = range(length - 1 - kept.start, length - 1 - kept.stop, -step)
        array = lax.slice_in_dim(array, kept.start, max(kept.stop, kept.start), kept.step, order[axis])
    return permuted(array, order)


def _gather(x: Any, indices: Any, axis: int = 0) -> Any:
    array, order = stored(x)
    if isinstance(indices, np.ndarray):
        length = x.shape[axis]
        require(((indices >= -length) & (indices < length)).all(), "an index is out of range")
        if indices.ndim == 0:
            picked = lax.index_in_dim(array, int(indices), order[axis], keepdims=False)
            return layouts.without_axes(picked, order, [order[axis]])
        if indices.ndim == 1:
            return permuted(jnp.take(array, indices % length, order[axis], mode="clip"), order)
    return jnp.take(layouts.plain(x), layouts.plain(indices), axis)


def _gather_elements(x: Any, indices: Any, axis: int = 0) -> Any:
    reached = [size if i == axis % x.ndim else indices.shape[i] for i, size in enumerate(x.shape)]
    return jnp.take_along_axis(lax.slice(x, [0] * x.ndim, reached), indices, axis)


def _gather_nd(x: Any, indices: Any, batch_dims: int = 0) -> Any:
    batches = jnp.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return jnp.asarray(x)[*batches, *jnp.moveaxis(indices, -1, 0)]


def _scatter(x: Any, index: tuple[Any, ...], updates: Any, reduction: str) -> Any:
    places = jnp.asarray(x).at[index]
    if reduction == "mean":
        counts = _scatter(jnp.ones_like(x), index, jnp.ones_like(updates), "add")
        return places.add(updates) / counts if x.dtype == np.float32 else places.add(updates) // counts
    method = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}[reduction]
    return getattr(places, method)(updates)


def _scatter_elements(x: Any, indices: Any, updates: Any, axis: int = 0, reduction: str = "none") -> Any:
    index = list(jnp.indices(indices.shape, sparse=True))
    index[axis] = indices
    return _scatter(x, tuple(index), updates, reduction)


def _scatter_nd(x: Any, indices: Any, updates: Any, reduction: str = "none") -> Any:
    return _scatter(x, jnp.unstack(indices, axis=-1), updates, reduction)


def _pad(x: Any, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Any:
    array, order = stored(x)
    pads, axes = numbers(pads, "pads"), numbers(axes, "axes", range(len(order)))
    widths = np.zeros((len(order), 2), int)
    widths[[order[axis] for axis in axes]] = np.reshape(pads, (2, -1)).T
    if mode == "constant":
        fill = jnp.asarray(0 if value is None or not np.size(value) else value, array.dtype).reshape(())
        return permuted(lax.pad(array, fill, [(before, after, 0) for before, after in widths.tolist()]), order)
    require(mode in ("reflect", "edge", "wrap"), f"it has the unknown mode {mode!r}")
    require((widths <= 1024 * np.array(array.shape)[:, None]).all(), "it pads an axis by over 1024 times its length")
    if widths.min() < 0:
        array = lax.pad(array, np.zeros((), array.dtype), [(low, high, 0) for low, high in np.minimum(widths, 0)])
    return permuted(jnp.pad(array, np.maximum(widths, 0), mode), order)


def _expand(x: Any, shape: Any) -> Any:
    return jnp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(numbers(shape, "shape"))))


def _constant_of_shape(shape: Any, value: Any = None) -> Any:
    return jnp.full(numbers(shape, "shape"), np.float32(0) if value is None else value.reshape(()))


def _range(start: Any, limit: Any, delta: Any, **_: Any) -> Any:
    first, last, step = (numbers(x.reshape(()), "bounds") for x in (start, limit, delta))
    count = max(math.ceil((last - first) / step), 0)
    check_shape("its result", [count])
    return first + step * lax.iota(start.dtype, count)


def _triangle(x: Any, k: Any = None, upper: int = 1) -> Any:
    return (jnp.triu if upper else jnp.tril)(x, numbers(k, "diagonal", 0))


def _depth_to_space(x: Any, blocksize: int, mode: str = "DCR") -> Any:
    rows, height, width, channels = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(rows, height, width, blocksize, blocksize, depth).transpose(0, 1, 3, 2, 4, 5)
    else:
        blocks = x.reshape(rows, height, width, depth, blocksize, blocksize).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(rows, height * blocksize, width * blocksize, depth)


def _space_to_depth(x: Any, blocksize: int, mode: str = "DCR") -> Any:
    rows, height, width, channels = x.shape
    blocks = x.reshape(rows, height // blocksize, blocksize, width // blocksize, blocksize, channels)
    blocks = blocks.transpose((0, 1, 3, 2, 4, 5) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape(*blocks.shape[:3], channels * blocksize**2)


OPERATORS: dict[str, Operator] = {
    "Concat": _concatenate,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": on_images(_depth_to_space),
    "Expand": in_plain_layout(_expand),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": in_plain_layout(_gather_elements),
    "GatherND": in_plain_layout(_gather_nd),
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterElements": in_plain_layout(_scatter_elements),
    "ScatterND": in_plain_layout(_scatter_nd),
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int32),
    "Size": lambda x: np.array(math.prod(x.shape), np.int32),
    "Slice": _slice,
    "SpaceToDepth": on_images(_space_to_depth),
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": in_plain_layout(lambda x, repeats: jnp.tile(x, numbers(repeats, "repeats"))),
    "Transpose": _transpose,
    "Trilu": in_plain_layout(_triangle),
    "Unsqueeze": _unsqueeze,
}
