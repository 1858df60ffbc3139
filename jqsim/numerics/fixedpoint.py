"""exp, logistic and tanh in 32-bit fixed point, with the roundings of the gemmlowp scheme.

Qm is an int32 with m integer bits and 31 - m fractional ones. `product` of a Qm and a Qn is a Q(m+n).
"""

import math

import jax.numpy as jnp
from jax import Array

from jqsim.numerics.words import mulhi, signed, unsigned

ONE = 2**31 - 1  # The nearest that Q0 has.


def _constant(value: float, integer_bits: int = 0) -> Array:
    return jnp.int32(round(value * 2 ** (31 - integer_bits)))


def product(a: Array, b: Array) -> Array:
    """a * b / 2**31, ties up: Arm's SQRDMULH, for operands that are not both -2**31."""
    return (mulhi(a, b) << 1) + signed(((unsigned(a * b) >> 30) + 1) >> 1)


def shift_round(x: Array, count: Array | int) -> Array:
    """x / 2**count, ties away from zero, for counts from 0 to 31."""
    mask = (jnp.int32(1) << count) - 1
    return (x >> count) + signed((x & mask) > (mask >> 1) + signed(x < 0))


def _shift_saturate(x: Array, count: int) -> Array:
    limit = ONE >> count
    return jnp.where(x > limit, ONE, jnp.maximum(x, -limit - 1) << count)


def exp_negative(x: Array, integer_bits: int) -> Array:
    """exp(x) in Q0, for x <= 0 with at most 5 integer bits.

    x splits into a part in [-1/4, 0), which takes a fourth-order Taylor series around -1/8, and a
    whole number of quarters, each bit of which multiplies the result by a constant.
    """
    quarter = 1 << (29 - integer_bits)
    part = (x & (quarter - 1)) - quarter
    t = (part << integer_bits) + (1 << 28)
    t2 = product(t, t)
    high_terms = product(shift_round(product(t2, t2), 2) + product(t2, t), _constant(1 / 3))
    centre = _constant(math.exp(-1 / 8))
    result = centre + product(centre, t + shift_round(high_terms + t2, 1))
    for bit in range(integer_bits + 2):
        factor = _constant(math.exp(-(2.0 ** (bit - 2))))
        result = jnp.where(((part - x) & (quarter << bit)) != 0, product(result, factor), result)
    return jnp.where(x == 0, ONE, result)


def _two_over_one_plus(x: Array) -> Array:
    """2 / (1 + x) in Q2, for x in [0, 1] in Q0: three Newton steps from the best straight line."""
    half = (x >> 1) + (1 << 30)
    estimate = _constant(48 / 17, 2) + product(half, _constant(-32 / 17, 2))
    for _ in range(3):
        error = _constant(1, 2) - product(half, estimate)
        estimate += _shift_saturate(product(estimate, error), 2)
    return estimate


def one_over_one_plus(x: Array) -> Array:
    """1 / (1 + x), for x in [0, 1], both in Q0."""
    return _shift_saturate(_two_over_one_plus(x), 1)


def logistic(x: Array) -> Array:
    """1 / (1 + exp(-x)), from Q4 to Q0."""
    upper = one_over_one_plus(exp_negative(-jnp.abs(x), 4))
    return jnp.where(x == 0, 1 << 30, jnp.where(x > 0, upper, ONE - upper))


def tanh(x: Array) -> Array:
    """2 / (1 + exp(-2x)) - 1, from Q4 to Q0. Reading the same bits as Q5 doubles x."""
    size = _shift_saturate(_two_over_one_plus(exp_negative(-jnp.abs(x), 5)) - _constant(1, 2), 2)
    return jnp.sign(x) * size
