"""Rounding, the saturating cast, and TOSA's CAST."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.errors import choose
from jqsim.numerics import words
from jqsim.numerics.arrays import AnyArray, as_array, as_float, is_float, is_host_float64
from jqsim.numerics.dtypes import INT_TYPES, IntType, int_type, type_name
from jqsim.numerics.ste import ste
from jqsim.numerics.wide import Wide, deliver, from_float, from_words, to_float, to_words, wide

TIES = {"half_away": lax.RoundingMethod.AWAY_FROM_ZERO, "half_even": lax.RoundingMethod.TO_NEAREST_EVEN}
FLOAT_TYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


def round_float(x: AnyArray, rounding: str) -> AnyArray:
    """Round to the nearest whole number, in the type of `x`. Adding 1/2 and truncating would round twice."""
    if isinstance(x, jax.Array):
        return lax.round(x, TIES[rounding])
    if rounding == "half_even":
        return np.rint(x)
    fraction, whole = np.modf(x)
    return whole + np.trunc(2 * fraction)


def whole_floats(dtype: IntType, float_type: Any) -> tuple[float, float]:
    """Return the least and the greatest value of `dtype` that `float_type` can hold."""
    dropped = max(dtype.max.bit_length() - np.finfo(float_type).nmant - 1, 0)
    return float(dtype.min), float(dtype.max >> dropped << dropped)


def clamp_float(whole: AnyArray, dtype: IntType) -> tuple[AnyArray, AnyArray]:
    """Clamp whole-numbered floats to the range of `dtype`. Also return whether each was inside that range."""
    low, high = whole_floats(dtype, whole.dtype)
    clamped = whole.clip(low, high)
    if not isinstance(whole, jax.Array) and dtype.bits <= 24:
        clamped = jnp.asarray(clamped, jnp.float32)
    return clamped, (whole >= low) & (whole <= high)


@functools.partial(jax.jit, static_argnames=("dtype", "rounding"))
def _saturate_float(x: Array, dtype: IntType, rounding: str) -> Array:
    exact, inside = clamp_float(round_float(lax.stop_gradient(x), rounding), dtype)
    return ste(exact, jnp.where(inside, x, 0))


@functools.partial(jax.jit, static_argnames="dtype")
def _saturate_integer(x: Array | Wide, dtype: IntType) -> Array | Wide:
    if isinstance(x, Wide) or x.dtype == jnp.uint32 or dtype.bits > 32:
        return from_words(words.clamp(to_words(wide(x)), dtype.min, dtype.max)[0], dtype)
    return jnp.clip(words.signed(x), dtype.min, dtype.max).astype(dtype.storage)


def saturate(x: Any, dtype: Any = "int8", rounding: str = "half_away") -> Any:
    """Round, then clamp to `dtype`: the saturating cast.

    Integers give integers. Floats give whole-numbered floats, with slope 1 where the rounded value
    is inside the range, bounds included, and zero outside.

    >>> import jqsim as jq
    >>> print(jq.saturate([-9.0, -2.5, 0.4, 7.5], "int4"))
    [-8. -3.  0.  7.]
    """
    out, rounding = int_type(dtype), choose("rounding", rounding, TIES)
    value = x if isinstance(x, Wide) else as_array(x, "x")
    if is_host_float64(value):
        return clamp_float(round_float(value, rounding), out)[0]
    if is_float(value):
        return _saturate_float(as_float(value), out, rounding)
    if not isinstance(value, Wide) and value.dtype.itemsize == 8:
        value = wide(value)
    return deliver(_saturate_integer(value, out), x)


@functools.partial(jax.jit, static_argnames=("dtype", "rounding"))
def _float_to_integer(x: Array, dtype: IntType, rounding: str) -> Array | Wide:
    whole = round_float(jnp.nan_to_num(lax.stop_gradient(x)), rounding)
    if dtype.bits > 24:
        return _saturate_integer(from_float(whole), dtype)
    return clamp_float(whole, dtype)[0].astype(dtype.storage)


@functools.partial(jax.jit, static_argnames="dtype")
def _wrap(x: Wide, dtype: IntType) -> Array | Wide:
    if dtype.name == "bool":
        return (x.low != 0) | (x.high != 0)
    if dtype.bits > 32:
        return Wide(x.low, x.high << (64 - dtype.bits) >> (64 - dtype.bits))
    word = words.signed(x.low) if dtype.signed else x.low
    return (word << (32 - dtype.bits) >> (32 - dtype.bits)).astype(dtype.storage)


def cast(x: Any, dtype: Any = "int8", rounding: str = "half_even") -> Any:
    """Convert as TOSA's CAST does.

    The result has the type `dtype` (int4 is stored as int8), so an integer result has no gradient.

    Narrowing an integer wraps. A float is rounded and saturated, and NaN gives 0. A cast to bool computes `x != 0`.

    >>> import jqsim as jq
    >>> print(jq.cast([130, -1], "int8"), jq.cast([130.0, 2.5], "int8"))
    [-126   -1] [127   2]
    """
    name = choose("dtype", type_name(dtype), [*INT_TYPES, *FLOAT_TYPES])
    rounding = choose("rounding", rounding, TIES)
    value = x if isinstance(x, Wide) else as_array(x, "x")
    if name in FLOAT_TYPES:
        real: Any = value if is_float(value) else to_float(wide(value))
        return jnp.asarray(real.astype(jnp.dtype(name)))
    out = INT_TYPES[name]
    if not is_float(value):
        return deliver(_wrap(wide(value), out), x)
    if name == "bool":
        return _is_nonzero(value)
    if is_host_float64(value):
        whole = round_float(np.nan_to_num(np.asarray(value)), rounding).clip(out.min, out.max)
        return cast(whole.astype(np.int64), name)
    return deliver(_float_to_integer(as_float(value), out, rounding), x)


def _is_nonzero(x: AnyArray) -> Array:
    if x.dtype == np.float64:
        return jnp.asarray(x != 0)
    # The test is on the bits, because a float comparison treats denormals as zero.
    return lax.bitcast_convert_type(as_float(x), jnp.uint32) << 1 != 0
