"""Build the tables of a new `.tflite` from a graph alone."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jqsim.errors import Error
from jqsim.formats.tflite import signatures, tables, variables
from jqsim.formats.tflite.builtins import builtin_for
from jqsim.formats.tflite.builtins.record import Builtin, Encoded, NodeToWrite
from jqsim.formats.tflite.flatbuffer import Table
from jqsim.formats.tflite.tables import ABSENT
from jqsim.formats.tflite.variables import Access
from jqsim.ir.graph import Graph, Node, Subgraph
from jqsim.ir.tensor import Quant, Tensor
from jqsim.ops.signal import Signal
from jqsim.ops.unscaled import ExpectShape
from jqsim.ops.weighted import Weighted


def build(graph: Graph, quants: Mapping[int, Quant], constants: Mapping[int, Any]) -> Table:
    """The file's root table. If the file needs every tensor of the graph in its main subgraph, ids become indices."""
    builder = _Builder(graph, quants, constants)
    root = builder.root
    builder.subgraph(0, graph, variables.with_accesses(graph, builder.resources))
    root["SignatureDefs"] = [signatures.to_table(signatures.of_graph(graph), root["Subgraphs"][0])]
    return root


def encode_node(graph: Graph, quants: Mapping[int, Quant], node: Node) -> tuple[Builtin, Encoded]:
    to_write = NodeToWrite(
        node.op,
        node.inputs,
        [graph.tensors[i] for i in node.inputs],
        [graph.tensors[i] for i in node.outputs],
        [quants[i] for i in node.inputs],
        quants[node.output],
    )
    try:
        builtin = builtin_for(to_write)
        return builtin, builtin.write(to_write)
    except Error as error:
        name = graph.name(node)
        raise Error(f"Layer {name!r} cannot be written: {error}. Save the model as .jqsim.") from None


class _EncodedNode(NamedTuple):
    node: Node
    builtin: Builtin
    encoded: Encoded


class _Builder:
    def __init__(self, graph: Graph, quants: Mapping[int, Quant], constants: Mapping[int, Any]) -> None:
        self.graph, self.quants, self.constants = graph, quants, constants
        self.root = tables.empty_model()
        self.variable_tensors = variables.variable_tensors(graph)
        self.resources = {initial: final for initial, final in graph.states if initial not in self.variable_tensors}

    def subgraph(self, number: int, body: Graph | Subgraph, steps: Sequence[Node | Access]) -> None:
        """Fill the file's subgraph of this number."""
        encoded = list(self.encode(steps))
        indices = self.add_tensors(number, body, encoded)
        handles = {}
        if number == 0 and self.resources:
            initial_values = [(self.graph.tensors[i], self.quants[i], self.constants[i]) for i in self.resources]
            handles = dict(zip(self.resources, variables.declare(self.root, initial_values), strict=True))
        for step in encoded:
            if isinstance(step, _EncodedNode):
                self.add_operator(number, step, indices)
            elif step.builtin == "READ_VARIABLE":
                tables.add_operator(self.root, step.builtin, 1, [handles[step.variable]], [indices[step.tensor]], None)
            else:
                tables.add_operator(
                    self.root, step.builtin, 1, [handles[step.variable], indices[step.tensor]], [], None
                )
        self.root["Subgraphs"][number].update(
            Inputs=tables.int32s([indices[i] for i in body.inputs]),
            Outputs=tables.int32s([indices[i] for i in body.outputs]),
        )

    def encode(self, steps: Sequence[Node | Access]) -> Iterator[_EncodedNode | Access]:
        """Encode each node. An ExpectShape is no operator of the file: it gives the next one its shape operand."""
        computed_shape = None
        for step in steps:
            if isinstance(step, Access):
                yield step
                continue
            if isinstance(step.op, ExpectShape):
                (computed_shape,) = step.inputs
                continue
            builtin, encoded = encode_node(self.graph, self.quants, step)
            if computed_shape is not None and builtin.shape_operand is not None:
                operands = list(encoded.operands)
                operands[builtin.shape_operand] = computed_shape
                encoded = encoded._replace(operands=operands)
            computed_shape = None
            yield _EncodedNode(step, builtin, encoded)

    def add_tensors(
        self, number: int, body: Graph | Subgraph, steps: Sequence[_EncodedNode | Access]
    ) -> dict[int, int]:
        """Add the tensors that a subgraph uses, in the order of their ids. Returns the index that each id has there."""
        used, axes = {*body.inputs, *body.outputs}, {}
        for step in steps:
            if isinstance(step, Access):
                used.add(step.tensor)
                continue
            used.update(step.node.results if isinstance(step.node.op, Signal) else step.node.outputs)
            used.update(i for i in step.encoded.operands if not isinstance(i, np.ndarray) and i != ABSENT)
            if isinstance(step.node.op, Weighted):
                axes[step.node.inputs[1]] = step.node.op.channel_axis
        indices = {ABSENT: ABSENT}
        for i in sorted(used):
            is_variable = self.variable_tensors.get(i) == i
            values = None if is_variable else self.constants.get(i)
            tensor, quant = self.graph.tensors[i], self.quants[i]
            indices[i] = tables.add_tensor(self.root, tensor, quant, values, axes.get(i, 0), number)
            self.root["Subgraphs"][number]["Tensors"][-1]["IsVariable"] = is_variable
        # An operator that reads a variable's later value reads the variable itself, which was updated in place.
        return indices | {i: indices[initial] for i, initial in self.variable_tensors.items() if i in used}

    def add_operator(self, number: int, step: _EncodedNode, indices: Mapping[int, int]) -> None:
        node, builtin, encoded = step
        layer, inputs, options = self.graph.name(node), [], dict(encoded.options)
        for position, operand in enumerate(encoded.operands):
            if isinstance(operand, np.ndarray):
                tensor = Tensor(f"{layer}:{position}", operand.shape, "int32")
                inputs.append(tables.add_tensor(self.root, tensor, None, operand, subgraph=number))
            else:
                inputs.append(indices[operand])
        for option, body in zip(builtin.bodies, node.bodies, strict=True):
            options[option] = tables.add_subgraph(self.root, f"{layer}:{option.removesuffix('SubgraphIndex').lower()}")
            self.subgraph(options[option], body, body.nodes)
        outputs = [indices[i] for i in node.results]
        table = Table(builtin.options, **options) if options else None
        operator = tables.add_operator(self.root, builtin.name, encoded.version, inputs, outputs, table, number)
        if encoded.intermediates:
            added = [tables.add_tensor(self.root, *pair, subgraph=number) for pair in encoded.intermediates]
            operator["Intermediates"] = tables.int32s(added)
