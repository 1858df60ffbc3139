"""Change the structure of a loaded `.tflite`, and keep all else in it as it was."""

from collections.abc import Mapping

from jqsim.formats.tflite import signatures, tables
from jqsim.formats.tflite.builtins import builtin_for
from jqsim.formats.tflite.builtins.record import NodeToWrite
from jqsim.formats.tflite.flatbuffer import Table, pack
from jqsim.formats.tflite.revising import drop_memory_plan, self_contained
from jqsim.formats.tflite.writer import with_attachments
from jqsim.ir.graph import Graph, Node
from jqsim.ir.tensor import Quant

# The options by which an operator calls other subgraphs.
_CALLS = ("Subgraph", "SubgraphIndex", "SubgraphIndices", "CalledComputations")


def with_main_subgraph(data: bytes, index: int) -> bytes:
    """The file with this subgraph and the first one swapped, so that it is the one that a runtime runs by default."""
    root = self_contained(data)
    chosen, subgraphs, swapped = tables.item(root, "Subgraphs", index), root["Subgraphs"], {0: index, index: 0}
    subgraphs[0], subgraphs[index] = chosen, subgraphs[0]
    operators = [operator for subgraph in subgraphs for operator in subgraph["Operators"] or ()]
    options = [operator[key] for operator in operators for key in ("BuiltinOptions", "BuiltinOptions2")]
    for table in filter(None, [*root["SignatureDefs"], *options]):
        for key, value in table.items():
            if key.endswith(_CALLS) and isinstance(value, int):
                table[key] = swapped.get(value, value)
            elif key.endswith(_CALLS) and value is not None:
                table[key] = tables.int32s([swapped.get(called, called) for called in tables.integers(value)])
    drop_memory_plan(root)
    return with_attachments(pack(root), data)


def with_ports_of(data: bytes, old: Graph, new: Graph, quants: Mapping[int, Quant]) -> bytes:
    """The file of the graph `old`, with the ports of `new`, which differs from it only by conversions at its ends."""
    root = self_contained(data)
    main = root["Subgraphs"][0]
    stored_ports = [*tables.integers(main["Inputs"]), *tables.integers(main["Outputs"])]
    indices = {i: i for i in range(min(len(main["Tensors"]), len(old.tensors)))}
    indices |= zip((*old.inputs, *old.outputs), stored_ports, strict=True)
    for port, stored in zip((*new.inputs, *new.outputs), stored_ports, strict=True):
        if port >= len(old.tensors) and port not in indices:
            indices[port] = tables.add_tensor(root, new.tensors[port], quants[port])
            main["Tensors"][-1]["ShapeSignature"] = main["Tensors"][stored]["ShapeSignature"]
    for i, tensor in enumerate(old.tensors):
        if tensor.name != new.tensors[i].name:
            main["Tensors"][indices[i]]["Name"] = new.tensors[i].name

    removed = [[indices[node.output]] for node in set(old.nodes) - set(new.nodes)]
    kept = [operator for operator in main["Operators"] or () if tables.integers(operator["Outputs"]) not in removed]
    main["Operators"] = []
    added = [node for node in new.nodes if node not in old.nodes]
    first = [_add_conversion(root, new, node, quants, indices) for node in added if node.output < len(old.tensors)]
    last = [_add_conversion(root, new, node, quants, indices) for node in added if node.output >= len(old.tensors)]
    main["Operators"] = [*first, *kept, *last]

    for side, ports in (("Inputs", new.inputs), ("Outputs", new.outputs)):
        moved = dict(zip(tables.integers(main[side]), (indices[port] for port in ports), strict=True))
        main[side] = tables.int32s([indices[port] for port in ports])
        for signature in signatures.of_main_subgraph(root):
            for entry in signature[side] or ():
                entry["TensorIndex"] = moved.get(entry["TensorIndex"], entry["TensorIndex"])
    drop_memory_plan(root)
    return with_attachments(pack(root), data)


def _add_conversion(
    root: Table, graph: Graph, node: Node, quants: Mapping[int, Quant], indices: Mapping[int, int]
) -> Table:
    (x,), y = node.inputs, node.output
    to_write = NodeToWrite(node.op, node.inputs, [graph.tensors[x]], [graph.tensors[y]], [quants[x]], quants[y])
    builtin = builtin_for(to_write)
    return tables.add_operator(root, builtin.name, builtin.write(to_write).version, [indices[x]], [indices[y]], None)
