"""Builtins that reshape, rearrange, pad or join tensors, and compute nothing."""

import math
from collections.abc import Callable

import numpy as np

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
from jqsim.formats.tflite.schema import enum_name, enum_value
from jqsim.formats.tflite.tables import ABSENT, integers
from jqsim.ir.op import Op
from jqsim.ir.tensor import Shape
from jqsim.ops import blocks, movement, unscaled


def _to_declared_shape(op: Callable[[Shape], Op]) -> Callable[[StoredOperator], Decoded]:
    """The decoder of an operator whose one field is its output's shape."""
    return lambda stored: (op(stored.output_shape), stored.operands(0))


def _encode_with_shape(node: NodeToWrite) -> Encoded:
    return Encoded([*node.inputs, constant(node.op.to)])


def _given_shape(position: int) -> Callable[[StoredOperator], list[int]]:
    return lambda stored: stored.integers(position)


def _reshaped(stored: StoredOperator) -> list[int]:
    """A length of -1 stands for whatever is left."""
    lengths = stored.integers(1)
    rest = stored.tensor(0).size // max(abs(math.prod(lengths)), 1)
    return [rest if n == -1 else n for n in lengths]


def _squeezed(stored: StoredOperator) -> list[int]:
    axes = [stored.axis(axis) for axis in integers(stored.options["SqueezeDims"])]
    return [n for axis, n in enumerate(stored.tensor(0).shape) if (axis not in axes if axes else n != 1)]


def _expanded(stored: StoredOperator) -> list[int]:
    shape = stored.tensor(0).shape
    axis = stored.integers(1)[0] % (len(shape) + 1)
    return [*shape[:axis], 1, *shape[axis:]]


def _decode_fill(stored: StoredOperator) -> Decoded:
    """The file's operands are the shape and then the value."""
    return movement.Fill(stored.output_shape, stored.file.values(stored.inputs[0]) is None), stored.operands(1)


def _encode_fill(node: NodeToWrite) -> Encoded:
    return Encoded([constant(node.op.to), *node.inputs])


