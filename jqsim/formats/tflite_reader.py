"""Read a `.tflite` flatbuffer into an IntegerModel."""

import json
import struct
from typing import Any

import jax
import numpy as np

from jqsim import targets
from jqsim.errors import Error
from jqsim.formats import tflite_schema as schema
from jqsim.formats.tflite_operators import DECODERS, OPTION_TABLES, Found
from jqsim.formats.tflite_schema import enum_name
from jqsim.graph.checks import MAX_ELEMENTS, check
from jqsim.graph.model import IntegerModel
from jqsim.graph.structure import Graph, Node, Tensor
from jqsim.ops.base import Quant, Shape, require
from jqsim.ops.weighted import Weighted

_EMPTY_TABLE = struct.pack("<HHi", 4, 4, 4)  # Every field of this table has its default.


def read(data: bytes, target: targets.Target | None) -> IntegerModel:
    if data.startswith(b"version https://git-lfs"):
        raise Error("This is a Git LFS pointer, not a model. Fetch the file with `git lfs pull`.")
    if data[4:8] != schema.FILE_IDENTIFIER:
        raise Error(f"This is {'not a .tflite file' if data else 'an empty file'}. Give a TensorFlow Lite model.")
    try:
        reader = _Reader(data)
        graph = reader.graph()
        target = target or reader.target()
    except Error:
        raise
    except (struct.error, LookupError, ValueError, TypeError, AttributeError, OverflowError):
        # The schema package checks no offset, so damage shows as any of these.
        raise Error("The file is cut short or damaged. Copy or export it again.") from None
    check(graph, reader.quants, reader.constants)
    return IntegerModel(graph, target, *jax.device_put((reader.quants, reader.constants)))


def _vector(table: Any, field: str) -> np.ndarray:
    return getattr(table, f"{field}AsNumpy")() if getattr(table, f"{field}Length")() else np.zeros(0, np.uint8)


def _item(table: Any, field: str, index: int) -> Any:
    if not 0 <= index < getattr(table, f"{field}Length")():
        raise Error(f"The file refers to entry {index} of its {field}, which does not exist. Export it again.")
    return getattr(table, field)(index)


