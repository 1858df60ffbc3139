"""Convolutions, fully connected and matrix products."""

from typing import Any

import numpy as np

from jqsim.errors import require
from jqsim.formats.tflite.builtins.record import (
    INT8_IN_2_INT16_IN_3,
    Builtin,
    Decoded,
    Encoded,
    NodeToWrite,
    StoredOperator,
    constant,
)
from jqsim.formats.tflite.schema import enum_name, enum_value
from jqsim.formats.tflite.tables import ABSENT
from jqsim.ir.op import Op
from jqsim.ir.tensor import Tensor
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.weighted import Conv, DepthwiseConv, FullyConnected, TransposedConv


def gains_a_bias(op: Op, result: Tensor) -> bool:
    """Whether saving gives a layer that had no bias one of zeros.

    With no bias, LiteRT's default kernels sum a 16x8 fully connected layer in 32 bits, which can overflow.
    """
    return isinstance(op, FullyConnected) and not (op.biased or op.declares_int64) and result.dtype == "int16"


def _bias_fields(stored: StoredOperator, x: int = 0, bias: int = 2) -> dict[str, Any]:
    """Whether the operator has a bias, and whether it declares that a 16-bit input's bias is int32."""
    declared = enum_name("TensorType", stored.options.get("QuantizedBiasType", 0))
    return {
        "biased": stored.operands(bias) != [ABSENT],
        "declares_int32": declared == "INT32" and stored.tensor(x).dtype == "int16",
    }


def _declaring_bias_type(node: NodeToWrite, encoded: Encoded, version: int) -> Encoded:
    """Add the option that declares an int32 bias, if the operator has it. `version` is the first with that option."""
    if not (node.op.declares_int32 and node.operands[0].dtype == "int16"):
        return encoded
    options = {**encoded.options, "QuantizedBiasType": enum_value("TensorType", "INT32")}
    return encoded._replace(options=options, version=version)


def _has_int4_weights(node: NodeToWrite) -> bool:
    return node.operands[1].dtype == "int4"


def _decode_conv(stored: StoredOperator) -> Decoded:
    op = Conv if stored.name == "CONV_2D" else DepthwiseConv
    dilation = stored.options["DilationHFactor"], stored.options["DilationWFactor"]
    return op(dilation=dilation, **stored.window_fields(), **_bias_fields(stored)), stored.operands(0, 1, 2)


def _conv_options(node: NodeToWrite) -> dict[str, Any]:
    return {**node.window_options(), "DilationHFactor": node.op.dilation[0], "DilationWFactor": node.op.dilation[1]}


def _encode_conv(node: NodeToWrite) -> Encoded:
    x, weights, bias = node.inputs
    grouped = node.input_shape[3] != node.operands[1].shape[3]
    version = 7 if _has_int4_weights(node) else 6 if grouped else 1
    encoded = Encoded([x, weights, bias if node.op.biased else ABSENT], _conv_options(node), version)
    return _declaring_bias_type(node, encoded, 8)


def _encode_depthwise_conv(node: NodeToWrite) -> Encoded:
    options = {**_conv_options(node), "DepthMultiplier": node.operands[1].shape[3] // node.input_shape[3]}
    version = 7 if _has_int4_weights(node) else 2 if node.op.dilation != (1, 1) else 1
    return Encoded(node.inputs if node.op.biased else node.inputs[:2], options, version)


def _decode_transposed_conv(stored: StoredOperator) -> Decoded:
    """The file's operands are the output's shape, the weights, the input and the bias."""
    require(len(stored.output_shape) == 4, "its output needs 4 axes")
    _, height, width, _ = stored.output_shape
    computed_size = stored.file.values(stored.inputs[0]) is None
    fields = {**stored.window_fields(), **_bias_fields(stored, x=2, bias=3)}
    return TransposedConv((height, width), computed_size=computed_size, **fields), stored.operands(2, 1, 3)


def _encode_transposed_conv(node: NodeToWrite) -> Encoded:
    x, weights, bias = node.inputs
    operands = [constant(node.results[0].shape), weights, x]
    if node.op.biased:
        operands.append(bias)
    version = 4 if node.op.activation != "none" else 3 if node.op.biased else 1
    return _declaring_bias_type(node, Encoded(operands, node.window_options(), version), 5)  # type: ignore[arg-type]


def _decode_fully_connected(stored: StoredOperator) -> Decoded:
    require(stored.options["WeightsFormat"] == 0, "its weights are shuffled")
    general = False
    if stored.tensor(0).dtype == stored.tensor(1).dtype == "int8":
        quant = stored.file.quant(stored.inputs[1])
        general = np.ndim(quant.scale) == 0 and bool(quant.zero_point or stored.file.values(stored.inputs[1]) is None)
    fields = _bias_fields(stored)
    if stored.tensor(0).dtype == "int16" and not fields["biased"]:
        fields["declares_int64"] = enum_name("TensorType", stored.options["QuantizedBiasType"]) == "INT64"
    op = FullyConnected(stored.options["KeepNumDims"], general, activation=stored.activation(), **fields)
    return op, stored.operands(0, 1, 2)


def _encode_fully_connected(node: NodeToWrite) -> Encoded:
    x, weights, bias = node.inputs
    if not node.op.biased and not gains_a_bias(node.op, node.results[0]):
        bias = ABSENT
    options = {**node.activation_options(), "KeepNumDims": node.op.keep_dims}
    version = 10 if _has_int4_weights(node) else 5 if node.op.keep_dims else 1
    if node.op.declares_int64:
        options["QuantizedBiasType"], version = enum_value("TensorType", "INT64"), 11
    encoded = _declaring_bias_type(node, Encoded([x, weights, bias], options, version), 11)
    return encoded._replace(version=13) if _has_int4_weights(node) and node.operands[0].dtype == "int16" else encoded


def _decode_batch_matmul(stored: StoredOperator) -> Decoded:
    return BatchMatmul((stored.options["AdjX"], stored.options["AdjY"])), stored.operands(0, 1)


def _encode_batch_matmul(node: NodeToWrite) -> Encoded:
    return Encoded(node.inputs, {"AdjX": node.op.transposed[0], "AdjY": node.op.transposed[1]})


BUILTINS = (
    Builtin("CONV_2D", Conv, "Conv2DOptions", {"int8": 3, "int16": 4}, _decode_conv, _encode_conv),
    Builtin(
        "DEPTHWISE_CONV_2D",
        DepthwiseConv,
        "DepthwiseConv2DOptions",
        {"int8": 3, "int16": 5},
        _decode_conv,
        _encode_depthwise_conv,
    ),
    Builtin(
        "TRANSPOSE_CONV",
        TransposedConv,
        "TransposeConvOptions",
        {"int8": 2, "int16": 2},
        _decode_transposed_conv,
        _encode_transposed_conv,
        shape_operand=0,
        output_shape=lambda stored: stored.integers(0),
    ),
    Builtin(
        "FULLY_CONNECTED",
        FullyConnected,
        "FullyConnectedOptions",
        {"int8": 4, "int16": 7},
        _decode_fully_connected,
        _encode_fully_connected,
    ),
    Builtin(
        "BATCH_MATMUL",
        BatchMatmul,
        "BatchMatMulOptions",
        INT8_IN_2_INT16_IN_3,
        _decode_batch_matmul,
        _encode_batch_matmul,
    ),
)
