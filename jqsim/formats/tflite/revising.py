"""Put a model's numbers into the tables of the file that it was loaded from, and keep all else as it was."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from jqsim.errors import Error
from jqsim.formats.tflite import tables
from jqsim.formats.tflite.building import encode_node
from jqsim.formats.tflite.builtins.products import gains_a_bias
from jqsim.formats.tflite.flatbuffer import Table, unpack_with_losses
from jqsim.formats.tflite.schema import enum_value
from jqsim.formats.tflite.subgraphs import StoredSubgraph, called_subgraphs
from jqsim.ir.graph import Graph
from jqsim.ir.tensor import Quant, same_quant
from jqsim.ops.detection import Detect
from jqsim.ops.weighted import Weighted

MEMORY_PLAN = b"OfflineMemoryAllocation"  # This metadata has an entry for each tensor, so a new tensor voids it.


def revise(source: bytes, graph: Graph, quants: Mapping[int, Quant], constants: Mapping[int, Any]) -> Table:
    """The root table of `source`, with the scales and constants of the graph that was read from it."""
    root = self_contained(source)
    subgraphs = _distinct(called_subgraphs(root), graph, quants, constants)
    stored = {subgraph.first_id + i: table for subgraph in subgraphs for i, table in enumerate(subgraph.tensors)}
    _revise_weight_types(root, subgraphs, stored, graph, quants)
    _revise_scales(stored, graph, quants)
    _declare_detections(stored, graph)
    users = Counter(table["Buffer"] for subgraph in root["Subgraphs"] for table in subgraph["Tensors"] or ())
    for index, table in stored.items():
        if index in graph.changing and tuple(tables.integers(table["Shape"])) != graph.tensors[index].shape:
            table["Shape"] = tables.int32s(graph.tensors[index].shape)  # See `shapes.py`.
            drop_memory_plan(root)
        if index in constants and not table["IsVariable"]:
            data = tables.encode_values(constants[index], graph.tensors[index].dtype)
            if np.array_equal(data, root["Buffers"][table["Buffer"]]["Data"]):
                continue
            if table["Buffer"] and users[table["Buffer"]] == 1:  # So other values leave the file's size as it is.
                root["Buffers"][table["Buffer"]]["Data"] = data
            else:
                table["Buffer"] = tables.add_buffer(root, data)
    biases = {
        node.output: node.inputs[2] for node in graph.all_nodes if gains_a_bias(node.op, graph.tensors[node.output])
    }
    for subgraph in subgraphs:
        for operator in subgraph.table["Operators"] or ():
            outputs = tables.integers(operator["Outputs"])
            bias = biases.get(subgraph.first_id + outputs[0]) if outputs else None
            if bias is not None:
                added = tables.add_tensor(root, graph.tensors[bias], quants[bias], constants[bias], 0, subgraph.index)
                operator["Inputs"] = tables.int32s([*operator["Inputs"][:2], added])
                drop_memory_plan(root)
    return root


def drop_memory_plan(root: Table) -> None:
    root["Metadata"] = [entry for entry in root["Metadata"] or () if entry["Name"] != MEMORY_PLAN]


def self_contained(source: bytes) -> Table:
    """The file's tables, with any data that followed the flatbuffer moved into it, since packing changes offsets."""
    root, losses = unpack_with_losses(source)
    if losses:
        warnings.warn(
            f"The model's file has fields that are newer than jqsim's schema, in {', '.join(losses)}. "
            "The saved file lacks them. Upgrade jqsim to keep them.",
            stacklevel=2,
        )
    buffers = (tables.buffer_data(buffer, source) for buffer in root["Buffers"] or ())
    root["Buffers"] = [Table("Buffer", Data=data if data.size else None) for data in buffers]
    for subgraph in root["Subgraphs"] or ():
        for operator in subgraph["Operators"] or ():
            start, size = operator["LargeCustomOptionsOffset"], operator["LargeCustomOptionsSize"]
            if start > 1:
                options = np.frombuffer(source, np.uint8)[start : start + size]
                operator.update(CustomOptions=options, LargeCustomOptionsOffset=0, LargeCustomOptionsSize=0)
    return root


def _distinct(
    calls: list[StoredSubgraph], graph: Graph, quants: Mapping[int, Quant], constants: Mapping[int, Any]
) -> list[StoredSubgraph]:
    """The first call of each subgraph. The file stores a subgraph once, so its other calls must agree with that one."""
    first: dict[int, StoredSubgraph] = {}
    for call in calls:
        original = first.setdefault(call.index, call)
        for i in range(len(call.tensors)):
            a, b = original.first_id + i, call.first_id + i
            if a == b or a not in quants:
                continue
            if not same_quant(quants[a], quants[b]) or not np.array_equal(constants.get(a, 0), constants.get(b, 0)):
                raise Error(
                    f"{graph.tensors[a].name!r} and {graph.tensors[b].name!r} are one tensor in the model's file, "
                    "but they now differ. Save the model as .jqsim."
                )
    return list(first.values())


def _declare_detections(stored: Mapping[int, Table], graph: Graph) -> None:
    """LiteRT sets the type of a detector's outputs itself, as it does their shapes. TFLite Micro trusts the file."""
    for node in graph.all_nodes:
        if isinstance(node.op, Detect) and not node.op.declared:
            for index in stored.keys() & node.outputs:
                stored[index].update(ShapeSignature=None, HasRank=True, Type=enum_value("TensorType", "FLOAT32"))


def _revise_weight_types(
    root: Table, subgraphs: list[StoredSubgraph], stored: Mapping[int, Table], graph: Graph, quants: Mapping[int, Quant]
) -> None:
    """Rules may have given a layer's weights another type, or another number of scales."""
    layers = {node.output: node for node in graph.all_nodes if isinstance(node.op, Weighted)}
    for subgraph in subgraphs:
        for operator in subgraph.table["Operators"] or ():
            node = layers.get(subgraph.first_id + min(tables.integers(operator["Outputs"]), default=-1))
            if node is None or not graph.tensors[node.inputs[1]].scaled:
                continue
            weights, count = stored[node.inputs[1]], np.size(quants[node.inputs[1]].scale)
            dtype = enum_value("TensorType", graph.tensors[node.inputs[1]].dtype.upper())
            if (weights["Type"], len(weights["Quantization"]["Scale"])) != (dtype, count):
                weights["Type"], code = dtype, root["OperatorCodes"][operator["OpcodeIndex"]]
                weights["Quantization"]["QuantizedDimension"] = node.op.channel_axis if count > 1 else 0
                code["Version"] = max(code["Version"], encode_node(graph, quants, node)[1].version)


def _revise_scales(stored: Mapping[int, Table], graph: Graph, quants: Mapping[int, Quant]) -> None:
    scales = {i: np.ravel(quant.scale) for i, quant in quants.items() if i in stored and graph.tensors[i].scaled}
    changed = {i for i in scales if not np.array_equal(scales[i], stored[i]["Quantization"]["Scale"], equal_nan=True)}
    # Training derives a bias's scale. Keep the file's unless the input's or the weights' scale changed.
    weighted = [node.inputs for node in graph.all_nodes if isinstance(node.op, Weighted)]
    changed -= {bias for x, weights, bias in weighted if changed.isdisjoint((x, weights))}
    for index in changed:
        zero_points = np.full(scales[index].size, quants[index].zero_point, np.int64)
        stored[index]["Quantization"].update(Scale=scales[index], ZeroPoint=zero_points, Min=None, Max=None)
