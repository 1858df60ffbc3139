"""Exact sums of int8 products. This is the one place that picks a kernel by shape and back end.

    operator        CPU                                         elsewhere
    matmul          int8 dot                                    the same
    convolution     int8 convolution over blocks of pixels;     shifted slices and an int8 dot
                    1x1, grey, grouped or dilated: as elsewhere
    depthwise       shifted multiplies; on few channels,        shifted multiplies
                    along whole rows

None of them has a float in it. int16 and uint8 operands are split into int8 `limbs` first.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics.arrays import AnyArray
from jqsim.numerics.backends import by_backend
from jqsim.numerics.fusion import once
from jqsim.ops import windows
from jqsim.ops.windows import Window

# A GPU's int8 dot saturates where the runtimes wrap. A sum of this many products stays inside int32.
MOST_TERMS = 2**16
# XLA hands a CPU's int8 convolution to its vector library only with more than 16 output channels,
# and that library is slow on few input channels. Otherwise it is ten times slower.
_LEAST_OUTPUTS, _LEAST_INPUTS = 17, 8
_VECTOR = 16  # Fewer channels than this do not fill a register.
_FEW_TAPS = 64  # With one input channel and no more taps than this, slices are faster.
_FEW_SLICES = 16  # With one input channel and more taps than this, two lookups replace the slices.


class Limb(NamedTuple):
    """The value `(codes - zero_point) * 2**shift`, with int8 codes."""

    codes: Any
    zero_point: Any
    shift: int = 0


def limbs(x: AnyArray, zero_point: Array) -> list[Limb]:
    """`x - zero_point` as a sum of limbs. An int16's zero point is 0."""
    if x.dtype == jnp.int8:
        return [Limb(x, zero_point)]
    low = ((x.astype(jnp.int32) & 255) - 128).astype(jnp.int8)
    if x.dtype == jnp.uint8:
        return [Limb(low, zero_point - 128)]
    return [Limb(low, np.int32(-128)), Limb((x >> 8).astype(jnp.int8), np.int32(0), 8)]


def _stored(x: Array) -> Array:
    """`x` laid out in memory in the order of its axes."""
    return lax.optimization_barrier(lax.reshape(x, (x.size,))).reshape(x.shape)


def dot(a: Array, b: Array) -> Array:
    """[..., m, k] by [..., k, n], modulo 2**32.

    Both are stored first. A dot that XLA fuses with a transposition is ten times slower on a CPU, and may fail to
    compile for a GPU.
    """
    a, b = _stored(a), _stored(b)
    pieces = (
        jnp.matmul(a[..., i : i + MOST_TERMS], b[..., i : i + MOST_TERMS, :], preferred_element_type=jnp.int32)
        for i in range(0, a.shape[-1], MOST_TERMS)
    )
    return functools.reduce(operator.add, pieces)


def row_sums(w: Array) -> Array:
    """The sums of the rows of an int8 matrix, by a library call.

    A plain sum would compile to three loops for each shape, and XLA turns a product with one row back into a sum.
    """
    ones_above_zeros = np.int8([[1], [0]]).repeat(w.shape[1], 1)
    return dot(jnp.asarray(ones_above_zeros), w.T)[0]


def matmul(x: Array, w: Array) -> Array:
    """The int32 product of [rows, in] `x` with [out, in] `w`."""
    return dot(x, w.T)


def products_of_limbs(lefts: Sequence[Limb], rights: Sequence[Limb]) -> list[tuple[Array, int]]:
    """Each [..., m, k] limb times each [..., k, n] one, with the shift of that product. One `dot` gives them all."""
    a = jnp.concatenate([limb.codes for limb in lefts], -2)
    b = jnp.concatenate([limb.codes for limb in rights], -1)
    bands = jnp.split(once(dot(a, b)), len(lefts), -2)
    row_totals = jnp.split(a.sum(-1, jnp.int32, keepdims=True), len(lefts), -2)
    column_totals = jnp.split(b.sum(-2, jnp.int32, keepdims=True), len(rights), -1)
    terms = []
    for left, band, rows in zip(lefts, bands, row_totals, strict=True):
        for right, block, columns in zip(rights, jnp.split(band, len(rights), -1), column_totals, strict=True):
            zeros = right.zero_point * (rows - a.shape[-1] * left.zero_point) + left.zero_point * columns
            terms.append((block - zeros, left.shift + right.shift))
    return terms


def centred_matmul(x: Array, w: Array, zero_point: Array) -> Array:
    """`matmul` of `x - zero_point`."""
    return matmul(x, w) - zero_point * row_sums(w)


