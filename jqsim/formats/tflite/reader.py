"""Read a `.tflite` into an IntegerModel. `subgraphs.py` says which id each of the file's tensors gets."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jqsim import targets
from jqsim.engine.model import IntegerModel
from jqsim.engine.program import bind
from jqsim.engine.structure import check_size, check_structure
from jqsim.errors import Error, require
from jqsim.formats.tflite import screening, signatures, variables
from jqsim.formats.tflite.builtins import BUILTINS, custom
from jqsim.formats.tflite.builtins.control import VARIABLE_BUILTINS
from jqsim.formats.tflite.builtins.record import Builtin, StoredOperator
from jqsim.formats.tflite.flatbuffer import Table, unpack
from jqsim.formats.tflite.obstacles import Obstacle, in_words, missing_kernel, missing_operator
from jqsim.formats.tflite.outline import Outline, Unrunnable, layer_name
from jqsim.formats.tflite.shapes import with_true_shapes
from jqsim.formats.tflite.subgraphs import StoredSubgraph, called_subgraphs
from jqsim.formats.tflite.tables import ABSENT, NO_SCALE, FileTensors, packed_bytes, recorded_target, spoken
from jqsim.ir.graph import Graph, Node, Subgraph
from jqsim.ir.op import Op, Role
from jqsim.ir.tensor import Quant, Tensor
from jqsim.numerics.wide import wide
from jqsim.ops.movement import ReadVariable
from jqsim.ops.signal import Signal
from jqsim.ops.unscaled import ExpectShape
from jqsim.ops.weighted import FullyConnected, TransposedConv, Weighted

_STATE_IN_BODY = "it keeps state inside a branch or a loop"
_MOST_BUFFERS = 256


def read(data: bytes, target: targets.Target | None) -> IntegerModel:
    """A well-formed model. Whether its target can run it is for `check` to say."""
    root = unpack(data)
    try:
        target = target or recorded_target(root, data)
        reader = _Reader(root, data, target)
        graph = reader.graph()
        graph = signatures.with_keyed(graph, signatures.keyed_ports(root, graph))
        check_structure(graph, reader.constants)
    except Error:
        raise
    except (LookupError, ValueError, TypeError, ArithmeticError):  # Such as a list of the wrong length.
        raise Error("The file is damaged. Copy or export it again.") from None
    return IntegerModel(graph, target, jax.device_put(reader.quants), jax.device_put(reader.constants), data)


@dataclasses.dataclass
class _VariableValues:
    """A variable tensor or a resource variable, as the ids of the tensors that hold its value."""

    initial: int  # When a call starts.
    current: int  # After the operators that have been read so far.


class _Reader:
    def __init__(self, root: Table, data: bytes, target: targets.Target) -> None:
        self.target = target
        self.subgraphs = called_subgraphs(root)
        self.file = FileTensors(root, data, (table for subgraph in self.subgraphs for table in subgraph.tensors))
        self.tensors = self.file.tensors
        self.quants: dict[int, Any] = {}
        self.constants: dict[int, Any] = {}
        self.variables: dict[int | variables.Name, _VariableValues] = {}  # A variable tensor's key is its id.
        self.handles: dict[int, variables.Name] = {}
        self.buffers: list[StoredOperator] = []  # The circular buffers so far.
        self.obstacles: list[Obstacle] = []

    def graph(self) -> Graph:
        operators = [stored for subgraph in self.subgraphs for stored in subgraph.operators(self.file)]
        ports = [*self.subgraphs[0].inputs, *self.subgraphs[0].outputs]
        self.check_sizes(operators, ports)
        if found := list(screening.compiled_by_vela(operators)):
            raise self.refusal(found, operators)
        if is_float := screening.float_model(self.file, operators, ports):
            unusual = [obstacle for stored in operators for obstacle in screening.unusual_operands(stored)]
            way_out = "Export it with float weights, and quantize that with `jqsim quantize`."
            advised = is_float._replace(message=f"{is_float.message} {way_out if unusual else screening.QUANTIZE_IT}")
            raise self.refusal([advised, *unusual], operators)
        main = self.subgraph(self.subgraphs[0])
        states = tuple((variable.initial, variable.current) for variable in self.variables.values())
        graph = Graph(tuple(self.tensors), main.nodes, main.inputs, main.outputs, states)
        if self.obstacles:
            program = bind(graph, self.target)
            found = [*self.obstacles, *(missing_kernel(program, node) for node in program.unsupported)]
            raise self.refusal(found, operators, "Export the model without that. `jqsim inspect` lists its layers.")
        return graph

    def refusal(self, found: list[Obstacle], operators: Sequence[StoredOperator], advice: str = "") -> Unrunnable:
        """The error for a file that cannot run. If the file is damaged too, that is raised instead."""
        for index in {index for stored in operators for index in stored.inputs} - {ABSENT}:
            tensor, size = self.tensors[index], self.file.raw(index).size
            if 0 < size < packed_bytes(tensor) and not self.file.unusual(index):
                raise Error(f"{tensor.name!r} has {size} bytes of data, too few for its shape. Export the model again.")
        error = Unrunnable(f"{in_words(found)} {advice}".rstrip())
        error.outline = Outline(self.target, self.file, self.subgraphs[0], found)
        return error

    def check_sizes(self, operators: Sequence[StoredOperator], ports: Sequence[int]) -> None:
        """Refuse tensors that are too large, before anything is allocated for them."""
        for index in ports:
            check_size(self.tensors[index])
        for stored in operators:
            if stored.name in BUILTINS and BUILTINS[stored.name] not in VARIABLE_BUILTINS:
                for index in stored.outputs:
                    check_size(self.tensors[index])

    def subgraph(self, subgraph: StoredSubgraph) -> Subgraph:
        nodes: list[Node] = []
        for position, stored in enumerate(with_true_shapes(subgraph.operators(self.file))):
            builtin = BUILTINS.get(stored.name)
            if builtin is None:
                self.obstacles.append(missing_operator(stored.name, layer_name(stored), self.target))
                continue
            if unusual := screening.unusual_operands(stored):
                self.obstacles += unusual
                continue
            try:
                if builtin in VARIABLE_BUILTINS:
                    require(subgraph is self.subgraphs[0], _STATE_IN_BODY)
                    nodes += self.variable_nodes(stored)
                elif builtin is custom.CIRCULAR_BUFFER:
                    require(subgraph is self.subgraphs[0], _STATE_IN_BODY)
                    nodes.append(self.buffer_node(stored))
                else:
                    bodies = tuple(self.subgraph(body) for body in subgraph.bodies.get(position, ()))
                    nodes += self.nodes(builtin, stored, bodies)
            except Error as error:
                message = f"is {spoken(stored.name)}, in a form that jqsim cannot run: {str(error).rstrip('.')}."
                self.obstacles.append(Obstacle("unsupported", layer_name(stored), message))
        if self.obstacles:  # The graph will not run, and its ports may be of a kind that jqsim cannot hold.
            return Subgraph(tuple(nodes), tuple(subgraph.inputs), tuple(subgraph.outputs))
        inputs, outputs = (tuple(self.use(index) for index in ids) for ids in (subgraph.inputs, subgraph.outputs))
        return Subgraph(tuple(nodes), inputs, outputs)

    def add(self, tensor: Tensor, quant: Quant, values: Any = None) -> int:
        """Add a tensor that the file does not have, and return its id."""
        index = self.file.declare(tensor)
        self.quants[index] = quant
        if values is not None:
            self.constants[index] = values
        return index

    def use(self, index: int, is_bias: bool = False) -> int:
        """Take a tensor of the file into the graph, and return the id of its value, which changes for a variable."""
        if index not in self.quants:
            quant, tensor = self.file.quant(index), self.tensors[index]
            check_size(tensor)
            self.quants[index], values = quant, self.file.values(index)
            if self.file.stored[index]["IsVariable"]:
                require(index < len(self.subgraphs[0].tensors), _STATE_IN_BODY)
                values = _after_reset(tensor, quant)
                self.variables[index] = _VariableValues(index, index)
            if values is not None:
                self.constants[index] = _as_computed_with(values, tensor, is_bias)
        return self.variables[index].current if index in self.variables else index

    def nodes(self, builtin: Builtin, stored: StoredOperator, bodies: tuple[Subgraph, ...]) -> list[Node]:
        """The operator's node. If the file computes the output's shape, a node that checks that shape comes first."""
        op, operands = builtin.read(stored)
        require(stored.outputs, "it has no output")
        if isinstance(op, Weighted):
            inputs = self.weighted_inputs(op, operands, stored.outputs[0])
        else:
            inputs = [self.use(index, position in op.biases) for position, index in enumerate(operands)]
        if isinstance(op, Signal):
            return [self.signal_node(op, inputs, stored.outputs)]
        checks = self.shape_checks(builtin, stored)
        outputs = [*(self.use(index) for index in stored.outputs), *self.next_states(op, operands)]
        return [*checks, Node(op, tuple(inputs), tuple(outputs), bodies)]

    def signal_node(self, op: Signal, inputs: Sequence[int], outputs: Sequence[int]) -> Node:
        """The file has no tensors for the operator's states, so each gets two new ones."""
        x, name, before, after = self.tensors[inputs[0]], self.tensors[outputs[0]].name, [], []
        require(x.shape, "its input has no axis")
        op.results(*(self.tensors[index].shape for index in inputs))  # This refuses unfit options.
        for state, shape, dtype in op.states(x.shape, x.dtype):
            require(outputs[0] < len(self.subgraphs[0].tensors), _STATE_IN_BODY)
            self.require_every_call()
            check_size(tensor := Tensor(f"{name}:{state}", shape, dtype, scaled=False))
            require(dtype in ("int16", "int32", "uint32", "float32"), f"its input is {dtype}")
            before.append(self.add(tensor, NO_SCALE, _after_reset(tensor, NO_SCALE)))
            after.append(self.add(tensor, NO_SCALE))
            self.variables[before[-1]] = _VariableValues(before[-1], after[-1])
        return Node(op, (*inputs, *before), (*map(self.use, outputs), *after))

    def weighted_inputs(self, op: Weighted, operands: Sequence[int], output: int) -> list[int]:
        x, weights = self.use(operands[0]), self.use(operands[1])
        require(weights in self.constants or isinstance(op, FullyConnected), "its weights are not constants")
        if self.tensors[weights].per_channel:
            axis = self.file.stored[operands[1]]["Quantization"]["QuantizedDimension"]
            require(axis == op.channel_axis, "its weights' scales are not along the output channels")
        bias = self.use(operands[2], is_bias=True) if op.biased else self.zero_bias(op, x, weights, output)
        return [x, weights, bias]

    def zero_bias(self, op: Weighted, x: int, weights: int, output: int) -> int:
        """A constant of zeros that stands in for a bias that the file leaves out."""
        # The runtimes disagree on whether the declared type sets a transposed convolution's accumulator.
        declared_int32 = op.declares_int32 and not isinstance(op, TransposedConv)
        dtype = "int64" if self.tensors[x].dtype == "int16" and not declared_int32 else "int32"
        scale = np.asarray(self.quants[x].scale * self.quants[weights].scale)
        channels = self.tensors[weights].shape[op.channel_axis]
        tensor = Tensor(f"{self.tensors[output].name}:bias", (channels,), dtype, per_channel=scale.ndim > 0)
        zeros = _as_computed_with(np.zeros(channels, dtype), tensor, is_bias=True)
        return self.add(tensor, NO_SCALE._replace(scale=scale), zeros)

    def shape_checks(self, builtin: Builtin, stored: StoredOperator) -> list[Node]:
        """Compare a shape operand with the declared shape: now if it is a constant, or else by a node."""
        if builtin.shape_operand is None:
            return []
        (index,) = stored.operands(builtin.shape_operand)
        declared = self.tensors[stored.outputs[0]]
        if index == ABSENT or (self.tensors[index].shape, declared.shape) == ((0,), ()):
            return []
        given = self.file.values(index)
        if given is None:
            checked = self.add(dataclasses.replace(self.tensors[index], name=f"{declared.name}:shape"), NO_SCALE)
            return [Node(ExpectShape(declared.shape), (self.use(index),), (checked,))]
        if declared.shape and given.ndim == 1:
            agree = len(given) == len(declared.shape) and ((given == declared.shape) | (given == -1)).all()
            require(agree, f"its shape operand is not the declared {declared.shape}")
        return []

    def next_states(self, op: Op, operands: Sequence[int]) -> list[int]:
        """A new tensor for each variable tensor that the operator updates in place."""
        states = [index for index, role in zip(operands, op.roles, strict=False) if role is Role.STATE]
        require(set(states) <= self.variables.keys(), "its state is not a variable")
        if states:
            self.require_every_call()
        for index in states:
            self.variables[index].current = self.add(self.tensors[index], self.quants[index])
        return [self.variables[index].current for index in states]

    def require_every_call(self) -> None:
        """Refuse to change a state at a place that some calls do not reach. Only a circular buffer can hold still."""
        last = custom.last_buffer(self.buffers)
        require(last.every * last.cycles == 1, "it changes a state after a CIRCULAR_BUFFER that ends some calls early")

    def buffer_node(self, stored: StoredOperator) -> Node:
        """In the file, the output is the variable. In the graph it is a layer, and two new tensors are the states."""
        require((len(stored.inputs), len(stored.outputs)) == (1, 1), "it must have one input and one output")
        require(len(self.buffers) < _MOST_BUFFERS, f"a model may have at most {_MOST_BUFFERS} of them")
        x, (y,) = self.use(stored.inputs[0]), stored.outputs
        tensor = self.tensors[y]
        require(self.file.stored[y]["IsVariable"], "its output is not a variable tensor, so it is lost between calls")
        require(y not in self.quants, "its output is used before it runs")
        self.quants[y] = quant = self.file.quant(y)
        steps = dataclasses.replace(tensor, name=f"{tensor.name}:steps"), quant
        count = Tensor(f"{tensor.name}:calls", (1,), "int32", scaled=False), NO_SCALE
        before = self.add(*steps, _after_reset(*steps)), self.add(*count, _after_reset(*count))
        after = self.add(*steps), self.add(*count)
        self.variables |= {old: _VariableValues(old, new) for old, new in zip(before, after, strict=True)}
        self.buffers.append(stored)
        return Node(custom.last_buffer(self.buffers), (x, *before), (y, *after))

    def variable_nodes(self, stored: StoredOperator) -> list[Node]:
        """Follow one operator on resource variables. Only a read gives a node."""
        if stored.name == "CALL_ONCE":
            for name, tensor, quant, values in variables.initial_values(stored):
                index = self.add(tensor, quant, _as_computed_with(values, tensor, is_bias=False))
                self.variables[name] = _VariableValues(index, index)
            return []
        if stored.name == "VAR_HANDLE":
            self.handles[stored.outputs[0]] = variables.name_of(stored)
            return []
        require(
            self.handles.get(stored.inputs[0]) in self.variables, "its variable has no initial value from a CALL_ONCE"
        )
        variable = self.variables[self.handles[stored.inputs[0]]]
        index = self.use(stored.outputs[0] if stored.name == "READ_VARIABLE" else stored.inputs[1])
        initial, tensor = self.tensors[variable.initial], self.tensors[index]
        require((tensor.shape, tensor.dtype) == (initial.shape, initial.dtype), "its variable changes shape or type")
        if stored.name == "READ_VARIABLE":
            return [Node(ReadVariable(initial.shape), (variable.current,), (index,))]
        self.require_every_call()
        variable.current = index
        return []


def _after_reset(tensor: Tensor, quant: Quant) -> np.ndarray:
    """A reset fills an int8 variable with its zero point, and any other with 0."""
    fill = quant.zero_point if tensor.dtype == "int8" else 0
    return np.broadcast_to(np.asarray(fill).astype(tensor.storage), tensor.shape)


def _as_computed_with(values: Any, tensor: Tensor, is_bias: bool) -> Any:
    """JAX has no int64 arrays. An int64 bias becomes two words, and any other int64 constant must fit int32."""
    if tensor.dtype != "int64":
        return values
    if is_bias:
        return wide(values)
    require(np.array_equal(values, values.astype(np.int32)), f"{tensor.name!r} has values beyond 32 bits")
    return values.astype(np.int32)
