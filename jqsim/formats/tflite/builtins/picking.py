"""Builtins that pick some of a tensor's elements: by slices, by indices or by a condition."""

from jqsim.errors import require
from jqsim.formats.tflite.builtins.record import (
    INT8_IN_2,
    INT8_IN_2_INT16_IN_3,
    Builtin,
    Decoded,
    Encoded,
    NodeToWrite,
    StoredOperator,
    constant,
)
from jqsim.ir.tensor import Shape
from jqsim.ops import indexing, movement


def _decode_strided_slice(stored: StoredOperator) -> Decoded:
    options, shape = stored.options, stored.tensor(0).shape
    require(not (options["EllipsisMask"] or options["NewAxisMask"]), "it has an ellipsis or a new axis")
    bounds = list(zip(stored.integers(1), stored.integers(2), stored.integers(3), strict=True))
    ranges, dropped = [range(size) for size in shape], []
    for axis, (begin, end, step) in enumerate(bounds[: len(shape)]):
        require(step, "it has a step of 0")
        whole, bit = ranges[axis], 1 << axis
        first = None if options["BeginMask"] & bit else begin
        if options["Offset"]:  # The end is counted from the beginning.
            end += whole[first::step].start
        last = None if options["EndMask"] & bit else end
        if options["ShrinkAxisMask"] & bit:
            ranges[axis] = whole[first::step][:1]
            dropped.append(axis)
        else:
            ranges[axis] = whole[first:last:step]
    return movement.Slice(tuple(ranges), tuple(dropped)), stored.operands(0)


def _encode_strided_slice(node: NodeToWrite) -> Encoded:
    ranges = node.op.ranges
    begins, steps = [r.start for r in ranges], [r.step for r in ranges]
    ends = [r[-1] + (1 if r.step > 0 else -1) for r in ranges]
    options = {
        # An end of -1 would count from the back, so the mask says that the slice runs past the first element.
        "EndMask": sum(1 << axis for axis, end in enumerate(ends) if end < 0),
        "ShrinkAxisMask": sum(1 << axis for axis in node.op.dropped),
    }
    operands = [*node.inputs, constant(begins), constant(ends), constant(steps)]
    return Encoded(operands, options, 4 if len(ranges) > 4 else 1)  # type: ignore[arg-type]


def _decode_slice(stored: StoredOperator) -> Decoded:
    axes = zip(stored.tensor(0).shape, stored.integers(1), stored.integers(2), strict=True)
    ranges = tuple(range(begin, length if size == -1 else begin + size) for length, begin, size in axes)
    return movement.Crop(ranges), stored.operands(0)


def _encode_slice(node: NodeToWrite) -> Encoded:
    begins, sizes = [r.start for r in node.op.ranges], [len(r) for r in node.op.ranges]
    return Encoded([*node.inputs, constant(begins), constant(sizes)], version=5 if len(sizes) > 4 else 1)


def _check_pieces(shape: Shape, axis: int, sizes: list[int]) -> tuple[int, ...]:
    require(sum(sizes) == shape[axis], f"its pieces do not make up shape {shape}")
    return tuple(sizes)


