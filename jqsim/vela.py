"""The scaling functions of Arm's Vela compiler, under the names, arguments and results of `ethosu.vela.scaling`.

Numbers give Python numbers. Arrays give arrays, elementwise, and float32 ones also work under `jit`.
A scale is quantised to `multiplier * 2**-shift`. If that needs a shift outside 0 to 63, the multiplier is 0.

Two of Vela's faults are left out: a multiplier never reaches 2**31, and a reduced shift is never negative.
"""

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.errors import Error
from jqsim.numerics import softfloat
from jqsim.numerics.arrays import AnyArray, as_array, as_scale, is_float, is_traced
from jqsim.numerics.scales import ratio

__all__ = [
    "OperandToScale",
    "advanced_elementwise_add_sub_scale",
    "elementwise_mul_scale",
    "quantise_pooling_scale",
    "quantise_scale",
    "reduced_quantise_scale",
    "simplified_elementwise_add_sub_scale",
]


class OperandToScale(enum.IntEnum):
    """Which operand of an addition has the smaller scale, and so gets a multiplier."""

    OPa = 1
    OPb = 2


def quantise_scale(scale: Any) -> tuple[Any, Any]:
    """Quantise a scale to a 31-bit multiplier and a shift.

    >>> quantise_scale(0.0123)
    (1690499128, 37)
    """
    return _results([scale], *_full(*_split(_real(scale, "scale"))))


def reduced_quantise_scale(scale: Any) -> tuple[Any, Any]:
    """Quantise a scale to a 15-bit multiplier and a shift, for the wide accumulators of 16-bit inputs.

    >>> reduced_quantise_scale(0.0123)
    (25795, 21)
    """
    sign, size, shift = _split(_real(scale, "scale"))
    xp, usable = _module(size), (shift >= 0) & (shift < 64)
    rounded = xp.where(sign > 0, size + 32768, size + 32767) >> 16  # Ties go up, for either sign.
    multiplier = xp.where(usable & (shift >= 16), xp.minimum(sign * rounded.astype(np.int32), 32767), 0)
    return _results([scale], multiplier, xp.where(usable, xp.where(shift >= 16, shift - 16, 16), 0))


def quantise_pooling_scale(nr_kernel_elements: Any, rescale_bits: Any = 0) -> tuple[Any, Any]:
    """Return a multiplier just above `2**shift / nr_kernel_elements`, and the shift.

    The multiplier has `32 - rescale_bits` bits, and an array of multipliers is uint32.

    >>> quantise_pooling_scale(9)
    (3817748709, 35)
    """
    given = [nr_kernel_elements, rescale_bits]
    count = _whole(nr_kernel_elements, "nr_kernel_elements", 1, 2**31 - 1)
    bits = 31 - _whole(rescale_bits, "rescale_bits", -32 if _are_numbers(given) else 0, 31)
    if is_traced([count, bits]):
        return _pooling_scale(count, bits)
    extra = np.frexp(count - 1)[1]
    if (bits + extra > 63).any():
        raise Error(f"With rescale_bits={rescale_bits}, the shift would pass 63. Raise rescale_bits.")
    multiplier = ((np.uint64(1) << bits.astype(np.uint64)) + 1 << extra.astype(np.uint64)) // count.astype(np.uint64)
    return _results(given, multiplier if _are_numbers(given) else multiplier.astype(np.uint32), bits + extra)


def elementwise_mul_scale(
    input_scale: Any, input2_scale: Any, output_scale: Any, use_double: bool = False
) -> tuple[Any, Any]:
    """Return the multiplier and the shift for an elementwise product.

    The ratio of the scales is computed in float32, or in float64 with `use_double`.

    >>> elementwise_mul_scale(0.5, 0.25, 2.0)
    (1073741824, 34)
    """
    given = [input_scale, input2_scale, output_scale]
    a, b, c = _scales(input_scale=input_scale, input2_scale=input2_scale, output_scale=output_scale)
    return _results(given, *_full(*_quotient(a, b, c, "float64" if use_double else "float32")))


