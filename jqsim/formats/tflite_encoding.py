"""Each operator that `jq.prepare` makes, as a `.tflite` builtin."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jqsim.formats.flatbuffer import enum_value
from jqsim.formats.tflite_names import builtin_name
from jqsim.ops import activations, binary, movement, pooling, reductions, softmax, weighted
from jqsim.ops.base import Op, Quant, Shape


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


def _fused(op: Op) -> dict[str, Any]:
    return {"FusedActivationFunction": enum_value("ActivationFunctionType", op.activation.upper())}


def _sliding(op: Any) -> dict[str, Any]:
    return {
        **_fused(op),
        "Padding": enum_value("Padding", op.padding.upper()),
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
        case reductions.Mean():
            return Encoded("MEAN", 2, [*inputs, list(op.axes)], {"KeepDims": op.keep_dims})
        case softmax.Softmax():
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
    return Encoded(builtin_name(op.kind), _PLAIN_VERSIONS[op.kind], inputs)