def _decode_split(stored: StoredOperator) -> Decoded:
    """The file's operands are the axis and then the input."""
    shape, axis, count = stored.tensor(1).shape, stored.axis(stored.integers(0)[0], 1), len(stored.outputs)
    return movement.Split(axis, _check_pieces(shape, axis, [shape[axis] // count] * count)), stored.operands(1)


def _encode_split(node: NodeToWrite) -> Encoded:
    return Encoded([constant(node.op.axis), *node.inputs], {"NumSplits": len(node.results)})


def _decode_split_v(stored: StoredOperator) -> Decoded:
    shape, axis, sizes = stored.tensor(0).shape, stored.axis(stored.integers(2)[0]), stored.integers(1)
    require(len(sizes) == len(stored.outputs), f"it has {len(stored.outputs)} outputs")
    rest = shape[axis] - sum(size for size in sizes if size != -1)  # A size of -1 stands for this.
    sizes = [rest if size == -1 else size for size in sizes]
    return movement.SplitV(axis, _check_pieces(shape, axis, sizes)), stored.operands(0)


def _encode_split_v(node: NodeToWrite) -> Encoded:
    return Encoded([*node.inputs, constant(node.op.sizes), constant(node.op.axis)], {"NumSplits": len(node.results)})


def _decode_unpack(stored: StoredOperator) -> Decoded:
    axis = stored.axis(stored.options["Axis"])
    _check_pieces(stored.tensor(0).shape, axis, [1] * len(stored.outputs))
    return movement.Unpack(axis), stored.operands(0)


def _encode_unpack(node: NodeToWrite) -> Encoded:
    return Encoded(node.inputs, {"Num": len(node.results), "Axis": node.op.axis})


def _decode_gather(stored: StoredOperator) -> Decoded:
    batch_dims = stored.options["BatchDims"]
    if batch_dims < 0:
        batch_dims = stored.axis(batch_dims, 1)
    return indexing.Gather(stored.axis(stored.options["Axis"]), batch_dims), stored.operands(0, 1)


def _encode_gather(node: NodeToWrite) -> Encoded:
    options = {"Axis": node.op.axis, "BatchDims": node.op.batch_dims}
    return Encoded(node.inputs, options, 5 if node.op.batch_dims else 1)


def _encode_select(node: NodeToWrite) -> Encoded:
    return Encoded(node.inputs, version=3 if len(node.results[0].shape) == 5 else 1)


def _decode_embedding_lookup(stored: StoredOperator) -> Decoded:
    dequantizes = stored.tensor(1).dtype != stored.file.tensors[stored.outputs[0]].dtype
    return indexing.DequantizingLookup() if dequantizes else indexing.EmbeddingLookup(), stored.operands(0, 1)


def _encode_dynamic_update_slice(node: NodeToWrite) -> Encoded:
    return Encoded(node.inputs, version=2 if node.operands[2].dtype == "int64" else 1)


def _decode_top_k(stored: StoredOperator) -> Decoded:
    positions = stored.file.tensors[stored.outputs[-1]].dtype
    require(positions == "int32", f"its positions are {positions}")
    return indexing.TopK(stored.integers(1)[0]), stored.operands(0)


def _encode_top_k(node: NodeToWrite) -> Encoded:
    return Encoded([*node.inputs, constant(node.op.count)])


def _decode_one_hot(stored: StoredOperator) -> Decoded:
    """The file's operands are the indices, the depth, the value at each index and the value elsewhere."""
    axis = stored.options["Axis"]
    if axis == -1:
        axis = len(stored.output_shape) - 1
    return indexing.OneHot(stored.integers(1)[0], axis), stored.operands(0, 2, 3)


def _encode_one_hot(node: NodeToWrite) -> Encoded:
    indices, on, off = node.inputs
    return Encoded([indices, constant(node.op.depth), on, off], {"Axis": node.op.axis})


BUILTINS = (
    Builtin(
        "STRIDED_SLICE",
        movement.Slice,
        "StridedSliceOptions",
        {"int8": 2, "bool": 3},
        _decode_strided_slice,
        _encode_strided_slice,
    ),
    Builtin("SLICE", movement.Crop, "", {"int8": 2, "int16": 4}, _decode_slice, _encode_slice),
    Builtin("SPLIT", movement.Split, "SplitOptions", {"int8": 2, "int32": 3, "int16": 4}, _decode_split, _encode_split),
    Builtin("SPLIT_V", movement.SplitV, "SplitVOptions", INT8_IN_2, _decode_split_v, _encode_split_v),
    Builtin(
        "UNPACK",
        movement.Unpack,
        "UnpackOptions",
        {"int8": 2, "uint8": 2, "bool": 3, "int16": 4},
        _decode_unpack,
        _encode_unpack,
    ),
    Builtin(
        "GATHER", indexing.Gather, "GatherOptions", {"int8": 2, "bool": 3, "int16": 4}, _decode_gather, _encode_gather
    ),
    Builtin("GATHER_ND", indexing.GatherNd, versions={"int16": 3, "bool": 5}, operands=2),
    Builtin(
        "EMBEDDING_LOOKUP", (indexing.EmbeddingLookup, indexing.DequantizingLookup), decode=_decode_embedding_lookup
    ),
    Builtin(
        "DYNAMIC_UPDATE_SLICE",
        indexing.DynamicUpdateSlice,
        versions={"int16": 4},
        encode=_encode_dynamic_update_slice,
        operands=3,
    ),
    Builtin("TOPK_V2", indexing.TopK, "", INT8_IN_2_INT16_IN_3, _decode_top_k, _encode_top_k),
    Builtin("SELECT", indexing.Select, encode=_encode_select, operands=3),
    Builtin("SELECT_V2", indexing.SelectV2, operands=3),
    Builtin("ONE_HOT", indexing.OneHot, "OneHotOptions", {}, _decode_one_hot, _encode_one_hot),
)
