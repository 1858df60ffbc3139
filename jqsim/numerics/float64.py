"""Signed float64 arithmetic on the magnitudes of `softfloat`, for kernels that widen float32s and narrow the result.

The exponent has no limit, so nothing overflows until `narrow`. Only finite numbers can be held.
"""

import decimal
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics import softfloat, words
from jqsim.numerics.exponential import high_product
from jqsim.numerics.softfloat import Real
from jqsim.numerics.words import Words

_BITS = softfloat.PRECISION["float64"]
_LN2 = decimal.Context(prec=28).ln(2)
# The series of 2**f in Q1.63, from the last term that matters to the first. Each row is a low and a high word.
_SERIES = np.array([divmod(int(_LN2**n * 2**63) // math.factorial(n), 2**32)[::-1] for n in range(19)], np.uint32)[::-1]


class Float64(NamedTuple):
    negative: Array
    size: Real


def widen(x: Array) -> Float64:
    return Float64(jnp.signbit(x), softfloat.unpack(x))


def _rounded(size: Real, precision: int) -> Real:
    return softfloat.round_mantissa([size.low, size.high], jnp.bool(False), size.exponent, precision)


def narrow(x: Float64) -> Array:
    """The nearest float32. A denormal becomes zero."""
    _, high, exponent = _rounded(x.size, softfloat.PRECISION["float32"])
    power = softfloat.power_of_two(jnp.where(high == 0, 0, exponent - 1).clip(-127, 128))  # The ends are 0 and inf.
    size = words.signed(high >> 8).astype(jnp.float32) * 2.0**-23 * power
    return jnp.where(x.negative, -size, size)


def multiply(a: Float64, b: Float64) -> Float64:
    return Float64(a.negative != b.negative, softfloat.multiply(a.size, b.size, _BITS))


def divide(a: Float64, b: Float64) -> Float64:
    return Float64(a.negative != b.negative, softfloat.divide(a.size, b.size, _BITS))


def _negated_where(negative: Array, x: Words) -> Words:
    return words.select(negative, words.subtract(words.constant(0, len(x)), x), x)


def add(a: Float64, b: Float64) -> Float64:
    """The sum is exact in 128 bits, and is then rounded."""
    exponents = [jnp.where(x.size.high == 0, -(2**20), x.size.exponent) for x in (a, b)]
    larger = jnp.maximum(*exponents)

    def aligned(x: Float64, exponent: Array) -> Words:
        # Two bits are left for the carry and the sign. An addend 60 bits down is as good as any smaller one.
        zero = jnp.zeros_like(x.size.high)
        shift = 2 + jnp.minimum(larger - exponent, 60)
        return _negated_where(x.negative, words.shift_right([zero, zero, x.size.low, x.size.high, zero], shift)[:4])

    total = words.add(aligned(a, exponents[0]), aligned(b, exponents[1]))
    negative = words.is_negative(total)
    total, exponent = _negated_where(negative, total), larger + 2
    for _ in range(3):
        zeros = lax.clz(total[-1])
        total, exponent = words.shift_left(total, zeros), exponent - words.signed(zeros)
    inexact = words.unsigned((total[0] | total[1]) != 0)
    return Float64(negative | (a.negative & b.negative), _rounded(Real(total[2] | inexact, total[3], exponent), _BITS))


def exp(x: Float64) -> Float64:
    """exp(x) as 2**whole * 2**fraction, in 64-bit fixed point.

    Like the C library's, it can miss the nearest float64 by one step. That changes about one float32 in 2**33.
    """
    high, low = divmod(int(2**63 / _LN2), 2**32)
    power = softfloat.multiply(x.size, Real(jnp.uint32(low), jnp.uint32(high), jnp.int32(1)), 62)
    zero = jnp.zeros_like(power.high)
    # A power above 1,024 counts as one above 512, which is still far outside the range of a float32.
    fixed = words.shift_right([zero, power.low, power.high, zero], 32 - jnp.minimum(power.exponent, 10))[:3]
    *fraction, whole = _negated_where(x.negative, fixed)

    def next_term(total: Words, coefficient: Array) -> tuple[Words, None]:
        return words.add(high_product(total, fraction), [coefficient[0], coefficient[1]]), None

    (low_word, high_word), _ = lax.scan(next_term, [zero, zero], jnp.asarray(_SERIES))
    return Float64(jnp.zeros_like(x.negative), _rounded(Real(low_word, high_word, words.signed(whole) + 1), _BITS))
