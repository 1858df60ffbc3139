"""exp, log, logistic, tanh and 1 / sqrt in fixed point, with the roundings of the gemmlowp scheme.

Qm is a signed fixed-point format with m integer bits; the other bits, apart from the sign, are fractional. The
`product` of a Qm and a Qn is a Q(m+n). Values have 32 bits, or 16 if `bits` says so, and are always stored as int32.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jqsim.numerics.words import mulhi, signed, unsigned

ONE = 2**31 - 1  # This is the closest value to 1 in Q0.


def _constant(value: float, integer_bits: int = 0, bits: int = 32) -> Array:
    return jnp.int32(round(value * 2 ** (bits - 1 - integer_bits)))


def product(a: Array, b: Array, bits: int = 32) -> Array:
    """Compute a * b / 2**(bits - 1) with ties rounded up.

    This is Arm's SQRDMULH, unless both operands are the lowest value.
    """
    if bits == 16:
        return (a * b + (1 << 14)) >> 15
    return (mulhi(a, b) << 1) + signed(((unsigned(a * b) >> 30) + 1) >> 1)


def shift_round(x: Array, count: Array | int) -> Array:
    """Compute x / 2**count with ties rounded away from zero, for counts from 0 to 31."""
    mask = (jnp.int32(1) << count) - 1
    return (x >> count) + signed((x & mask) > (mask >> 1) + signed(x < 0))


def _shift_saturate(x: Array, count: int, bits: int = 32) -> Array:
    most = ONE >> (32 - bits)
    limit = most >> count
    return jnp.where(x > limit, most, jnp.maximum(x, -limit - 1) << count)


def exp_negative(x: Array, integer_bits: int, bits: int = 32) -> Array:
    """Compute exp(x) in Q0, for x <= 0.

    x splits into a part in [-1/4, 0), which takes a fourth-order Taylor series around -1/8, and a
    whole number of quarters, each bit of which multiplies the result by a constant.
    """
    quarter, one = 1 << (bits - 3 - integer_bits), ONE >> (32 - bits)
    part = (x & (quarter - 1)) - quarter
    t = (part << integer_bits) + (1 << (bits - 4))
    t2 = product(t, t, bits)
    high_terms = product(shift_round(product(t2, t2, bits), 2) + product(t2, t, bits), _constant(1 / 3, 0, bits), bits)
    centre = _constant(math.exp(-1 / 8), 0, bits)
    result = jnp.minimum(centre + product(centre, t + shift_round(high_terms + t2, 1), bits), one)
    for bit in range(integer_bits + 2):
        factor = _constant(math.exp(-(2.0 ** (bit - 2))), 0, bits)
        result = jnp.where(((part - x) & (quarter << bit)) != 0, product(result, factor, bits), result)
    return jnp.where(x == 0, one, result)


def _two_over_one_plus(x: Array, bits: int) -> Array:
    """Compute 2 / (1 + x) in Q2, for x in [0, 1] in Q0, by three Newton steps from the best linear estimate."""
    half = (x >> 1) + (1 << (bits - 2))
    estimate = _constant(48 / 17, 2, bits) + product(half, _constant(-32 / 17, 2, bits), bits)
    for _ in range(3):
        error = _constant(1, 2, bits) - product(half, estimate, bits)
        estimate += _shift_saturate(product(estimate, error, bits), 2, bits)
    return estimate


def one_over_one_plus(x: Array, bits: int = 32) -> Array:
    """Compute 1 / (1 + x) for x in [0, 1]. The input and the result are in Q0."""
    return _shift_saturate(_two_over_one_plus(x, bits), 1, bits)


def logistic(x: Array, integer_bits: int, bits: int = 32) -> Array:
    """Compute 1 / (1 + exp(-x)) in Q0."""
    upper = one_over_one_plus(exp_negative(-jnp.abs(x), integer_bits, bits), bits)
    return jnp.where(x == 0, 1 << (bits - 2), jnp.where(x > 0, upper, (ONE >> (32 - bits)) - upper))


def tanh(x: Array, integer_bits: int, bits: int = 32) -> Array:
    """Compute 2 / (1 + exp(-2x)) - 1 in Q0. x is doubled by reading it with one more integer bit."""
    twice = _two_over_one_plus(exp_negative(-jnp.abs(x), integer_bits + 1, bits), bits)
    return jnp.sign(x) * _shift_saturate(twice - _constant(1, 2, bits), 2, bits)


def inverse_root_as_multiplier(n: Array) -> tuple[Array, Array]:
    """Compute 1 / sqrt(n) as a multiplier and a right shift, by five Newton steps in Q3 that start at 1."""
    pairs = (lax.clz(n) - 1) // 2 - 1  # Multiplying by 4**pairs moves n into [2**27, 2**29).
    moved = jnp.where(pairs < 0, n >> 2, n << 2 * jnp.maximum(pairs, 0))
    half, x = shift_round(moved >> 1, 1), _constant(1, 3)
    for _ in range(5):
        cube = _shift_saturate(product(product(x, x), x), 6)
        x = _shift_saturate(product(_constant(1.5, 3), x) - product(half, cube), 3)
    multiplier = product(x, _constant(math.sqrt(0.5))) << jnp.maximum(pairs - 11, 0)
    return jnp.where(n <= 1, ONE, multiplier), 31 + jnp.where(n <= 1, 0, jnp.maximum(11 - pairs, 0))


def inverse_root(n: Array) -> Array:
    """Compute 2**20 / sqrt(n) for whole numbers from 1 to 2**16."""
    multiplier, shift = inverse_root_as_multiplier(n)
    return ((multiplier >> (shift - 21)) + 1) >> 1


def log(x: Array) -> Array:
    """Compute the natural logarithm in Q5, for x >= 1 in Q12.

    x is written as r * 2**power, with r in [sqrt(1/2), 1) and the power a multiple of 1/2. A rational function then
    gives the logarithm of r relative to the middle of that range, 2**(-1/4).
    """
    root_half, middle, root = _constant(math.sqrt(0.5)), _constant(2**-0.25), 2**0.25
    zeros, lower_zeros = lax.clz(x), lax.clz(product(x, root_half))
    doubled = _shift_saturate(product(x << (zeros - 1), root_half), 1)
    r = jnp.minimum(doubled, jnp.where(lower_zeros > zeros, ONE, x << (zeros - 1)))
    power = jnp.maximum(4 * (12 - zeros) + 1, 4 * (13 - lower_zeros) - 1) << 23  # It is in Q6, and less by 1/4.
    p, q = (r >> 1) + (middle >> 1) + ((r | middle) & 1), 2 * (r - middle)
    square = product(q, q)
    top = product(q, r) + product(product(q, square), _constant(11 / 240 * root))
    bottom = product(p, _constant(2 / root - root) + q + product(_constant(root / 20), square))
    bottom += product(_constant(root / 4), q)
    total = product(power, _constant(math.log(2))) + product(shift_round(top, 6), one_over_one_plus(bottom))
    return _shift_saturate(total, 1)
