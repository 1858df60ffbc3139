"""Sliding windows, and the float sums of products that supply gradients.

They avoid XLA's grouped convolution, which is many times slower than the forms here.
"""

import functools
import itertools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics.backends import by_backend, few_rows

Pair = tuple[int, int]


class Window(NamedTuple):
    """How a kernel slides over height and width. `spread` puts gaps between the input's elements."""

    stride: Pair
    dilation: Pair
    pads: tuple[Pair, Pair]
    spread: Pair = (1, 1)


def same_pads(size: int, extent: int, stride: int) -> Pair:
    total = max((-(-size // stride) - 1) * stride + extent - size, 0)
    return total // 2, total - total // 2


def padded(x: Array, window: Window, fill: Array | int) -> Array:
    """NHWC `x`, spread and padded with `fill`, and stored once."""
    config = [(low, high, gap - 1) for (low, high), gap in zip(window.pads, window.spread, strict=True)]
    if not any(map(any, config)):
        return x
    fill = jnp.asarray(fill, x.dtype)

    def by_pad(x: Array, fill: Array) -> Array:
        return lax.pad(x, fill, [(0, 0, 0), *config, (0, 0, 0)])

    if window.spread != (1, 1) or min(map(min, window.pads)) < 0 or x.dtype.itemsize > 1 or few_rows.value:
        return lax.optimization_barrier(by_pad(x, fill))
    by_copy = functools.partial(_padded_by_copy, pads=window.pads)
    return lax.optimization_barrier(by_backend(x, fill, cpu=by_copy, other=by_pad))


def _padded_by_copy(x: Array, fill: Array, pads: tuple[Pair, Pair]) -> Array:
    """Copy the rows of `x` into a filled array. A CPU pads one element at a time, which is five times slower."""
    (count, height, width, channels), ((top, bottom), (left, right)) = x.shape, pads
    size = count, top + height + bottom, (left + width + right) * channels
    row = lax.optimization_barrier(jnp.full(size[2], fill))  # Or XLA would turn the copy back into a pad.
    start = np.int32(0), np.int32(top), np.int32(left * channels)
    whole = lax.dynamic_update_slice(jnp.broadcast_to(row, size), x.reshape(count, height, -1), start)
    return whole.reshape(*size[:2], -1, channels)


def _shifted(x: Array, kernel: tuple[int, ...], window: Window, fill: Array | int) -> list[Array]:
    """For each kernel position, the NHWC slice of the padded input that it multiplies."""
    x, (dh, dw), (sh, sw) = padded(x, window, fill), window.dilation, window.stride
    height, width = x.shape[1] - (kernel[0] - 1) * dh, x.shape[2] - (kernel[1] - 1) * dw
    return [
        lax.slice(x, (0, i, j, 0), (x.shape[0], i + height, j + width, x.shape[3]), (1, sh, sw, 1))
        for i, j in itertools.product(range(0, kernel[0] * dh, dh), range(0, kernel[1] * dw, dw))
    ]


def patches(x: Array, w: tuple[int, ...], window: Window, fill: Array | int) -> Array:
    """What each output multiplies by OHWI weights of shape `w`, as [n, height, width, group, taps * channels]."""
    return jnp.concatenate([s.reshape(*s.shape[:3], -1, w[3]) for s in _shifted(x, w[1:3], window, fill)], -1)


def gathered_patches(x: Array, w: tuple[int, ...], window: Window, fill: Array | int) -> Array:
    """`patches` for one group, by two lookups. XLA would compile a loop for each slice of a large window."""
    x = padded(x, window, fill)
    for axis in (2, 1):
        stride, dilation = window.stride[axis - 1], window.dilation[axis - 1]
        starts = np.arange(0, x.shape[axis] - (w[axis] - 1) * dilation, stride, dtype=np.int32)
        indices = starts[:, None] + dilation * np.arange(w[axis], dtype=np.int32)
        x = x.at[(*[slice(None)] * axis, indices)].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return x.swapaxes(2, 3).reshape(len(x), x.shape[1], x.shape[3], 1, -1)


def matmul(x: Array, w: Array) -> Array:
    """[..., in] by [out, in]."""
    return jnp.matmul(x, w.T)


def conv(x: Array, w: Array, window: Window) -> Array:
    """NHWC by OHWI. Groups follow from the two channel counts."""
    groups = x.shape[3] // w.shape[3]
    if groups > 1:
        y = jnp.einsum("nhwgk,gok->nhwgo", patches(x, w.shape, window, 0), w.reshape(groups, len(w) // groups, -1))
        return y.reshape(*y.shape[:3], len(w))
    if w.shape[1:3] == (1, 1):
        return matmul(_shifted(x, (1, 1), window, 0)[0], w[:, 0, 0])
    layout = ("NHWC", "OHWI", "NHWC")
    return lax.conv_general_dilated(x, w, window.stride, window.pads, window.spread, window.dilation, layout)


def shifted_multiplies(x: Array, w: Array, window: Window, fill: Array | int = 0) -> Array:
    """NHWC by 1HWO, in the type of `w`."""
    x = jnp.repeat(x, w.shape[3] // x.shape[3], axis=3)
    slices = (lax.convert_element_type(part, w.dtype) for part in _shifted(x, w.shape[1:3], window, fill))
    taps = lax.split(w.reshape(-1, 1, 1, w.shape[3]), [1] * (w.shape[1] * w.shape[2]))
    return functools.reduce(lax.add, map(lax.mul, slices, taps))


def _scattered_multiplies(x: Array, w: Array, window: Window) -> Array:
    """`shifted_multiplies`, written so that its transpose, the gradient in `x`, is shifted multiplies too.

    Transposing that function itself would give a sum of padded arrays, which is four times slower.
    """
    x, (down, across) = jnp.repeat(x, w.shape[3] // x.shape[3], axis=3), window.dilation
    height, width = (w.shape[1] - 1) * down, (w.shape[2] - 1) * across
    places, zero = itertools.product(range(0, height + 1, down), range(0, width + 1, across)), np.zeros((), x.dtype)
    terms = (
        lax.pad(x * tap, zero, [(0, 0, 0), (height - i, i, 0), (width - j, j, 0), (0, 0, 0)])
        for (i, j), tap in zip(places, jnp.unstack(w.reshape(-1, w.shape[3])), strict=True)
    )
    full = lax.optimization_barrier(functools.reduce(operator.add, terms))
    edges = [(low - reach, high - reach, 0) for (low, high), reach in zip(window.pads, (height, width), strict=True)]
    cropped = lax.pad(full, zero, [(0, 0, 0), *edges, (0, 0, 0)])
    return lax.slice(cropped, (0, 0, 0, 0), cropped.shape, (1, *window.stride, 1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def depthwise(x: Array, w: Array, window: Window) -> Array:
    return shifted_multiplies(x, w, window)


@depthwise.defjvp
def _depthwise_jvp(window: Window, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The weights' part is a loop. Unrolled, its gradient would hold every tap's products in memory at once."""
    (x, w), (dx, dw), (down, across) = primals, tangents, window.dilation
    image = padded(jnp.repeat(x, w.shape[3] // x.shape[3], axis=3), window, 0)
    size = (len(x), image.shape[1] - (w.shape[1] - 1) * down, image.shape[2] - (w.shape[2] - 1) * across, w.shape[3])

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def term(image: Array, row: Array, column: Array, tap: Array) -> Array:
        part = lax.dynamic_slice(image, (np.int32(0), row, column, np.int32(0)), size, allow_negative_indices=False)
        return lax.slice(part, (0, 0, 0, 0), size, (1, *window.stride, 1)) * tap

    rows, columns = np.indices(w.shape[1:3], np.int32).reshape(2, -1)
    taps = rows * down, columns * across, dw.reshape(-1, w.shape[3])
    start = _scattered_multiplies(dx, w, window)
    slope, _ = lax.scan(lambda total, tap: (total + term(image, *tap), None), start, taps)
    return depthwise(x, w, window), slope
