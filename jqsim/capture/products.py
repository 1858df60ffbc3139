"""Translators for convolutions and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.capture.context import Context, Translator
from jqsim.ir.expressions import Expr, apply, literal, transposed
from jqsim.ir.rewriter import Layer
from jqsim.ops.builder import before_rearranging
from jqsim.ops.conv_3d import Conv3d
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.softmax import Softmax
from jqsim.ops.weighted import Conv, DepthwiseConv, FullyConnected, TransposedConv, Weighted
from jqsim.ops.windows import Pair, Window, same_pads


def _weighted(context: Context, op: Weighted, x: Layer, w: Expr) -> Layer:
    """The layer with a bias of zeros. Folding later adds the model's own bias to that."""
    return context.add(op, x, w, literal(np.zeros(w.shape[op.channel_axis], np.float32)))


def _permuted(w: Expr, order: Sequence[int]) -> Expr:
    return apply(transposed, w, order=tuple(map(int, order)))


def _check_weights(context: Context, w: Any) -> None:
    if not isinstance(w, Expr):
        raise context.refuse(
            f"neither side of its `{context.equation.name}` is a fixed weight",
            "Convolve with weights only; for a small kernel, use shifted slices, multiplies and a sum.",
        )


def _dot(context: Context) -> Layer:
    """Any product with a weight. Its operands are rearranged for a fully connected layer, and its result put back."""
    contracted, batched = context.param("dimension_numbers")
    side = int(isinstance(context.equation.inputs[0], Expr))  # This is the position of the activation.
    if not isinstance(context.equation.inputs[1 - side], Expr):
        return _product_of_activations(context)
    x, w = context.operand(side), context.operand(1 - side)
    x_sum, w_sum, x_batch, w_batch = contracted[side], contracted[1 - side], batched[side], batched[1 - side]
    x_free = [axis for axis in range(len(x.shape)) if axis not in (*x_sum, *x_batch)]
    w_free = [axis for axis in range(len(w.shape)) if axis not in (*w_sum, *w_batch)]
    rows, groups, depth = ([x.shape[axis] for axis in axes] for axes in (x_free, x_batch, x_sum))
    columns = [w.shape[axis] for axis in w_free]
    x = context.transpose(x, [*x_free, *x_batch, *x_sum])
    w = context.reshape(_permuted(w, [*w_batch, *w_free, *w_sum]), (math.prod(groups + columns), math.prod(depth)))
    if math.prod(groups) > 1:  # A matrix for each head is a grouped 1x1 convolution.
        x = context.reshape(x, (1, 1, math.prod(rows), math.prod(groups + depth)))
        y = _weighted(context, Conv(), x, context.reshape(w, (w.shape[0], 1, 1, w.shape[1])))
    else:
        leading = rows if 1 < len(rows) < 4 else [math.prod(rows)]
        y = _weighted(
            context, FullyConnected(keep_dims=len(leading) > 1), context.reshape(x, (*leading, w.shape[1])), w
        )
    at_rows, at_groups, at_columns = np.split(np.arange(len(context.value.shape)), np.cumsum([len(rows), len(groups)]))
    order = [*at_groups, *at_columns, *at_rows] if side else [*at_groups, *at_rows, *at_columns]
    return context.transpose(context.reshape(y, rows + groups + columns), order)


def _product_of_activations(context: Context) -> Layer:
    """Both operands become stacks of matrices. Attention's probabilities are always put on the left."""
    contracted, batched = context.param("dimension_numbers")
    operands = [context.operand(0), context.operand(1)]
    sides = (1, 0) if isinstance(before_rearranging(operands[1]).op, Softmax) else (0, 1)
    matrices, transposed, free_sizes = [], [], []
    for side, sum_belongs_last in zip(sides, (True, False), strict=True):
        x, summed, stacked = operands[side], contracted[side], batched[side]
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *stacked)]
        sum_is_last = sum_belongs_last or not free or not summed or free[-1] < summed[0]
        groups = (stacked, free, summed) if sum_is_last else (stacked, summed, free)
        moved = context.transpose(x, [axis for group in groups for axis in group])
        matrices.append(context.reshape(moved, [math.prod(x.shape[axis] for axis in group) for group in groups]))
        transposed.append(sum_is_last != sum_belongs_last)
        free_sizes.append([x.shape[axis] for axis in free])
    stack = [operands[0].shape[axis] for axis in batched[0]]
    y = context.add(BatchMatmul(transposed=(transposed[0], transposed[1])), *matrices)
    y = context.reshape(y, [*stack, *free_sizes[0], *free_sizes[1]])
    at_stack, *at_free = np.split(np.arange(len(y.shape)), np.cumsum([len(stack), len(free_sizes[0])]))
    return context.transpose(y, [*at_stack, *at_free[sides[0]], *at_free[sides[1]]])


def _cumulative_sum(context: Context) -> Layer:
    """A product with a triangle of ones."""
    x, axis = context.operand(), context.param("axis")
    order, ones = list(range(len(x.shape))), np.tri(x.shape[axis], dtype=np.float32)
    order[axis], order[-1] = order[-1], order[axis]
    moved = context.transpose(x, order)
    rows = context.reshape(moved, (math.prod(moved.shape[:-1]), len(ones)))
    sums = _weighted(context, FullyConnected(), rows, literal(ones.T if context.param("reverse") else ones))
    return context.transpose(context.reshape(sums, moved.shape), order)


