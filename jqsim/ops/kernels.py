"""Sums of products, tuned for XLA, whose own integer and grouped convolutions are many times slower.

Each has a float form, which is the surrogate, and an exact form on int8 codes. On a CPU the exact
form runs the float one on whole numbers, in pieces so short that no sum passes 2**24. Elsewhere a
float convolution may be Winograd or FFT, so it is an int8 dot.
"""

import functools
import itertools
import operator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

Pair = tuple[int, int]

# float32 is exact on a sum of this many products of a centred int8 input and an int8 weight.
EXACT_TERMS = 2**24 // (255 * 128)


class Window(NamedTuple):
    """How a kernel slides over height and width. `spread` puts gaps between the input's elements."""

    stride: Pair
    dilation: Pair
    pads: tuple[Pair, Pair]
    spread: Pair = (1, 1)


def same_pads(size: int, extent: int, stride: int) -> Pair:
    total = max((-(-size // stride) - 1) * stride + extent - size, 0)
    return total // 2, total - total // 2


def _shifted(x: Array, kernel: tuple[int, ...], window: Window, fill: Array | int) -> list[Array]:
    """For each kernel position, the NHWC slice of the padded input that it multiplies."""
    config = [(low, high, gap - 1) for (low, high), gap in zip(window.pads, window.spread, strict=True)]
    if any(map(any, config)):
        x = lax.optimization_barrier(lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), *config, (0, 0, 0)]))
    (dh, dw), (sh, sw) = window.dilation, window.stride
    height, width = x.shape[1] - (kernel[0] - 1) * dh, x.shape[2] - (kernel[1] - 1) * dw
    return [
        lax.slice(x, (0, i, j, 0), (x.shape[0], i + height, j + width, x.shape[3]), (1, sh, sw, 1))
        for i, j in itertools.product(range(0, kernel[0] * dh, dh), range(0, kernel[1] * dw, dw))
    ]


def _conv_by_dot(x: Array, w: Array, window: Window, fill: Array | int, precision: lax.Precision | None) -> Array:
    groups = x.shape[3] // w.shape[3]
    slices = _shifted(x, w.shape[1:3], window, fill)
    if groups == 1:
        return matmul(jnp.concatenate(slices, -1), w.reshape(len(w), -1), precision)
    patches = jnp.concatenate([s.reshape(*s.shape[:3], groups, -1) for s in slices], -1)
    grouped = w.reshape(groups, len(w) // groups, -1)
    y = jnp.einsum("nhwgk,gok->nhwgo", patches, grouped, precision=precision, preferred_element_type=_sum_type(x))
    return y.reshape(*y.shape[:3], len(w))


def _sum_type(x: Array) -> DTypeLike:
    return jnp.float32 if x.dtype == jnp.float32 else jnp.int32


def matmul(x: Array, w: Array, precision: lax.Precision | None = None) -> Array:
    """[..., in] by [out, in]."""
    return jnp.matmul(x, w.T, precision=precision, preferred_element_type=_sum_type(x))


def conv(x: Array, w: Array, window: Window, precision: lax.Precision | None = None) -> Array:
    """NHWC by OHWI, in float. Groups follow from the two channel counts."""
    if w.shape[1:3] == (1, 1) or x.shape[3] != w.shape[3]:
        return _conv_by_dot(x, w, window, 0, precision)
    layout = ("NHWC", "OHWI", "NHWC")
    return lax.conv_general_dilated(
        x, w, window.stride, window.pads, window.spread, window.dilation, layout, precision=precision
    )


def depthwise(x: Array, w: Array, window: Window) -> Array:
    """NHWC by 1HWO, in the type of `w`."""
    x = jnp.repeat(x, w.shape[3] // x.shape[3], axis=3)
    taps = jnp.unstack(w.reshape(-1, w.shape[3]))
    slices = _shifted(x, w.shape[1:3], window, 0)
    return functools.reduce(operator.add, (s.astype(w.dtype) * tap for s, tap in zip(slices, taps, strict=True)))


def _centred(x: Array, zero_point: Array) -> Array:
    return (x.astype(jnp.int32) - zero_point).astype(jnp.float32)


def _without_zero_point(total: Array, w: Array, zero_point: Array) -> Array:
    return total - zero_point * w.reshape(len(w), -1).sum(1, dtype=jnp.int32)


def conv_in_int8(x: Array, w: Array, zero_point: Array, window: Window) -> Array:
    return _without_zero_point(_conv_by_dot(x, w, window, zero_point, None), w, zero_point)


def conv_in_float(x: Array, w: Array, zero_point: Array, window: Window) -> Array:
    depth, step = w.shape[3], EXACT_TERMS // (w.shape[1] * w.shape[2])
    if step == 0:
        return conv_in_int8(x, w, zero_point, window)
    step = -(-depth // -(-depth // step))  # Pieces of equal length.
    grouped = _centred(x, zero_point).reshape(*x.shape[:3], -1, depth)
    pieces = (
        conv(
            grouped[..., i : i + step].reshape(*x.shape[:3], -1),
            w[..., i : i + step].astype(jnp.float32),
            window,
            lax.Precision.HIGHEST,
        )
        for i in range(0, depth, step)
    )
    return functools.reduce(operator.add, (piece.astype(jnp.int32) for piece in pieces))


def matmul_in_int8(x: Array, w: Array, zero_point: Array) -> Array:
    return _without_zero_point(matmul(x, w), w, zero_point)


def matmul_in_float(x: Array, w: Array, zero_point: Array) -> Array:
    count = -(-w.shape[1] // EXACT_TERMS)

    def split(a: Array) -> Array:
        return jnp.pad(a, ((0, 0), (0, -a.shape[1] % count))).reshape(len(a), count, -1)

    x, w = _centred(x, zero_point), w.astype(jnp.float32)
    if count == 1:
        return matmul(x, w, lax.Precision.HIGHEST).astype(jnp.int32)
    pieces = jnp.einsum("npk,opk->pno", split(x), split(w), precision=lax.Precision.HIGHEST)
    return pieces.astype(jnp.int32).sum(0, dtype=jnp.int32)


def exact_conv(x: Array, w: Array, zero_point: Array, window: Window) -> Array:
    """The int32 convolution of `x - zero_point` with `w`. Padding counts as the zero point."""
    cpu, other = (functools.partial(kernel, window=window) for kernel in (conv_in_float, conv_in_int8))
    return lax.platform_dependent(x, w, zero_point, cpu=cpu, default=other)


def exact_matmul(x: Array, w: Array, zero_point: Array) -> Array:
    """The int32 product of [rows, in] `x - zero_point` with [out, in] `w`."""
    return lax.platform_dependent(x, w, zero_point, cpu=matmul_in_float, default=matmul_in_int8)


def limbs(x: Array, zero_point: Array) -> list[tuple[Array, Array, int]]:
    """`x - zero_point` as a sum of `(codes - zero point) * 2**shift`, with int8 codes. An int16's zero point is 0."""
    if x.dtype == jnp.int8:
        return [(x, zero_point, 0)]
    low = ((x.astype(jnp.int32) & 255) - 128).astype(jnp.int8)
    if x.dtype == jnp.uint8:
        return [(low, zero_point - 128, 0)]
    return [(low, jnp.int32(-128), 0), ((x >> 8).astype(jnp.int8), jnp.int32(0), 8)]


def exact_depthwise(x: Array, w: Array, zero_point: Array, window: Window) -> Array:
    return depthwise((x.astype(jnp.int32) - zero_point).astype(jnp.int16), w.astype(jnp.int32), window)
