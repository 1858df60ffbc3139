"""The C library's `expf` for negative arguments, rebuilt from integer operations so that any device gives its bits.

It follows glibc, whose result is not always the correctly rounded one. With t = -x * 32 / ln 2
and k the integer nearest to t, exp(x) is 2**(-k / 32) * 2**((k - t) / 32). The first factor comes from a table of 32
entries, and the second from a cubic. The library computes both in float64, and this file in 64-bit fixed point.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.numerics import softfloat, words
from jqsim.numerics.words import Words

_LOWEST = -80.0  # Down to here, the result is a normal float32.
# These are the cubic's coefficients for 2**r, from the first power to the third.
_CUBIC = [*map(float.fromhex, ("0x1.62e42ff0c52d6p-1", "0x1.ebfce50fac4f3p-3", "0x1.c6af84b912394p-5"))]
_POWERS = np.array([divmod(int(2 ** (j / 32) * 2**63), 2**32)[::-1] for j in range(32)], np.uint32).T  # They are Q1.63.


def high_product(a: Words, b: Words) -> Words:
    """The high 64 bits of the product of two unsigned 64-bit numbers."""
    zero = jnp.uint32(0)
    return words.add(words.multiply([*a, zero, zero], b[0]), words.multiply([zero, *a, zero], b[1]))[2:]


def exp_of_negative(x: Array) -> Array:
    """`expf(-abs(x))` for float32 `x`. A magnitude above 80 counts as 80."""
    factor = softfloat.unpack(np.array(32 / math.log(2)))
    t = softfloat.multiply(softfloat.unpack(jnp.maximum(-jnp.abs(x), _LOWEST)), factor, 53)
    zero = jnp.zeros_like(t.high)
    # Here t becomes a fixed-point number of three words, of which the low two are its fraction.
    *fraction, whole = words.shift_right([zero, t.low, t.high, zero], 32 - t.exponent)[:3]
    rounds_up = words.is_negative(fraction)
    k = words.signed(whole) + words.signed(rounds_up)
    distance = words.select(rounds_up, words.subtract(words.constant(0, 2), fraction), fraction)

    def next_term(coefficient: int, total: Words) -> Words:
        """coefficient + (k - t) * total."""
        start, part = words.constant(coefficient, 2), high_product(distance, total)
        return words.select(rounds_up, words.add(start, part), words.subtract(start, part))

    first, second, third = (int(c * 2**63) >> (5 * power) for power, c in enumerate(_CUBIC, 1))
    cubic = next_term(2**63, next_term(first, next_term(second, words.constant(third, 2))))
    low, high = high_product(cubic, [jnp.asarray(word)[-k & 31] for word in _POWERS])  # The product is Q2.62.
    one = softfloat.unpack(np.ones((), np.float32))
    result = softfloat.multiply(softfloat.from_integer(low, words.signed(high)), one, softfloat.PRECISION["float32"])
    mantissa = words.signed(result.high >> 8).astype(jnp.float32) * 2.0**-24
    return mantissa * softfloat.power_of_two(result.exponent - 62 + (-k >> 5))
