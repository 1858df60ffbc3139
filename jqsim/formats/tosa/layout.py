"""Operators that move or pick codes, in TOSA."""

import math

import numpy as np

from jqsim.errors import require
from jqsim.formats.tosa.block import Block, Value, constant
from jqsim.formats.tosa.step import Rule, Step


def _slice(step: Step) -> Value:
    (x,), block, ranges = step.codes, step.block, step.op.ranges
    x = block.crop(x, {axis: range(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for axis, r in enumerate(ranges)})
    for axis, kept in enumerate(ranges):
        if len(kept) > 1 and abs(kept.step) > 1:
            x = _every(block, x, axis, abs(kept.step))
        if len(kept) > 1 and kept.step < 0:
            x = block.add("REVERSE", [x], x.shape, axis=axis)
    return x


def _every(block: Block, x: Value, axis: int, step: int) -> Value:
    """SLICE has no step, so the axis is folded into rows of that length, and each row's first kept."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    line = block.pad(block.reshape(x, (math.prod(before), -1, math.prod(after))), [(0, 0), (0, step - 1), (0, 0)], 0)
    rows = block.reshape(line, (math.prod(before), -1, step, math.prod(after)))
    return block.reshape(block.crop(rows, {2: range(1)}), (*before, -1, *after))


def _pad(step: Step) -> Value:
    x, *fill = step.codes
    require(not fill or fill[0].data is not None, "PAD's fill value must be a constant")
    return step.block.pad(x, step.op.widths, np.asarray(fill[0].data if fill else step.output.zero_point).item())


def _pack(step: Step) -> Value:
    axis, block = step.op.axis, step.block
    return block.concatenate([block.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in step.codes], axis)


def _gather_nd(step: Step) -> Value:
    (x, indices), block = step.codes, step.block
    depth = indices.shape[-1]
    strides = constant([math.prod(x.shape[axis + 1 : depth]) for axis in range(depth)])
    flat = block.reduce("REDUCE_SUM", block.each("MUL", indices, strides), [-1])
    return block.take(block.reshape(x, (math.prod(x.shape[:depth]), -1)), flat, 0)


def _select(step: Step) -> Value:
    (condition, a, b), block = step.codes, step.block
    if step.op.kind == "select":  # Its condition lies along the first axes.
        spare = len(a.shape) - len(condition.shape)
        condition = block.reshape(condition, condition.shape + (1,) * spare if math.prod(condition.shape) > 1 else ())
    return block.each("SELECT", condition, a, b)


def _one_hot(step: Step) -> Value:
    (indices, on, off), block, axis = step.codes, step.block, step.op.axis
    places = constant(np.arange(step.op.depth)[:, None])
    hot = block.each("EQUAL", block.reshape(indices, (math.prod(indices.shape[:axis]), 1, -1)), places, dtype="bool")
    return block.each("SELECT", hot, block.reshape(on, (1, 1, 1)), block.reshape(off, (1, 1, 1)))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("reshape", "squeeze", "expand_dims", "expect_shape"), lambda step: step.codes[0]),
    **dict.fromkeys(("slice", "crop"), _slice),
    **dict.fromkeys(("select", "select_v2"), _select),
    "broadcast_to": lambda step: step.block.broadcast(step.codes[0], step.result.shape),
    "transpose": lambda step: step.block.transpose(step.codes[0], step.op.order),
    "concatenate": lambda step: step.block.concatenate(step.codes, step.op.axis),
    "gather": lambda step: step.block.take(step.codes[0], step.codes[1], step.op.axis, step.op.batch_dims),
    "shape": lambda step: constant(np.array(step.codes[0].shape, np.int32)),
    "pad": _pad,
    "pack": _pack,
    "gather_nd": _gather_nd,
    "one_hot": _one_hot,
}
