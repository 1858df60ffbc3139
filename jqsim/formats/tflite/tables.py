"""Tensors, buffers and jqsim's own metadata in the tables of a `.tflite`."""

import json
from typing import Any

import numpy as np

from jqsim import targets
from jqsim.errors import Error, require
from jqsim.formats.tflite.flatbuffer import Table
from jqsim.formats.tflite.schema import enum_value
from jqsim.ir.tensor import Quant, Tensor

METADATA_NAME = b"jqsim"  # An entry of JSON, with "format_version" and "target".
METADATA_VERSION = 1


def item(table: Table, field: str, index: int) -> Any:
    if not 0 <= index < len(table[field] or ()):
        raise Error(f"The file refers to entry {index} of its {field}, which does not exist. Export it again.")
    return table[field][index]


def integers(vector: np.ndarray | None) -> list[int]:
    if vector is not None and vector.size > 2**16:
        raise Error("The file is damaged: a list of indices in it has over 65,536 entries. Export it again.")
    return [] if vector is None else vector.ravel().tolist()


def int32s(values: Any) -> np.ndarray:
    return np.array(values, np.int32).ravel()


def buffer_data(buffer: Table, file: bytes) -> np.ndarray:
    if buffer.get("Offset", 0) > 1:  # The data follows the flatbuffer.
        return np.frombuffer(file, np.uint8)[buffer["Offset"] : buffer["Offset"] + buffer["Size"]]
    return np.zeros(0, np.uint8) if buffer.get("Data") is None else buffer["Data"]


def decode_values(data: np.ndarray, tensor: Tensor) -> np.ndarray:
    known = tensor.dtype in ("bool", "int4", "int8", "uint8", "int16", "int32", "int64", "float32")
    require(known, f"{tensor.name!r} has the type {tensor.dtype}")
    require(data.size >= tensor.bytes, f"{tensor.name!r} has {data.size} bytes of data, too few for its shape")
    data = data[: tensor.bytes]
    if tensor.dtype == "int4":  # Two to a byte, the low one first.
        return (np.stack([data << 4, data], -1).view(np.int8) >> 4).ravel()[: tensor.size].reshape(tensor.shape)
    values = data != 0 if tensor.dtype == "bool" else data.view(np.dtype(tensor.dtype).newbyteorder("<"))
    return values.astype(tensor.dtype).reshape(tensor.shape)


def encode_values(values: Any, dtype: str) -> np.ndarray:
    if dtype == "int4":
        nibbles = np.asarray(values, np.int8).ravel().view(np.uint8) & 15
        return nibbles[::2] | np.pad(nibbles[1::2], (0, nibbles.size % 2)) << 4
    return np.asarray(values).astype(np.dtype(dtype).newbyteorder("<")).ravel().view(np.uint8)


def add_buffer(root: Table, data: np.ndarray) -> int:
    root["Buffers"].append(Table("Buffer", Data=data))
    return len(root["Buffers"]) - 1


def add_tensor(root: Table, tensor: Tensor, quant: Quant | None, values: Any = None, axis: int = 0) -> int:
    """Append a tensor to the main subgraph. `axis` is the one along which it has several scales."""
    quantization = None
    if quant is not None:
        quantization = Table(
            "QuantizationParameters",
            Scale=np.array(quant.scale, np.float32).ravel(),
            ZeroPoint=np.full(np.size(quant.scale), quant.zero_point, np.int64),
            QuantizedDimension=axis if np.size(quant.scale) > 1 else 0,
        )
    tensors = root["Subgraphs"][0]["Tensors"]
    tensors.append(
        Table(
            "Tensor",
            Name=tensor.name,
            Shape=int32s(tensor.shape),
            HasRank=True,
            Type=enum_value("TensorType", tensor.dtype.upper()),
            Buffer=0 if values is None else add_buffer(root, encode_values(values, tensor.dtype)),
            Quantization=quantization,
        )
    )
    return len(tensors) - 1


def empty_model() -> Table:
    main = Table("SubGraph", Name="main", Tensors=[], Operators=[])
    return Table("Model", Version=3, Description="jqsim", OperatorCodes=[], Subgraphs=[main], Buffers=[Table("Buffer")])


def add_operator(root: Table, name: str, version: int, inputs: Any, outputs: Any, options: Table | None) -> Table:
    """Append a builtin to the main subgraph. All uses of one builtin share its highest version."""
    code, codes = enum_value("BuiltinOperator", name), root["OperatorCodes"]
    if code not in [entry["BuiltinCode"] for entry in codes]:
        codes.append(Table("OperatorCode", BuiltinCode=code, DeprecatedBuiltinCode=min(code, 127), Version=1))
    index = [entry["BuiltinCode"] for entry in codes].index(code)
    codes[index]["Version"] = max(codes[index]["Version"], version)
    operator = Table(
        "Operator", OpcodeIndex=index, Inputs=int32s(inputs), Outputs=int32s(outputs), BuiltinOptions=options
    )
    root["Subgraphs"][0]["Operators"].append(operator)
    return operator


def names_target(root: Table) -> bool:
    return any(entry["Name"] == METADATA_NAME for entry in root["Metadata"] or ())


def recorded_target(root: Table, file: bytes) -> targets.Target:
    for entry in root["Metadata"] or ():
        if entry["Name"] == METADATA_NAME:
            record = json.loads(buffer_data(item(root, "Buffers", entry["Buffer"]), file).tobytes())
            if record["format_version"] > METADATA_VERSION:
                raise Error("A newer jqsim wrote this file. Upgrade jqsim, or name a target.")
            return targets.target(record["target"])
    return targets.target()


def record_target(root: Table, target: targets.Target) -> None:
    record = json.dumps({"format_version": METADATA_VERSION, "target": target.name}).encode()
    entry = Table("Metadata", Name=METADATA_NAME, Buffer=add_buffer(root, np.frombuffer(record, np.uint8)))
    root["Metadata"] = [*(old for old in root.get("Metadata") or () if old["Name"] != METADATA_NAME), entry]
