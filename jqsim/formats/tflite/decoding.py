"""Each `.tflite` builtin as jqsim's operators."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jqsim.errors import require
from jqsim.formats.tflite.flatbuffer import Table, defaults
from jqsim.formats.tflite.names import builtin_name, options_name
from jqsim.formats.tflite.schema import enum_name
from jqsim.formats.tflite.tables import integers
from jqsim.ir.op import ACTIVATIONS, Op
from jqsim.ir.tensor import Quant, Shape, Tensor, same_quant
from jqsim.ops import (
    activations,
    binary,
    conversions,
    curves,
    indexing,
    matmul,
    movement,
    pooling,
    recurrent,
    reductions,
    resize,
    softmax,
    unscaled,
    weighted,
)


@dataclasses.dataclass(frozen=True)
class Found:
    """A builtin as a file has it. An absent operand is -1."""

    name: str
    operator: Table
    tensors: Sequence[Tensor]
    quant: Callable[[int], Quant]
    values: Callable[[int], np.ndarray | None]

    @functools.cached_property
    def inputs(self) -> list[int]:
        return integers(self.operator["Inputs"])

    @functools.cached_property
    def outputs(self) -> list[int]:
        return integers(self.operator["Outputs"])

    @functools.cached_property
    def options(self) -> Table:
        stored, name = self.operator["BuiltinOptions"], options_name(self.name)
        return stored if stored is not None and stored.name == name else defaults(name)

    @property
    def result(self) -> Shape:
        return self.tensors[self.outputs[0]].shape

    def operands(self, *positions: int) -> list[int]:
        return [self.inputs[i] if i < len(self.inputs) else -1 for i in positions]

    def tensor(self, position: int) -> Tensor:
        require(self.operands(position) != [-1], "it lacks an operand")
        return self.tensors[self.inputs[position]]

    def integers(self, position: int) -> list[int]:
        tensor, values = self.tensor(position), self.values(self.inputs[position])
        require(values is not None and values.dtype.kind == "i", f"{tensor.name!r} must be a constant of integers")
        return integers(values)

    def axis(self, axis: int, position: int = 0) -> int:
        rank = len(self.tensor(position).shape)
        require(-rank <= axis < rank, f"its axis {axis} is out of range")
        return axis % rank

    def fused(self) -> dict[str, Any]:
        name = enum_name("ActivationFunctionType", self.options["FusedActivationFunction"]).lower()
        require(name in ACTIVATIONS, f"it has the fused activation {name}")
        return {"activation": name}

    def bias_type(self, x: int = 0) -> dict[str, Any]:
        declared = enum_name("TensorType", self.options.get("QuantizedBiasType", 0))
        return {"declares_int32": declared == "INT32" and self.tensor(x).dtype == "int16"}

    def sliding(self) -> dict[str, Any]:
        padding = enum_name("Padding", self.options["Padding"]).lower()
        require(padding in ("same", "valid"), f"{padding} is not a padding")
        return {**self.fused(), "padding": padding, "stride": (self.options["StrideH"], self.options["StrideW"])}


Decoded = tuple[Op, Sequence[int]]
Decoder = Callable[[Found], Decoded]

# Which operand gives the output's shape. Where it is not a constant, the declared shape is checked against it.
SHAPE_OPERANDS = {"RESHAPE": 1, "TRANSPOSE_CONV": 0, "BROADCAST_TO": 1}


def _simple(kind: type[Op], count: int) -> Decoder:
    return lambda f: (kind(**(f.fused() if kind.fuses_activation else {})), f.operands(*range(count)))


def _conv(kind: type[weighted.Convolution]) -> Decoder:
    def decode(f: Found) -> Decoded:
        dilation = f.options["DilationHFactor"], f.options["DilationWFactor"]
        return kind(dilation=dilation, **f.sliding(), **f.bias_type()), f.operands(0, 1, 2)

    return decode


def _transposed_conv(f: Found) -> Decoded:
    require(len(f.result) == 4, "its output needs 4 axes")
    options = {"computed_size": f.values(f.inputs[0]) is None, **f.sliding(), **f.bias_type(2)}
    return weighted.TransposedConv((f.result[1], f.result[2]), **options), f.operands(2, 1, 3)


def _fully_connected(f: Found) -> Decoded:
    require(f.options["WeightsFormat"] == 0, "its weights are shuffled")
    int8, index = f.tensor(0).dtype == f.tensor(1).dtype == "int8", f.inputs[1]
    general = int8 and not np.ndim(f.quant(index).scale) and bool(f.quant(index).zero_point or f.values(index) is None)
    return weighted.FullyConnected(bool(f.options["KeepNumDims"]), general, **f.fused(), **f.bias_type()), f.operands(
        0, 1, 2
    )


def _add(kind: type[binary.AddOrSub]) -> Decoder:
    def decode(f: Found) -> Decoded:
        may_shift = f.tensor(0).dtype == "int16" and f.options is f.operator["BuiltinOptions"]
        return kind(may_shift=may_shift and bool(f.options["PotScaleInt16"]), **f.fused()), f.operands(0, 1)

    return decode


def _pool(kind: type[pooling.Pool]) -> Decoder:
    return lambda f: (kind((f.options["FilterHeight"], f.options["FilterWidth"]), **f.sliding()), f.operands(0))


def _reduction(kind: type[reductions.Reduction]) -> Decoder:
    return lambda f: (kind(tuple(sorted({*map(f.axis, f.integers(1))})), bool(f.options["KeepDims"])), f.operands(0))


def _reshape(kind: type[movement.Reshaping | movement.BroadcastTo]) -> Decoder:
    return lambda f: (kind(f.result), f.operands(0))


def _resize(kind: type[resize.Resize]) -> Decoder:
    def decode(f: Found) -> Decoded:
        height, width = f.integers(1)
        return kind((height, width), bool(f.options["AlignCorners"]), bool(f.options["HalfPixelCenters"])), f.operands(
            0
        )

    return decode


def _quantize(f: Found) -> Decoded:
    return conversions.Quantize() if f.tensor(0).dtype == "float32" else conversions.Requantize(), f.operands(0)


def _relu6(f: Found) -> Decoded:
    same = same_quant(f.quant(f.inputs[0]), f.quant(f.outputs[0]))
    return activations.Relu6() if same else activations.RescaledRelu6(), f.operands(0)


def _concatenate(f: Found) -> Decoded:
    require(f.fused()["activation"] == "none", "it has a fused activation")
    return movement.Concatenate(f.axis(f.options["Axis"])), f.inputs


def _pad(f: Found) -> Decoded:
    widths = f.integers(1)
    fill = [index for index in f.inputs[2:3] if index >= 0]
    return movement.Pad(tuple(zip(widths[::2], widths[1::2], strict=True))), [f.inputs[0], *fill]


def _strided_slice(f: Found) -> Decoded:
    o, shape, ranges = f.options, f.tensor(0).shape, []
    require(not (o["EllipsisMask"] or o["NewAxisMask"]), "it has an ellipsis or a new axis")
    given = [*zip(*map(f.integers, (1, 2, 3)), strict=True)]
    for axis, (size, (begin, end, step)) in enumerate(zip(shape, given, strict=False)):
        require(step, "it has a step of 0")
        first = None if o["BeginMask"] >> axis & 1 else begin
        last = None if o["EndMask"] >> axis & 1 else end + range(size)[first::step].start * bool(o["Offset"])
        ranges.append(range(size)[first::step][:1] if o["ShrinkAxisMask"] >> axis & 1 else range(size)[first:last:step])
    dropped = tuple(axis for axis in range(len(ranges)) if o["ShrinkAxisMask"] >> axis & 1)
    return movement.Slice((*ranges, *map(range, shape[len(ranges) :])), dropped), f.operands(0)


def _slice(f: Found) -> Decoded:
    axes = zip(f.tensor(0).shape, f.integers(1), f.integers(2), strict=True)
    return movement.Crop(tuple(range(at, n if size == -1 else at + size) for n, at, size in axes)), f.operands(0)


def _split(f: Found) -> Decoded:
    shape, axis, count = f.tensor(1).shape, f.axis(f.integers(0)[0], 1), len(f.outputs)
    return movement.Split(axis, (shape[axis] // count,) * count), f.operands(1)


def _split_v(f: Found) -> Decoded:
    shape, axis, sizes = f.tensor(0).shape, f.axis(f.integers(2)[0]), f.integers(1)
    sizes = [shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return movement.SplitV(axis, tuple(sizes)), f.operands(0)


def _unpack(f: Found) -> Decoded:
    axis = f.axis(f.options["Axis"])
    return movement.Unpack(axis), f.operands(0)


def _gather(f: Found) -> Decoded:
    batch = f.options["BatchDims"]
    return indexing.Gather(f.axis(f.options["Axis"]), f.axis(batch, 1) if batch < 0 else batch), f.operands(0, 1)


def _one_hot(f: Found) -> Decoded:
    axis = f.options["Axis"]
    return indexing.OneHot(f.integers(1)[0], len(f.result) - 1 if axis == -1 else axis), f.operands(0, 2, 3)


def _lstm(f: Found) -> Decoded:
    o, operands = f.options, f.operands(*range(9), *range(12, 16), 18, 19)
    extras = f.operands(9, 10, 11, 16, 17, 20, 21, 22, 23)
    plain = min(operands) >= 0 and max(extras) < 0 and not o["DiagonalRecurrentTensors"]
    require(plain, "it has peepholes, a projection, layer normalisation or coupled gates")
    require(enum_name("ActivationFunctionType", o["FusedActivationFunction"]) == "TANH", "its activation is not tanh")
    scale, hidden = float(f.quant(operands[-1]).scale), None
    for index in integers(f.operator["Intermediates"])[4:5]:
        quant = f.quant(index)
        if f.tensors[index].scaled and not same_quant(quant, f.quant(operands[-2])):
            require(quant.scale.ndim == 0 and 2.0**-126 <= quant.scale < np.inf, f"its hidden scale is {quant.scale}")
            hidden = float(quant.scale), int(quant.zero_point)
    power = round(np.log2(scale)) if 0 < scale < np.inf else 0
    return recurrent.Lstm(power, o["CellClip"], bool(o["TimeMajor"]), hidden), operands


_SIMPLE: dict[int, list[type[Op]]] = {
    1: [
        *(activations.Relu, curves.HardSwish, curves.Logistic, curves.Tanh, curves.Rsqrt),
        *(conversions.Dequantize, unscaled.Sqrt, unscaled.Cast, unscaled.ShapeOf),
    ],
    2: [
        *(binary.Mul, binary.SquaredDifference, binary.Prelu, binary.Maximum, binary.Minimum),
        *(unscaled.Div, unscaled.FloorDiv, indexing.GatherNd),
    ],
    3: [indexing.Select, indexing.SelectV2],
}

DECODERS: dict[str, Decoder] = {
    **{builtin_name(kind.kind): _simple(kind, count) for count, kinds in _SIMPLE.items() for kind in kinds},
    "CONV_2D": _conv(weighted.Conv),
    "DEPTHWISE_CONV_2D": _conv(weighted.DepthwiseConv),
    "TRANSPOSE_CONV": _transposed_conv,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": lambda f: (matmul.BatchMatmul((f.options["AdjX"], f.options["AdjY"])), f.operands(0, 1)),
    "ADD": _add(binary.Add),
    "SUB": _add(binary.Sub),
    "AVERAGE_POOL_2D": _pool(pooling.AveragePool),
    "MAX_POOL_2D": _pool(pooling.MaxPool),
    "MEAN": _reduction(reductions.Mean),
    "SUM": _reduction(reductions.Sum),
    "REDUCE_MAX": _reduction(reductions.ReduceMax),
    "ARG_MAX": lambda f: (reductions.ArgMax((f.axis(f.integers(1)[0]),)), f.operands(0)),
    "SOFTMAX": lambda f: (softmax.Softmax(f.options["Beta"]), f.operands(0)),
    "LEAKY_RELU": lambda f: (activations.LeakyRelu(f.options["Alpha"]), f.operands(0)),
    "RELU6": _relu6,
    "QUANTIZE": _quantize,
    "RESIZE_BILINEAR": _resize(resize.ResizeBilinear),
    "RESIZE_NEAREST_NEIGHBOR": _resize(resize.ResizeNearest),
    "CONCATENATION": _concatenate,
    "PACK": lambda f: (movement.Pack(f.options["Axis"] + len(f.result) * (f.options["Axis"] < 0)), f.inputs),
    "RESHAPE": _reshape(movement.Reshape),
    "SQUEEZE": _reshape(movement.Squeeze),
    "EXPAND_DIMS": _reshape(movement.ExpandDims),
    "BROADCAST_TO": _reshape(movement.BroadcastTo),
    "TRANSPOSE": lambda f: (movement.Transpose(tuple(map(f.axis, f.integers(1)))), f.operands(0)),
    "PAD": _pad,
    "PADV2": _pad,
    "STRIDED_SLICE": _strided_slice,
    "SLICE": _slice,
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "UNPACK": _unpack,
    "GATHER": _gather,
    "ONE_HOT": _one_hot,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "SVDF": lambda f: (recurrent.Svdf(f.options["Rank"]), f.operands(*range(5))),
}
