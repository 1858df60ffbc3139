"""Translators for primitives that only move elements."""

import itertools
import math
from typing import Any

import numpy as np

from jqsim.capture import advice
from jqsim.capture.context import Context, Translator
from jqsim.capture.equations import TracedArray
from jqsim.capture.truth import holds_truth_values
from jqsim.ir.expressions import apply, reshaped
from jqsim.ir.rewriter import Layer
from jqsim.ops.builder import untiled


def _reshape(context: Context) -> Layer:
    order = context.equation.params.get("dimensions") if context.equation.name == "reshape" else None
    return context.reshape(
        context.transpose(context.operand(), order) if order else context.operand(), context.value.shape
    )


def unexpanded(context: Context, value: TracedArray) -> Layer:
    """The result of a `broadcast_in_dim`, with length 1 on the axes that it expands."""
    assert value.equation is not None
    x, axes = context.translate(value.equation.inputs[0]), value.equation.params["broadcast_dimensions"]
    if holds_truth_values(value):
        x = untiled(x)
    sizes = dict(zip(axes, x.shape, strict=True))
    return context.reshape(
        context.transpose(x, np.argsort(axes).tolist()), [sizes.get(i, 1) for i in range(len(value.shape))]
    )


def _broadcast(context: Context) -> Layer:
    return context.broadcast(unexpanded(context, context.value), context.value.shape)


def _transpose(context: Context) -> Layer:
    """A mask is transposed before it is repeated, so that a later `where` can do without the repeats."""
    x = untiled(context.operand()) if holds_truth_values(context.value) else context.operand()
    return context.broadcast(context.transpose(x, context.param("permutation")), context.value.shape)


def _slice(context: Context) -> Layer:
    steps = context.param("strides") or itertools.repeat(1)
    ranges = map(range, context.param("start_indices"), context.param("limit_indices"), steps)
    return context.slice(context.operand(), dict(enumerate(ranges)))


def _reverse(context: Context) -> Layer:
    return context.slice(
        context.operand(), {axis: range(context.value.shape[axis])[::-1] for axis in context.param("dimensions")}
    )


def _split(context: Context) -> Layer:
    axis, part = context.param("axis"), context.equation.outputs.index(context.value)
    sizes = context.equation.params.get("sizes") or [1] * len(context.equation.outputs)
    kept = range(sum(sizes[:part]), sum(sizes[: part + 1]))
    return context.reshape(context.slice(context.operand(), {axis: kept}), context.value.shape)


def _index(context: Context) -> Layer:
    """A gather at fixed indices. Running it on an array of element numbers shows which elements it takes."""
    indices = [context.known(i) for i in range(1, len(context.equation.inputs))]
    x = context.operand()
    (taken,) = context.equation.run(np.arange(math.prod(x.shape), dtype=np.float32).reshape(x.shape), *indices)
    if not np.isfinite(taken).all():
        raise context.refuse("an index is out of range", "Keep the indices inside the array.")
    return _picked(context, x, taken)


def _assign(context: Context) -> Layer:
    """`x.at[...].set(y)` at fixed places along one axis. The result picks from the two, joined along that axis."""
    (x, indices, updates), run = context.equation.inputs, context.equation.run
    refusal = context.refuse("the target has no operator for this `scatter`", advice.for_primitive("scatter"))
    if isinstance(indices, TracedArray) or context.value.dtype != np.float32:
        raise refusal
    (changed,) = run(np.zeros(x.shape, np.float32), context.known(1), np.ones(updates.shape, np.float32))
    axis, *others = [axis for axis in range(len(x.shape)) if np.ptp(np.asarray(changed), axis).any()] or [0]
    if others or changed.sum() != math.prod(updates.shape):
        raise refusal
    count = math.prod(updates.shape) * x.shape[axis] // math.prod(x.shape)
    new = context.reshape(context.operand(2), (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    joined = context.concatenate([context.operand(), new], axis)
    old, added = np.split(
        np.arange(math.prod(joined.shape), dtype=np.float32).reshape(joined.shape), [x.shape[axis]], axis
    )
    return _picked(context, joined, run(old, context.known(1), added.reshape(updates.shape))[0])


def _picked(context: Context, x: Layer, taken: Any) -> Layer:
    """The elements of `x` that have these numbers."""
    flat = np.asarray(taken, np.int64).ravel()
    places = np.unravel_index(np.asarray(taken, np.int64), x.shape)
    picks = []  # These are the indices along each axis, if the gather takes every combination of them.
    for place in places:
        varies = [slice(None) if np.ptp(place, axis).any() else 0 for axis in range(place.ndim)]
        picks.append(place[tuple(varies)].ravel())
    # If it does not, pick single elements from the flattened array.
    if math.prod(map(len, picks)) != len(flat) or (np.ravel_multi_index(np.ix_(*picks), x.shape).ravel() != flat).any():
        x, picks = context.reshape(x, [math.prod(x.shape)]), [flat]
    for axis, pick in enumerate(picks):
        x = context.take(x, pick, axis)
    return context.reshape(x, context.value.shape)


def _pad(context: Context) -> Layer:
    x, fill, config = context.operand(), context.operand(1), context.param("padding_config")
    if isinstance(fill, Layer):
        raise context.refuse("it pads with a computed value", "Pad with a constant, or use concatenate.")
    fills = [] if fill.scalar == 0 else [apply(reshaped, fill, shape=(1,))]
    widths = []
    for axis, (low, high, gap) in enumerate(config):
        if gap and x.shape[axis] > 1:  # Pad after each element, and later crop what follows the last.
            before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
            rows = context.reshape(x, (math.prod(before), 1, math.prod(after)))
            spread = context.pad(rows, [(0, 0), (0, gap), (0, 0)], *fills)
            spread.wide = True  # This is how `associative_scan` interleaves its running totals, which need the range.
            x = context.reshape(spread, (*before[:-1], before[-1] * (gap + 1), *after))
            high -= gap
        widths.append((low, high))
    return context.pad(x, widths, *fills)


def _parts(context: Context) -> list[Any]:
    """The operands that are not empty."""
    return [context.translate(x) for x in context.equation.inputs if math.prod(x.shape)]


def _stack(context: Context) -> Layer:
    axis, shape = context.param("axis"), context.value.shape
    return context.concatenate(
        [context.reshape(x, (*shape[:axis], 1, *shape[axis + 1 :])) for x in _parts(context)], axis
    )


TRANSLATORS: dict[str, Translator] = {
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "tile": lambda context: context.tile(context.operand(), context.param("reps")),
    "slice": _slice,
    "rev": _reverse,
    "split": _split,
    "unstack": _split,
    "gather": _index,
    "dynamic_slice": _index,
    "scatter": _assign,
    "pad": _pad,
    "concatenate": lambda context: context.concatenate(_parts(context), context.param("dimension")),
    "stack": _stack,
}
