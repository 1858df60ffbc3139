"""The last stage of every operator: the activation and the saturating cast, and their gradient."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jqsim.engine.setup import Bounds
from jqsim.ir.tensor import Quant
from jqsim.kernels.base import Result
from jqsim.numerics.dtypes import IntType
from jqsim.numerics.fusion import floats_once, once
from jqsim.numerics.ste import ste


class Value(NamedTuple):
    """A tensor's codes. In training, `real` holds the same values dequantized and carries the gradient."""

    codes: Any
    real: Array | None = None


def clamp(result: Result, bounds: Bounds, quant: Quant, dtype: IntType, surrogate: Array | None) -> Value:
    """Clamp a kernel's codes to the activation's bounds and to the type. A `surrogate` supplies the gradient.

    With y the real value and q its code, the output (q - zero point) * scale has slope 1 in y where the exact code
    needed no clamping. Its slope in the scale is that of LSQ (arXiv 1902.08153): the rounding error there,
    q - zero point where the type saturates, and 0 where the activation does.
    """
    if surrogate is None:
        return Value(_codes(result.codes, bounds, dtype))
    exact = Result(result.codes, result.real, saturated=result.saturated)
    return _clamp_with_gradient(dtype, exact, bounds, quant, surrogate)


# This file uses `lax` where `jax.numpy` would do, because it is traced for every layer, and `lax` traces much faster.
def _limit(codes: Array, bounds: Bounds, dtype: IntType) -> tuple[Array, Array]:
    """The int32 codes after the activation, and after the cast as well."""
    for bound, limit in zip(bounds, (lax.max, lax.min), strict=True):
        if bound is not None:  # A bound past the type's range is held one step past it, so that the type binds first.
            codes = limit(codes, lax.clamp(np.int32(dtype.min - 1), bound, np.int32(dtype.max + 1)))
    return codes, lax.clamp(np.int32(dtype.min), codes, np.int32(dtype.max))


def _codes(codes: Array, bounds: Bounds, dtype: IntType) -> Array:
    return once(_limit(codes.astype(jnp.int32), bounds, dtype)[1].astype(dtype.storage))


def _centred(codes: Array, quant: Quant) -> Array:
    return lax.sub(codes.astype(jnp.int32), quant.zero_point).astype(jnp.float32)


def dequantized(codes: Array, quant: Quant) -> Array:
    return lax.mul(_centred(codes, quant), quant.scale)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _clamp_with_gradient(dtype: IntType, result: Result, bounds: Bounds, quant: Quant, surrogate: Array) -> Value:
    codes = _codes(result.codes, bounds, dtype)
    return Value(codes, dequantized(codes, quant))


@jax.jit(static_argnames=("dtype", "learns"))
def _slopes(
    dtype: IntType, learns: bool, result: Result, bounds: Bounds, quant: Quant, surrogate: Array
) -> tuple[Value, Array, Array]:
    """The clamped value, where its slope in the surrogate is 1, and its slope in the scale if that `learns`."""
    wanted = result.codes.astype(jnp.int32)
    activated, codes = _limit(wanted, bounds, dtype)
    centred, inside = _centred(codes, quant), lax.eq(codes, wanted)
    slope = zeros = lax.full_like(centred, 0)
    if learns:
        unrounded = surrogate if result.real is None else result.real
        error = lax.sub(centred, lax.mul(unrounded, 1 / quant.scale))
        slope = lax.select(inside, error, lax.select(lax.eq(codes, activated), zeros, centred))
    if result.saturated is not None:
        inside &= ~result.saturated
    if dtype.bits <= 16:
        # The code and the flag replace the lowest bits of the slope, which keeps 15 bits of precision, or 7 beside an
        # int16. So one loop makes all three, where XLA would compile and run the kernel's arithmetic again for each.
        # The slope must be a normal number, or moving it as a float could change those bits.
        size, least = lax.abs(slope), np.float32(2.0**-100)
        slope = lax.select(
            lax.bitwise_and(lax.gt(size, least), lax.lt(size, 1 / least)), slope, lax.full_like(slope, least)
        )
        width = np.int32(8 if dtype.bits <= 8 else 16)
        bits = lax.bitwise_and(lax.bitcast_convert_type(slope, jnp.int32), -2 << width)
        flag, low = lax.shift_left(inside.astype(jnp.int32), width), lax.bitwise_and(codes, (1 << width) - 1)
        slope = floats_once(lax.bitcast_convert_type(lax.bitwise_or(lax.bitwise_or(bits, flag), low), jnp.float32))
        codes = lax.bitcast_convert_type(slope, jnp.int32)
        inside = lax.ne(lax.bitwise_and(codes, 1 << width), np.int32(0))
    codes = codes.astype(dtype.storage)
    return Value(codes, dequantized(codes, quant)), inside, slope


@functools.partial(_clamp_with_gradient.defjvp, symbolic_zeros=True)
def _clamp_jvp(dtype: IntType, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Value, Value]:
    (*_, quant, surrogate), (*_, quant_change, surrogate_change) = primals, tangents
    learns = not isinstance(quant_change.scale, SymbolicZero)
    value, inside, slope = _slopes(dtype, learns, *lax.stop_gradient(primals))

    def linear(surrogate: Any, scale: Array) -> Array:
        zeros = jnp.zeros_like(slope)
        through = zeros if isinstance(surrogate, SymbolicZero) else lax.select(inside, surrogate, zeros)
        return lax.add(through, lax.mul(slope, scale)) if learns else through

    real = ste(value.real, linear(surrogate, quant.scale))  # This gives second derivatives the same slopes.
    no_change = SymbolicZero(jax.typeof(value.codes).to_tangent_aval())
    change = linear(surrogate_change, quant_change.scale)
    if dtype.bits == 16:  # These come in long chains, whose gradient XLA would compile again for each link.
        change = lax.optimization_barrier(change)
    return Value(value.codes, real), Value(no_change, change)
