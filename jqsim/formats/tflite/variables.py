"""How a graph's states are stored in a file.

The state of an LSTM or an SVDF is a variable tensor, which the operator updates in place. Any other state is a resource
variable: operators read and assign it through a handle, and a subgraph that runs once gives it its initial value.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jqsim.errors import Error, require
from jqsim.formats.tflite import tables
from jqsim.formats.tflite.builtins.record import StoredOperator
from jqsim.formats.tflite.flatbuffer import Table
from jqsim.formats.tflite.subgraphs import StoredSubgraph
from jqsim.ir.graph import Graph, Node
from jqsim.ir.op import Role
from jqsim.ir.tensor import Quant, Tensor
from jqsim.ops.circular_buffer import CircularBuffer
from jqsim.ops.movement import ReadVariable

Name = tuple[bytes, bytes]  # A resource variable's container and shared name.


def name_of(handle: StoredOperator) -> Name:
    return handle.options["Container"] or b"", handle.options["SharedName"] or b""


def initial_values(call_once: StoredOperator) -> Iterator[tuple[Name, Tensor, Quant, np.ndarray]]:
    """The variables that the subgraph of a CALL_ONCE assigns, each with the constant that it gets."""
    root, index = call_once.file.root, call_once.options["InitSubgraphIndex"]
    subgraph = StoredSubgraph(index, tables.item(root, "Subgraphs", index))
    file, names = tables.FileTensors(root, call_once.file.data, subgraph.tensors), {}
    for stored in subgraph.operators(file):
        if stored.name == "VAR_HANDLE":
            names[stored.outputs[0]] = name_of(stored)
        elif stored.name != "NO_OP":
            values = file.values(stored.inputs[1]) if stored.name == "ASSIGN_VARIABLE" else None
            if values is None:
                raise Error("it does more than assign constants")
            handle, value = stored.inputs[:2]
            yield names[handle], file.tensors[value], file.quant(value), values


def updated_in_place(node: Node) -> dict[int, int]:
    """For each of a node's outputs that is a next state, the input that it replaces."""
    states = [index for index, role in zip(node.inputs, node.op.roles, strict=False) if role is Role.STATE]
    return dict(zip(node.outputs[len(node.results) :], states, strict=True))


def variable_tensors(graph: Graph) -> dict[int, int]:
    """For each tensor that is the value of a variable tensor at some time, the id of that variable's initial value."""
    operands = {index for node in graph.nodes if not isinstance(node.op, ReadVariable) for index in node.inputs}
    assigned = {final for initial, final in graph.states if final != initial}
    used_directly = {*operands, *assigned, *graph.outputs}
    found = {initial: initial for initial, _ in graph.states if initial in used_directly}
    for node in graph.nodes:
        found |= {new: found[old] for new, old in updated_in_place(node).items() if old in found}
    for initial, final in graph.states:
        if initial in found and found.get(final) != initial:
            raise Error(
                f"The state {graph.tensors[initial].name!r} is neither an operator's own nor read as a variable, "
                "so a .tflite cannot hold it. Save the model as .jqsim."
            )
    for node in graph.nodes:
        if isinstance(node.op, CircularBuffer):  # Its output is the variable, and the runtime counts the calls itself.
            found |= dict.fromkeys([*node.inputs[1:], *node.outputs], node.output)
    return found


class Access(NamedTuple):
    """A READ_VARIABLE or an ASSIGN_VARIABLE."""

    builtin: str
    variable: int  # The id of the variable's initial value.
    tensor: int  # The id of the tensor that is read into, or that is assigned.


def with_accesses(graph: Graph, resources: Mapping[int, int]) -> list[Node | Access]:
    """The main subgraph's nodes in order, with reads and assignments of the variables in their places.

    `resources` maps each variable's initial value to its final one. The final value is assigned as early as possible,
    so that a runtime can reuse that tensor's memory.
    """
    last_read = {node.inputs[0]: i for i, node in enumerate(graph.nodes) if isinstance(node.op, ReadVariable)}
    written_by = {index: i for i, node in enumerate(graph.nodes) for index in node.outputs}
    holding = {variable: variable for variable in resources}  # The tensor whose value each variable has by now.
    steps: list[Node | Access] = []

    def free_variables(position: int) -> list[int]:
        """The variables whose initial value no node reads from this position on."""
        return [variable for variable in resources if last_read.get(variable, -1) < position]

    def assign(variable: int, tensor: int) -> None:
        if holding[variable] != tensor:
            holding[variable] = tensor
            steps.append(Access("ASSIGN_VARIABLE", variable, tensor))

    def assign_final_values(position: int) -> None:
        for variable in free_variables(position):
            if written_by.get(resources[variable], -1) < position:
                assign(variable, resources[variable])

    for position, node in enumerate(graph.nodes):
        assign_final_values(position)
        if not isinstance(node.op, ReadVariable):
            steps.append(node)
            continue
        (value,) = node.inputs
        holders = [variable for variable in resources if holding[variable] == value]
        if not holders:  # The value was assigned earlier in the same call, and is not the variable's final one.
            holders = [v for v in free_variables(position) if _same_form(graph.tensors[v], graph.tensors[value])]
            require(holders, f"Layer {graph.name(node)!r} reads a variable that the model lacks. Export it again.")
            assign(holders[0], value)
        steps.append(Access("READ_VARIABLE", holders[0], node.output))
    assign_final_values(len(graph.nodes))
    return steps


def _same_form(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def declare(root: Table, values: Sequence[tuple[Tensor, Quant, Any]]) -> list[int]:
    """Add a resource variable for each of these initial values, and return their handles in the main subgraph."""
    start = tables.add_subgraph(root, "initial_values")
    root["Subgraphs"][start].update(Inputs=tables.int32s([]), Outputs=tables.int32s([]))
    tables.add_operator(root, "CALL_ONCE", 1, [], [], Table("CallOnceOptions", InitSubgraphIndex=start))
    for number, (tensor, quant, initial) in enumerate(values):
        operands = [_add_handle(root, number, start), tables.add_tensor(root, tensor, quant, initial, subgraph=start)]
        tables.add_operator(root, "ASSIGN_VARIABLE", 1, operands, [], None, start)
    return [_add_handle(root, number, 0) for number in range(len(values))]


def _add_handle(root: Table, number: int, subgraph: int) -> int:
    name = f"variable{number}"
    handle = tables.add_tensor(root, Tensor(name, (), "resource"), None, subgraph=subgraph)
    options = Table("VarHandleOptions", Container="", SharedName=name)
    tables.add_operator(root, "VAR_HANDLE", 1, [], [handle], options, subgraph)
    return handle
