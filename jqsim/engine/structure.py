"""Refuse a graph that is malformed, whatever the target: its sizes, the order of its nodes, and their shapes."""

from collections.abc import Collection, Iterable

from jqsim.errors import Error, require
from jqsim.ir.graph import Graph, Node, walk
from jqsim.ir.tensor import MAX_ELEMENTS, Tensor
from jqsim.ops.control import ControlFlow
from jqsim.ops.weighted import FullyConnected, Weighted

MAX_TOTAL_ELEMENTS = 2**30  # This is the limit for all the tensors of one row together.
MAX_RANK = 8


def check_size(tensor: Tensor) -> None:
    if len(tensor.shape) > MAX_RANK or min(tensor.shape, default=1) < 1 or tensor.size > MAX_ELEMENTS:
        raise Error(
            f"Tensor {tensor.name!r} has shape {tensor.shape}. The limit is from 1 to 2**28 elements, on at most "
            f"{MAX_RANK} axes. Export the model with fixed, smaller shapes."
        )


def check_structure(graph: Graph, constants: Collection[int]) -> None:
    if not all(node.outputs for node in graph.all_nodes):
        raise Error("The model has a layer with no output. Export it again.")
    for index in sorted({*graph.changing, *constants}):
        check_size(graph.tensors[index])
    if sum(graph.tensors[index].size for index in graph.changing.difference(constants)) > MAX_TOTAL_ELEMENTS:
        raise Error("The layers' outputs have more than 2**30 elements in all, which is the limit. Use smaller shapes.")
    known = _check_nodes(graph, graph.nodes, graph.inputs, constants, {*graph.inputs, *constants})
    ends = {*graph.outputs, *(later for _, later in graph.states)}
    if not graph.outputs or not 0 < len(graph.inputs) == len(set(graph.inputs) - set(constants)) or not ends <= known:
        raise Error("The model lacks an input, an output, or a layer that writes one. Export it again.")
    for side, ports in (("input", graph.inputs), ("output", graph.outputs)):
        for index in ports:
            if graph.tensors[index].per_channel:
                raise Error(
                    f"The {side} {graph.tensors[index].name!r} has a scale for each channel, which only weights and "
                    f"biases may have. Export the model with one scale there, or without that {side}."
                )


def _check_nodes(
    graph: Graph, nodes: Iterable[Node], inputs: Iterable[int], constants: Collection[int], written: set[int]
) -> set[int]:
    """Check the nodes in order, and return the tensors that have a value after them.

    `written` collects the tensors that are written anywhere in the graph.
    """
    known = {*inputs, *constants}
    for node in nodes:
        try:
            require(known.issuperset(node.inputs), "it reads a tensor before any layer writes it, as in a cycle")
            _write(node.outputs, written)
            if isinstance(node.op, ControlFlow):
                _check_bodies(graph, node, node.op, constants, written)
            else:
                _check_operands(graph, node)
        except Error as error:
            cause = str(error).removesuffix(". Export the model again.")
            raise Error(
                f"Layer {graph.name(node)!r} ({node.op.kind}) cannot run: {cause}. Export the model again."
            ) from None
        known.update(node.outputs)
    return known


def _write(indices: Iterable[int], written: set[int]) -> None:
    for index in indices:
        require(index not in written, "it writes a tensor that already has a value")
        written.add(index)


def _check_operands(graph: Graph, node: Node) -> None:
    op = node.op
    require(not node.bodies, "it has a subgraph")
    shapes = op.shapes(*(graph.tensors[i].shape for i in node.inputs))
    require(len(shapes) == len(node.outputs), f"it gives {len(shapes)} outputs, but {len(node.outputs)} are declared")
    for shape, index in zip(shapes, node.outputs, strict=True):
        declared = graph.tensors[index].shape
        require(shape == declared, f"it gives shape {shape}, but its output is declared as {declared}")
    if isinstance(op, Weighted):
        fixed = node.inputs[2:] if isinstance(op, FullyConnected) and op.general else node.inputs[1:]
        require(graph.changing.isdisjoint(fixed), "its weights and bias must be constants")


def _check_bodies(graph: Graph, node: Node, op: ControlFlow, constants: Collection[int], written: set[int]) -> None:
    require(node.inputs and len(node.bodies) == 2, "it needs an operand and two subgraphs")
    for body in node.bodies:
        _write(body.inputs, written)
        known = _check_nodes(graph, body.nodes, body.inputs, constants, written)
        require(known.issuperset(body.outputs), "no layer writes an output of its subgraph")
    states = {index for pair in graph.states for index in pair}
    inside = (index for body in node.bodies for inner in walk(body.nodes) for index in inner.inputs)
    require(states.isdisjoint(inside), "a layer in its subgraph has state")
    for link in op.links(node):
        given, taken = ([(graph.tensors[i].shape, graph.tensors[i].dtype) for i in side] for side in link)
        require(given == taken, f"it passes {given} to or from a subgraph, where {taken} is declared")
    condition = graph.tensors[op.condition(node)]
    require((condition.size, condition.dtype) == (1, "bool"), "its condition must be one truth value")
