"""Version 1 of the format, which the first release wrote. It is frozen: no stored name in this file may change.

If an operator's class or one of its fields is renamed, change only what the stored name leads to. Version 1 has no
subgraphs. A node has one output and lists its next states apart, and a split is stored as one node for each piece.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jqsim.formats.native.records import StoredRecord, TensorRecord, make_op, to_json
from jqsim.ir.graph import Graph, Node
from jqsim.ir.op import Op
from jqsim.ir.tensor import Shape, Tensor
from jqsim.ops import (
    activations,
    binary,
    conv_3d,
    conversions,
    curves,
    indexing,
    matmul,
    movement,
    pooling,
    recurrent,
    reductions,
    resize,
    softmax,
    unscaled,
    weighted,
)

VERSION = 1


class _StoredClass(NamedTuple):
    op: type[Op]
    fields: Mapping[str, str]  # From each stored name, in the stored order, to the field of `op` that it is today.
    retired: Mapping[str, Any] = {}  # Stored fields that `op` no longer has, with the value that is written for each.


def _unrenamed(*names: str) -> dict[str, str]:
    """Fields that still have their stored names. Every operator stores its activation first."""
    return {name: name for name in ("activation", *names)}


_NO_OPTIONS = _unrenamed()
_BIAS = ("biased", "declares_int32")
_CONV = _unrenamed(*_BIAS, "stride", "dilation", "padding")
_POOL = _unrenamed("window", "stride", "padding")
_REDUCTION = _unrenamed("axes", "keep_dims")
_RESIZE = _unrenamed("size", "align_corners", "half_pixel")
_RESHAPE = _unrenamed("to", "detach")
_SLICE = _unrenamed("ranges", "dropped")

CLASSES = {
    "Add": _StoredClass(binary.Add, _unrenamed("may_shift")),
    "ArgMax": _StoredClass(reductions.ArgMax, _REDUCTION),
    "AveragePool": _StoredClass(pooling.AveragePool, _POOL),
    "BatchMatmul": _StoredClass(matmul.BatchMatmul, _unrenamed("transposed")),
    "BroadcastTo": _StoredClass(movement.BroadcastTo, _unrenamed("to")),
    "Cast": _StoredClass(unscaled.Cast, _NO_OPTIONS),
    "Concatenate": _StoredClass(movement.Concatenate, _unrenamed("axis")),
    "Conv": _StoredClass(weighted.Conv, _CONV),
    "Conv3d": _StoredClass(conv_3d.Conv3d, _unrenamed(*_BIAS, "stride", "dilation", "pads")),
    "Crop": _StoredClass(movement.Crop, _SLICE),
    "DepthwiseConv": _StoredClass(weighted.DepthwiseConv, _CONV),
    "Dequantize": _StoredClass(conversions.Dequantize, _NO_OPTIONS),
    "Div": _StoredClass(unscaled.Div, _NO_OPTIONS),
    "ExpandDims": _StoredClass(movement.ExpandDims, _RESHAPE),
    "ExpectShape": _StoredClass(unscaled.ExpectShape, _unrenamed("to")),
    "FloorDiv": _StoredClass(unscaled.FloorDiv, _NO_OPTIONS),
    "FullyConnected": _StoredClass(weighted.FullyConnected, _unrenamed(*_BIAS, "keep_dims", "general")),
    "Gather": _StoredClass(indexing.Gather, _unrenamed("axis", "batch_dims")),
    "GatherNd": _StoredClass(indexing.GatherNd, _NO_OPTIONS, retired={"axis": 0, "batch_dims": 0}),
    "HardSwish": _StoredClass(curves.HardSwish, _NO_OPTIONS),
    "LeakyRelu": _StoredClass(activations.LeakyRelu, _unrenamed("slope")),
    "Logistic": _StoredClass(curves.Logistic, _NO_OPTIONS),
    "Lstm": _StoredClass(recurrent.Lstm, _unrenamed("cell_power", "cell_clip", "time_major", "hidden")),
    "MaxPool": _StoredClass(pooling.MaxPool, _POOL),
    "Maximum": _StoredClass(binary.Maximum, _NO_OPTIONS),
    "Mean": _StoredClass(reductions.Mean, _REDUCTION),
    "Minimum": _StoredClass(binary.Minimum, _NO_OPTIONS),
    "Mul": _StoredClass(binary.Mul, _NO_OPTIONS),
    "OneHot": _StoredClass(indexing.OneHot, _unrenamed("depth", "axis")),
    "Pack": _StoredClass(movement.Pack, _unrenamed("axis")),
    "Pad": _StoredClass(movement.Pad, _unrenamed("widths")),
    "Prelu": _StoredClass(binary.Prelu, _NO_OPTIONS),
    "Quantize": _StoredClass(conversions.Quantize, _NO_OPTIONS),
    "ReadVariable": _StoredClass(movement.ReadVariable, _RESHAPE),
    "ReduceMax": _StoredClass(reductions.ReduceMax, _REDUCTION),
    "Relu": _StoredClass(activations.Relu, _NO_OPTIONS),
    "Relu6": _StoredClass(activations.Relu6, _NO_OPTIONS),
    "Requantize": _StoredClass(conversions.Requantize, _NO_OPTIONS),
    "RescaledRelu6": _StoredClass(activations.RescaledRelu6, _NO_OPTIONS),
    "Reshape": _StoredClass(movement.Reshape, _RESHAPE),
    "ResizeBilinear": _StoredClass(resize.ResizeBilinear, _RESIZE),
    "ResizeNearest": _StoredClass(resize.ResizeNearest, _RESIZE),
    "Rsqrt": _StoredClass(curves.Rsqrt, _NO_OPTIONS),
    "Select": _StoredClass(indexing.Select, _NO_OPTIONS),
    "SelectV2": _StoredClass(indexing.SelectV2, _NO_OPTIONS),
    "ShapeOf": _StoredClass(unscaled.ShapeOf, _NO_OPTIONS),
    "Slice": _StoredClass(movement.Slice, _SLICE),
    "Softmax": _StoredClass(softmax.Softmax, _unrenamed("beta")),
    "Sqrt": _StoredClass(unscaled.Sqrt, _NO_OPTIONS),
    "SquaredDifference": _StoredClass(binary.SquaredDifference, _NO_OPTIONS),
    "Squeeze": _StoredClass(movement.Squeeze, _RESHAPE),
    "Sub": _StoredClass(binary.Sub, _unrenamed("may_shift")),
    "Sum": _StoredClass(reductions.Sum, _REDUCTION),
    "Svdf": _StoredClass(recurrent.Svdf, _unrenamed("rank")),
    "Tanh": _StoredClass(curves.Tanh, _NO_OPTIONS),
    "Transpose": _StoredClass(movement.Transpose, _unrenamed("order")),
    "TransposedConv": _StoredClass(
        weighted.TransposedConv, _unrenamed(*_BIAS, "size", "stride", "padding", "computed_size")
    ),
}
# Each piece of these is stored under this name, with the fields of the slice that gives it.
SPLITS: dict[str, type[movement.Splitting]] = {
    "Split": movement.Split,
    "SplitV": movement.SplitV,
    "Unpack": movement.Unpack,
}
_PIECE = CLASSES["Slice"]
_NAMES = {stored.op: name for name, stored in CLASSES.items()} | {op: name for name, op in SPLITS.items()}


class NodeV1(StoredRecord):
    op: dict[str, Any]  # The key "class", and then the operator's fields.
    inputs: tuple[int, ...]
    output: int
    updates: tuple[int, ...] = ()


class GraphV1(StoredRecord):
    tensors: tuple[TensorRecord, ...]
    nodes: tuple[NodeV1, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    states: tuple[tuple[int, int], ...] = ()


RECORD = GraphV1


def can_hold(graph: Graph) -> bool:
    return all(_can_hold(node.op) for node in graph.nodes)


def _can_hold(op: Op) -> bool:
    """Whether version 1 has the operator, and any field that the operator has gained since is at its default."""
    name = _NAMES.get(type(op))
    if name not in CLASSES:
        return name in SPLITS
    later = [field for field in dataclasses.fields(op) if field.name not in CLASSES[name].fields.values()]
    return all(getattr(op, field.name) == field.default for field in later)


def to_record(graph: Graph) -> GraphV1:
    return GraphV1(
        tensors=tuple(TensorRecord.of(tensor) for tensor in graph.tensors),
        nodes=tuple(record for node in graph.nodes for record in _node_records(node, graph.tensors)),
        inputs=graph.inputs,
        outputs=graph.outputs,
        states=graph.states,
    )


def _node_records(node: Node, tensors: Sequence[Tensor]) -> list[NodeV1]:
    name = _NAMES[type(node.op)]
    if isinstance(node.op, movement.Splitting):
        pieces = zip(node.op.pieces(tensors[node.inputs[0]].shape), node.outputs, strict=True)
        return [NodeV1(op=_stored(name, _PIECE, piece), inputs=node.inputs, output=y) for piece, y in pieces]
    fields = _stored(name, CLASSES[name], node.op)
    return [NodeV1(op=fields, inputs=node.inputs, output=node.output, updates=node.outputs[1:])]


def _stored(name: str, stored: _StoredClass, op: Op) -> dict[str, Any]:
    fields = {key: to_json(getattr(op, field)) for key, field in stored.fields.items()}
    return {"class": name, **fields, **stored.retired}


def from_record(record: GraphV1) -> Graph:
    tensors, nodes = tuple(tensor.tensor() for tensor in record.tensors), []
    remaining = iter(record.nodes)
    for stored in remaining:
        if stored.op["class"] in SPLITS:
            nodes.append(_joined(stored, remaining, tensors[stored.inputs[0]].shape))
        else:
            op = _op(CLASSES[stored.op["class"]], stored)
            nodes.append(Node(op, stored.inputs, (stored.output, *stored.updates)))
    return Graph(tensors, tuple(nodes), record.inputs, record.outputs, record.states)


def _op(stored: _StoredClass, node: NodeV1) -> Any:
    kept = {key: value for key, value in node.op.items() if key != "class" and key not in stored.retired}
    return make_op(stored.op, {stored.fields[key]: value for key, value in kept.items()})


def _joined(first: NodeV1, remaining: Iterator[NodeV1], shape: Shape) -> Node:
    """One node for a split, from its first piece and as many of the following nodes as it takes to cover the input."""
    split, records, pieces = SPLITS[first.op["class"]], [first], [_op(_PIECE, first)]
    cut = [axis for axis, size in enumerate(shape) if pieces[0].ranges[axis] != range(size)]
    axis = (*pieces[0].dropped, *cut, 0)[0]  # A split into one piece cuts nothing, so any axis serves.
    while pieces[-1].ranges[axis].stop < shape[axis]:
        following = next(remaining, None)
        if following is None or (following.op["class"], following.inputs) != (first.op["class"], first.inputs):
            raise ValueError("a split lacks a piece")
        records.append(following)
        pieces.append(_op(_PIECE, following))
    sizes = tuple(len(piece.ranges[axis]) for piece in pieces)
    op = split(axis, sizes) if issubclass(split, movement.SplittingBySizes) else split(axis)
    if op.pieces(shape) != pieces:
        raise ValueError("the pieces of a split do not make up its input")
    return Node(op, first.inputs, tuple(record.output for record in records))
