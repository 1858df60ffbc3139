"""Each operator that `jq.prepare` or a test plan makes, as a `.tflite` builtin."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jqsim.formats.tflite.names import builtin_name
from jqsim.formats.tflite.schema import enum_value
from jqsim.ir.op import Op, Site
from jqsim.ops import activations, binary, matmul, movement, pooling, recurrent, reductions, softmax, weighted


class Encoded(NamedTuple):
    """A builtin operator. An operand is a tensor's index, or a list to be written as an int32 constant."""

    name: str
    version: int
    operands: Sequence[int | list[Any]]
    options: dict[str, Any] | None = None


# The first version that takes int8, for builtins with no options.
_PLAIN_VERSIONS = {
    **dict.fromkeys(("requantize", "hard_swish", "prelu"), 1),
    **dict.fromkeys(("relu", "relu6", "logistic", "tanh", "maximum", "minimum"), 2),
}


# The first version that takes int16, where that is a later one.
_INT16_VERSIONS = {
    **{"CONV_2D": 4, "DEPTHWISE_CONV_2D": 5, "FULLY_CONNECTED": 7, "SUB": 5, "TRANSPOSE": 5, "LEAKY_RELU": 2},
    **dict.fromkeys(("ADD", "AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "SOFTMAX", "CONCATENATION", "PAD", "PADV2"), 3),
    **dict.fromkeys(("BATCH_MATMUL", "RELU", "RELU6", "LOGISTIC", "TANH"), 3),
    **dict.fromkeys(("MUL", "MAXIMUM", "MINIMUM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), 4),
}
_INT4_VERSIONS = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "FULLY_CONNECTED": 10}
_INT32_BIAS_VERSIONS = {"CONV_2D": 8, "FULLY_CONNECTED": 11, "TRANSPOSE_CONV": 5}


def _fused(op: Op) -> dict[str, Any]:
    return {"FusedActivationFunction": enum_value("ActivationFunctionType", op.activation.upper())}


def _sliding(op: Any) -> dict[str, Any]:
    return {
        **_fused(op),
        "Padding": enum_value("Padding", op.padding.upper()),
        "StrideH": op.stride[0],
        "StrideW": op.stride[1],
    }


def encode(op: Op, inputs: Sequence[int], site: Site) -> Encoded:
    """The builtin for `op`, at the version that LiteRT's converter gives it."""
    name, version, operands, options = _as_int8(op, inputs, site)
    types = [tensor.dtype for tensor in site.operands]
    if "int4" in types:
        version = max(version, _INT4_VERSIONS[name])
    if types[0] == "int16":
        version = max(version, _INT16_VERSIONS.get(name, 1))
        if isinstance(op, binary.AddOrSub):
            options = {**(options or {}), "PotScaleInt16": op.may_shift}
        if isinstance(op, weighted.Weighted) and op.declares_int32 and name in _INT32_BIAS_VERSIONS:
            version = _INT32_BIAS_VERSIONS[name]
            options = {**(options or {}), "QuantizedBiasType": enum_value("TensorType", "INT32")}
    return Encoded(name, version, operands, options)


def _as_int8(op: Op, inputs: Sequence[int], site: Site) -> Encoded:
    shapes, quants = [tensor.shape for tensor in site.operands], [*site.inputs, site.output]
    x = shapes[0]
    match op:
        case weighted.Convolution():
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
        case matmul.BatchMatmul():
            return Encoded("BATCH_MATMUL", 2, inputs, {"AdjX": op.transposed[0], "AdjY": op.transposed[1]})
        case recurrent.Lstm():
            operands = [*inputs[:9], -1, -1, -1, *inputs[9:13], -1, -1, *inputs[13:], -1, -1, -1, -1]
            options = {"FusedActivationFunction": enum_value("ActivationFunctionType", "TANH")}
            options |= {"CellClip": op.cell_clip, "TimeMajor": op.time_major}
            return Encoded(builtin_name(op.kind), 1, operands, options)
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
        case reductions.Mean():
            return Encoded("MEAN", 2, [*inputs, list(op.axes)], {"KeepDims": op.keep_dims})
        case softmax.Softmax():
            return Encoded("SOFTMAX", 2, inputs, {"Beta": op.beta})
        case activations.LeakyRelu():
            return Encoded("LEAKY_RELU", 1, inputs, {"Alpha": op.slope})
        case movement.Concatenate():
            return Encoded("CONCATENATION", 2, inputs, {"Axis": op.axis})
        case movement.Reshaping():
            return Encoded("RESHAPE", 1, [*inputs, list(op.to)])
        case movement.Transpose():
            return Encoded("TRANSPOSE", {5: 4, 6: 6}.get(len(x), 2), [*inputs, list(op.order)])
        case movement.Pad():
            operands = [inputs[0], list(op.widths), *inputs[1:]]
            return Encoded("PAD" if len(inputs) == 1 else "PADV2", 4 if len(x) > 4 else 2, operands)
        case movement.Slicing():
            ends = [r[-1] + (1 if r.step > 0 else -1) for r in op.ranges]
            operands = [*inputs, [r.start for r in op.ranges], ends, [r.step for r in op.ranges]]
            # An end of -1 would count from the back, so "past the first element" goes in the mask.
            mask = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
            options = {"EndMask": mask, "ShrinkAxisMask": sum(1 << axis for axis in op.dropped)}
            return Encoded("STRIDED_SLICE", 4 if len(x) > 4 else 2, operands, options)
    return Encoded(builtin_name(op.kind), _PLAIN_VERSIONS[op.kind], inputs)