def simplified_elementwise_add_sub_scale(
    input1_scale: Any, input2_scale: Any, output_scale: Any, input_shift: int = 16
) -> tuple[Any, Any, Any, Any]:
    """Return two real factors that bring the operands to a common scale, and the multiplier and the shift of the sum.

    The common scale is twice the larger input scale, divided by `2**input_shift`. Under `jit` the factors are float32.

    >>> simplified_elementwise_add_sub_scale(0.5, 0.25, 2.0)
    (32768.0, 16384.0, 1073741824, 47)
    """
    given = [input1_scale, input2_scale, output_scale]
    a, b, c = _scales(input1_scale=input1_scale, input2_scale=input2_scale, output_scale=output_scale)
    if not isinstance(input_shift, int | np.integer) or not 0 <= input_shift < 64:
        raise Error(f"input_shift must be a fixed whole number from 0 to 63, not {input_shift!r}.")
    larger, gain = _module(a, b).maximum(a, b), 2.0 ** (int(input_shift) - 1)
    factors = [gain * (softfloat.quotient32(x, larger) if is_traced(larger) else x / larger) for x in (a, b)]
    return _results(given, *factors, *_full(*_quotient(larger, 1 / gain, c)))


def advanced_elementwise_add_sub_scale(
    input1_scale: Any, input2_scale: Any, output_scale: Any, bitdepth: int
) -> tuple[Any, Any, Any, Any, Any]:
    """Return the multipliers and shifts for an addition in which only the operand with the smaller scale is rescaled.

    The results are that operand's multiplier and shift, the sum's multiplier and shift, and which operand it is.

    The other operand only shifts left: by 19 bits where `bitdepth` is 8, and otherwise by 14.

    >>> advanced_elementwise_add_sub_scale(0.5, 0.25, 2.0, 8)
    (1073741824, 12, 1073741824, 51, <OperandToScale.OPb: 2>)
    """
    given = [input1_scale, input2_scale, output_scale]
    a, b, c = _scales(input1_scale=input1_scale, input2_scale=input2_scale, output_scale=output_scale)
    if is_traced(bitdepth) or np.ndim(bitdepth):
        raise Error("bitdepth must be one fixed number, 8 or 16. Under jit, make it a static argument.")
    xp, gain = _module(a, b), 2.0 ** (19 if bitdepth == 8 else 14)
    smaller, larger = xp.minimum(a, b), xp.maximum(a, b)
    pairs = _full(*_quotient(smaller, gain, larger)), _full(*_quotient(larger, 1 / gain, c))
    *numbers, operand = _results(given, *pairs[0], *pairs[1], xp.where(a < b, 1, 2).astype(np.int32))
    return (*numbers, OperandToScale(operand) if _are_numbers(given) else operand)  # type: ignore[return-value]


def _module(*arrays: Any) -> Any:
    return jnp if is_traced(arrays) else np


def _are_numbers(given: list[Any]) -> bool:
    return all(isinstance(x, int | float | np.generic) for x in given)


def _results(given: list[Any], *results: AnyArray) -> Any:
    if _are_numbers(given):
        return tuple(np.asarray(x).item() for x in results)
    return tuple(_module(results).broadcast_arrays(*results))


def _real(x: Any, what: str) -> AnyArray:
    """Convert to a float array. On the host this is float64, which holds any float exactly."""
    x = as_array(x, what)
    if is_traced(x):
        return x if x.dtype == np.float64 else x.astype(np.float32)
    if not np.isfinite(x := np.asarray(x, np.float64)).all():
        raise Error(f"{what} must be finite, but holds {x[~np.isfinite(x)].flat[0]}.")
    return x


