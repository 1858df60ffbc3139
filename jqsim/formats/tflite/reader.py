"""Read a `.tflite` into an IntegerModel. The file's tensors keep their indices; those that jqsim adds follow."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jqsim import targets
from jqsim.engine.model import IntegerModel
from jqsim.engine.program import bind
from jqsim.engine.structure import check_size, check_structure
from jqsim.errors import Error, require
from jqsim.formats.tflite.decoding import DECODERS, SHAPE_OPERANDS, Found
from jqsim.formats.tflite.flatbuffer import Table, unpack
from jqsim.formats.tflite.schema import enum_name
from jqsim.formats.tflite.tables import buffer_data, decode_values, integers, item, recorded_target
from jqsim.ir.graph import Graph, Node
from jqsim.ir.op import Op
from jqsim.ir.tensor import Quant, Tensor
from jqsim.numerics.wide import wide
from jqsim.ops.movement import ReadVariable
from jqsim.ops.recurrent import Lstm, Svdf
from jqsim.ops.unscaled import ExpectShape
from jqsim.ops.weighted import TransposedConv, Weighted

_NO_SCALE: Any = Quant(np.zeros((), np.float32), np.zeros((), np.int32))  # type: ignore[arg-type]
_RESOURCES = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE")
_SCALED_TYPES = ("int4", "int8", "uint8", "int16", "int32", "int64")
_DAMAGED = "The file is damaged. Copy or export it again."


def read(data: bytes, target: targets.Target | None) -> IntegerModel:
    """A well-formed model. Whether its target can run it is for `check` to say."""
    root = unpack(data)
    try:
        target = target or recorded_target(root, data)
        reader = _Reader(root, data)
        graph = reader.graph(target)
        check_structure(graph, reader.constants)
    except Error:
        raise
    except (LookupError, ValueError, TypeError, ArithmeticError):  # Such as a list of the wrong length.
        raise Error(_DAMAGED) from None
    return IntegerModel(graph, target, jax.device_put(reader.quants), jax.device_put(reader.constants), data)


class _Subgraph:
    """The tensors and operators of one subgraph."""

    def __init__(self, root: Table, data: bytes, index: int) -> None:
        self.root, self.data, self.table = root, data, item(root, "Subgraphs", index)
        self.tensors: list[Tensor] = []
        self.names: set[str] = set()
        for stored in self.table["Tensors"] or ():
            name, dtype = (
                (stored["Name"] or b"").decode(errors="replace"),
                enum_name("TensorType", stored["Type"]).lower(),
            )
            scales = stored["Quantization"] and stored["Quantization"]["Scale"]
            scaled = dtype in _SCALED_TYPES and scales is not None and scales.size > 0
            stray_axis = scaled and scales.size == 1 and stored["Quantization"]["QuantizedDimension"] != 0
            self.declare(
                Tensor(
                    name,
                    tuple(integers(stored["Shape"])[:64]),
                    dtype,
                    scaled,
                    stray_axis,
                    per_channel=scaled and scales.size > 1,
                )
            )

    def declare(self, tensor: Tensor) -> int:
        """Names need not be unique in a file, so a repeated or missing one gets the tensor's index."""
        index, name = len(self.tensors), tensor.name or f"tensor{len(self.tensors)}"
        while name in self.names:
            name = f"{name}#{index}"
        self.names.add(name)
        self.tensors.append(dataclasses.replace(tensor, name=name))
        return index

    def quant(self, index: int) -> Any:
        stored, tensor = item(self.table, "Tensors", index)["Quantization"], self.tensors[index]
        if not tensor.scaled:
            return _NO_SCALE
        zero_points = (
            np.zeros(1) if stored["ZeroPoint"] is None or not stored["ZeroPoint"].size else stored["ZeroPoint"]
        )
        require((zero_points == zero_points[0]).all(), f"{tensor.name!r} has a zero point for each channel")
        require(abs(int(zero_points[0])) < 2**31, f"{tensor.name!r} has zero point {zero_points[0]}")
        return Quant(stored["Scale"].squeeze(), np.array(zero_points[0], np.int32))  # type: ignore[arg-type]

    def values(self, index: int) -> np.ndarray | None:
        stored, tensor = item(self.table, "Tensors", index), self.tensors[index]
        data = buffer_data(item(self.root, "Buffers", stored["Buffer"]), self.data)
        if not data.size:
            require(not stored["ExternalBuffer"], f"the values of {tensor.name!r} are kept in another file")
            return None
        require(stored["Sparsity"] is None, f"{tensor.name!r} is sparse")
        require(min(tensor.shape, default=0) >= 0, f"{tensor.name!r} has shape {tensor.shape}")
        return decode_values(data, tensor)

    def operators(self) -> Iterable[Found]:
        for operator in self.table["Operators"] or ():
            code = item(self.root, "OperatorCodes", operator["OpcodeIndex"])
            name = enum_name("BuiltinOperator", code["BuiltinCode"])
            if name == "CUSTOM":
                name = f"the custom {(code['CustomCode'] or b'').decode(errors='replace')!r}"
            found = Found(name, operator, self.tensors, self.quant, self.values)
            for index in [*found.outputs, *(i for i in found.inputs if i != -1)]:
                item(self.table, "Tensors", index)
            yield found