def _items(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(i) for i in range(getattr(table, f"{field}Length")())]


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.root = schema.member("Model").GetRootAs(data, 0)
        self.main = _item(self.root, "Subgraphs", 0)
        self.tensors: list[Tensor] = []
        self.indices: dict[int, int] = {}  # From the file's index to the graph's.
        self.quants: dict[int, Any] = {}
        self.constants: dict[int, Any] = {}

    def target(self) -> targets.Target:
        for entry in _items(self.root, "Metadata"):
            if entry.Name() == schema.METADATA_NAME.encode():
                record = json.loads(self.buffer(entry.Buffer()))
                if record["format_version"] > schema.METADATA_VERSION:
                    raise Error("A newer jqsim wrote this file. Upgrade jqsim, or name a target.")
                return targets.target(record["target"])
        return targets.target()

    def buffer(self, index: int) -> bytes:
        buffer = _item(self.root, "Buffers", index)
        if buffer.Offset() > 1:  # The data follows the flatbuffer.
            return self.data[buffer.Offset() : buffer.Offset() + buffer.Size()]
        return _vector(buffer, "Data").tobytes()

    def describe(self, index: int) -> Tensor:
        tensor = _item(self.main, "Tensors", index)
        name = (tensor.Name() or b"").decode(errors="replace") or f"tensor{index}"
        return Tensor(name, tuple(_vector(tensor, "Shape").tolist()), enum_name("TensorType", tensor.Type()).lower())

    def shape(self, index: int) -> Shape:
        return self.describe(index).shape

    def values(self, index: int) -> np.ndarray:
        tensor, stored = self.describe(index), self.main.Tensors(index)
        data = self.buffer(stored.Buffer())
        require(data, f"{tensor.name!r} must be a constant")
        require(stored.Sparsity() is None, f"{tensor.name!r} is sparse, which is not supported")
        return np.frombuffer(data, np.dtype(tensor.dtype).newbyteorder("<")).reshape(tensor.shape)

    def add(self, tensor: Tensor, quant: Quant, values: np.ndarray | None) -> int:
        index = len(self.tensors)
        self.tensors.append(tensor)
        self.quants[index] = quant
        if values is not None:
            self.constants[index] = values
        return index

    def tensor(self, index: int) -> int:
        if index not in self.indices:
            tensor, stored = self.describe(index), self.main.Tensors(index)
            if tensor.dtype not in ("int8", "int32"):
                raise Error(
                    f"Tensor {tensor.name!r} is {tensor.dtype}. jqsim reads models that are int8 throughout: "
                    "export with full integer quantization, and with int8 input and output."
                )
            values = self.values(index) if self.buffer(stored.Buffer()) else None
            self.indices[index] = self.add(tensor, self.quant(tensor, stored.Quantization()), values)
        return self.indices[index]

    def quant(self, tensor: Tensor, stored: Any) -> Any:
        if stored is None or not stored.ScaleLength():
            if tensor.dtype == "int8":
                raise Error(f"Tensor {tensor.name!r} has no scale. Export the model with full integer quantization.")
            return Quant(np.zeros((), np.float32), np.zeros((), np.int32))  # type: ignore[arg-type]
        zero_points = set(_vector(stored, "ZeroPoint").tolist()) or {0}
        if len(zero_points) > 1:
            raise Error(f"Tensor {tensor.name!r} has a zero point for each channel. Export it with symmetric weights.")
        return Quant(_vector(stored, "Scale").squeeze(), np.array(zero_points.pop(), np.int32))  # type: ignore[arg-type]

    def builtin(self, operator: Any) -> str:
        code = _item(self.root, "OperatorCodes", operator.OpcodeIndex())
        name = enum_name("BuiltinOperator", max(code.BuiltinCode(), code.DeprecatedBuiltinCode()))
        return f"the custom {code.CustomCode().decode(errors='replace')!r}" if name == "CUSTOM" else name

    def options(self, operator: Any, name: str) -> Any:
        if name not in OPTION_TABLES:
            return None
        options, stored = schema.member(OPTION_TABLES[name])(), operator.BuiltinOptions()
        matches = enum_name("BuiltinOptions", operator.BuiltinOptionsType()) == OPTION_TABLES[name]
        options.Init(*((stored.Bytes, stored.Pos) if stored and matches else (_EMPTY_TABLE, 4)))
        return options

    def node(self, operator: Any, name: str) -> Node:
        (output,) = _vector(operator, "Outputs").tolist()
        layer = self.describe(output)
        found = Found(
            _vector(operator, "Inputs").tolist(),
            layer.shape,
            self.options(operator, name),
            self.shape,
            self.values,
        )
        try:
            op, operands = DECODERS[name](found)
        except Error as error:
            raise Error(
                f"Layer {layer.name!r} ({name}) cannot be read: {error}. Export the model without it."
            ) from None
        if not isinstance(op, Weighted):
            return Node(op, tuple(map(self.tensor, operands)), self.tensor(output))
        x, weights = map(self.tensor, operands[:2])
        channels = self.tensors[weights].shape[op.channel_axis]
        if operands[2] >= 0:
            bias = self.tensor(operands[2])
        else:
            zeros = np.zeros(min(channels, MAX_ELEMENTS), np.int32)
            quant = self.quants[weights]._replace(scale=self.quants[x].scale * self.quants[weights].scale)
            bias = self.add(Tensor(f"{layer.name}:bias", (channels,), "int32"), quant, zeros)
        return Node(op, (x, weights, bias), self.tensor(output))

    def graph(self) -> Graph:
        operators = _items(self.main, "Operators")
        names = [*map(self.builtin, operators)]
        if unknown := sorted(set(names) - DECODERS.keys()):
            raise Error(
                f"The model uses operators that jqsim does not have: {', '.join(unknown)}. Export it without them."
            )
        inputs = tuple(map(self.tensor, _vector(self.main, "Inputs").tolist()))
        nodes = tuple(map(self.node, operators, names))
        outputs = tuple(map(self.tensor, _vector(self.main, "Outputs").tolist()))
        return Graph(tuple(self.tensors), nodes, inputs, outputs)
