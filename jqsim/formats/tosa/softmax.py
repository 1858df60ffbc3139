"""Softmax from TOSA's integer operators, step for step as `kernels/softmax.py` computes it."""

import jax
import numpy as np

from jqsim.formats.tosa.block import Block, Value
from jqsim.formats.tosa.step import Rule, Step
from jqsim.kernels.softmax import exponentials
from jqsim.numerics.fixedpoint import ONE
from jqsim.numerics.multiplier import Multiplier


def _softmax(step: Step) -> Value:
    (x,), block = step.codes, step.block
    largest = block.reduce("REDUCE_MAX", x, [-1])
    below = block.each("SUB", block.cast(x, "int32"), block.cast(largest, "int32"))
    return (_fixed_point if x.dtype == "int8" else _interpolated)(step, below)


def _look_up(block: Block, codes: Value, table: np.ndarray) -> Value:
    """A table of 256 positive int32s is four of int8, one for each byte."""
    top, *rest = (block.centred(block.table(codes, (table >> shift & 255) - 128), -128) for shift in (24, 16, 8, 0))
    for byte in rest:
        top = block.each("ADD", block.each("LOGICAL_LEFT_SHIFT", top, 8), byte)
    return top


def _reciprocal(block: Block, half: Value) -> Value:
    """1 / (2 * half) in Q0, for `half` from 1/2 to 1 in Q0. MUL with a shift of 31 is the fixed-point product."""
    each = block.each
    estimate = each("ADD", each("MUL", half, round(-32 / 17 * 2**29), shift=31), round(48 / 17 * 2**29))
    for _ in range(3):
        error = each("SUB", 2**29, each("MUL", half, estimate, shift=31))
        estimate = each("ADD", estimate, each("MUL", each("MUL", estimate, error, shift=31), 4))
    return each("ADD", estimate, each("MINIMUM", estimate, each("SUB", ONE, estimate)))  # Doubled, and saturated.


def _fixed_point(step: Step, below: Value) -> Value:
    block, each, bits = step.block, step.block.each, 8 if step.result.dtype == "int8" else 16
    table = np.asarray(jax.jit(exponentials)(step.multipliers[0]))[::-1]
    powers = _look_up(block, block.rescale(below, 2**30, 30, "single", "int8", zero_out=127), table)
    total = block.reduce("REDUCE_SUM", block.shift_right(powers, 12), [-1])
    zeros = each("CLZ", total)
    reciprocal = _reciprocal(block, each("LOGICAL_LEFT_SHIFT", total, each("SUB", zeros, 1)))
    count = block.clamp(each("SUB", 42 - bits, zeros), None, 31)
    twice = block.shift_right(each("MUL", powers, reciprocal, shift=31), count, rounding=False)
    return step.saturated(block.shift_right(twice, 1))


def _interpolated(step: Step, below: Value) -> Value:
    block, each, (exp, reciprocal) = step.block, step.block.each, step.kernel.knots
    scale = Multiplier(step.table[0], step.table[1], step.kernel.arithmetic.rounding)
    # A gap that would pass RESCALE's range is far beyond the table's end.
    scaled = step.scaled(block.clamp(below, -(1 << min(int(scale.shift) - 1, 31)), None), scale)
    powers = block.table(block.cast(block.clamp(each("ADD", scaled, 32767), -32768, None), "int16"), exp)
    total = block.reduce("REDUCE_SUM", powers, [-1])
    zeros = each("CLZ", total)
    fraction = each("SUB", block.shift_right(each("LOGICAL_LEFT_SHIFT", total, each("SUB", zeros, 1)), 14), 3 << 15)
    share = block.table(block.rescale(fraction, 2**30, 30, "single", "int16"), reciprocal)
    return step.saturated(block.shift_right(each("MUL", powers, share), each("SUB", 31, zeros)))


RULES: dict[str, Rule] = {"softmax": _softmax}
