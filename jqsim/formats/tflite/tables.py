"""Tensors, buffers, operators and jqsim's own metadata in the tables of a `.tflite`."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from jqsim import targets
from jqsim.errors import Error, require
from jqsim.formats.tflite import custom_options
from jqsim.formats.tflite.flatbuffer import Table
from jqsim.formats.tflite.schema import enum_name, enum_value
from jqsim.ir.tensor import Quant, Shape, Tensor

ABSENT = -1  # The index of an operand that a file leaves out.
NO_SCALE: Any = Quant(np.zeros((), np.float32), np.zeros((), np.int32))  # type: ignore[arg-type]
METADATA_NAME = b"jqsim"  # This entry of a file's metadata holds JSON, with "format_version" and "target".
METADATA_VERSION = 1
CUSTOM = "CUSTOM:"  # The name of a custom operator is this, followed by its code in the file.

_SCALED_TYPES = ("int4", "int8", "uint8", "int16", "int32", "int64")
_UNREAD_TYPES = ("int2", "uint4", "float8_e4m3fn", "float8_e5m2")
_LONGEST_SHAPE = 64  # Far more axes than a tensor may have. Reading stops here, so that a refusal stays short.


def item(table: Table, field: str, index: int) -> Any:
    """An entry of one of a table's vectors, by an index that the file gave."""
    if not 0 <= index < len(table[field] or ()):
        raise Error(f"The file refers to entry {index} of its {field}, which does not exist. Export it again.")
    return table[field][index]


def integers(vector: np.ndarray | None) -> list[int]:
    if vector is None:
        return []
    if vector.size > 2**16:
        raise Error("The file is damaged: a list of indices in it has over 65,536 entries. Export it again.")
    return vector.ravel().tolist()


def int32s(values: Any) -> np.ndarray:
    return np.array(values, np.int32).ravel()


def operator_name(code: Table) -> str:
    """The name of an entry of a file's OperatorCodes, such as "CONV_2D" or "CUSTOM:ethos-u"."""
    name = enum_name("BuiltinOperator", code["BuiltinCode"])
    return CUSTOM + (code.get("CustomCode") or b"").decode(errors="replace") if name == "CUSTOM" else name


def spoken(name: str) -> str:
    """An operator's name as a message has it."""
    return f"the custom operator {name.removeprefix(CUSTOM)!r}" if name.startswith(CUSTOM) else name


def buffer_data(buffer: Table, file: bytes) -> np.ndarray:
    if buffer.get("Offset", 0) > 1:  # The data follows the flatbuffer.
        return np.frombuffer(file, np.uint8)[buffer["Offset"] : buffer["Offset"] + buffer["Size"]]
    return np.zeros(0, np.uint8) if buffer.get("Data") is None else buffer["Data"]


