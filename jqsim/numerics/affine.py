"""Affine quantization: real = scale * (code - zero_point)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.errors import choose
from jqsim.numerics import words
from jqsim.numerics.arrays import (
    as_array,
    as_float,
    as_scale,
    as_zero_point,
    check_channels,
    is_float,
    is_host_float64,
    is_traced,
)
from jqsim.numerics.casts import TIES, clamp_float, round_float
from jqsim.numerics.dtypes import INT_TYPES, IntType, int_type
from jqsim.numerics.softfloat import quotient32
from jqsim.numerics.ste import ste
from jqsim.numerics.wide import Wide, to_float, to_words, wide

_INT32 = INT_TYPES["int32"]


def steps(x: Array, scale: Array, rounding: str = "half_away") -> Array:
    """Return round(x / scale) as a float with no gradient, using IEEE division in the type of `x`."""
    x, scale = lax.stop_gradient((x, scale))
    if x.dtype == jnp.float32:
        return round_float(quotient32(x, scale), rounding)
    return round_float(x / lax.optimization_barrier(jnp.broadcast_arrays(scale, x)[0]), rounding)


@functools.partial(jax.jit, static_argnames=("dtype", "rounding"))
def _quantize(x: Array, scale: Array, zero_point: Array, dtype: IntType, rounding: str) -> Array:
    scale, zero_point = scale.astype(x.dtype), zero_point.astype(x.dtype)
    exact, inside = clamp_float(steps(x, scale, rounding) + lax.stop_gradient(zero_point), dtype)
    exact = jnp.where(jnp.isfinite(scale) & ~jnp.signbit(scale), exact, jnp.nan)
    divisor = jnp.where(scale > 0, scale, 1)
    # The surrogate has the gradient of x / scale. It is written so that the gradient never squares the scale, because
    # the square underflows for scales below 1e-19.
    fixed = lax.stop_gradient(divisor)
    ratio = jnp.where(inside, x, 0) / fixed
    surrogate = ratio - lax.stop_gradient(ratio) * (divisor / fixed) + jnp.where(inside, zero_point, 0)
    return ste(exact, surrogate)


def quantize(x: Any, scale: Any, zero_point: Any = 0, dtype: Any = "int8", rounding: str = "half_away") -> Any:
    """Compute `clamp(round(x / scale) + zero_point)`, and return the codes as whole-numbered floats.

    The division is correctly rounded in the type of `x`; float32 matches the runtimes' QUANTIZE.
    The gradient is that of `x / scale` inside the range of `dtype`, bounds included, and zero outside.

    >>> import jqsim as jq
    >>> print(jq.quantize([0.25, -0.25, 100.0], 0.5, 1))
    [  2.   0. 127.]
    """
    out, rounding = int_type(dtype), choose("rounding", rounding, TIES)
    x, scale = as_array(x, "x"), as_scale(scale, "scale")
    check_channels("scale", scale.shape, x.shape)
    room = max(out.min, _INT32.min), min(out.max, _INT32.max)
    zero_point = as_zero_point(zero_point, "zero_point", x.shape, *room)
    if is_host_float64(x) and not is_traced((scale, zero_point)):
        with np.errstate(over="ignore"):
            return clamp_float(round_float(x / np.asarray(scale, np.float64), rounding) + zero_point, out)[0]
    return _quantize(as_float(x), jnp.asarray(scale), zero_point, out, rounding)


@jax.jit
def _dequantize(codes: Array | Wide, scale: Array, zero_point: Array) -> Array:
    if isinstance(codes, Wide):
        low, high, _ = words.subtract(to_words(codes), to_words(wide(words.signed(zero_point))))
        centred = to_float(Wide(low, words.signed(high)))
    else:
        centred = codes - zero_point.astype(codes.dtype)
    return centred * scale.astype(centred.dtype)


def dequantize(codes: Any, scale: Any, zero_point: Any = 0) -> Array:
    """Compute `(codes - zero_point) * scale` in float32.

    >>> import jqsim as jq
    >>> print(jq.dequantize([2, 0, 127], 0.5, 1))
    [ 0.5 -0.5 63. ]
    """
    codes = codes if isinstance(codes, Wide) else as_array(codes, "codes")
    scale = as_scale(scale, "scale", allow_zero=True)
    check_channels("scale", scale.shape, codes.shape)
    zero_point = as_zero_point(zero_point, "zero_point", codes.shape, _INT32.min, _INT32.max)
    is_wide = isinstance(codes, Wide) or (not is_float(codes) and codes.dtype.itemsize > 2)
    return _dequantize(wide(codes) if is_wide else as_float(codes), as_float(scale), zero_point)
