"""Products with weights, convolutions, pools and resizes. Images have their channels last."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jqsim.errors import choose, require
from jqsim.formats.tflite.flatbuffer import Table
from jqsim.formats.tflite.schema import enum_name
from jqsim.importers.steps import check_shape, static
from jqsim.importers.tflite.elementwise import activate
from jqsim.importers.tflite.graph import Builtin
from jqsim.ops.resize import Resize, ResizeBilinear, ResizeNearest

_IMAGES = "NHWC", "OHWI", "NHWC"
_DEPTHWISE = "NHWC", "IHWO", "NHWC"
_VOLUMES = "NDHWC", "DHWIO", "NDHWC"
_TRANSPOSED_VOLUMES = "NDHWC", "DHWOI", "NDHWC"


def _finish(options: Table, y: Any, bias: Any) -> Any:
    return activate(options, y if bias is None else y + bias)


def _fully_connected(options: Table, x: Any, kernel: Any, bias: Any = None) -> Any:
    require(not options["WeightsFormat"], "its weights are shuffled")
    rows = x if options["KeepNumDims"] else jnp.reshape(x, (-1, kernel.shape[1]))
    return _finish(options, jnp.einsum("...i,oi->...o", rows, kernel), bias)


def _batch_matmul(options: Table, a: Any, b: Any) -> Any:
    return jnp.matmul(a.mT if options["AdjX"] else a, b.mT if options["AdjY"] else b)


def _padding(options: Table) -> str:
    return choose("padding", enum_name("Padding", options["Padding"]), ("SAME", "VALID"))


def _by_axis(options: Table, key: str, x: Any) -> list[int]:
    """An option for each spatial axis of `x`. `key` has {} where the axis's letter goes."""
    values = [options.get(key.format(axis), 1) for axis in "DHW"[5 - x.ndim :]]
    require(min(values) > 0, "its strides and dilations must be positive")
    return values


def _convolve(options: Table, x: Any, kernel: Any, layouts: Any, padding: Any, dilations: Sequence[int]) -> Any:
    strides, groups = _by_axis(options, "Stride{}", x), x.shape[-1] // kernel.shape[layouts[1].index("I")]
    spans = [kernel.shape[layouts[1].index(axis)] * n for axis, n in zip(layouts[0][1:-1], dilations, strict=True)]
    check_shape("Its padded input", [*np.add(x.shape[1:-1], spans).tolist(), x.shape[-1]])
    return lax.conv_general_dilated(x, kernel, strides, padding, None, dilations, layouts, groups)


def _convolution(layouts: tuple[str, str, str], options_name: str) -> Builtin:
    def convolve(options: Table, x: Any, kernel: Any, bias: Any = None) -> Any:
        dilations = _by_axis(options, "Dilation{}Factor", x)
        return _finish(options, _convolve(options, x, kernel, layouts, _padding(options), dilations), bias)

    return Builtin(convolve, options_name, ((1, "kernel"), (2, "bias")))


def _dilated_convolution(options: Table, x: Any, kernel: Any, bias: Any, block: Any, paddings: Any, crops: Any) -> Any:
    """A convolution between a SPACE_TO_BATCH_ND and a BATCH_TO_SPACE_ND. A sequence gets an axis of length 1 for it."""
    dilations = static(block, "block")
    padding = np.subtract(static(paddings, "padding"), static(crops, "crops")).tolist()
    if axis := options["AddedAxis"]:
        x = jnp.expand_dims(x, axis)
        dilations.insert(axis - 1, 1)
        padding.insert(axis - 1, [0, 0])
    layouts = {"Conv2DOptions": _IMAGES, "DepthwiseConv2DOptions": _DEPTHWISE}[options.name]
    y = _finish(options, _convolve(options, x, kernel, layouts, padding, dilations), bias)
    return y.squeeze(axis) if axis else y


