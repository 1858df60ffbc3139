"""The arithmetic that only 64-bit Arm has, against exact fractions and Python's integers."""

import math
from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jqsim.numerics.fusion import multiply_add
from jqsim.numerics.multiplier import Multiplier

pytestmark = pytest.mark.oldest
FLOATS = st.floats(2.0**-30, 2.0**30, width=32).flatmap(lambda x: st.sampled_from([x, -x]))
fused = jax.jit(lambda a, b, c: multiply_add(a, b, c, fused=True))
rndnu16 = jax.jit(lambda x, multiplier, shift: Multiplier(multiplier, shift, "rndnu16")(x))


@pytest.mark.optimized
@given(FLOATS, FLOATS, FLOATS)
@example(1 + 2.0**-12, 1 + 2.0**-12, 2.0**-60)  # A float64 sum would lose the last term, and see a tie.
@example(1 + 2.0**-12, 1 + 2.0**-12, -1.0)
def test_a_fused_multiply_add_rounds_once(a, b, c):
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    step = Fraction(2) ** (math.frexp(exact)[1] - 24)
    expected, operands = np.float32(round(exact / step) * step), np.float32([a, b, c])
    assert multiply_add(*operands, fused=True) == fused(*operands) == expected


@given(st.integers(-(2**31), 2**31 - 1), st.integers(2**23, 2**24 - 1), st.integers(-31, 8), st.integers(0, 31))
@example(-(2**31), 2**24 - 1, 8, 0)
@example(2**31 - 1, 2**24 - 1, -31, 0)
@example(-3, 2**23, -1, 0)
def test_rndnu16(x, mantissa, exponent, dropped):
    def up(value, bits):
        return math.floor(value / Fraction(2) ** bits + Fraction(1, 2))

    x, short = x >> dropped, up(mantissa, 9)
    found = rndnu16(np.int32(x), np.int32(mantissa << 7), np.int32(31 - exponent))
    if short == 2**15:
        short, exponent = short // 2, exponent + 1
    assert found == up(min(max(up(x, -exponent), -32768), 32767) * short, 15)