def _scales(**scales: Any) -> list[AnyArray]:
    found = [_real(as_scale(x, what, allow_zero=what != "output_scale"), what) for what, x in scales.items()]
    try:
        np.broadcast_shapes(*(x.shape for x in found))
    except ValueError:
        raise Error(f"The scales have shapes {[x.shape for x in found]}. Give shapes that broadcast.") from None
    return found


def _whole(x: Any, what: str, low: int, high: int) -> AnyArray:
    x = as_array(x, what)
    if not is_traced(x) and (not ((low <= x) & (x <= high)).all() or (is_float(x) and (x % 1).any())):
        raise Error(f"{what} must be a whole number from {low} to {high}, but is {x}.")
    return x.astype(np.int32) if is_traced(x) else np.asarray(x, np.int32)


# A scale is split into a sign, a uint32 magnitude of up to 2**31, and a shift.
_ScaleParts = tuple[AnyArray, AnyArray, AnyArray]


def _split(x: AnyArray) -> _ScaleParts:
    if is_traced(x):
        sign, size, shift = _split_soft(softfloat.unpack(x), jnp.isfinite(x))
        return jnp.where(jnp.signbit(x), -sign, sign), size, shift
    fraction, exponent = np.frexp(np.where(np.isfinite(x), x, 2.0**99))
    size = np.floor(np.abs(fraction) * 2**31 + 0.5).astype(np.uint32)
    return np.where(fraction < 0, -1, 1).astype(np.int32), size, 31 - exponent


def _split_soft(x: softfloat.Real, valid: Array) -> _ScaleParts:
    shift = jnp.where(valid, 31 - jnp.where(x.high == 0, 0, x.exponent), -1)
    return jnp.int32(1), (x.high >> 1) + (x.high & 1), shift


def _quotient(a: AnyArray, b: AnyArray, c: AnyArray, dtype: str = "float64") -> _ScaleParts:
    """Compute a * b / c, rounding each step to `dtype`."""
    if is_traced([a, b, c]):
        terms = [x if is_traced(x) and dtype == "float64" else _cast(x, dtype) for x in (a, b, c)]
        valid = jnp.isfinite(a) & jnp.isfinite(b) & (a >= 0) & (b >= 0) & (c > 0)
        return _split_soft(_divide(*map(softfloat.unpack, terms), dtype), valid)
    with np.errstate(all="ignore"):
        return _split(np.asarray(_cast(a, dtype) * _cast(b, dtype) / _cast(c, dtype), np.float64))


def _cast(x: AnyArray, dtype: str) -> AnyArray:
    return x.astype(dtype) if is_traced(x) else np.asarray(x, dtype)


@functools.partial(jax.jit, static_argnames="dtype")
def _divide(a: softfloat.Real, b: softfloat.Real, c: softfloat.Real, dtype: str) -> softfloat.Real:
    return ratio(a, b, c, dtype, dtype)


def _full(sign: AnyArray, size: AnyArray, shift: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the 31-bit multiplier and its shift. A magnitude that was rounded up to 2**31 is halved."""
    carry = (size >> 31) * (sign > 0).astype(np.uint32)
    xp, lower = _module(size), shift - carry.astype(np.int32)
    usable = (lower >= 0) & (shift < 64)
    return xp.where(usable, sign * (size >> carry).astype(np.int32), 0), xp.where(usable, lower, 16)


@jax.jit
def _pooling_scale(count: Array, bits: Array) -> tuple[Array, Array]:
    """Compute floor((2**bits + 1) * 2**extra / count), one bit at a time."""
    count, bits = (x.astype(jnp.uint32) for x in jnp.broadcast_arrays(count, bits))
    extra = 32 - lax.clz(count - 1)

    def step(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (quotient, remainder), more = state, (i.astype(jnp.uint32) < extra).astype(jnp.uint32)
        fits = ((remainder << more) >= count).astype(jnp.uint32)
        return (quotient << more) + fits, (remainder << more) - fits * count

    return lax.fori_loop(0, 31, step, jnp.divmod((1 << bits) + 1, count))[0], (bits + extra).astype(jnp.int32)
