"""Elementwise operators and conversions in TOSA."""

import dataclasses

import jax
import numpy as np

from jqsim.formats.tosa.block import Value, constant
from jqsim.formats.tosa.step import Rule, Step
from jqsim.ir.op import OPERATORS
from jqsim.ops.curves import Curve


def _aligned(step: Step, index: int) -> Value:
    """An operand at the common scale of an addition or a squared difference."""
    x, scale, left = step.codes[index], step.multipliers[index], step.kernel.left_shift(step)
    if left and (scale.multiplier, scale.shift) == (2**30, 31):  # One half, so nothing rounds.
        return step.block.rescale(x, 2**30, 31 - left, "single", "int32", step.inputs[index].zero_point)
    if x.dtype == "int8":
        return step.scaled(
            step.block.rescale(x, 2**30, 30 - left, "single", "int32", step.inputs[index].zero_point), scale
        )
    return step.scaled(step.block.each("MUL", step.widened(index), 1 << left), scale)


def _add(step: Step) -> Value:
    if not step.result.scaled:
        return step.block.each(step.op.kind.upper(), *step.codes)
    return step.to_output(step.block.each(step.op.kind.upper(), _aligned(step, 0), _aligned(step, 1)))


def _squared_difference(step: Step) -> Value:
    difference = step.block.each("SUB", _aligned(step, 0), _aligned(step, 1))
    return step.to_output(step.block.each("MUL", difference, difference))


def _mul(step: Step) -> Value:
    if not step.result.scaled:
        return step.block.each("MUL", *step.codes)
    return step.to_output(step.block.each("MUL", step.widened(0), step.widened(1)))


def _extreme(step: Step) -> Value:
    block = step.block
    y = block.each(step.op.kind.upper(), *(block.cast(x, "int32") for x in step.codes))
    return block.cast(y, step.result.dtype)


def _floor_div(step: Step) -> Value:
    """INTDIV truncates, so take one from a negative quotient that leaves a remainder."""
    (a, b), each = step.codes, step.block.each
    quotient = each("INTDIV", a, b)
    lower = step.block.shift_right(each("BITWISE_XOR", a, b), 31, rounding=False)
    whole = each("EQUAL", each("MUL", quotient, b), a, dtype="bool")
    return each("ADD", quotient, each("SELECT", whole, 0, lower))


def _rectifier(step: Step) -> Value:
    """The parts above and below zero are scaled apart. One of the two is always 0."""
    x, (above, below), block = step.widened(), step.multipliers, step.block
    positive, negative = block.each("MAXIMUM", x, 0), block.each("MINIMUM", x, 0)
    if step.op.kind == "prelu":
        sloped = step.scaled(block.each("MUL", negative, step.widened(1)), below)
    else:
        sloped = block.each("MUL", step.scaled(negative, below), int(np.sign(step.op.slope)))
    total = block.each("ADD", step.scaled(positive, above), sloped)
    return step.saturated(block.clamp(total, -(2**16), 2**16))


def _curve(step: Step) -> Value:
    """An int8 function is its kernel's result at each code, and an int16 one its kernel's knots."""
    (x,) = step.codes
    if x.dtype == "int16":
        return step.block.cast(step.block.table(x, step.table), "int16")
    table = jax.jit(lambda codes: step.kernel.run(dataclasses.replace(step, codes=[codes])).codes)
    return step.block.table(x, np.asarray(table(np.arange(-128, 128, dtype=np.int8))).clip(-128, 127))


def _leaky_relu(step: Step) -> Value:
    return _curve(step) if step.result.dtype == "int8" else _rectifier(step)


def _requantize(step: Step) -> Value:
    return step.to_output(step.codes[0], step.inputs[0].zero_point) if step.multipliers else step.codes[0]


def _quantize(step: Step) -> Value:
    block = step.block
    steps = block.each("MUL", step.codes[0], float(np.float32(1) / step.output.scale))
    return step.saturated(block.clamp(block.cast(steps, "int32"), -(2**17), 2**17))


def _dequantize(step: Step) -> Value:
    return step.block.each("MUL", step.block.cast(step.widened(), "float32"), constant(step.inputs[0].scale, "float32"))


RULES: dict[str, Rule] = {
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
    "cast": lambda step: step.block.cast(step.codes[0], step.result.dtype),
}