def _convolution(context: Context) -> Layer:
    _check_weights(context, context.equation.inputs[1])
    x_axes, w_axes, y_axes = context.param("dimension_numbers")
    rank = len(x_axes) - 2
    is_transposed_3d = rank == 3 and max(context.param("lhs_dilation")) > 1
    if rank not in (1, 2, 3) or is_transposed_3d:
        problem = f"the target has no {rank}-D {'transposed convolution' if is_transposed_3d else 'convolution'}"
        raise context.refuse(problem, "Use 1-D or 2-D convolutions, or for the target tosa ordinary 3-D ones.")
    if context.param("batch_group_count") != 1:
        raise context.refuse("it groups the batch", "Use convolutions with groups over channels only.")

    def planar(values: Sequence[Any], neutral: Any = 1) -> Any:
        """A 1-D convolution is a 2-D one of height 1."""
        return (neutral,) * (2 - rank) + tuple(np.asarray(values).tolist())

    x = context.transpose(context.operand(), [x_axes[0], *x_axes[2:], x_axes[1]])
    x = context.reshape(x, (x.shape[0], *planar(x.shape[1:-1]), x.shape[-1]))
    w = _permuted(context.operand(1), [w_axes[0], *w_axes[2:], w_axes[1]])
    w = context.reshape(w, (w.shape[0], *planar(w.shape[1:-1]), w.shape[-1]))
    pads: Any = tuple(map(tuple, planar(context.param("padding"), (0, 0))))
    stride, dilation, spread = (
        planar(context.param(name)) for name in ("window_strides", "rhs_dilation", "lhs_dilation")
    )
    window = Window(stride, dilation, pads, spread)
    if rank == 3:
        y = _volumetric(context, x, w, window)
    elif spread == (1, 1):
        y = _ordinary(context, x, w, window)
    else:
        y = _transposed_convolution(context, x, w, window)
    y = context.reshape(y, (y.shape[0], *y.shape[-1 - rank :]))
    return context.transpose(y, np.argsort([y_axes[0], *y_axes[2:], y_axes[1]]).tolist())


def is_same_padding(sizes: Sequence[int], extents: Sequence[int], stride: Pair, pads: Sequence[Pair]) -> bool:
    """Whether there is padding, and it is what the runtimes call SAME."""
    return any(map(any, pads)) and tuple(pads) == tuple(map(same_pads, sizes, extents, stride))


def _extents(w: Expr, window: Window) -> list[int]:
    """The height and width that the dilated kernel spans."""
    return [(taps - 1) * gap + 1 for taps, gap in zip(w.shape[1:3], window.dilation, strict=True)]


def _ordinary(context: Context, x: Layer, w: Expr, window: Window) -> Layer:
    extents = _extents(w, window)
    padding = "same" if is_same_padding(x.shape[1:3], extents, window.stride, window.pads) else "valid"
    if padding == "valid":
        x = context.pad(x, [(0, 0), *window.pads, (0, 0)])
    if w.shape[3] == 1 and x.shape[3] > 1:  # Each filter reads one of several channels.
        w = _permuted(w, (3, 1, 2, 0))
        return _weighted(context, DepthwiseConv(window.stride, window.dilation, padding), x, w)
    return _weighted(context, Conv(window.stride, window.dilation, padding), x, w)


def _volumetric(context: Context, x: Layer, w: Expr, window: Window) -> Layer:
    """A 3-D convolution. It takes any padding, except that negative padding becomes a crop before it."""
    x = context.pad(x, [(0, 0), *((min(before, 0), min(after, 0)) for before, after in window.pads), (0, 0)])
    pads = tuple((max(before, 0), max(after, 0)) for before, after in window.pads)
    return _weighted(context, Conv3d(window.stride, window.dilation, pads), x, w)


def _transposed_kernel(w: Array, groups: int, padding: tuple[tuple[int, int, int], ...]) -> Array:
    """The flipped kernel, with zeros between its groups and with `lax.pad`'s padding on its height and width."""
    if groups > 1:
        blocks = jnp.repeat(jnp.eye(groups, dtype=w.dtype), len(w) // groups, 0)
        w = (w[:, :, :, None] * blocks[:, None, None, :, None]).reshape(*w.shape[:3], -1)
    return jnp.flip(lax.pad(w, jnp.float32(0), [(0, 0, 0), *padding, (0, 0, 0)]), (1, 2))


def _transposed_convolution(context: Context, x: Layer, w: Expr, window: Window) -> Layer:
    """The runtimes' operator has no dilation, groups or free padding. Zeros in the kernel and a crop replace those."""
    extents = _extents(w, window)
    # Padding beyond the kernel's reach gives outputs that no input touches, so the kernel grows by that much.
    extra = [[max(pad - extent + 1, 0) for pad in pads] for pads, extent in zip(window.pads, extents, strict=True)]
    padding = tuple((low, high, gap - 1) for (high, low), gap in zip(extra, window.dilation, strict=True))
    w = apply(_transposed_kernel, w, groups=x.shape[3] // w.shape[3], padding=padding)
    full = [(size - 1) * gap + taps for size, gap, taps in zip(x.shape[1:3], window.spread, w.shape[1:3], strict=True)]
    crops = [
        (extent - 1 - low + more_low, extent - 1 - high + more_high)
        for extent, (low, high), (more_low, more_high) in zip(extents, window.pads, extra, strict=True)
    ]
    scaled = (x.shape[1] * window.spread[0], x.shape[2] * window.spread[1])
    if is_same_padding(scaled, w.shape[1:3], window.spread, crops) and min(np.subtract(full, scaled)) >= 0:
        y = _weighted(context, TransposedConv(scaled, window.spread, "same"), x, w)
    else:
        y = _weighted(context, TransposedConv((full[0], full[1]), window.spread, "valid"), x, w)
        y = context.pad(y, [(0, 0), *((-low, -high) for low, high in crops), (0, 0)])
    return context.slice(y, {1 + i: range(0, y.shape[1 + i], step) for i, step in enumerate(window.stride)})


TRANSLATORS: dict[str, Translator] = {
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "cumsum": _cumulative_sum,
}
