"""Softmax from TOSA's integer operators, step for step as `kernels/softmax.py` computes it."""

import jax
import numpy as np

from jqsim.formats.tosa.block import Block, TosaValue
from jqsim.formats.tosa.layer import TosaLayer, Translator
from jqsim.kernels.softmax import exponentials
from jqsim.numerics.fixedpoint import ONE
from jqsim.numerics.multiplier import Multiplier


def _softmax(layer: TosaLayer) -> TosaValue:
    (x,), block = layer.codes, layer.block
    largest = block.reduce("REDUCE_MAX", x, [-1])
    below = block.each("SUB", block.cast(x, "int32"), block.cast(largest, "int32"))
    return (_fixed_point if x.dtype == "int8" else _interpolated)(layer, below)


def _look_up(block: Block, codes: TosaValue, table: np.ndarray) -> TosaValue:
    """Look up a table of 256 positive int32s, by using one int8 table for each of their four bytes."""
    top, *rest = (block.centred(block.table(codes, (table >> shift & 255) - 128), -128) for shift in (24, 16, 8, 0))
    for byte in rest:
        top = block.each("ADD", block.each("LOGICAL_LEFT_SHIFT", top, 8), byte)
    return top


def _reciprocal(block: Block, half: TosaValue) -> TosaValue:
    """Compute 1 / (2 * half) in Q0, for `half` from 1/2 to 1 in Q0. MUL with shift 31 is the fixed-point product."""
    each = block.each
    estimate = each("ADD", each("MUL", half, round(-32 / 17 * 2**29), shift=31), round(48 / 17 * 2**29))
    for _ in range(3):
        error = each("SUB", 2**29, each("MUL", half, estimate, shift=31))
        estimate = each("ADD", estimate, each("MUL", each("MUL", estimate, error, shift=31), 4))
    # This doubles the estimate, with saturation.
    return each("ADD", estimate, each("MINIMUM", estimate, each("SUB", ONE, estimate)))


def _fixed_point(layer: TosaLayer, below: TosaValue) -> TosaValue:
    block, each, bits = layer.block, layer.block.each, 8 if layer.result.dtype == "int8" else 16
    table = np.asarray(jax.jit(exponentials)(layer.multipliers[0]))[::-1]
    powers = _look_up(block, block.rescale(below, 2**30, 30, "single", "int8", zero_out=127), table)
    total = block.reduce("REDUCE_SUM", block.shift_right(powers, 12), [-1])
    zeros = each("CLZ", total)
    reciprocal = _reciprocal(block, each("LOGICAL_LEFT_SHIFT", total, each("SUB", zeros, 1)))
    count = block.clamp(each("SUB", 42 - bits, zeros), None, 31)
    twice = block.shift_right(each("MUL", powers, reciprocal, shift=31), count, rounding=False)
    return layer.saturated(block.shift_right(twice, 1))


def _interpolated(layer: TosaLayer, below: TosaValue) -> TosaValue:
    block, each, (exp, reciprocal) = layer.block, layer.block.each, layer.kernel.knots
    scale = Multiplier(layer.table[0], layer.table[1], layer.kernel.arithmetic.rounding)
    # A difference too large for RESCALE is far beyond the end of the table, so clamping it changes no result.
    scaled = layer.scaled(block.clamp(below, -(1 << min(int(scale.shift) - 1, 31)), None), scale)
    powers = block.table(block.cast(block.clamp(each("ADD", scaled, 32767), -32768, None), "int16"), exp)
    total = block.reduce("REDUCE_SUM", powers, [-1])
    zeros = each("CLZ", total)
    fraction = each("SUB", block.shift_right(each("LOGICAL_LEFT_SHIFT", total, each("SUB", zeros, 1)), 14), 3 << 15)
    share = block.table(block.rescale(fraction, 2**30, 30, "single", "int16"), reciprocal)
    return layer.saturated(block.shift_right(each("MUL", powers, share), each("SUB", 31, zeros)))


TRANSLATORS: dict[str, Translator] = {"softmax": _softmax}
