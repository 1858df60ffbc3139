"""Each operator as a `.tflite` builtin, and back."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jqsim.formats.tflite_schema import enum_name, enum_value
from jqsim.ops import activations, binary, movement, pooling, weighted
from jqsim.ops.base import ACTIVATIONS, Op, Quant, Shape, require


class Encoded(NamedTuple):
    """A builtin operator. An operand is a tensor's index, or a list to be written as an int32 constant."""

    name: str
    version: int
    operands: Sequence[int | list[Any]]
    options: dict[str, Any] | None = None


# Builtins that differ only in name. The version is the first that takes int8.
_PLAIN: dict[str, tuple[type[Op], int, int]] = {  # name: operator, inputs, version
    "QUANTIZE": (activations.Requantize, 1, 1),
    "RELU": (activations.Relu, 1, 2),
    "RELU6": (activations.Relu6, 1, 2),
    "LOGISTIC": (activations.Logistic, 1, 2),
    "TANH": (activations.Tanh, 1, 2),
    "HARD_SWISH": (activations.HardSwish, 1, 1),
    "PRELU": (binary.Prelu, 2, 1),
    "MAXIMUM": (binary.Maximum, 2, 2),
    "MINIMUM": (binary.Minimum, 2, 2),
}

OPTION_TABLES = {
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "TRANSPOSE_CONV": "TransposeConvOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "ADD": "AddOptions",
    "SUB": "SubOptions",
    "MUL": "MulOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "MEAN": "ReducerOptions",
    "SOFTMAX": "SoftmaxOptions",
    "LEAKY_RELU": "LeakyReluOptions",
    "CONCATENATION": "ConcatenationOptions",
    "STRIDED_SLICE": "StridedSliceOptions",
}


def _fused(op: Op) -> dict[str, Any]:
    return {"FusedActivationFunction": enum_value("ActivationFunctionType", op.activation)}


def _sliding(op: Any) -> dict[str, Any]:
    return {
        **_fused(op),
        "Padding": enum_value("Padding", op.padding),
        "StrideH": op.stride[0],
        "StrideW": op.stride[1],
    }


