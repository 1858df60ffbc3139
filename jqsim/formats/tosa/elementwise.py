"""Elementwise operators and conversions in TOSA."""

import dataclasses

import jax
import numpy as np

from jqsim.formats.tosa.block import TosaValue, constant
from jqsim.formats.tosa.layer import TosaLayer, Translator
from jqsim.ir.op import OPERATORS
from jqsim.ops.curves import Curve


def _aligned(layer: TosaLayer, index: int) -> TosaValue:
    """Rescale an operand to the common scale of an addition or a squared difference."""
    x, scale, left = layer.codes[index], layer.multipliers[index], layer.kernel.left_shift(layer)
    # The multiplier is exactly one half, so nothing is rounded.
    if left and (scale.multiplier, scale.shift) == (2**30, 31):
        return layer.block.rescale(x, 2**30, 31 - left, "single", "int32", layer.inputs[index].zero_point)
    if x.dtype == "int8":
        shifted = layer.block.rescale(x, 2**30, 30 - left, "single", "int32", layer.inputs[index].zero_point)
        return layer.scaled(shifted, scale)
    return layer.scaled(layer.block.each("MUL", layer.widened(index), 1 << left), scale)


def _add(layer: TosaLayer) -> TosaValue:
    if not layer.result.scaled:
        return layer.block.each(layer.op.kind.upper(), *layer.codes)
    return layer.to_output(layer.block.each(layer.op.kind.upper(), _aligned(layer, 0), _aligned(layer, 1)))


def _squared_difference(layer: TosaLayer) -> TosaValue:
    difference = layer.block.each("SUB", _aligned(layer, 0), _aligned(layer, 1))
    return layer.to_output(layer.block.each("MUL", difference, difference))


def _mul(layer: TosaLayer) -> TosaValue:
    if not layer.result.scaled:
        return layer.block.each("MUL", *layer.codes)
    return layer.to_output(layer.block.each("MUL", layer.widened(0), layer.widened(1)))


def _extreme(layer: TosaLayer) -> TosaValue:
    block = layer.block
    y = block.each(layer.op.kind.upper(), *(block.cast(x, "int32") for x in layer.codes))
    return block.cast(y, layer.result.dtype)


def _floor_div(layer: TosaLayer) -> TosaValue:
    """INTDIV truncates, so subtract one from a negative quotient that leaves a remainder."""
    (a, b), each = layer.codes, layer.block.each
    quotient = each("INTDIV", a, b)
    lower = layer.block.shift_right(each("BITWISE_XOR", a, b), 31, rounding=False)
    whole = each("EQUAL", each("MUL", quotient, b), a, dtype="bool")
    return each("ADD", quotient, each("SELECT", whole, 0, lower))


def _rectifier(layer: TosaLayer) -> TosaValue:
    """Rescale the positive and the negative part separately, and add them. One of the two is always 0."""
    x, (above, below), block = layer.widened(), layer.multipliers, layer.block
    positive, negative = block.each("MAXIMUM", x, 0), block.each("MINIMUM", x, 0)
    if layer.op.kind == "prelu":
        sloped = layer.scaled(block.each("MUL", negative, layer.widened(1)), below)
    else:
        sloped = block.each("MUL", layer.scaled(negative, below), int(np.sign(layer.op.slope)))
    total = block.each("ADD", layer.scaled(positive, above), sloped)
    return layer.saturated(block.clamp(total, -(2**16), 2**16))


def _curve(layer: TosaLayer) -> TosaValue:
    """Write a function as a TABLE. For int8 it holds the kernel's result at each code, and for int16 its knots."""
    (x,) = layer.codes
    if x.dtype == "int16":
        return layer.block.cast(layer.block.table(x, layer.table), "int16")
    table = jax.jit(lambda codes: layer.kernel.run(dataclasses.replace(layer, codes=[codes])).codes)
    return layer.block.table(x, np.asarray(table(np.arange(-128, 128, dtype=np.int8))).clip(-128, 127))


def _leaky_relu(layer: TosaLayer) -> TosaValue:
    return _curve(layer) if layer.result.dtype == "int8" else _rectifier(layer)


def _requantize(layer: TosaLayer) -> TosaValue:
    return layer.to_output(layer.codes[0], layer.inputs[0].zero_point) if layer.multipliers else layer.codes[0]


def _quantize(layer: TosaLayer) -> TosaValue:
    block = layer.block
    steps = block.each("MUL", layer.codes[0], float(np.float32(1) / layer.output.scale))
    return layer.saturated(block.clamp(block.cast(steps, "int32"), -(2**17), 2**17))


def _dequantize(layer: TosaLayer) -> TosaValue:
    return layer.block.each(
        "MUL", layer.block.cast(layer.widened(), "float32"), constant(layer.inputs[0].scale, "float32")
    )


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(("add", "sub"), _add),
    **dict.fromkeys(("maximum", "minimum"), _extreme),
    **{op.kind: _curve for op in OPERATORS.values() if issubclass(op, Curve)},
    "rsqrt": _curve,
    **dict.fromkeys(("requantize", "relu", "relu6"), _requantize),
    "squared_difference": _squared_difference,
    "mul": _mul,
    "floor_div": _floor_div,
    "prelu": _rectifier,
    "leaky_relu": _leaky_relu,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "cast": lambda layer: layer.block.cast(layer.codes[0], layer.result.dtype),
}