class _Reader:
    def __init__(self, root: Table, data: bytes) -> None:
        self.main = _Subgraph(root, data, 0)
        self.nodes: list[Node] = []
        self.quants: dict[int, Any] = {}
        self.constants: dict[int, Any] = {}
        self.variables: dict[int, tuple[bytes, bytes]] = {}  # The name of each handle's resource variable.
        # For each variable tensor or resource variable: what holds it when a call starts, and what holds it by now.
        self.states: dict[Any, list[int]] = {}

    def add(self, tensor: Tensor, quant: Quant, values: Any = None) -> int:
        index = self.main.declare(tensor)
        self.quants[index] = quant
        if values is not None:
            self.constants[index] = values
        return index

    def tensor(self, index: int, is_bias: bool = False) -> int:
        """Take a tensor of the file into the graph. A variable stands for its latest value."""
        require(index != -1, "it lacks an operand")
        if index not in self.quants:
            stored, tensor = item(self.main.table, "Tensors", index), self.main.tensors[index]
            check_size(tensor)
            self.quants[index], values = self.main.quant(index), self.main.values(index)
            if stored["IsVariable"]:  # A reset fills an int8 tensor with its zero point, and any other with 0.
                fill = self.quants[index].zero_point * (tensor.dtype == "int8")
                values, self.states[index] = np.broadcast_to(fill.astype(tensor.storage), tensor.shape), [index, index]
            if values is not None:
                self.constants[index] = _stored(values, tensor, is_bias)
        return self.states[index][1] if index in self.states else index

    def operator(self, found: Found) -> None:
        (op, operands), output = DECODERS[found.name](found), found.outputs[0]
        if isinstance(op, Weighted) and operands[2] == -1:
            op, inputs = dataclasses.replace(op, biased=False), self.with_zero_bias(op, operands, output)
        else:
            inputs = [self.tensor(index, position in op.biases) for position, index in enumerate(operands)]
        if isinstance(op, Weighted):
            stored = self.main.table["Tensors"][operands[1]]["Quantization"]
            along = self.quants[inputs[1]].scale.ndim == 0 or stored["QuantizedDimension"] == op.channel_axis
            require(along, "its weights' scales are not along the output channels")
        self.expect_shape(found, output)
        self.nodes.append(Node(op, tuple(inputs), (*map(self.tensor, found.outputs), *self.updates(op, operands))))

    def with_zero_bias(self, op: Weighted, operands: Sequence[int], output: int) -> list[int]:
        x, weights = map(self.tensor, operands[:2])
        # The runtimes disagree on whether the declared type sets a transposed convolution's accumulator.
        narrow = op.declares_int32 and not isinstance(op, TransposedConv)
        dtype = "int64" if self.main.tensors[x].dtype == "int16" and not narrow else "int32"
        tensor = Tensor(
            f"{self.main.tensors[output].name}:bias", (self.main.tensors[weights].shape[op.channel_axis],), dtype
        )
        quant = _NO_SCALE._replace(scale=np.asarray(self.quants[x].scale * self.quants[weights].scale))
        tensor = dataclasses.replace(tensor, per_channel=quant.scale.ndim > 0)
        return [x, weights, self.add(tensor, quant, _stored(np.zeros(tensor.shape, dtype), tensor, is_bias=True))]

    def expect_shape(self, found: Found, output: int) -> None:
        (index,) = found.operands(SHAPE_OPERANDS.get(found.name, len(found.inputs)))
        if index == -1:
            return
        declared, given = self.main.tensors[output], self.main.values(index)
        if given is None:
            checked = self.add(dataclasses.replace(self.main.tensors[index], name=f"{declared.name}:shape"), _NO_SCALE)
            self.nodes.append(Node(ExpectShape(declared.shape), (self.tensor(index),), (checked,)))
        elif declared.shape and given.ndim == 1:
            agree = len(given) == len(declared.shape) and ((given == declared.shape) | (given == -1)).all()
            require(agree, f"its shape operand is not the declared {declared.shape}")

    def updates(self, op: Op, operands: Sequence[int]) -> tuple[int, ...]:
        variables = operands[-2:] if isinstance(op, Lstm) else operands[-1:] if isinstance(op, Svdf) else []
        require(set(variables) <= self.states.keys(), "its state is not a variable")
        for index in variables:
            self.states[index][1] = self.add(self.main.tensors[index], self.quants[index])
        return tuple(self.states[index][1] for index in variables)

    def resource(self, found: Found) -> None:
        if found.name == "CALL_ONCE":
            self.initialise(_Subgraph(self.main.root, self.main.data, found.options["InitSubgraphIndex"]))
            return
        if found.name == "VAR_HANDLE":
            self.variables[found.outputs[0]] = _variable_name(found)
            return
        name = self.variables.get(found.inputs[0])
        require(name in self.states, "its variable has no initial value from a CALL_ONCE")
        first = self.main.tensors[self.states[name][0]]
        index = self.tensor(found.outputs[0] if found.name == "READ_VARIABLE" else found.inputs[1])
        tensor = self.main.tensors[index]
        require((tensor.shape, tensor.dtype) == (first.shape, first.dtype), "its variable changes shape or type")
        if found.name == "READ_VARIABLE":
            self.nodes.append(Node(ReadVariable(first.shape), (self.states[name][1],), (index,)))
        else:
            self.states[name][1] = index

    def initialise(self, subgraph: _Subgraph) -> None:
        names = {}
        for found in subgraph.operators():
            if found.name == "VAR_HANDLE":
                names[found.outputs[0]] = _variable_name(found)
            elif found.name != "NO_OP":
                values = subgraph.values(found.inputs[1]) if found.name == "ASSIGN_VARIABLE" else None
                require(values is not None, "it does more than assign constants")
                tensor = subgraph.tensors[found.inputs[1]]
                index = self.add(tensor, subgraph.quant(found.inputs[1]), _stored(values, tensor, is_bias=False))
                self.states[names[found.inputs[0]]] = [index, index]

    def graph(self, target: targets.Target) -> Graph:
        operators, lacking = list(self.main.operators()), {}
        inputs, outputs = (integers(self.main.table[end]) for end in ("Inputs", "Outputs"))
        for index in [*inputs, *outputs, *(i for found in operators if found.name in DECODERS for i in found.outputs)]:
            item(self.main.table, "Tensors", index)
            check_size(self.main.tensors[index])
        ports = [self.main.tensors[index].dtype for index in (*inputs, *outputs)]
        quantized = any(self.main.tensors[index].scaled for found in operators for index in found.outputs)
        if ports and all(dtype.startswith("float") for dtype in ports) and not quantized:
            raise Error("This is a float model: no activation is quantized. Export it with full integer quantization.")
        for found in operators:
            if found.name not in (*DECODERS, *_RESOURCES):
                lacking[found.name] = ""
                continue
            try:
                (self.resource if found.name in _RESOURCES else self.operator)(found)
            except Error as error:
                layer = "".join(f" {self.main.tensors[i].name!r}" for i in found.outputs[:1])
                lacking.setdefault(found.name, f" (in layer{layer}, {str(error).rstrip('.')})")
        ends = [tuple(map(self.tensor, indices)) for indices in (inputs, outputs)]
        states = tuple((first, last) for first, last in self.states.values())
        graph = Graph(tuple(self.main.tensors), tuple(self.nodes), ends[0], ends[1], states)
        if lacking:
            uses = {*map(bind(graph, target).describe, bind(graph, target).unsupported)}
            also = f" Nor has {target.name} an exact form of: {', '.join(sorted(uses))}." * bool(uses)
            names = ", ".join(name + reason for name, reason in sorted(lacking.items()))
            raise Error(f"The model has operators that jqsim cannot run: {names}.{also} Export it without them.")
        return graph


def _variable_name(found: Found) -> tuple[bytes, bytes]:
    return found.options["Container"] or b"", found.options["SharedName"] or b""


def _stored(values: Any, tensor: Tensor, is_bias: bool) -> Any:
    if tensor.dtype != "int64":
        return values
    if is_bias:
        return wide(values)
    require(np.array_equal(values, values.astype(np.int32)), f"{tensor.name!r} has values beyond 32 bits")
    return values.astype(np.int32)
