"""The record that describes one builtin, and what its functions are given when a file is read or written."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jqsim.errors import require
from jqsim.formats.tflite.flatbuffer import Table
from jqsim.formats.tflite.schema import enum_name, enum_value
from jqsim.formats.tflite.tables import ABSENT, FileTensors, integers
from jqsim.ir.op import ACTIVATIONS, Op
from jqsim.ir.tensor import Quant, Shape, Tensor


@dataclasses.dataclass(frozen=True)
class StoredOperator:
    """An operator as a file has it. Its tensors are given by their ids in the graph."""

    name: str
    inputs: Sequence[int]
    outputs: Sequence[int]
    intermediates: Sequence[int]
    options: Table  # The defaults, if the file stores none.
    stores_options: bool
    file: FileTensors
    # The values of the tensors that the file computes from shapes and constants alone.
    computed: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def output_shape(self) -> Shape:
        return self.file.tensors[self.outputs[0]].shape

    def operands(self, *positions: int) -> list[int]:
        """The operands at these positions, with ABSENT for each that the file leaves out."""
        return [self.inputs[i] if i < len(self.inputs) else ABSENT for i in positions]

    def tensor(self, position: int) -> Tensor:
        require(self.operands(position) != [ABSENT], "it lacks an operand")
        return self.file.tensors[self.inputs[position]]

    def values(self, index: int) -> np.ndarray | None:
        """The values of the tensor with this id, or None if an input can change them."""
        return self.computed[index] if index in self.computed else self.file.values(index)

    def integers(self, position: int) -> list[int]:
        """The values of an operand that must be a constant, such as a list of axes."""
        tensor, values = self.tensor(position), self.values(self.inputs[position])
        require(values is not None and values.dtype.kind == "i", f"{tensor.name!r} must be a constant of integers")
        return integers(values)

    def axis(self, axis: int, position: int = 0) -> int:
        """An axis of the operand at `position`, counted from the front."""
        rank = len(self.tensor(position).shape)
        require(-rank <= axis < rank, f"its axis {axis} is out of range")
        return axis % rank

    def activation(self) -> str:
        name = enum_name("ActivationFunctionType", self.options["FusedActivationFunction"]).lower()
        require(name in ACTIVATIONS, f"it has the fused activation {name}")
        return name

    def window_fields(self) -> dict[str, Any]:
        """The fields that convolutions and pools have in common."""
        padding = enum_name("Padding", self.options["Padding"]).lower()
        require(padding in ("same", "valid"), f"{padding} is not a padding")
        stride = self.options["StrideH"], self.options["StrideW"]
        return {"activation": self.activation(), "padding": padding, "stride": stride}


@dataclasses.dataclass(frozen=True)
class NodeToWrite:
    """A node of the graph, with the tensors and the scales of its inputs and outputs."""

    op: Any
    inputs: Sequence[int]
    operands: Sequence[Tensor]
    results: Sequence[Tensor]
    input_quants: Sequence[Quant]
    output_quant: Quant

    @property
    def input_shape(self) -> Shape:
        return self.operands[0].shape

    def activation_options(self) -> dict[str, Any]:
        return {"FusedActivationFunction": enum_value("ActivationFunctionType", self.op.activation.upper())}

    def window_options(self) -> dict[str, Any]:
        """The options that convolutions and pools have in common."""
        return {
            **self.activation_options(),
            "Padding": enum_value("Padding", self.op.padding.upper()),
            "StrideH": self.op.stride[0],
            "StrideW": self.op.stride[1],
        }


Decoded = tuple[Op, Sequence[int]]  # An operator and its inputs.


class Encoded(NamedTuple):
    """A node as a builtin's operands and options."""

    operands: Sequence[int | np.ndarray]  # Each is a tensor's id, ABSENT, or the values of a new int32 constant.
    options: Mapping[str, Any] = {}
    version: int = 1  # The least version that has these options and shapes. The types may call for a later one.
    intermediates: Sequence[tuple[Tensor, Quant]] = ()


def constant(values: Any) -> np.ndarray:
    """An operand that the writer is to store as a new constant."""
    return np.array(values, np.int32)


@dataclasses.dataclass(frozen=True)
class Builtin:
    """How one builtin is read and written.

    A simple builtin needs no functions. Its operands are the operator's inputs in the same order, a fused activation
    is carried over, and `fields` pairs any other option with the operator's field that holds it:

        Builtin("LEAKY_RELU", LeakyRelu, "LeakyReluOptions", {"int16": 2}, fields={"Alpha": "slope"})
    """

    name: str  # As in the schema's BuiltinOperator.
    op: type[Op] | tuple[type[Op], ...]  # Several, if `decode` chooses among them.
    options: str = ""  # The name of its table of options.
    # For a type of its first input, the version that LiteRT's converter writes, if that is not 1.
    versions: Mapping[str, int] = dataclasses.field(default_factory=dict)
    decode: Callable[[StoredOperator], Decoded] | None = None
    encode: Callable[[NodeToWrite], Encoded] | None = None
    operands: int = 1  # How many it takes, if it has no `decode`.
    fields: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Which nodes it is for, if its operator has another builtin too.
    applies: Callable[[NodeToWrite], bool] | None = None
    # The position of the operand that gives the output's shape, which a file may compute while it runs.
    shape_operand: int | None = None
    # How its output's shape follows from its operands, if `decode` takes that shape from the file.
    output_shape: Callable[[StoredOperator], Sequence[int]] | None = None
    bodies: tuple[str, ...] = ()  # The options that name its subgraphs, in the order of the node's bodies.

    @property
    def ops(self) -> tuple[type[Op], ...]:
        return self.op if isinstance(self.op, tuple) else (self.op,)

    def read(self, stored: StoredOperator) -> Decoded:
        if self.decode:
            return self.decode(stored)
        (op,) = self.ops
        fields = {field: stored.options[option] for option, field in self.fields.items()}
        if op.fuses_activation:
            fields["activation"] = stored.activation()
        return op(**fields), stored.operands(*range(self.operands))

    def write(self, node: NodeToWrite) -> Encoded:
        if self.encode:
            encoded = self.encode(node)
        else:
            options = node.activation_options() if node.op.fuses_activation else {}
            options |= {option: getattr(node.op, field) for option, field in self.fields.items()}
            encoded = Encoded(node.inputs, options)
        # The converter makes a 16x8 model from an int8 one, so int16 has at least the version of int8.
        versions = {"int16": self.versions.get("int8", 1), **self.versions}
        return encoded._replace(version=max(encoded.version, versions.get(node.operands[0].dtype, 1)))


# The two commonest histories of a builtin's versions.
INT8_IN_2 = {"int8": 2}
INT8_IN_2_INT16_IN_3 = {"int8": 2, "int16": 3}
