"""Correctly rounded float32 division and square root on any back end.

A GPU's instructions are approximate, so on a GPU these functions compute with integers. Denormals count as zero, as
they do in XLA on a CPU.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics import softfloat
from jqsim.numerics.backends import by_backend
from jqsim.numerics.ste import ste
from jqsim.numerics.words import unsigned

_SIGN, _INFINITY, _NAN = map(np.uint32, (1 << 31, 0x7F800000, 0x7FC00000))


def divide(a: Array, b: Array) -> Array:
    def native(a: Array, b: Array) -> Array:
        # XLA would multiply by the reciprocal of a constant, or estimate that of a root. On JAX 0.10 a barrier does not
        # stop that, so the divisor is hidden behind a choice that depends on both operands.
        return a / jnp.where(jnp.isnan(a) | jnp.isnan(b), jnp.nan, b)

    a, b = jnp.broadcast_arrays(a, b)
    return ste(by_backend(*lax.stop_gradient((a, b)), cpu=native, other=_divide), native(a, b))


def sqrt(x: Array) -> Array:
    """Compute the square root. Its gradient at 0 is defined as 1 rather than infinity."""
    surrogate = jnp.where(x == 0, x, jnp.sqrt(jnp.where(x == 0, 1, x)))
    return ste(by_backend(lax.stop_gradient(x), cpu=jnp.sqrt, other=_sqrt), surrogate)


def _sign_and_size(x: Array) -> tuple[Array, Array]:
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return bits & _SIGN, jnp.where(bits & _INFINITY == 0, np.uint32(0), bits & ~_SIGN)


def _size(mantissa: Array, exponent: Array) -> Array:
    """Return the float32 bits of `mantissa * 2**(exponent - 24)`, for a mantissa from 2**23 to 2**24."""
    bits = (unsigned(exponent + 125) << 23) + mantissa
    return jnp.where(exponent > 128, _INFINITY, jnp.where(exponent < -125, np.uint32(0), bits))


def _divide(a: Array, b: Array) -> Array:
    (sign, top), (other, bottom) = _sign_and_size(a), _sign_and_size(b)
    quotient = softfloat.divide(softfloat.unpack(a), softfloat.unpack(b), 24)
    size = _size(quotient.high >> 8, quotient.exponent)
    zero, infinite = (top == 0) | (bottom == _INFINITY), (bottom == 0) | (top == _INFINITY)
    size = jnp.where(zero, np.uint32(0), jnp.where(infinite, _INFINITY, size))
    undefined = (zero & infinite) | (jnp.maximum(top, bottom) > _INFINITY)
    return lax.bitcast_convert_type(jnp.where(undefined, _NAN, size | (sign ^ other)), jnp.float32)


def _sqrt(x: Array) -> Array:
    """Compute the root one bit at a time, with one extra bit for rounding. A square root is never a rounding tie."""
    sign, size = _sign_and_size(x)
    real = softfloat.unpack(x)
    digits = real.high >> unsigned(real.exponent & 1)
    remainder, root = jnp.zeros_like(size), jnp.zeros_like(size)
    for _ in range(25):
        digits, remainder, trial = digits << 2, (remainder << 2) | (digits >> 30), (root << 2) | 1
        fits = remainder >= trial
        remainder, root = jnp.where(fits, remainder - trial, remainder), (root << 1) | unsigned(fits)
    bits = jnp.where((size == 0) | (size >= _INFINITY), sign | size, _size((root + 1) >> 1, (real.exponent + 1) >> 1))
    return lax.bitcast_convert_type(jnp.where((sign != 0) & (size != 0), _NAN, bits), jnp.float32)
