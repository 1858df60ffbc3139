"""Builtins that compute each element by itself, and softmax."""

from jqsim.formats.tflite.builtins.record import (
    INT8_IN_2,
    INT8_IN_2_INT16_IN_3,
    Builtin,
    Decoded,
    Encoded,
    NodeToWrite,
    StoredOperator,
)
from jqsim.ir.tensor import same_quant
from jqsim.ops import activations, binary, conversions, curves, elementary, logic, softmax, sums, unscaled


def _broadcasts_over_4_axes(node: NodeToWrite) -> bool:
    a, b = (tensor.shape for tensor in node.operands)
    return a != b and max(len(a), len(b)) > 4


def _decode_add_or_sub(stored: StoredOperator) -> Decoded:
    # PotScaleInt16 is true by default, but the runtimes take it as false if the file stores no options at all.
    may_shift = stored.tensor(0).dtype == "int16" and stored.stores_options and stored.options["PotScaleInt16"]
    op = binary.Add if stored.name == "ADD" else binary.Sub
    return op(may_shift=may_shift, activation=stored.activation()), stored.operands(0, 1)


def _encode_add(node: NodeToWrite) -> Encoded:
    options = node.activation_options()
    if node.operands[0].dtype == "int16":
        options["PotScaleInt16"] = node.op.may_shift
    return Encoded(node.inputs, options)


def _encode_sub(node: NodeToWrite) -> Encoded:
    return _encode_add(node)._replace(version=3 if _broadcasts_over_4_axes(node) else 1)


def _encode_mul(node: NodeToWrite) -> Encoded:
    a, b = node.input_quants
    scales_up = node.results[0].scaled and a.scale * b.scale / node.output_quant.scale >= 1
    return Encoded(node.inputs, node.activation_options(), 3 if scales_up else 1)


def _encode_div(node: NodeToWrite) -> Encoded:
    return Encoded(node.inputs, node.activation_options(), 2 if _broadcasts_over_4_axes(node) else 1)


def _encode_extreme(node: NodeToWrite) -> Encoded:
    return Encoded(node.inputs, version=3 if _broadcasts_over_4_axes(node) else 1)


def _decode_relu6(stored: StoredOperator) -> Decoded:
    keeps_scale = same_quant(stored.file.quant(stored.inputs[0]), stored.file.quant(stored.outputs[0]))
    return activations.Relu6() if keeps_scale else activations.RescaledRelu6(), stored.operands(0)


def _decode_quantize(stored: StoredOperator) -> Decoded:
    from_float = stored.tensor(0).dtype == "float32"
    return conversions.Quantize() if from_float else conversions.Requantize(), stored.operands(0)


def _encode_quantize(node: NodeToWrite) -> Encoded:
    return Encoded(node.inputs, version=2 if node.results[0].dtype == "int16" else 1)


def _encode_cast(node: NodeToWrite) -> Encoded:
    return Encoded(node.inputs, version=3 if node.results[0].dtype == "int8" else 1)


