"""The ratio of float32 scales from which a runtime derives a multiplier, with the runtime's roundings.

`scales.ratio` does the same for any floats by a long division. A float32 has so few bits that two 64-bit divisions are
enough, and those compile to a single loop.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics.softfloat import PRECISION, Real, unpack
from jqsim.numerics.words import signed, unsigned


def _leading_bits(x: Array, count: int, inexact: Array | bool) -> Array:
    """The top `count` bits of a uint64, rounded to nearest with ties to even. `inexact` stands for bits below `x`."""
    kept, rest = x >> (64 - count), x << count
    up = (rest >> 63 == 1) & ((rest << 1 != 0) | inexact | (kept & 1 == 1))
    return kept + up.astype(x.dtype)


def _divide(dividend: Array, divisor: Array) -> tuple[Array, Array]:
    quotient = lax.div(dividend, divisor)
    return quotient, dividend - quotient * divisor


def float32_ratio(a: Array, b: Array, c: Array, product: str, quotient: str) -> Real:
    """a * b / c for a positive `c`, with the product and the quotient each rounded to the type named."""
    first, second, third = unpack(a), unpack(b), unpack(c)
    precision = PRECISION[quotient]
    with jax.enable_x64():  # This holds for these lines only. No 64-bit value leaves them.
        x, y, divisor = ((real.high >> 8).astype(jnp.uint64) for real in (first, second, third))
        dividend = x * y  # It has 47 or 48 bits, so in float64 it is exact.
        if product == "float32":
            zeros = lax.clz(dividend)
            dividend = _leading_bits(dividend << zeros, 24, False) << (40 - zeros)
        high, remainder = _divide(dividend << 15, divisor)
        low, remainder = _divide(remainder << 23, divisor)
        bits = high << 23 | low  # This is the quotient times 2**38, which has 61 to 64 bits unless it is 0.
        zeros = jnp.minimum(lax.clz(bits), 3)
        rounded = _leading_bits(bits << zeros, precision, remainder != 0)
        carry = rounded >> precision
        mantissa = rounded >> carry << (64 - precision)
        low, high, moved = unsigned(mantissa), unsigned(mantissa >> 32), signed(carry) - signed(zeros)
    return Real(low, high, first.exponent + second.exponent - third.exponent + 2 + moved)


def float32_ratio_on_host(terms: np.ndarray, product: str, quotient: str) -> Real:
    """`float32_ratio` of the three rows of `terms`, in NumPy, so that nothing is compiled.

    Only the fractions are multiplied and divided, so nothing overflows. A float32 quotient is rounded twice, but a
    float64 has so many more bits that the first rounding never makes a tie.
    """
    (a, b, c), exponents = np.frexp(np.abs(terms.astype(np.float64)))
    fraction, exponent = np.frexp(((a * b).astype(product) / c).astype(quotient).astype(np.float64))
    mantissa = (fraction * 2.0**64).astype(np.uint64)
    parts: list[Any] = [mantissa.astype(np.uint32), (mantissa >> 32).astype(np.uint32)]
    return Real(parts[0], parts[1], exponents[0] + exponents[1] - exponents[2] + exponent)
