"""Encode TOSA operators as a version 1.0.0 flatbuffer. `flatbuffers` is imported only when a file is written."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jqsim.formats.tosa.block import Operator, TosaValue

# These are the operators' numbers in the schema. The union of attribute tables uses the same numbers.
_OPERATORS = {
    **{"ARGMAX": 1, "AVG_POOL2D": 2, "CONV2D": 3, "CONV3D": 4, "DEPTHWISE_CONV2D": 5, "MATMUL": 7, "MAX_POOL2D": 8},
    **{"TRANSPOSE_CONV2D": 10, "CLAMP": 11, "ADD": 15, "ARITHMETIC_RIGHT_SHIFT": 16, "BITWISE_XOR": 19, "INTDIV": 20},
    **{"LOGICAL_LEFT_SHIFT": 22, "MAXIMUM": 26, "MINIMUM": 27, "MUL": 28, "SUB": 30, "TABLE": 31, "CLZ": 35},
    **{"SELECT": 45, "EQUAL": 46, "GREATER": 47, "REDUCE_MAX": 51, "REDUCE_SUM": 54, "CONCAT": 55, "PAD": 56},
    **{"RESHAPE": 57, "REVERSE": 58, "SLICE": 59, "TILE": 60, "TRANSPOSE": 61, "GATHER": 62, "RESIZE": 64, "CAST": 65},
    **{"RESCALE": 66, "CONST": 67, "IDENTITY": 68, "CONST_SHAPE": 75},
}
# TOSA has no unsigned types. An attribute of RESCALE says whether to read an integer as unsigned.
_TYPES = {"bool": 1, "int8": 3, "uint8": 3, "int16": 4, "int32": 5, "int48": 6, "float32": 7}
_ENUMS = {**_TYPES, "NEAREST": 1, "BILINEAR": 2, "SINGLE_ROUND": 1, "DOUBLE_ROUND": 3, "PROPAGATE": 1}
_DEFAULTS = {"nan_mode": "PROPAGATE", "local_bound": False}
_FIELDS = {
    **dict.fromkeys(("ARGMAX", "REDUCE_MAX"), "axis nan_mode"),
    **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D"), "pad stride dilation local_bound acc_type"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "nan_mode"),
    **dict.fromkeys(("REDUCE_SUM", "CONCAT", "REVERSE"), "axis"),
    "AVG_POOL2D": "kernel stride pad acc_type",
    "MAX_POOL2D": "kernel stride pad nan_mode",
    "TRANSPOSE_CONV2D": "out_pad stride local_bound acc_type",
    "CLAMP": "min_val max_val nan_mode",
    "ARITHMETIC_RIGHT_SHIFT": "round",
    "TRANSPOSE": "perms",
    "RESIZE": "mode",
    "RESCALE": "scale32 rounding_mode per_channel input_unsigned output_unsigned",
}


class _Table(tuple[Any, ...]):
    """A flatbuffer table's fields, in the schema's order.

    None is an absent field, and a list is a vector of tables or strings.
    """


def encode(operators: Sequence[Operator], inputs: Sequence[TosaValue], outputs: Sequence[TosaValue]) -> bytes:
    import flatbuffers

    values = [*inputs, *(operator.output for operator in operators)]
    tensors = [
        _Table([x.name, np.array(x.shape, np.int32), _TYPES[x.dtype], _bytes(x)]) for x in values if x.dtype != "shape"
    ]
    shapes = [_Table([x.name, x.shape[0], _bytes(x)]) for x in values if x.dtype == "shape"]
    block = _Table(["main", [*map(_operator, operators)], tensors, _names(inputs), _names(outputs), shapes])
    builder = flatbuffers.Builder(1024)
    builder.Finish(_write(builder, _Table([_Table([1, 0, 0, False]), [_Table(["main", [block]])]])), b"TOSA")
    return bytes(builder.Output())


def _names(values: Sequence[TosaValue]) -> list[str]:
    return [x.name for x in values]


def _operator(operator: Operator) -> _Table:
    number, given = _OPERATORS[operator.name], _DEFAULTS | operator.attributes
    attributes = _Table(_attribute(given[field]) for field in _FIELDS.get(operator.name, "").split())
    return _Table([number, np.uint8(number), attributes, _names(operator.inputs), [operator.output.name]])


def _attribute(value: Any) -> Any:
    if isinstance(value, TosaValue):
        return np.pad(data := _bytes(value), (0, -data.size % 8))
    if isinstance(value, list | tuple):
        return np.array(value, np.int32).ravel()
    return _ENUMS[value] if isinstance(value, str) else value


def _bytes(x: TosaValue) -> Any:
    if x.data is None:
        return None
    dtype = np.dtype("int64" if x.dtype in ("int48", "shape") else x.dtype).newbyteorder("<")
    data = x.data.astype(dtype).ravel().view(np.uint8)
    return data.reshape(-1, 8)[:, :6].ravel() if x.dtype == "int48" else data


def _write(builder: Any, value: Any) -> int:
    if isinstance(value, str):
        return builder.CreateSharedString(value)
    if isinstance(value, np.ndarray):
        builder.Prep(8, value.nbytes)
        return builder.CreateNumpyVector(value)
    nested = {i: _write(builder, x) for i, x in enumerate(value) if isinstance(x, str | np.ndarray | list | _Table)}
    if isinstance(value, list):
        builder.StartVector(4, len(value), 4)
        for offset in reversed(nested.values()):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    builder.StartObject(len(value))
    for slot, field in enumerate(value):
        if slot in nested:
            builder.PrependUOffsetTRelativeSlot(slot, nested[slot], 0)
        elif isinstance(field, bool | np.uint8):
            builder.PrependUint8Slot(slot, int(field), None)
        elif field is not None:
            builder.PrependInt32Slot(slot, int(field), None)
    return builder.EndObject()
