"""Lowering rules for convolutions and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.capture.context import Rule, Site
from jqsim.ir.draft import Layer
from jqsim.ir.expressions import Expr, apply, literal
from jqsim.ops.conv_3d import Conv3d
from jqsim.ops.weighted import Conv, DepthwiseConv, FullyConnected, TransposedConv, Weighted
from jqsim.ops.windows import Pair, Window, same_pads


def _weighted(site: Site, op: Weighted, x: Layer, w: Expr) -> Layer:
    return site.add(op, x, w, literal(np.zeros(w.shape[op.channel_axis], np.float32)))


def _check_weights(site: Site, w: Any) -> None:
    if not isinstance(w, Expr):
        raise site.refuse(
            f"neither side of its `{site.step.name}` is a fixed weight, as in attention",
            "Multiply activations by weights only; for a small product, use an elementwise multiply and a sum.",
        )


def _dot(site: Site) -> Layer:
    contracted, batched = site.param("dimension_numbers")
    side = int(isinstance(site.step.inputs[0], Expr))
    _check_weights(site, site.step.inputs[1 - side])
    x, w = site.operand(side), site.operand(1 - side)
    x_sum, w_sum, x_batch, w_batch = contracted[side], contracted[1 - side], batched[side], batched[1 - side]
    x_free = [axis for axis in range(len(x.shape)) if axis not in (*x_sum, *x_batch)]
    w_free = [axis for axis in range(len(w.shape)) if axis not in (*w_sum, *w_batch)]
    rows, groups, depth = ([x.shape[axis] for axis in axes] for axes in (x_free, x_batch, x_sum))
    columns = [w.shape[axis] for axis in w_free]
    x = site.transpose(x, [*x_free, *x_batch, *x_sum])
    w = apply(lambda v: v.transpose([*w_batch, *w_free, *w_sum]).reshape(-1, math.prod(depth)), w)
    if math.prod(groups) > 1:  # A matrix for each head is a grouped 1x1 convolution.
        x = site.reshape(x, (1, 1, math.prod(rows), math.prod(groups + depth)))
        y = _weighted(site, Conv(), x, site.reshape(w, (w.shape[0], 1, 1, w.shape[1])))
    else:
        leading = rows if 1 < len(rows) < 4 else [math.prod(rows)]
        y = _weighted(site, FullyConnected(keep_dims=len(leading) > 1), site.reshape(x, (*leading, w.shape[1])), w)
    at_rows, at_groups, at_columns = np.split(np.arange(len(site.value.shape)), np.cumsum([len(rows), len(groups)]))
    order = [*at_groups, *at_columns, *at_rows] if side else [*at_groups, *at_rows, *at_columns]
    return site.transpose(site.reshape(y, rows + groups + columns), order)


def _convolution(site: Site) -> Layer:
    _check_weights(site, site.step.inputs[1])
    x_axes, w_axes, y_axes = site.param("dimension_numbers")
    rank = len(x_axes) - 2
    transposed = rank == 3 and max(site.param("lhs_dilation")) > 1
    if rank not in (1, 2, 3) or transposed:
        problem = f"the target has no {rank}-D {'transposed ' * transposed}convolution"
        raise site.refuse(problem, "Use 1-D or 2-D convolutions, or for the target tosa ordinary 3-D ones.")
    if site.param("batch_group_count") != 1:
        raise site.refuse("it groups the batch", "Use convolutions with groups over channels only.")

    def planar(values: Sequence[Any], neutral: Any = 1) -> Any:
        """A 1-D convolution is a 2-D one of height 1."""
        return (neutral,) * (2 - rank) + tuple(np.asarray(values).tolist())

    x = site.transpose(site.operand(), [x_axes[0], *x_axes[2:], x_axes[1]])
    x = site.reshape(x, (x.shape[0], *planar(x.shape[1:-1]), x.shape[-1]))
    w = apply(lambda v: v.transpose([w_axes[0], *w_axes[2:], w_axes[1]]), site.operand(1))
    w = site.reshape(w, (w.shape[0], *planar(w.shape[1:-1]), w.shape[-1]))
    pads: Any = tuple(map(tuple, planar(site.param("padding"), (0, 0))))
    stride, dilation, spread = (planar(site.param(name)) for name in ("window_strides", "rhs_dilation", "lhs_dilation"))
    window = Window(stride, dilation, pads, spread)
    y = (_volumetric if rank == 3 else _ordinary if spread == (1, 1) else _transposed)(site, x, w, window)
    y = site.reshape(y, (y.shape[0], *y.shape[-1 - rank :]))
    return site.transpose(y, np.argsort([y_axes[0], *y_axes[2:], y_axes[1]]).tolist())


def is_same_padding(sizes: Sequence[int], extents: Sequence[int], stride: Pair, pads: Sequence[Pair]) -> bool:
    return any(map(any, pads)) and tuple(pads) == tuple(map(same_pads, sizes, extents, stride))


def _extents(w: Expr, window: Window) -> list[int]:
    """The height and width that the dilated kernel spans."""
    return [(taps - 1) * gap + 1 for taps, gap in zip(w.shape[1:3], window.dilation, strict=True)]


def _ordinary(site: Site, x: Layer, w: Expr, window: Window) -> Layer:
    extents = _extents(w, window)
    padding = "same" if is_same_padding(x.shape[1:3], extents, window.stride, window.pads) else "valid"
    if padding == "valid":
        x = site.pad(x, [(0, 0), *window.pads, (0, 0)])
    if w.shape[3] == 1 < x.shape[3]:
        w = apply(lambda v: v.transpose(3, 1, 2, 0), w)
        return _weighted(site, DepthwiseConv(window.stride, window.dilation, padding), x, w)
    return _weighted(site, Conv(window.stride, window.dilation, padding), x, w)


def _volumetric(site: Site, x: Layer, w: Expr, window: Window) -> Layer:
    x = site.pad(x, [(0, 0), *((min(before, 0), min(after, 0)) for before, after in window.pads), (0, 0)])
    pads = tuple((max(before, 0), max(after, 0)) for before, after in window.pads)
    return _weighted(site, Conv3d(window.stride, window.dilation, pads), x, w)


def _transposed(site: Site, x: Layer, w: Expr, window: Window) -> Layer:
    """The target has no dilation, groups or free padding here: zeros in the kernel and a crop stand in."""
    groups = x.shape[3] // w.shape[3]
    extents = _extents(w, window)
    extra = [[max(pad - extent + 1, 0) for pad in pads] for pads, extent in zip(window.pads, extents, strict=True)]

    def widen(v: Array) -> Array:
        if groups > 1:
            blocks = jnp.repeat(jnp.eye(groups, dtype=v.dtype), len(v) // groups, 0)
            v = (v[:, :, :, None] * blocks[:, None, None, :, None]).reshape(*v.shape[:3], -1)
        config = [(low, high, gap - 1) for (high, low), gap in zip(extra, window.dilation, strict=True)]
        return jnp.flip(lax.pad(v, jnp.float32(0), [(0, 0, 0), *config, (0, 0, 0)]), (1, 2))

    w = apply(widen, w)
    full = [(size - 1) * gap + taps for size, gap, taps in zip(x.shape[1:3], window.spread, w.shape[1:3], strict=True)]
    crops = [
        (extent - 1 - low + more_low, extent - 1 - high + more_high)
        for extent, (low, high), (more_low, more_high) in zip(extents, window.pads, extra, strict=True)
    ]
    scaled = (x.shape[1] * window.spread[0], x.shape[2] * window.spread[1])
    if is_same_padding(scaled, w.shape[1:3], window.spread, crops) and min(np.subtract(full, scaled)) >= 0:
        y = _weighted(site, TransposedConv(scaled, window.spread, "same"), x, w)
    else:
        y = _weighted(site, TransposedConv((full[0], full[1]), window.spread, "valid"), x, w)
        y = site.pad(y, [(0, 0), *jax.tree.map(lambda n: -n, crops), (0, 0)])
    return site.slice(y, {1 + i: range(0, y.shape[1 + i], step) for i, step in enumerate(window.stride)})


RULES: dict[str, Rule] = {"dot_general": _dot, "conv_general_dilated": _convolution}