BUILTINS = (
    Builtin("ADD", binary.Add, "AddOptions", {"int8": 2, "int16": 3, "int64": 4}, _decode_add_or_sub, _encode_add),
    Builtin("SUB", binary.Sub, "SubOptions", {"int8": 2, "int16": 5, "int64": 4}, _decode_add_or_sub, _encode_sub),
    Builtin("MUL", binary.Mul, "MulOptions", {"int8": 2, "int16": 4, "int64": 5}, encode=_encode_mul, operands=2),
    Builtin("DIV", unscaled.Div, "DivOptions", encode=_encode_div, operands=2),
    Builtin("FLOOR_DIV", unscaled.FloorDiv, versions={"float32": 2, "int8": 3, "int16": 3}, operands=2),
    Builtin("SQUARED_DIFFERENCE", binary.SquaredDifference, versions=INT8_IN_2, operands=2),
    Builtin("MAXIMUM", binary.Maximum, versions={"int8": 2, "int16": 4}, encode=_encode_extreme, operands=2),
    Builtin("MINIMUM", binary.Minimum, versions={"int8": 2, "int16": 4}, encode=_encode_extreme, operands=2),
    Builtin("FLOOR_MOD", unscaled.FloorMod, versions={"int8": 2, "int16": 2}, operands=2),
    Builtin("POW", elementary.Pow, operands=2),
    Builtin("ADD_N", sums.AddN, decode=lambda stored: (sums.AddN(), stored.inputs)),
    Builtin("EQUAL", logic.Equal, versions={"int8": 2, "int16": 5}, operands=2),
    Builtin("NOT_EQUAL", logic.NotEqual, versions={"int8": 2, "int16": 4}, operands=2),
    Builtin("LESS", logic.Less, versions=INT8_IN_2_INT16_IN_3, operands=2),
    Builtin("LESS_EQUAL", logic.LessEqual, versions=INT8_IN_2, operands=2),
    Builtin("GREATER", logic.Greater, versions=INT8_IN_2, operands=2),
    Builtin("GREATER_EQUAL", logic.GreaterEqual, versions=INT8_IN_2_INT16_IN_3, operands=2),
    Builtin("LOGICAL_AND", logic.LogicalAnd, operands=2),
    Builtin("LOGICAL_OR", logic.LogicalOr, operands=2),
    Builtin("LOGICAL_NOT", logic.LogicalNot),
    Builtin("ABS", elementary.Abs, versions={"int8": 2, "int16": 3, "int32": 5}),
    Builtin("NEG", elementary.Neg),
    Builtin("SIGN", elementary.Sign, versions={"int32": 2}),
    Builtin("SQUARE", elementary.Square),
    Builtin("ZEROS_LIKE", elementary.ZerosLike),
    Builtin("FLOOR", elementary.Floor),
    Builtin("CEIL", elementary.Ceil),
    Builtin("ROUND", elementary.Round),
    Builtin("SIN", elementary.Sin),
    Builtin("COS", elementary.Cos),
    Builtin("EXP", elementary.Exp, versions={"int8": 2, "int16": 2}),
    Builtin("LOG", elementary.Log, versions={"int8": 2, "int16": 2}),
    Builtin("GELU", elementary.Gelu, "GeluOptions", {"int8": 2, "uint8": 2}, fields={"Approximate": "approximate"}),
    Builtin("RELU_0_TO_1", activations.Relu0To1),
    Builtin("RELU_N1_TO_1", activations.ReluN1To1),
    Builtin("PRELU", binary.Prelu, operands=2),
    Builtin("RELU", activations.Relu, versions={"int8": 2, "uint8": 2, "int16": 3}),
    Builtin("RELU6", (activations.Relu6, activations.RescaledRelu6), "", INT8_IN_2_INT16_IN_3, _decode_relu6),
    Builtin("LEAKY_RELU", activations.LeakyRelu, "LeakyReluOptions", {"int16": 2}, fields={"Alpha": "slope"}),
    Builtin("ELU", curves.Elu),
    Builtin("HARD_SWISH", curves.HardSwish),
    Builtin("LOGISTIC", curves.Logistic, versions=INT8_IN_2_INT16_IN_3),
    Builtin("TANH", curves.Tanh, versions=INT8_IN_2_INT16_IN_3),
    Builtin("RSQRT", curves.Rsqrt, versions=INT8_IN_2_INT16_IN_3),
    Builtin("SQRT", unscaled.Sqrt, versions={"int8": 2, "int16": 2}),
    Builtin("SOFTMAX", softmax.Softmax, "SoftmaxOptions", INT8_IN_2_INT16_IN_3, fields={"Beta": "beta"}),
    Builtin("LOG_SOFTMAX", softmax.LogSoftmax, versions=INT8_IN_2),
    Builtin("QUANTIZE", (conversions.Quantize, conversions.Requantize), "", {}, _decode_quantize, _encode_quantize),
    Builtin("DEQUANTIZE", conversions.Dequantize, versions=INT8_IN_2_INT16_IN_3),
    Builtin("CAST", unscaled.Cast, versions={"int8": 3}, encode=_encode_cast),
)
