"""Pools, reductions and resizing."""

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
from jqsim.formats.tflite.schema import enum_value
from jqsim.ops import reductions
from jqsim.ops.pooling import AveragePool, L2Pool, MaxPool, Pool
from jqsim.ops.resize import ResizeBilinear, ResizeNearest
from jqsim.ops.sums import Cumsum, L2Normalization


def _pool(name: str, op: type[Pool]) -> Builtin:
    def decode(stored: StoredOperator) -> Decoded:
        window = stored.options["FilterHeight"], stored.options["FilterWidth"]
        return op(window, **stored.window_fields()), stored.operands(0)

    def encode(node: NodeToWrite) -> Encoded:
        height, width = node.op.window
        return Encoded(node.inputs, {**node.window_options(), "FilterHeight": height, "FilterWidth": width})

    return Builtin(name, op, "Pool2DOptions", INT8_IN_2_INT16_IN_3, decode, encode)


def _reduction(name: str, op: type[reductions.Reduction], versions: dict[str, int]) -> Builtin:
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


def _position(name: str, op: type[reductions.Reduction], options: str) -> Builtin:
    def decode(stored: StoredOperator) -> Decoded:
        return op((stored.axis(stored.integers(1)[0]),)), stored.operands(0)

    def encode(node: NodeToWrite) -> Encoded:
        output_type = enum_value("TensorType", node.results[0].dtype.upper())
        return Encoded([*node.inputs, constant(node.op.axes[0])], {"OutputType": output_type})

    return Builtin(name, op, options, {"int8": 2, "bool": 3}, decode, encode)


def _decode_cumsum(stored: StoredOperator) -> Decoded:
    op = Cumsum(stored.axis(stored.integers(1)[0]), stored.options["Exclusive"], stored.options["Reverse"])
    return op, stored.operands(0)


def _encode_cumsum(node: NodeToWrite) -> Encoded:
    return Encoded([*node.inputs, constant(node.op.axis)], {"Exclusive": node.op.exclusive, "Reverse": node.op.reverse})


def _decode_l2_normalization(stored: StoredOperator) -> Decoded:
    require(stored.activation() == "none", "it has a fused activation")
    return L2Normalization(), stored.operands(0)


def _encode_l2_normalization(node: NodeToWrite) -> Encoded:
    return Encoded(node.inputs, node.activation_options())


BUILTINS = (
    _pool("AVERAGE_POOL_2D", AveragePool),
    _pool("MAX_POOL_2D", MaxPool),
    _pool("L2_POOL_2D", L2Pool),
    _reduction("MEAN", reductions.Mean, INT8_IN_2_INT16_IN_3),
    _reduction("SUM", reductions.Sum, INT8_IN_2),
    _reduction("REDUCE_MAX", reductions.ReduceMax, INT8_IN_2_INT16_IN_3),
    _reduction("REDUCE_MIN", reductions.ReduceMin, INT8_IN_2_INT16_IN_3),
    _reduction("REDUCE_PROD", reductions.ReduceProd, {"int8": 2, "int16": 2}),
    _reduction("REDUCE_ALL", reductions.ReduceAll, {}),
    _reduction("REDUCE_ANY", reductions.ReduceAny, {}),
    _position("ARG_MAX", reductions.ArgMax, "ArgMaxOptions"),
    _position("ARG_MIN", reductions.ArgMin, "ArgMinOptions"),
    Builtin("CUMSUM", Cumsum, "CumsumOptions", {}, _decode_cumsum, _encode_cumsum),
    Builtin(
        "L2_NORMALIZATION",
        L2Normalization,
        "L2NormOptions",
        INT8_IN_2,
        _decode_l2_normalization,
        _encode_l2_normalization,
    ),
    _resize("RESIZE_BILINEAR", ResizeBilinear, "ResizeBilinearOptions"),
    _resize("RESIZE_NEAREST_NEIGHBOR", ResizeNearest, "ResizeNearestNeighborOptions"),
)
