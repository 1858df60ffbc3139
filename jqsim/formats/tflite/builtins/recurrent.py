"""LSTM and SVDF. In a file they update variable tensors in place; in the graph their new states are outputs."""

import math
from typing import Any

import numpy as np

from jqsim.errors import require
from jqsim.formats.tflite.builtins.record import Builtin, Decoded, Encoded, NodeToWrite, StoredOperator
from jqsim.formats.tflite.schema import enum_name, enum_value
from jqsim.formats.tflite.tables import ABSENT
from jqsim.ir.tensor import Quant, Tensor, same_quant
from jqsim.ops.recurrent import Lstm, Svdf

# A file's LSTM has 24 operands. These are the input, 8 weights, 4 biases, the hidden state and the cell state.
_LSTM_POSITIONS = (*range(9), *range(12, 16), 18, 19)
_LSTM_OPERANDS = 24
# LiteRT wants five intermediate tensors, and quantizes the new hidden state by the last one's scale.
_LSTM_INTERMEDIATES = 5


def _decode_lstm(stored: StoredOperator) -> Decoded:
    options, inputs = stored.options, stored.operands(*_LSTM_POSITIONS)
    others = stored.operands(*(i for i in range(_LSTM_OPERANDS) if i not in _LSTM_POSITIONS))
    basic = ABSENT not in inputs and set(others) == {ABSENT} and not options["DiagonalRecurrentTensors"]
    require(basic, "it has peepholes, a projection, layer normalisation or coupled gates")
    activation = enum_name("ActivationFunctionType", options["FusedActivationFunction"])
    require(activation == "TANH", "its activation is not tanh")
    hidden, cell = inputs[-2:]
    cell_scale = float(stored.file.quant(cell).scale)
    cell_power = round(math.log2(cell_scale)) if 0 < cell_scale < math.inf else 0
    return Lstm(cell_power, options["CellClip"], options["TimeMajor"], _own_hidden_quant(stored, hidden)), inputs


def _own_hidden_quant(stored: StoredOperator, hidden: int) -> tuple[float, int] | None:
    """The scale and zero point of the last intermediate tensor, if they are not those of the hidden state."""
    if len(stored.intermediates) < _LSTM_INTERMEDIATES:
        return None
    index = stored.intermediates[_LSTM_INTERMEDIATES - 1]
    quant = stored.file.quant(index)
    if not stored.file.tensors[index].scaled or same_quant(quant, stored.file.quant(hidden)):
        return None
    require(quant.scale.ndim == 0 and 2.0**-126 <= quant.scale < np.inf, f"its hidden scale is {quant.scale}")
    return float(quant.scale), int(quant.zero_point)


def _encode_lstm(node: NodeToWrite) -> Encoded:
    by_position = dict(zip(_LSTM_POSITIONS, node.inputs, strict=True))
    options: dict[str, Any] = {
        "FusedActivationFunction": enum_value("ActivationFunctionType", "TANH"),
        "CellClip": node.op.cell_clip,
        "TimeMajor": node.op.time_major,
    }
    y, quant = node.results[0], Quant(*node.op.hidden) if node.op.hidden else node.input_quants[-2]
    intermediates = [(Tensor(f"{y.name}:step{i}", (0,), y.dtype), quant) for i in range(_LSTM_INTERMEDIATES)]
    return Encoded([by_position.get(i, ABSENT) for i in range(_LSTM_OPERANDS)], options, intermediates=intermediates)


def _encode_svdf(node: NodeToWrite) -> Encoded:
    # No runtime applies the activation of an integer SVDF, yet LiteRT insists that it is a ReLU.
    relu = enum_value("ActivationFunctionType", "RELU")
    return Encoded(node.inputs, {"Rank": node.op.rank, "FusedActivationFunction": relu})


BUILTINS = (
    Builtin(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        Lstm,
        "UnidirectionalSequenceLSTMOptions",
        {"int16": 4},
        _decode_lstm,
        _encode_lstm,
    ),
    Builtin("SVDF", Svdf, "SVDFOptions", {"int8": 3}, encode=_encode_svdf, operands=5, fields={"Rank": "rank"}),
)