def packed_bytes(tensor: Tensor) -> int:
    """The size of a tensor of any type that a file can have. It is 0 for strings, handles and unknown shapes."""
    width = re.match(r"[a-z]+(\d+)", tensor.dtype)
    bits = int(width[1]) if width else 8 * (tensor.dtype == "bool")
    return -(-tensor.size * bits // 8) if min(tensor.shape, default=0) >= 0 else 0


def decode_values(data: np.ndarray, tensor: Tensor) -> np.ndarray:
    require(
        tensor.dtype in ("bool", "float32", "uint32", *_SCALED_TYPES), f"{tensor.name!r} has the type {tensor.dtype}"
    )
    require(data.size >= tensor.bytes, f"{tensor.name!r} has {data.size} bytes of data, too few for its shape")
    data = data[: tensor.bytes]
    if tensor.dtype == "int4":  # A byte holds two values, and the first is in its low half.
        return (np.stack([data << 4, data], -1).view(np.int8) >> 4).ravel()[: tensor.size].reshape(tensor.shape)
    values = data != 0 if tensor.dtype == "bool" else data.view(np.dtype(tensor.dtype).newbyteorder("<"))
    return values.astype(tensor.dtype).reshape(tensor.shape)


def encode_values(values: Any, dtype: str) -> np.ndarray:
    if dtype == "int4":
        nibbles = np.asarray(values, np.int8).ravel().view(np.uint8) & 15
        return nibbles[::2] | np.pad(nibbles[1::2], (0, nibbles.size % 2)) << 4
    return np.asarray(values).astype(np.dtype(dtype).newbyteorder("<")).ravel().view(np.uint8)


class FileTensors:
    """Tensors of a file, numbered in the order given, with their scales and values. More can be declared after them."""

    def __init__(self, root: Table, data: bytes, stored: Iterable[Table]) -> None:
        self.root, self.data, self.stored = root, data, list(stored)
        self.tensors: list[Tensor] = []
        self._names: set[str] = set()
        for table in self.stored:
            self.declare(_described(table))

    def declare(self, tensor: Tensor) -> int:
        """Add a tensor and return its id. Names need not be unique in a file, so a repeated one gains that id."""
        index = len(self.tensors)
        name = tensor.name or f"tensor{index}"
        while name in self._names:
            name = f"{name}#{index}"
        self._names.add(name)
        self.tensors.append(dataclasses.replace(tensor, name=name))
        return index

    def redeclare(self, index: int, shape: Shape, dtype: str) -> bool:
        """Give a tensor the shape and the unscaled type that its operator sets. Returns whether the file has others."""
        self.tensors[index] = Tensor(self.tensors[index].name, shape, dtype, scaled=False)
        declared = _described(self.stored[index])
        return (declared.shape, declared.dtype) != (shape, dtype)

    def raw(self, index: int) -> np.ndarray:
        """The bytes that the file has for a tensor. Only a constant has any."""
        return buffer_data(item(self.root, "Buffers", self.stored[index]["Buffer"]), self.data)

    def unusual(self, index: int) -> tuple[str, str] | None:
        """If a tensor is stored in a way that jqsim does not read, a code for that way and the words for it."""
        stored, tensor, is_constant = self.stored[index], self.tensors[index], self.raw(index).size > 0
        if stored["ExternalBuffer"] and not is_constant:
            return "external", "weights in an external buffer, which is kept in another file"
        if stored["Quantization"] is not None and _is_blockwise(stored["Quantization"]):
            return "blockwise", f"blockwise {tensor.dtype} weights, with a scale for each block"
        if is_constant and stored["Sparsity"] is not None:
            return "sparse", "sparse weights"
        if is_constant and tensor.dtype in _UNREAD_TYPES:
            return tensor.dtype, f"{tensor.dtype} weights"
        return None

    def quant(self, index: int) -> Any:
        require(index != ABSENT, "it lacks an operand")
        stored, tensor = self.stored[index]["Quantization"], self.tensors[index]
        if not tensor.scaled:
            require(stored is None or not _is_blockwise(stored), f"{tensor.name!r} is blockwise")
            return NO_SCALE
        zero_points = stored["ZeroPoint"]
        if zero_points is None or not zero_points.size:
            zero_points = np.zeros(1)
        require((zero_points == zero_points[0]).all(), f"{tensor.name!r} has a zero point for each channel")
        require(abs(int(zero_points[0])) < 2**31, f"{tensor.name!r} has zero point {zero_points[0]}")
        return Quant(stored["Scale"].squeeze(), np.array(zero_points[0], np.int32))  # type: ignore[arg-type]

    def values(self, index: int) -> np.ndarray | None:
        """The values of a constant, and None for any other tensor."""
        require(index != ABSENT, "it lacks an operand")
        stored, tensor = self.stored[index], self.tensors[index]
        data = self.raw(index)
        if not data.size:
            require(not stored["ExternalBuffer"], f"{tensor.name!r} is in an external buffer, kept in another file")
            return None
        require(stored["Sparsity"] is None, f"{tensor.name!r} is sparse")
        require(min(tensor.shape, default=0) >= 0, f"{tensor.name!r} has shape {tensor.shape}")
        return decode_values(data, tensor)


def _is_blockwise(quantization: Table) -> bool:
    return quantization["Details"] is not None and quantization["Details"].name != "CustomQuantization"


def _described(stored: Table) -> Tensor:
    dtype, quantization = enum_name("TensorType", stored["Type"]).lower(), stored["Quantization"]
    scales = 0
    if dtype in _SCALED_TYPES and quantization is not None and quantization["Scale"] is not None:
        scales = quantization["Scale"].size
    return Tensor(
        (stored["Name"] or b"").decode(errors="replace"),
        tuple(integers(stored["Shape"])[:_LONGEST_SHAPE]),
        dtype,
        scaled=scales > 0,
        stray_axis=scales == 1 and quantization["QuantizedDimension"] != 0,
        per_channel=scales > 1,
    )


def empty_model() -> Table:
    """A file with a main subgraph that has nothing in it. By convention, buffer 0 is empty."""
    root = Table("Model", Version=3, Description="jqsim", OperatorCodes=[], Subgraphs=[], Buffers=[Table("Buffer")])
    add_subgraph(root, "main")
    return root


def add_subgraph(root: Table, name: str) -> int:
    root["Subgraphs"].append(Table("SubGraph", Name=name, Tensors=[], Operators=[]))
    return len(root["Subgraphs"]) - 1


def add_buffer(root: Table, data: np.ndarray) -> int:
    root["Buffers"].append(Table("Buffer", Data=data))
    return len(root["Buffers"]) - 1


def add_tensor(
    root: Table, tensor: Tensor, quant: Quant | None, values: Any = None, axis: int = 0, subgraph: int = 0
) -> int:
    """Append a tensor to a subgraph and return its index there. If it has several scales, they run along `axis`."""
    quantization = None
    if quant is not None and tensor.scaled:
        quantization = Table(
            "QuantizationParameters",
            Scale=np.array(quant.scale, np.float32).ravel(),
            ZeroPoint=np.full(np.size(quant.scale), quant.zero_point, np.int64),
            QuantizedDimension=axis if np.size(quant.scale) > 1 else 0,
        )
    tensors = root["Subgraphs"][subgraph]["Tensors"]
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


def add_operator(
    root: Table, name: str, version: int, inputs: Any, outputs: Any, options: Table | None, subgraph: int = 0
) -> Table:
    """Append an operator to a subgraph. All uses of one operator share its highest version."""
    codes, is_custom = root["OperatorCodes"], name.startswith(CUSTOM)
    if name not in map(operator_name, codes):
        code = enum_value("BuiltinOperator", "CUSTOM" if is_custom else name)
        codes.append(Table("OperatorCode", BuiltinCode=code, DeprecatedBuiltinCode=min(code, 127), Version=1))
        if is_custom:
            codes[-1]["CustomCode"] = name.removeprefix(CUSTOM).encode()
    index = [*map(operator_name, codes)].index(name)
    codes[index]["Version"] = max(codes[index]["Version"], version)
    operator = Table(
        "Operator", OpcodeIndex=index, Inputs=int32s(inputs), Outputs=int32s(outputs), BuiltinOptions=options
    )
    if is_custom and options is not None:
        operator.update(BuiltinOptions=None, CustomOptions=custom_options.encode(options))
    root["Subgraphs"][subgraph]["Operators"].append(operator)
    return operator


def names_target(root: Table) -> bool:
    return any(entry["Name"] == METADATA_NAME for entry in root["Metadata"] or ())


def recorded_target(root: Table, file: bytes) -> targets.Target:
    """The target that jqsim saved the file for, or the default one."""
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
    others = [old for old in root.get("Metadata") or () if old["Name"] != METADATA_NAME]
    root["Metadata"] = [*others, entry]
