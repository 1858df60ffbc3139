"""Convolutions and matrix products in TOSA."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jqsim.errors import require
from jqsim.formats.tosa.block import Block, TosaValue, constant
from jqsim.formats.tosa.layer import TosaLayer, Translator
from jqsim.ir.tensor import Shape
from jqsim.ops.conv_3d import Conv3d
from jqsim.ops.weighted import Conv, DepthwiseConv, FullyConnected, TransposedConv
from jqsim.ops.windows import Pair


def whole_windows(
    block: Block, x: TosaValue, extents: Sequence[int], stride: Shape, pads: Sequence[Pair], y: Shape
) -> tuple[TosaValue, list[Pair]]:
    """Trim the padding and then the input, because in TOSA the last window must end where the padded input ends."""
    spans, trimmed = {}, []
    for axis, (extent, step, (before, _)) in enumerate(zip(extents, stride, pads, strict=True), 1):
        end = (y[axis] - 1) * step + extent - before
        require(end > 0, "its windows read nothing but padding")
        spans[axis] = range(min(end, x.shape[axis]))
        trimmed.append((before, max(end - x.shape[axis], 0)))
    return block.crop(x, spans), trimmed


def _accumulator(x: TosaValue) -> str:
    return "int48" if x.dtype == "int16" else "int32"


def _convolve(
    layer: TosaLayer, name: str, x: TosaValue, w: TosaValue, channels: range, shape: Shape, **attributes: Any
) -> TosaValue:
    """Convolve and rescale, giving the codes of the output channels in `channels`."""
    bias, dtype = np.asarray(layer.codes[2].data)[channels], _accumulator(x)
    require(-(2**47) <= bias.min() <= bias.max() < 2**47, "its bias does not fit 48 bits")
    zero_points = [constant([quant.zero_point], v.dtype) for quant, v in zip(layer.inputs, (x, w), strict=False)]
    inputs = [x, w, constant(bias, dtype), *zero_points]
    total = layer.block.add(name, inputs, (*shape[:-1], len(channels)), dtype, acc_type=dtype, **attributes)
    (scale,) = layer.multipliers
    multiplier, shift = (part[channels] if np.ndim(part) else part for part in scale.programmed)
    return layer.block.rescale(
        total, multiplier, shift, scale.rule, layer.result.dtype, zero_out=layer.output.zero_point
    )


def _conv(layer: TosaLayer) -> TosaValue:
    (x, w, _), op, block, y = layer.codes, layer.op, layer.block, layer.result.shape
    extents = [(taps - 1) * gap + 1 for taps, gap in zip(w.shape[1:-1], op.dilation, strict=True)]
    pads = op.pads if isinstance(op, Conv3d) else op.window(x.shape, w.shape).pads
    x, pads = whole_windows(block, x, extents, op.stride, pads, y)
    sliding = {"pad": pads, "stride": op.stride, "dilation": op.dilation}
    if isinstance(op, DepthwiseConv):
        w = block.reshape(w, (*w.shape[1:3], x.shape[3], -1))
        return _convolve(layer, "DEPTHWISE_CONV2D", x, w, range(y[3]), y, **sliding)
    last, depth, groups = len(y) - 1, w.shape[-1], x.shape[-1] // w.shape[-1]
    parts = []
    for group in range(groups):  # TOSA has no grouped convolution.
        channels = range(y[-1] // groups * group, y[-1] // groups * (group + 1))
        operands = block.crop(x, {last: range(depth * group, depth * (group + 1))}), block.crop(w, {0: channels})
        parts.append(_convolve(layer, f"CONV{last - 1}D", *operands, channels, y, **sliding))
    return block.concatenate(parts, last)


def _transposed_conv(layer: TosaLayer) -> TosaValue:
    (x, w, _), y = layer.codes, layer.result.shape
    window = layer.op.window(x.shape, w.shape)
    # TOSA's padding can crop less than one kernel's length from each end. A SLICE removes the rest.
    pads = [(a - taps + 1, max(b, 0) - taps + 1) for (a, b), taps in zip(window.pads, w.shape[1:3], strict=True)]
    shape = (y[0], *(size - min(b, 0) for size, (_, b) in zip(y[1:3], window.pads, strict=True)), y[3])
    full = _convolve(layer, "TRANSPOSE_CONV2D", x, w, range(y[3]), shape, out_pad=pads, stride=layer.op.stride)
    return layer.block.crop(full, {1: range(y[1]), 2: range(y[2])})


def _multiply(layer: TosaLayer, a: TosaValue, b: TosaValue) -> TosaValue:
    """Multiply [batch, m, k] by [batch, k, n]."""
    zero_points = [constant([quant.zero_point], a.dtype) for quant in layer.inputs[:2]]
    inputs = [a, layer.block.cast(b, a.dtype), *zero_points]
    return layer.block.add("MATMUL", inputs, (*a.shape[:2], b.shape[2]), _accumulator(a))


def _fully_connected(layer: TosaLayer) -> TosaValue:
    (x, w, bias), block = layer.codes, layer.block
    channels, depth = w.shape
    if w.data is None:
        rows, columns = block.reshape(x, (1, -1, depth)), block.with_rank(block.transpose(w, (1, 0)), 3)
        return layer.to_output(block.each("ADD", _multiply(layer, rows, columns), bias))
    x, w = block.reshape(x, (1, -1, 1, depth)), block.reshape(w, (channels, 1, 1, depth))
    return _convolve(layer, "CONV2D", x, w, range(channels), x.shape, pad=[0] * 4, stride=(1, 1), dilation=(1, 1))


def _batch_matmul(layer: TosaLayer) -> TosaValue:
    block, batch, operands = layer.block, layer.result.shape[:-2], []
    for x, swap in zip(layer.codes, layer.op.transposed, strict=True):
        x = block.reshape(block.broadcast(x, batch + x.shape[-2:]), (math.prod(batch), *x.shape[-2:]))
        operands.append(block.transpose(x, (0, 2, 1)) if swap else x)
    return layer.to_output(_multiply(layer, *operands))


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys((Conv.kind, DepthwiseConv.kind, Conv3d.kind), _conv),
    TransposedConv.kind: _transposed_conv,
    FullyConnected.kind: _fully_connected,
    "batch_matmul": _batch_matmul,
}