def _padded_rows(x: Array, window: Window, fill: Array) -> Array:
    """NHWC `x` padded, as [n, height, width * channels]."""
    x = windows.padded(x, window, fill)
    return x.reshape(*x.shape[:2], -1)


def _conv_by_dot(x: Array, w: Array, fill: Array, window: Window) -> Array:
    many_slices = x.shape[3] == 1 and w.shape[1] * w.shape[2] > _FEW_SLICES
    patches = (windows.gathered_patches if many_slices else windows.patches)(x, w.shape, window, fill)
    *positions, groups, depth = patches.shape
    if groups == 1:
        return matmul(patches.reshape(-1, depth), w.reshape(-1, depth)).reshape(*positions, -1)
    y = dot(patches.reshape(-1, groups, depth).swapaxes(0, 1), w.reshape(groups, -1, depth).mT)
    return y.swapaxes(0, 1).reshape(*positions, -1)


def _conv_by_blocks(x: Array, w: Array, fill: Array, window: Window) -> Array:
    """Neighbouring pixels count as further channels, so that one step gives `count` of a row's outputs.

    The kernel is repeated for each of them, moved along by the stride and padded with zeros.
    """
    (outputs, height, taps, depth), stride = w.shape, window.stride[1]
    count = max(-(-_LEAST_OUTPUTS // outputs), -(-_LEAST_INPUTS // (stride * depth)))
    count = 1 << (count - 1).bit_length()
    block = count * stride if count > 1 else 1  # Input pixels.
    rows, (left, right) = window.pads
    spread = (x.shape[2] - 1) * window.spread[1] + 1
    width = (left + spread + right - taps) // stride + 1
    w = w.transpose(1, 2, 3, 0)
    if count > 1:
        reach = -(-(block - stride + taps) // block)  # In blocks.
        right = (-(-width // count) + reach - 1) * block - left - spread
        moved = [(i * stride, reach * block - taps - i * stride) for i in range(count)]
        w = jnp.concatenate([jnp.pad(w, [(0, 0), pads, (0, 0), (0, 0)]) for pads in moved], axis=3)
    x = _padded_rows(x, window._replace(pads=(rows, (left, right))), fill)
    y = lax.conv_general_dilated(
        x.reshape(*x.shape[:2], -1, block * depth),
        _stored(w).reshape(height, -1, block * depth, w.shape[3]),
        window_strides=(window.stride[0], 1 if count > 1 else stride),
        padding="VALID",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        preferred_element_type=jnp.int32,
    )
    return y.reshape(*y.shape[:2], -1, outputs)[:, :, :width]


def conv(x: Array, w: Array, fill: Array, window: Window) -> Array:
    """The int32 convolution of NHWC `x`, padded with `fill`, with OHWI `w`."""
    by_blocks, by_dot = (functools.partial(kernel, window=window) for kernel in (_conv_by_blocks, _conv_by_dot))
    taps, depth = w.shape[1] * w.shape[2], w.shape[3]
    plain = taps > (1 if depth > 1 else _FEW_TAPS) and x.shape[3] == depth and window.dilation == (1, 1)
    return by_backend(x, w, fill, cpu=by_blocks, other=by_dot) if plain else by_dot(x, w, fill)


def _depthwise_by_rows(x: Array, w: Array, fill: Array, window: Window) -> Array:
    """Each row of the image as one vector, with the weights repeated along it."""
    (_, height, width, channels), (down, across), step = w.shape, window.dilation, window.stride[0]
    x = _padded_rows(x, window, fill)
    rows, size = x.shape[1] - (height - 1) * down, x.shape[2] - (width - 1) * across * channels
    starts = itertools.product(range(0, height * down, down), range(0, width * across * channels, across * channels))
    taps = jnp.unstack(once(jnp.tile(w.reshape(-1, channels), size // channels)))
    slices = (x[:, i : i + rows : step, j : j + size].astype(jnp.int32) for i, j in starts)
    total = once(functools.reduce(operator.add, map(operator.mul, slices, taps)))
    return total.reshape(*total.shape[:2], -1, channels)


def depthwise(x: Array, w: Array, fill: Array, window: Window) -> Array:
    """As `conv`, by 1HWO weights."""
    w = once(w.astype(jnp.int32))  # In training, XLA would otherwise unpack the weights again for every pixel.

    def by_channels(x: Array, w: Array, fill: Array) -> Array:
        return windows.shifted_multiplies(x, w, window, fill)

    if window.stride[1] == 1 and x.shape[3] == w.shape[3] < _VECTOR:
        return by_backend(x, w, fill, cpu=functools.partial(_depthwise_by_rows, window=window), other=by_channels)
    return by_channels(x, w, fill)
