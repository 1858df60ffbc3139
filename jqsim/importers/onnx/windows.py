"""ONNX's convolutions and pools, on channels-last images of any number of axes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jqsim.errors import require
from jqsim.importers.layouts import Operator, on_images
from jqsim.importers.steps import check_shape


class _Window(NamedTuple):
    """For each axis of the image: the window's taps, its step, the gap between taps, and the padding on both sides."""

    taps: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    pads: np.ndarray

    @property
    def extents(self) -> np.ndarray:
        return (self.taps - 1) * self.dilations + 1


def _window(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> _Window:
    ones = [1] * len(sizes)
    given = np.reshape(pads or [0] * 2 * len(sizes), (2, -1)).T
    window = _Window(np.array(kernel_shape), np.array(strides or ones), np.array(dilations or ones), given)
    require(all(len(field) == len(sizes) for field in window), "its window does not have the axes of its input")
    require(np.min(window[:3]) > 0 and max(np.abs(field).max() for field in window) < 2**16, "its window is absurd")
    if auto_pad.startswith("SAME"):
        needed = (-(-np.array(sizes) // window.strides) - 1) * window.strides + window.extents - sizes
        return window._replace(pads=_halves(np.maximum(needed, 0), auto_pad))
    return window


def _halves(total: np.ndarray, auto_pad: str) -> np.ndarray:
    """Padding on both sides that adds up to `total`."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return np.stack([before, total - before], 1)


def _convolved(x: Any, w: Any, bias: Any, strides: Any, pads: np.ndarray, **options: Any) -> Any:
    image = (0, x.ndim - 1, *range(1, x.ndim - 1))
    axes = lax.ConvDimensionNumbers(image, tuple(range(x.ndim)), image)
    y = lax.conv_general_dilated(x, w, strides, list(map(tuple, pads.tolist())), dimension_numbers=axes, **options)
    return y if bias is None else y + bias


def _convolution(x: Any, w: Any, bias: Any = None, group: int = 1, kernel_shape: Any = None, **options: Any) -> Any:
    window = _window(x.shape[1:-1], w.shape[2:], **options)
    strides, gaps = window.strides.tolist(), window.dilations.tolist()
    return _convolved(x, w, bias, strides, window.pads, rhs_dilation=gaps, feature_group_count=group)


def _transposed_convolution(
    x: Any,
    w: Any,
    bias: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = 0,
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **options: Any,
) -> Any:
    """This is a convolution of the input, spread out, with the flipped kernel. Its `pads` crop the result."""
    sizes = np.array(x.shape[1:-1])
    window = _window(x.shape[1:-1], w.shape[2:], **options)
    crops = window.pads
    if output_shape or auto_pad.startswith("SAME"):
        full = (sizes - 1) * window.strides + window.extents + output_padding
        excess = full - (output_shape[-len(sizes) :] or sizes * window.strides)
        crops = _halves(np.maximum(excess, 0), auto_pad)
        crops[:, 1] += np.minimum(excess, 0)
    pads = (window.extents - 1)[:, None] - crops
    pads[:, 1] += output_padding
    by_group = jnp.swapaxes(jnp.reshape(w, (group, -1, *w.shape[1:])), 1, 2)
    kernel = jnp.flip(by_group.reshape(-1, *by_group.shape[2:]), range(2, x.ndim))
    dilations = {"lhs_dilation": window.strides.tolist(), "rhs_dilation": window.dilations.tolist()}
    return _convolved(x, kernel, bias, [1] * len(sizes), pads, feature_group_count=group, **dilations)


def _rounded_up(window: _Window, sizes: Sequence[int]) -> _Window:
    """The window with more padding at the end, for a last step that would not fit. That step must start in the data."""
    before, after = window.pads.T
    steps = -(-(before + sizes + after - window.extents) // window.strides)
    steps -= steps * window.strides >= before + sizes
    needed = steps * window.strides + window.extents - before - sizes
    return window._replace(pads=np.stack([before, needed.clip(min=np.minimum(after, 0))], 1))


def _reduced(x: Any, start: Any, function: Any, window: _Window) -> Any:
    taps, strides, gaps = ((1, *field.tolist(), 1) for field in window[:3])
    pads = [(0, 0), *map(tuple, window.pads.tolist()), (0, 0)]
    return lax.reduce_window(x, np.array(start, x.dtype), function, taps, strides, pads, window_dilation=gaps)


def _max_pool(x: Any, ceil_mode: int = 0, storage_order: int = 0, **options: Any) -> Any:
    window = _window(x.shape[1:-1], **options)
    lowest = -np.inf if x.dtype == np.float32 else np.iinfo(x.dtype).min
    return _reduced(x, lowest, lax.max, _rounded_up(window, x.shape[1:-1]) if ceil_mode else window)


def _average_pool(x: Any, ceil_mode: int = 0, count_include_pad: int = 0, **options: Any) -> Any:
    sizes = x.shape[1:-1]
    declared = _window(sizes, **options)
    window = _rounded_up(declared, sizes) if ceil_mode else declared
    sums = _reduced(x, 0, lax.add, window)
    check_shape("its result", sums.shape[1:])
    counts = []
    for axis, size in enumerate(sizes):
        before, after = declared.pads[axis] * count_include_pad
        starts = np.arange(sums.shape[1 + axis]) * window.strides[axis] - window.pads[axis, 0]
        # For each step, these are the numbers of taps that come before the counted part, and before its end.
        low, high = (np.ceil((edge - starts) / window.dilations[axis]) for edge in (-before, size + after))
        count = (high.clip(0, window.taps[axis]) - low.clip(0, window.taps[axis])).astype(np.float32)
        counts.append(count if np.ptp(count) else count[:1])
    return sums / functools.reduce(np.multiply, np.ix_(*counts))[None, ..., None]


def _global(reduce: Operator) -> Operator:
    return lambda x: reduce(x, tuple(range(1, x.ndim - 1)), keepdims=True)


_FUNCTIONS: dict[str, Operator] = {
    "AveragePool": _average_pool,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "GlobalAveragePool": _global(jnp.mean),
    "GlobalMaxPool": _global(jnp.max),
    "MaxPool": _max_pool,
}
OPERATORS = {name: on_images(function) for name, function in _FUNCTIONS.items()}