def encode(op: Op, inputs: Sequence[int], shapes: Sequence[Shape], quants: Sequence[Quant]) -> Encoded:
    """The builtin for `op`, at the version that LiteRT's converter gives it. `quants` ends with the output's."""
    x = shapes[0]
    match op:
        case weighted.Conv():
            options = {**_sliding(op), "DilationHFactor": op.dilation[0], "DilationWFactor": op.dilation[1]}
            if isinstance(op, weighted.DepthwiseConv):
                return Encoded("DEPTHWISE_CONV_2D", 3, inputs, {**options, "DepthMultiplier": shapes[1][3] // x[3]})
            return Encoded("CONV_2D", 3 if x[3] == shapes[1][3] else 6, inputs, options)
        case weighted.TransposedConv():
            operands: list[Any] = [list(op.shape(*shapes)), inputs[1], inputs[0], inputs[2]]
            return Encoded("TRANSPOSE_CONV", 3 if op.activation == "none" else 4, operands, _sliding(op))
        case weighted.FullyConnected():
            options = {**_fused(op), "KeepNumDims": op.keep_dims}
            return Encoded("FULLY_CONNECTED", 5 if op.keep_dims else 4, inputs, options)
        case binary.Sub():
            return Encoded("SUB", 3 if x != shapes[1] and max(map(len, shapes)) > 4 else 2, inputs, _fused(op))
        case binary.Add():
            return Encoded("ADD", 2, inputs, _fused(op))
        case binary.Mul():
            return Encoded(
                "MUL",
                3 if quants[0].scale * quants[1].scale / quants[2].scale >= 1 else 2,
                inputs,
                _fused(op),
            )
        case pooling.Pool():
            options = {**_sliding(op), "FilterHeight": op.window[0], "FilterWidth": op.window[1]}
            return Encoded(f"{op.kind.upper()}_2D", 2, inputs, options)
        case pooling.Mean():
            return Encoded("MEAN", 2, [*inputs, list(op.axes)], {"KeepDims": op.keep_dims})
        case activations.Softmax():
            return Encoded("SOFTMAX", 2, inputs, {"Beta": op.beta})
        case activations.LeakyRelu():
            return Encoded("LEAKY_RELU", 1, inputs, {"Alpha": op.slope})
        case movement.Concatenate():
            return Encoded("CONCATENATION", 2, inputs, {"Axis": op.axis})
        case movement.Reshape():
            return Encoded("RESHAPE", 1, [*inputs, list(op.to)])
        case movement.Transpose():
            return Encoded("TRANSPOSE", {5: 4, 6: 6}.get(len(x), 2), [*inputs, list(op.order)])
        case movement.Pad():
            operands = [inputs[0], list(op.widths), *inputs[1:]]
            return Encoded("PAD" if len(inputs) == 1 else "PADV2", 4 if len(x) > 4 else 2, operands)
        case movement.Slice():
            ends = [r[-1] + (1 if r.step > 0 else -1) for r in op.ranges]
            operands = [*inputs, [r.start for r in op.ranges], ends, [r.step for r in op.ranges]]
            # An end of -1 would count from the back, so "past the first element" goes in the mask.
            mask = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
            options = {"EndMask": mask, "ShrinkAxisMask": sum(1 << axis for axis in op.dropped)}
            return Encoded("STRIDED_SLICE", 4 if len(x) > 4 else 2, operands, options)
    name, version = next((name, version) for name, (kind, _, version) in _PLAIN.items() if kind is type(op))
    return Encoded(name, version, inputs)


@dataclasses.dataclass(frozen=True)
class Found:
    """A builtin as a file has it. An absent operand is -1."""

    inputs: Sequence[int]
    output_shape: Shape
    options: Any
    shape: Callable[[int], Shape]
    data: Callable[[int], np.ndarray]

    def operands(self, *positions: int) -> list[int]:
        return [self.inputs[i] if i < len(self.inputs) else -1 for i in positions]

    def integers(self, position: int) -> list[int]:
        return [int(value) for value in self.data(self.inputs[position]).ravel()]

    def fused(self) -> dict[str, Any]:
        name = enum_name("ActivationFunctionType", self.options.FusedActivationFunction()).lower()
        require(name in ACTIVATIONS, f"the fused activation {name} is not supported")
        return {"activation": name}

    def sliding(self) -> dict[str, Any]:
        padding = enum_name("Padding", self.options.Padding()).lower()
        require(padding in ("same", "valid"), f"{padding} is not a padding")
        return {
            **self.fused(),
            "padding": padding,
            "stride": (self.options.StrideH(), self.options.StrideW()),
        }


Decoded = tuple[Op, Sequence[int]]


def _conv(kind: type[weighted.Conv]) -> Callable[[Found], Decoded]:
    def decode(f: Found) -> Decoded:
        dilation = f.options.DilationHFactor(), f.options.DilationWFactor()
        return kind(dilation=dilation, **f.sliding()), f.operands(0, 1, 2)

    return decode


def _pool(kind: type[pooling.Pool]) -> Callable[[Found], Decoded]:
    return lambda f: (kind((f.options.FilterHeight(), f.options.FilterWidth()), **f.sliding()), f.operands(0))


def _simple(kind: type[Op], count: int) -> Callable[[Found], Decoded]:
    return lambda f: (kind(**(f.fused() if kind.fuses_activation else {})), f.operands(*range(count)))


def _fully_connected(f: Found) -> Decoded:
    require(f.options.WeightsFormat() == 0, "shuffled weights are not supported")
    return weighted.FullyConnected(bool(f.options.KeepNumDims()), **f.fused()), f.operands(0, 1, 2)


def _axis(axis: int, rank: int) -> int:
    return axis + rank if axis < 0 else axis


def _mean(f: Found) -> Decoded:
    axes = {_axis(axis, len(f.shape(f.inputs[0]))) for axis in f.integers(1)}
    return pooling.Mean(tuple(sorted(axes)), bool(f.options.KeepDims())), f.operands(0)


def _concatenate(f: Found) -> Decoded:
    require(f.fused()["activation"] == "none", "a fused activation is not supported here")
    return movement.Concatenate(_axis(f.options.Axis(), len(f.output_shape))), f.inputs


def _pad(f: Found) -> Decoded:
    widths = f.integers(1)
    return movement.Pad(tuple(zip(widths[::2], widths[1::2], strict=True))), [f.inputs[0], *f.inputs[2:3]]


def _strided_slice(f: Found) -> Decoded:
    o, ranges = f.options, []
    require(
        not (o.EllipsisMask() or o.NewAxisMask() or o.Offset()),
        "only begin, end and shrink masks are supported",
    )
    for axis, (size, begin, end, step) in enumerate(
        zip(f.shape(f.inputs[0]), *map(f.integers, (1, 2, 3)), strict=True)
    ):
        first, last = (None if mask >> axis & 1 else at for mask, at in ((o.BeginMask(), begin), (o.EndMask(), end)))
        kept = range(size)[first::step][:1] if o.ShrinkAxisMask() >> axis & 1 else range(size)[first:last:step]
        ranges.append(kept)
    dropped = tuple(axis for axis in range(len(ranges)) if o.ShrinkAxisMask() >> axis & 1)
    return movement.Slice(tuple(ranges), dropped), f.operands(0)


DECODERS: dict[str, Callable[[Found], Decoded]] = {
    **{name: _simple(kind, count) for name, (kind, count, _) in _PLAIN.items()},
    "CONV_2D": _conv(weighted.Conv),
    "DEPTHWISE_CONV_2D": _conv(weighted.DepthwiseConv),
    "TRANSPOSE_CONV": lambda f: (
        weighted.TransposedConv((f.output_shape[1], f.output_shape[2]), **f.sliding()),
        f.operands(2, 1, 3),
    ),
    "FULLY_CONNECTED": _fully_connected,
    "ADD": _simple(binary.Add, 2),
    "SUB": _simple(binary.Sub, 2),
    "MUL": _simple(binary.Mul, 2),
    "AVERAGE_POOL_2D": _pool(pooling.AveragePool),
    "MAX_POOL_2D": _pool(pooling.MaxPool),
    "MEAN": _mean,
    "SOFTMAX": lambda f: (activations.Softmax(f.options.Beta()), f.operands(0)),
    "LEAKY_RELU": lambda f: (activations.LeakyRelu(f.options.Alpha()), f.operands(0)),
    "CONCATENATION": _concatenate,
    "RESHAPE": lambda f: (movement.Reshape(f.output_shape), f.operands(0)),
    "TRANSPOSE": lambda f: (movement.Transpose(tuple(f.integers(1))), f.operands(0)),
    "PAD": _pad,
    "PADV2": _pad,
    "STRIDED_SLICE": _strided_slice,
}