def _decode_range(stored: StoredOperator) -> Decoded:
    (first,), (limit,), (step,) = map(stored.integers, range(3))
    require(step, "it has a step of 0")
    return unscaled.Range(max(-((first - limit) // step), 0)), stored.operands(0, 1, 2)


def _decode_tile(stored: StoredOperator) -> Decoded:
    return movement.Tile(tuple(stored.integers(1))), stored.operands(0)


def _encode_tile(node: NodeToWrite) -> Encoded:
    return Encoded([*node.inputs, constant(node.op.repeats)])


def _decode_reverse(stored: StoredOperator) -> Decoded:
    return movement.Reverse(tuple(sorted(stored.axis(axis) for axis in stored.integers(1)))), stored.operands(0)


def _encode_reverse(node: NodeToWrite) -> Encoded:
    return Encoded([*node.inputs, constant(node.op.axes)])


def _pairs(numbers: list[int]) -> tuple[tuple[int, int], ...]:
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))


def _decode_space_to_batch(stored: StoredOperator) -> Decoded:
    misdeclared = tuple(integers(stored.file.stored[stored.outputs[0]]["Shape"])) != stored.output_shape
    return blocks.SpaceToBatch(tuple(stored.integers(1)), _pairs(stored.integers(2)), misdeclared), stored.operands(0)


def _decode_batch_to_space(stored: StoredOperator) -> Decoded:
    return blocks.BatchToSpace(tuple(stored.integers(1)), _pairs(stored.integers(2))), stored.operands(0)


def _encode_batch_blocks(node: NodeToWrite) -> Encoded:
    operands: list[int | np.ndarray] = [*node.inputs, constant(node.op.block), constant(node.op.margins)]
    return Encoded(operands, version=1 if len(node.input_shape) == 4 else 3)


def _encode_broadcast_to(node: NodeToWrite) -> Encoded:
    return _encode_with_shape(node)._replace(version=2)  # No runtime has a version 1.


def _extra_axes(longer: Shape, shorter: Shape) -> list[int]:
    """The axes of length 1 whose removal turns one shape into the other."""
    remaining, extra = list(shorter), []
    for axis, size in enumerate(longer):
        if remaining and remaining[0] == size:
            remaining.pop(0)
        else:
            extra.append(axis)
    require(not remaining, f"its shapes {longer} and {shorter} differ in more than axes of length 1")
    return extra


def _encode_squeeze(node: NodeToWrite) -> Encoded:
    axes = _extra_axes(node.input_shape, node.op.to)
    require(axes or 1 not in node.input_shape, "it removes no axis, which a SQUEEZE cannot say")
    return Encoded(node.inputs, {"SqueezeDims": constant(axes)})


def _encode_expand_dims(node: NodeToWrite) -> Encoded:
    axes = _extra_axes(node.op.to, node.input_shape)
    require(len(axes) == 1, f"it adds {len(axes)} axes, and an EXPAND_DIMS adds one")
    return Encoded([*node.inputs, constant(axes[0])])


def _encode_shape(node: NodeToWrite) -> Encoded:
    return Encoded(node.inputs, {"OutType": enum_value("TensorType", node.results[0].dtype.upper())})


def _decode_transpose(stored: StoredOperator) -> Decoded:
    return movement.Transpose(tuple(stored.axis(axis) for axis in stored.integers(1))), stored.operands(0)


def _encode_transpose(node: NodeToWrite) -> Encoded:
    version = {5: 4, 6: 6, 7: 8, 8: 8}.get(len(node.input_shape), 1)
    return Encoded([*node.inputs, constant(node.op.order)], version=version)


def _pad(name: str, operands: int) -> Builtin:
    """PAD fills with zero, and PADV2 with the value of a further operand."""

    def decode(stored: StoredOperator) -> Decoded:
        x, fill = stored.operands(0, 2)
        return movement.Pad(_pairs(stored.integers(1))), [x] if fill == ABSENT else [x, fill]

    def encode(node: NodeToWrite) -> Encoded:
        x, *fill = node.inputs
        return Encoded([x, constant(node.op.widths), *fill], version=4 if len(node.input_shape) > 4 else 1)

    versions = {"int8": 2, "int16": 3, "bool": 5}
    return Builtin(name, movement.Pad, "", versions, decode, encode, applies=lambda node: len(node.inputs) == operands)


def _decode_mirror_pad(stored: StoredOperator) -> Decoded:
    widths, mode = stored.integers(1), enum_name("MirrorPadMode", stored.options["Mode"])
    require(mode in ("REFLECT", "SYMMETRIC"), f"{mode} is not a kind of mirror padding")
    return movement.MirrorPad(_pairs(widths), mode == "SYMMETRIC"), stored.operands(0)


def _encode_mirror_pad(node: NodeToWrite) -> Encoded:
    mode = enum_value("MirrorPadMode", node.op.mode.upper())
    return Encoded([*node.inputs, constant(node.op.widths)], {"Mode": mode})


def _decode_concatenation(stored: StoredOperator) -> Decoded:
    require(stored.activation() == "none", "it has a fused activation")
    return movement.Concatenate(stored.axis(stored.options["Axis"])), stored.inputs


def _encode_concatenation(node: NodeToWrite) -> Encoded:
    return Encoded(node.inputs, {"Axis": node.op.axis})


def _decode_pack(stored: StoredOperator) -> Decoded:
    axis = stored.options["Axis"]
    return movement.Pack(axis + len(stored.output_shape) if axis < 0 else axis), stored.inputs


def _encode_pack(node: NodeToWrite) -> Encoded:
    return Encoded(node.inputs, {"ValuesCount": len(node.inputs), "Axis": node.op.axis})


BUILTINS = (
    Builtin(
        "RESHAPE",
        movement.Reshape,
        "",
        {},
        _to_declared_shape(movement.Reshape),
        _encode_with_shape,
        shape_operand=1,
        output_shape=_reshaped,
    ),
    Builtin(
        "BROADCAST_TO",
        movement.BroadcastTo,
        "",
        {"int8": 3, "int16": 3},
        _to_declared_shape(movement.BroadcastTo),
        _encode_broadcast_to,
        shape_operand=1,
        output_shape=_given_shape(1),
    ),
    Builtin(
        "SQUEEZE",
        movement.Squeeze,
        "SqueezeOptions",
        {},
        _to_declared_shape(movement.Squeeze),
        _encode_squeeze,
        output_shape=_squeezed,
    ),
    Builtin(
        "EXPAND_DIMS",
        movement.ExpandDims,
        "",
        {},
        _to_declared_shape(movement.ExpandDims),
        _encode_expand_dims,
        output_shape=_expanded,
    ),
    Builtin(
        "FILL",
        movement.Fill,
        "",
        {"bool": 2, "int8": 3, "int16": 3},
        _decode_fill,
        _encode_fill,
        shape_operand=0,
        output_shape=_given_shape(0),
    ),
    Builtin("TILE", movement.Tile, "", {"int8": 3}, _decode_tile, _encode_tile),
    Builtin("REVERSE_V2", movement.Reverse, "", {"bool": 2, "int8": 3}, _decode_reverse, _encode_reverse),
    Builtin("RANGE", unscaled.Range, "", {"int64": 2}, _decode_range),
    Builtin("BROADCAST_ARGS", unscaled.BroadcastArgs, operands=2),
    Builtin(
        "SPACE_TO_BATCH_ND",
        blocks.SpaceToBatch,
        "",
        {"int8": 2, "int16": 4},
        _decode_space_to_batch,
        _encode_batch_blocks,
    ),
    Builtin(
        "BATCH_TO_SPACE_ND",
        blocks.BatchToSpace,
        "",
        {"int8": 2, "int16": 4},
        _decode_batch_to_space,
        _encode_batch_blocks,
    ),
    Builtin("SHAPE", unscaled.ShapeOf, "ShapeOptions", encode=_encode_shape),
    Builtin(
        "TRANSPOSE", movement.Transpose, "", {"int8": 2, "bool": 3, "int16": 5}, _decode_transpose, _encode_transpose
    ),
    _pad("PAD", operands=1),
    _pad("PADV2", operands=2),
    Builtin(
        "MIRROR_PAD",
        movement.MirrorPad,
        "MirrorPadOptions",
        INT8_IN_2_INT16_IN_3,
        _decode_mirror_pad,
        _encode_mirror_pad,
    ),
    Builtin("DEPTH_TO_SPACE", blocks.DepthToSpace, "DepthToSpaceOptions", INT8_IN_2, fields={"BlockSize": "size"}),
    Builtin("SPACE_TO_DEPTH", blocks.SpaceToDepth, "SpaceToDepthOptions", INT8_IN_2, fields={"BlockSize": "size"}),
    Builtin(
        "CONCATENATION",
        movement.Concatenate,
        "ConcatenationOptions",
        INT8_IN_2_INT16_IN_3,
        _decode_concatenation,
        _encode_concatenation,
    ),
    Builtin("PACK", movement.Pack, "PackOptions", INT8_IN_2_INT16_IN_3, _decode_pack, _encode_pack),
)
