"""IEEE multiplication, division and square roots, rebuilt from integer operations.

XLA's float operations are not exact to the last bit. It turns division by a constant into a multiplication, divides
approximately on a GPU, flushes denormals, and has float64 only under a global flag.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics import words
from jqsim.numerics.arrays import AnyArray, is_traced
from jqsim.numerics.fusion import once
from jqsim.numerics.words import Words, signed, unsigned

PRECISION = {"float32": 24, "float64": 53}
_TOP_BIT = np.uint32(1 << 31)


class Real(NamedTuple):
    """The magnitude `(high * 2**32 + low) * 2**(exponent - 64)`. The top bit of `high` is set, unless it is 0."""

    low: Array
    high: Array
    exponent: Array


def unpack(x: AnyArray) -> Real:
    """Read the magnitudes of finite floats from their bits."""
    if x.dtype != np.float64:
        bits = lax.bitcast_convert_type(lax.stop_gradient(jnp.asarray(x, jnp.float32)), jnp.uint32)
        biased = signed((bits >> 23) & 0xFF)
        mantissa = (bits & 0x7FFFFF) | (unsigned(biased > 0) << 23)
        zeros = lax.clz(mantissa)
        return Real(jnp.zeros_like(bits), mantissa << zeros, jnp.maximum(biased, 1) - 118 - signed(zeros))
    xp, x = (jnp, lax.stop_gradient(x)) if is_traced(x) else (np, np.asarray(x))
    fraction, exponent = xp.frexp(xp.abs(x))
    high = xp.floor(fraction * 2.0**32)
    low = fraction * 2.0**64 - high * 2.0**32
    return Real(jnp.asarray(unsigned(low)), jnp.asarray(unsigned(high)), jnp.asarray(signed(exponent)))


def from_integer(low: Array, high: Array) -> Real:
    """Return the magnitudes of the integers `high * 2**32 + low`."""
    value = [low, unsigned(high)]
    low, high = words.select(high < 0, words.subtract(words.constant(0, 2), value), value)
    short = high == 0
    low, high = words.select(short, [jnp.zeros_like(low), low], [low, high])
    zeros = lax.clz(high)
    low, high = words.shift_left([low, high], zeros)
    return Real(low, high, jnp.where(short, 32, 64) - signed(zeros))


def round_mantissa(mantissa: Words, inexact: Array, exponent: Array, precision: int) -> Real:
    """Normalise a 64-bit mantissa by at most one bit, then round it to nearest, ties to even."""
    short = mantissa[1] < _TOP_BIT
    low, high = words.shift_left(mantissa, unsigned(short))
    zero, drop = high == 0, 64 - precision
    odd = words.shift_right([low, high], drop)[0] & 1
    nudge = words.add(words.constant((1 << (drop - 1)) - 1, 2), [odd, jnp.uint32(0)])
    rounded = words.add([low | unsigned(inexact), high], nudge)
    low, high = (word & mask for word, mask in zip(rounded, words.constant(-1 << drop, 2), strict=True))
    carried = (high == 0) & ~zero
    return Real(low, jnp.where(carried, _TOP_BIT, high), exponent - signed(short) + signed(carried))


def multiply(a: Real, b: Real, precision: int) -> Real:
    zero = jnp.uint32(0)
    product = words.add(
        words.multiply([a.low, a.high, zero, zero], b.low),
        words.multiply([zero, a.low, a.high, zero], b.high),
    )
    return round_mantissa(product[2:], (product[0] | product[1]) != 0, a.exponent + b.exponent, precision)


def divide(a: Real, b: Real, precision: int) -> Real:
    """Divide by long division to 56 bits: the 53 of a float64, one to normalise, and two to round."""
    low, high, _ = jnp.broadcast_arrays(a.low, a.high, b.high)
    zero = jnp.zeros_like(high)
    remainder = words.shift_right([low, high, zero], 2)[:2]
    divisor = words.shift_right([b.low, b.high, jnp.uint32(0)], 2)[:2]

    def step(_: int, state: tuple[Words, Words]) -> tuple[Words, Words]:
        remainder, quotient = state
        difference = words.subtract(remainder, divisor)
        fits = ~words.is_negative(difference)
        low, high = words.shift_left(quotient, 1)
        return words.shift_left(words.select(fits, difference, remainder), 1), [low | unsigned(fits), high]

    remainder, quotient = lax.fori_loop(0, 56, step, (remainder, [zero, zero]))
    inexact = (remainder[0] | remainder[1]) != 0
    return round_mantissa(words.shift_left(quotient, 8), inexact, a.exponent - b.exponent + 1, precision)


def square_root(a: Real, precision: int) -> Real:
    """Compute the root to 56 bits, one bit at a time. The lowest bit of `a` must be 0, as it is for any float64."""
    odd, zero = a.exponent & 1, jnp.zeros_like(a.high)
    # Once the exponent is even, the radicand is from 1/4 to 1.
    radicand = words.shift_right([a.low, a.high, zero], odd)[:2]

    def step(_: int, state: tuple[Words, Words, Words]) -> tuple[Words, Words, Words]:
        unread, remainder, root = state
        shifted = words.shift_left([*unread, *remainder], 2)  # The next two bits move into the remainder.
        low, high = words.shift_left(root, 2)
        difference = words.subtract(shifted[2:], [low | 1, high])
        fits = ~words.is_negative(difference)
        low, high = words.shift_left(root, 1)
        return shifted[:2], words.select(fits, difference, shifted[2:]), [low | unsigned(fits), high]

    _, remainder, root = lax.fori_loop(0, 56, step, (radicand, [zero, zero], [zero, zero]))
    return round_mantissa(
        words.shift_left(root, 8), (remainder[0] | remainder[1]) != 0, (a.exponent + odd) >> 1, precision
    )


def nearest_integer(x: Real) -> Array:
    """Round a magnitude below 2**31 to the nearest integer, with ties away from zero."""
    twice = x.high >> unsigned((31 - x.exponent).clip(0, 32))
    return signed((twice >> 1) + (twice & 1))


def power_of_two(exponent: Array) -> Array:
    """Return 2**exponent in float32, for exponents from -126 to 127."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def quotient32(x: Array, scale: Array) -> Array:
    """Compute the correctly rounded float32 `x / scale` for a positive scale, quickly enough for whole tensors.

    The result is meant to be rounded to an integer, so its magnitude is clamped between about 2**-64 and 2**64.
    """
    a, b = unpack(x), unpack(scale)
    dividend, divisor = a.high >> 8, jnp.maximum(b.high >> 8, 1 << 23)
    remainder, reciprocal = jnp.full_like(divisor, 1 << 22), jnp.zeros_like(divisor)
    for _ in range(4):  # This computes floor(2**54 / divisor), one byte at a time.
        reciprocal = (reciprocal << 8) | lax.div(remainder << 8, divisor)
        remainder = lax.rem(remainder << 8, divisor)
    reciprocal = once(reciprocal)
    # This is floor(dividend * 2**25 / divisor) or one less, and the remainder tells which.
    quotient = words.mulhi(a.high, reciprocal) >> 5
    quotient += unsigned((dividend << 25) - quotient * divisor >= divisor)
    # A quotient of two float32s is never a tie, so a final 1 bit makes the conversion round correctly.
    size = signed(2 * quotient + 1).astype(jnp.float32)
    size *= power_of_two(jnp.clip(a.exponent - b.exponent, -64, 64) - 26)
    x = lax.stop_gradient(x)
    return jnp.where(jnp.isfinite(x) & (dividend != 0), jnp.copysign(size, x), x)
