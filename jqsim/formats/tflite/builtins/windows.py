"""Pools, reductions and resizing."""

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
from jqsim.formats.tflite.schema import enum_value
from jqsim.ops.pooling import AveragePool, MaxPool
from jqsim.ops.reductions import ArgMax, Mean, ReduceMax, Sum
from jqsim.ops.resize import ResizeBilinear, ResizeNearest


def _pool(name: str, op: type[AveragePool | MaxPool]) -> Builtin:
    def decode(stored: StoredOperator) -> Decoded:
        window = stored.options["FilterHeight"], stored.options["FilterWidth"]
        return op(window, **stored.window_fields()), stored.operands(0)

    def encode(node: NodeToWrite) -> Encoded:
        height, width = node.op.window
        return Encoded(node.inputs, {**node.window_options(), "FilterHeight": height, "FilterWidth": width})

    return Builtin(name, op, "Pool2DOptions", INT8_IN_2_INT16_IN_3, decode, encode)


def _reduction(name: str, op: type[Mean | Sum | ReduceMax], versions: dict[str, int]) -> Builtin:
    def decode(stored: StoredOperator) -> Decoded:
        axes = {stored.axis(axis) for axis in stored.integers(1)}
        return op(tuple(sorted(axes)), stored.options["KeepDims"]), stored.operands(0)

    def encode(node: NodeToWrite) -> Encoded:
        return Encoded([*node.inputs, constant(node.op.axes)], {"KeepDims": node.op.keep_dims})

    return Builtin(name, op, "ReducerOptions", versions, decode, encode)


def _resize(name: str, op: type[ResizeBilinear | ResizeNearest], options: str) -> Builtin:
    def decode(stored: StoredOperator) -> Decoded:
        height, width = stored.integers(1)
        corners, half_pixel = stored.options["AlignCorners"], stored.options["HalfPixelCenters"]
        return op((height, width), corners, half_pixel), stored.operands(0)

    def encode(node: NodeToWrite) -> Encoded:
        sampling = {"AlignCorners": node.op.align_corners, "HalfPixelCenters": node.op.half_pixel}
        recent = node.op.half_pixel or (node.op.align_corners and op is ResizeNearest)
        return Encoded([*node.inputs, constant(node.op.size)], sampling, 3 if recent else 1)

    return Builtin(name, op, options, {"int8": 2, "int16": 4}, decode, encode)


def _decode_arg_max(stored: StoredOperator) -> Decoded:
    return ArgMax((stored.axis(stored.integers(1)[0]),)), stored.operands(0)


def _encode_arg_max(node: NodeToWrite) -> Encoded:
    output_type = enum_value("TensorType", node.results[0].dtype.upper())
    return Encoded([*node.inputs, constant(node.op.axes[0])], {"OutputType": output_type})


BUILTINS = (
    _pool("AVERAGE_POOL_2D", AveragePool),
    _pool("MAX_POOL_2D", MaxPool),
    _reduction("MEAN", Mean, INT8_IN_2_INT16_IN_3),
    _reduction("SUM", Sum, INT8_IN_2),
    _reduction("REDUCE_MAX", ReduceMax, INT8_IN_2_INT16_IN_3),
    Builtin("ARG_MAX", ArgMax, "ArgMaxOptions", {"int8": 2, "bool": 3}, _decode_arg_max, _encode_arg_max),
    _resize("RESIZE_BILINEAR", ResizeBilinear, "ResizeBilinearOptions"),
    _resize("RESIZE_NEAREST_NEIGHBOR", ResizeNearest, "ResizeNearestNeighborOptions"),
)
