"""Operators that move elements, look them up, or compute with shapes."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jqsim.errors import require
from jqsim.formats.tflite.flatbuffer import Table
from jqsim.formats.tflite.schema import enum_name
from jqsim.formats.tflite.tables import integers
from jqsim.importers.steps import static
from jqsim.importers.tflite.elementwise import activate, axis_of
from jqsim.importers.tflite.graph import Builtin


def _reshape(options: Table, x: Any, shape: Any = None) -> Any:
    """Old files have the shape in the options, where [0] stands for no axes."""
    if shape is not None and shape.ndim == 1:
        return jnp.reshape(x, static(shape, "shape"))
    stored = integers(options["NewShape"])
    return jnp.reshape(x, [] if stored == [0] else stored)


def _slice(x: Any, begin: Any, size: Any) -> Any:
    starts, sizes = static(begin, "start"), static(size, "size")
    ends = [whole if n == -1 else start + n for start, n, whole in zip(starts, sizes, x.shape, strict=True)]
    return lax.slice(x, starts, ends)


def _strided_slice(options: Table, x: Any, *operands: Any) -> Any:
    """Bit i of each mask says how to read entry i of the starts, ends and strides."""
    index: list[Any] = []
    for position, (start, end, stride) in enumerate(zip(*(static(y, "bounds") for y in operands), strict=True)):
        flags = {key for key, mask in options.items() if key.endswith("Mask") and mask >> position & 1}
        if "EllipsisMask" in flags:
            index.append(...)
        elif "NewAxisMask" in flags:
            index.append(None)
        elif "ShrinkAxisMask" in flags:
            index.append(0 if "BeginMask" in flags else start)
        else:
            end += start if options["Offset"] else 0
            index.append(slice(None if "BeginMask" in flags else start, None if "EndMask" in flags else end, stride))
    np.broadcast_to(0, x.shape)[tuple(index)]  # NumPy refuses an index that is out of range, and JAX would clip it.
    return jnp.asarray(x)[tuple(index)]


def _split(options: Table, axis: Any, x: Any) -> tuple[Any, ...]:
    return tuple(jnp.split(x, options["OutputCount"], axis_of(axis)))


def _split_unevenly(x: Any, sizes: Any, axis: Any) -> tuple[Any, ...]:
    lengths, along = static(sizes, "sizes"), axis_of(axis) % x.ndim
    rest = x.shape[along] - sum(n for n in lengths if n != -1)
    return tuple(lax.split(x, [rest if n == -1 else n for n in lengths], along))


def _unpack(options: Table, x: Any) -> tuple[Any, ...]:
    require(x.shape[options["Axis"]] == options["OutputCount"], "it must have one output for each slice")
    return jnp.unstack(x, axis=options["Axis"])


def _pad(x: Any, paddings: Any, value: Any = None) -> Any:
    return jnp.pad(x, static(paddings, "padding"), constant_values=0 if value is None else value.reshape(()))


def _mirror_pad(options: Table, x: Any, paddings: Any) -> Any:
    widths = static(paddings, "padding")
    require(all(max(pair) <= size for pair, size in zip(widths, x.shape, strict=True)), "its padding is too wide")
    return jnp.pad(x, widths, enum_name("MirrorPadMode", options["Mode"]).lower())


def _depth_to_space(options: Table, x: Any) -> Any:
    (rows, height, width, _), block = x.shape, options["BlockSize"]
    blocks = jnp.reshape(x, (rows, height, width, block, block, -1))
    return blocks.swapaxes(2, 3).reshape(rows, height * block, width * block, -1)


def _space_to_depth(options: Table, x: Any) -> Any:
    (rows, height, width, channels), block = x.shape, options["BlockSize"]
    blocks = jnp.reshape(x, (rows, height // block, block, width // block, block, channels))
    return blocks.swapaxes(2, 3).reshape(rows, height // block, width // block, -1)


def _space_to_batch(x: Any, block_shape: Any, paddings: Any) -> Any:
    block = static(block_shape, "block")
    x = jnp.pad(x, [(0, 0), *static(paddings, "padding"), (0, 0)])
    sizes = [size // n for size, n in zip(x.shape[1:-1], block, strict=True)]
    x = x.reshape(len(x), *itertools.chain(*zip(sizes, block, strict=True)), x.shape[-1])
    order = *range(2, x.ndim - 1, 2), 0, *range(1, x.ndim, 2)
    return x.transpose(order).reshape(-1, *sizes, x.shape[-1])


def _batch_to_space(x: Any, block_shape: Any, crops: Any) -> Any:
    block, sizes = static(block_shape, "block"), x.shape[1:-1]
    x, count = jnp.reshape(x, (*block, -1, *x.shape[1:])), len(block)
    x = x.transpose(count, *itertools.chain(*((count + 1 + axis, axis) for axis in range(count))), x.ndim - 1)
    x = x.reshape(len(x), *(size * n for size, n in zip(sizes, block, strict=True)), x.shape[-1])
    before, after = zip((0, 0), *static(crops, "crops"), (0, 0), strict=True)
    return lax.slice(x, before, np.subtract(x.shape, after).tolist())


def _gather(options: Table, x: Any, indices: Any) -> Any:
    axis, shared = options["Axis"], options["BatchDims"]
    require(-x.ndim <= axis < x.ndim and abs(shared) <= indices.ndim, "its axes are out of range")
    axis, shared = axis % x.ndim, shared + indices.ndim if shared < 0 else shared
    if isinstance(indices, np.ndarray):
        require(((indices >= 0) & (indices < x.shape[axis])).all(), "it has an index that is out of range")

    def take(x: Any, indices: Any) -> Any:
        return jnp.take(x, indices, axis - shared)

    for _ in range(shared):
        take = jax.vmap(take)
    return take(x, indices)


def _one_hot(options: Table, indices: Any, depth: Any, on: Any, off: Any) -> Any:
    return jnp.where(jax.nn.one_hot(indices, axis_of(depth), dtype=bool, axis=options["Axis"]), on, off)


def _broadcast_shapes(a: Any, b: Any) -> np.ndarray:
    return np.array(jnp.broadcast_shapes(tuple(static(a, "shape")), tuple(static(b, "shape"))), np.int32)


def _range(start: Any, limit: Any, step: Any) -> Any:
    first, last, stride = (static(x, "bounds") for x in (start, limit, step))
    return start + step * lax.iota(start.dtype, math.ceil((last - first) / stride))


def _concatenate(options: Table, *parts: Any) -> Any:
    return activate(options, jnp.concatenate(parts, options["Axis"]))


def _squeeze(options: Table, x: Any) -> Any:
    return jnp.squeeze(x, tuple(integers(options["SqueezeDims"])) or None)


_VALUES = ((0, "values"),)  # A weight that is moved before it is used, such as a class token.
_TABLE = "embedding"

BUILTINS = {
    "RESHAPE": Builtin(_reshape, "ReshapeOptions", _VALUES),
    "SQUEEZE": Builtin(_squeeze, "SqueezeOptions"),
    "EXPAND_DIMS": Builtin(lambda x, axis: jnp.expand_dims(x, axis_of(axis))),
    "TRANSPOSE": Builtin(lambda x, order: jnp.transpose(x, static(order, "order")), weights=_VALUES),
    "REVERSE_V2": Builtin(lambda x, axes: jnp.flip(x, static(axes, "axes"))),
    "SLICE": Builtin(_slice, weights=_VALUES),
    "STRIDED_SLICE": Builtin(_strided_slice, "StridedSliceOptions", _VALUES),
    "SPLIT": Builtin(_split, "SplitOptions"),
    "SPLIT_V": Builtin(_split_unevenly),
    "UNPACK": Builtin(_unpack, "UnpackOptions"),
    "PACK": Builtin(lambda options, *parts: jnp.stack(parts, options["Axis"]), "PackOptions"),
    "CONCATENATION": Builtin(_concatenate, "ConcatenationOptions", _VALUES),
    "PAD": Builtin(_pad),
    "PADV2": Builtin(_pad),
    "MIRROR_PAD": Builtin(_mirror_pad, "MirrorPadOptions"),
    "TILE": Builtin(lambda x, counts: jnp.tile(x, static(counts, "counts")), weights=_VALUES),
    "BROADCAST_TO": Builtin(lambda x, shape: jnp.broadcast_to(x, static(shape, "shape")), weights=_VALUES),
    "DEPTH_TO_SPACE": Builtin(_depth_to_space, "DepthToSpaceOptions"),
    "SPACE_TO_DEPTH": Builtin(_space_to_depth, "SpaceToDepthOptions"),
    "SPACE_TO_BATCH_ND": Builtin(_space_to_batch),
    "BATCH_TO_SPACE_ND": Builtin(_batch_to_space),
    "DYNAMIC_UPDATE_SLICE": Builtin(lambda x, update, start: lax.dynamic_update_slice(x, update, start)),
    "GATHER": Builtin(_gather, "GatherOptions", ((0, _TABLE),)),
    "GATHER_ND": Builtin(lambda x, indices: jnp.asarray(x)[jnp.unstack(indices, axis=-1)], weights=((0, _TABLE),)),
    "EMBEDDING_LOOKUP": Builtin(lambda indices, table: jnp.take(table, indices, 0), weights=((1, _TABLE),)),
    "ONE_HOT": Builtin(_one_hot, "OneHotOptions"),
    "SHAPE": Builtin(lambda x: np.array(x.shape, np.int32)),
    "RANK": Builtin(lambda x: np.array(x.ndim, np.int32)),
    "BROADCAST_ARGS": Builtin(_broadcast_shapes),
    "FILL": Builtin(lambda shape, value: jnp.broadcast_to(value, static(shape, "shape"))),
    "ZEROS_LIKE": Builtin(lambda x: jnp.zeros_like(x)),
    "RANGE": Builtin(_range),
}
