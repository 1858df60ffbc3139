"""Operators that move or pick codes, in TOSA."""

import math

import numpy as np

from jqsim.errors import require
from jqsim.formats.tosa.block import Block, TosaValue, constant
from jqsim.formats.tosa.layer import TosaLayer, Translator
from jqsim.ops.blocks import SWAP


def _slice(layer: TosaLayer) -> TosaValue:
    (x,), block, ranges = layer.codes, layer.block, layer.op.ranges
    x = block.crop(x, {axis: range(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for axis, r in enumerate(ranges)})
    for axis, kept in enumerate(ranges):
        if len(kept) > 1 and abs(kept.step) > 1:
            x = _every(block, x, axis, abs(kept.step))
        if kept.step < 0:
            x = _reversed(block, x, axis)
    return x


def _every(block: Block, x: TosaValue, axis: int, step: int) -> TosaValue:
    """Keep every `step`-th element.

    SLICE has no stride, so fold the axis into rows of that length and keep the first element of each.
    """
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    line = block.pad(block.reshape(x, (math.prod(before), -1, math.prod(after))), [(0, 0), (0, step - 1), (0, 0)], 0)
    rows = block.reshape(line, (math.prod(before), -1, step, math.prod(after)))
    return block.reshape(block.crop(rows, {2: range(1)}), (*before, -1, *after))


def _pad(layer: TosaLayer) -> TosaValue:
    x, *fill = layer.codes
    require(not fill or fill[0].data is not None, "PAD's fill value must be a constant")
    return layer.block.pad(x, layer.op.widths, np.asarray(fill[0].data if fill else layer.output.zero_point).item())


def _mirror_pad(layer: TosaLayer) -> TosaValue:
    (x,), block, skipped = layer.codes, layer.block, int(not layer.op.symmetric)
    for axis, (before, after) in enumerate(layer.op.widths):
        end = x.shape[axis] - skipped
        first, last = (
            [_reversed(block, block.crop(x, {axis: span}), axis)] if span else []
            for span in (range(skipped, skipped + before), range(end - after, end))
        )
        x = block.concatenate([*first, x, *last], axis)
    return x


def _reversed(block: Block, x: TosaValue, axis: int) -> TosaValue:
    return block.add("REVERSE", [x], x.shape, axis=axis) if x.shape[axis] > 1 else x


def _move_blocks(layer: TosaLayer) -> TosaValue:
    (x,), block = layer.codes, layer.block
    return block.transpose(block.reshape(x, layer.op.view(x.shape)), SWAP)


def _pack(layer: TosaLayer) -> TosaValue:
    axis, block = layer.op.axis, layer.block
    return block.concatenate([block.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in layer.codes], axis)


def _gather_nd(layer: TosaLayer) -> TosaValue:
    (x, indices), block = layer.codes, layer.block
    depth = indices.shape[-1]
    strides = constant([math.prod(x.shape[axis + 1 : depth]) for axis in range(depth)])
    flat = block.reduce("REDUCE_SUM", block.each("MUL", indices, strides), [-1])
    return block.take(block.reshape(x, (math.prod(x.shape[:depth]), -1)), flat, 0)


def _select(layer: TosaLayer) -> TosaValue:
    (condition, a, b), block = layer.codes, layer.block
    if layer.op.kind == "select":  # The condition of this operator is aligned with the leading axes.
        spare = len(a.shape) - len(condition.shape)
        condition = block.reshape(condition, condition.shape + (1,) * spare if math.prod(condition.shape) > 1 else ())
    return block.each("SELECT", condition, a, b)


def _one_hot(layer: TosaLayer) -> TosaValue:
    (indices, on, off), block, axis = layer.codes, layer.block, layer.op.axis
    places = constant(np.arange(layer.op.depth)[:, None])
    hot = block.each("EQUAL", block.reshape(indices, (math.prod(indices.shape[:axis]), 1, -1)), places, dtype="bool")
    return block.each("SELECT", hot, block.reshape(on, (1, 1, 1)), block.reshape(off, (1, 1, 1)))


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(("reshape", "squeeze", "expand_dims", "expect_shape"), lambda layer: layer.codes[0]),
    **dict.fromkeys(("slice", "crop"), _slice),
    **dict.fromkeys(("select", "select_v2"), _select),
    **dict.fromkeys(("depth_to_space", "space_to_depth"), _move_blocks),
    "broadcast_to": lambda layer: layer.block.broadcast(layer.codes[0], layer.result.shape),
    "transpose": lambda layer: layer.block.transpose(layer.codes[0], layer.op.order),
    "concatenate": lambda layer: layer.block.concatenate(layer.codes, layer.op.axis),
    "gather": lambda layer: layer.block.take(layer.codes[0], layer.codes[1], layer.op.axis, layer.op.batch_dims),
    "shape": lambda layer: constant(np.array(layer.codes[0].shape, np.int32)),
    "pad": _pad,
    "mirror_pad": _mirror_pad,
    "pack": _pack,
    "gather_nd": _gather_nd,
    "one_hot": _one_hot,
}