def _transposed_convolution(layouts: tuple[str, str, str], options_name: str) -> Builtin:
    def convolve(options: Table, shape: Any, kernel: Any, x: Any, bias: Any = None) -> Any:
        strides, dilations = _by_axis(options, "Stride{}", x), _by_axis(options, "Dilation{}Factor", x)
        axes, sizes = [layouts[1].index(axis) for axis in layouts[0][1:-1]], static(shape, "shape")[1:-1]
        spans = [(kernel.shape[axis] - 1) * n + 1 for axis, n in zip(axes, dilations, strict=True)]
        spread = [(size - 1) * stride + 1 for size, stride in zip(x.shape[1:-1], strides, strict=True)]
        check_shape("Its padded input", [*np.add(spread, spans).tolist(), x.shape[-1]])
        # The output loses the edge that a forward convolution of it would add.
        edges = lax.padtype_to_pads(sizes, spans, strides, _padding(options))
        padding = [
            (span - 1 - edge, size + edge - given)
            for span, (edge, _), size, given in zip(spans, edges, sizes, spread, strict=True)
        ]
        y = lax.conv_general_dilated(x, jnp.flip(kernel, axes), [1] * len(axes), padding, strides, dilations, layouts)
        return _finish(options, y, bias)

    return Builtin(convolve, options_name, ((1, "kernel"), (3, "bias")))


def _window(options: Table, x: Any) -> tuple[Any, ...]:
    window = options["FilterHeight"], options["FilterWidth"]
    check_shape("Its padded input", [*np.add(x.shape[1:-1], window).tolist(), x.shape[-1]])
    return window, tuple(_by_axis(options, "Stride{}", x)), _padding(options)


def _average(options: Table, x: Any) -> Any:
    window, strides, padding = _window(options, x)
    return nnx.avg_pool(x, window, strides, padding, count_include_pad=padding == "VALID")


def _local_response_normalization(options: Table, x: Any) -> Any:
    width = 2 * min(options["Radius"], x.shape[-1]) + 1
    sums = lax.reduce_window(jnp.square(x), 0.0, lax.add, (1, 1, 1, width), (1, 1, 1, 1), "SAME")
    return x * (options["Bias"] + options["Alpha"] * sums) ** -options["Beta"]


def _resize(kind: type[Resize], options: Table, x: Any, size: Any) -> Any:
    height, width = static(size, "size")
    require(min(height, width) > 0 and max(height, width, *x.shape[1:3]) <= 2**13, "its sides must be from 1 to 8,192")
    return kind((height, width), options["AlignCorners"], options["HalfPixelCenters"])


def _resize_bilinear(options: Table, x: Any, size: Any) -> Any:
    """A product with a fixed matrix along each axis, as `jax.image.resize` computes it."""
    resize = _resize(ResizeBilinear, options, x, size)
    for before, after, formula in zip(x.shape[1:3], resize.size, ("nhwc,oh->nowc", "nhwc,ow->nhoc"), strict=True):
        if before != after:
            x = jnp.einsum(formula, x, resize.matrix(before, after), precision="highest")
    return x


BUILTINS = {
    "FULLY_CONNECTED": Builtin(_fully_connected, "FullyConnectedOptions", ((1, "kernel"), (2, "bias"))),
    "BATCH_MATMUL": Builtin(_batch_matmul, "BatchMatMulOptions", ((0, "kernel"), (1, "kernel"))),
    "CONV_2D": _convolution(_IMAGES, "Conv2DOptions"),
    "DEPTHWISE_CONV_2D": _convolution(_DEPTHWISE, "DepthwiseConv2DOptions"),
    "CONV_3D": _convolution(_VOLUMES, "Conv3DOptions"),
    "dilated convolution": Builtin(_dilated_convolution, "Conv2DOptions", ((1, "kernel"), (2, "bias"))),
    "TRANSPOSE_CONV": _transposed_convolution(_IMAGES, "TransposeConvOptions"),
    "CONV_3D_TRANSPOSE": _transposed_convolution(_TRANSPOSED_VOLUMES, "Conv3DOptions"),
    "MAX_POOL_2D": Builtin(
        lambda options, x: activate(options, nnx.max_pool(x, *_window(options, x))), "Pool2DOptions"
    ),
    "AVERAGE_POOL_2D": Builtin(lambda options, x: activate(options, _average(options, x)), "Pool2DOptions"),
    "L2_POOL_2D": Builtin(
        lambda options, x: activate(options, jnp.sqrt(_average(options, jnp.square(x)))), "Pool2DOptions"
    ),
    "LOCAL_RESPONSE_NORMALIZATION": Builtin(_local_response_normalization, "LocalResponseNormalizationOptions"),
    "RESIZE_BILINEAR": Builtin(_resize_bilinear, "ResizeBilinearOptions"),
    "RESIZE_NEAREST_NEIGHBOR": Builtin(
        lambda options, x, size: _resize(ResizeNearest, options, x, size).reference(x), "ResizeNearestNeighborOptions"
    ),
}
