"""Version 2 of the format, which has subgraphs, nodes with several outputs, and any operator.

An operator is stored under the name that its class declares, with the fields of that class. So a new operator needs
nothing here. `tests/saved/operators.txt` pins those names and fields.
"""

import dataclasses
from typing import Any

from jqsim.errors import Error
from jqsim.formats.native.records import StoredRecord, TensorRecord, make_op, to_json
from jqsim.ir.graph import Graph, Node, Subgraph
from jqsim.ir.op import OPERATORS, Op

VERSION = 2


class NodeV2(StoredRecord):
    operator: str
    options: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    bodies: tuple["SubgraphV2", ...] = ()


class SubgraphV2(StoredRecord):
    nodes: tuple[NodeV2, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class GraphV2(StoredRecord):
    tensors: tuple[TensorRecord, ...]
    main: SubgraphV2
    states: tuple[tuple[int, int], ...] = ()


RECORD = GraphV2


def stored_name(op: type[Op]) -> str:
    return op.stored_as or op.kind


def to_record(graph: Graph) -> GraphV2:
    tensors = tuple(TensorRecord.of(tensor) for tensor in graph.tensors)
    return GraphV2(tensors=tensors, main=_subgraph_record(graph), states=graph.states)


def _subgraph_record(subgraph: Graph | Subgraph) -> SubgraphV2:
    nodes = tuple(_node_record(node) for node in subgraph.nodes)
    return SubgraphV2(nodes=nodes, inputs=subgraph.inputs, outputs=subgraph.outputs)


def _node_record(node: Node) -> NodeV2:
    # A field at its default is written too, so that a later change of the default cannot change a stored model.
    return NodeV2(
        operator=stored_name(type(node.op)),
        options={field.name: to_json(getattr(node.op, field.name)) for field in dataclasses.fields(node.op)},
        inputs=node.inputs,
        outputs=node.outputs,
        bodies=tuple(_subgraph_record(body) for body in node.bodies),
    )


def from_record(record: GraphV2) -> Graph:
    tensors, main = tuple(tensor.tensor() for tensor in record.tensors), _subgraph(record.main)
    return Graph(tensors, main.nodes, main.inputs, main.outputs, record.states)


def _subgraph(record: SubgraphV2) -> Subgraph:
    return Subgraph(tuple(_node(node) for node in record.nodes), record.inputs, record.outputs)


def _node(record: NodeV2) -> Node:
    op = next((op for op in OPERATORS.values() if stored_name(op) == record.operator), None)
    if op is None:
        raise Error(f"It has the operator {record.operator!r}, which this jqsim lacks. Upgrade jqsim.")
    if unknown := sorted(record.options.keys() - {field.name for field in dataclasses.fields(op)}):
        raise Error(f"Its {record.operator} has the option {unknown[0]!r}, which this jqsim lacks. Upgrade jqsim.")
    bodies = tuple(_subgraph(body) for body in record.bodies)
    return Node(make_op(op, record.options), record.inputs, record.outputs, bodies)
