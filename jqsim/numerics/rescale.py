"""Multiplication by a fixed-point scale, under each rounding rule.

With up(v, n) = floor(v / 2**n + 1/2), a multiplier M and a shift s:

    single      up(x * M, s)
    double      up(x * M + d, s), where for s > 31 d is 2**30 if x >= 0 and -2**30 if not; else 0
    double_up   the same with d = 2**30 for either sign, which is up(up(x * M, 31), s - 31)

The other rules round x * M / 2**s once: `floor` rounds down, `truncate` toward zero, and `half_even` and `half_away` to
the nearest integer.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.errors import Error, choose
from jqsim.numerics import backends, words
from jqsim.numerics.arrays import as_array, as_float, as_zero_point, check_channels, is_float, is_traced
from jqsim.numerics.casts import round_float, whole_floats
from jqsim.numerics.dtypes import INT_TYPES, IntType, int_type
from jqsim.numerics.fusion import once
from jqsim.numerics.scales import FixedScale
from jqsim.numerics.ste import ste
from jqsim.numerics.wide import Wide, deliver, from_float, from_words, to_float, to_words, wide
from jqsim.numerics.words import Words, signed, unsigned

RUNTIME_ROUNDINGS = ("single", "double", "double_up")
ROUNDINGS = (*RUNTIME_ROUNDINGS, "floor", "truncate", "half_even", "half_away")


def _trailing_zeros(word: Array) -> Array:
    word = unsigned(word)
    return signed(lax.population_count(~word & (word - 1)))


def _increment(rounding: str, odd: Array, half: Array, more: Array, negative: Array) -> Array:
    """Decide whether to add 1 to the floor.

    `half` is the first bit that was shifted out, and `more` says whether any later bit was set.
    """
    up = {
        "truncate": negative & (half | more),
        "half_even": half & (more | odd),
        "half_away": half & (more | ~negative),
    }
    return up.get(rounding, jnp.zeros_like(half))


@jax.jit(static_argnames="rounding")
def multiply32(x: Array, multiplier: Array, shift: Array, rounding: str) -> Array:
    """Apply the rounding rule in 32-bit registers, as the runtimes do. A left shift that overflows wraps.

    For "double" this is a rounding doubling high multiply (Arm's SQRDMULH) and then a right shift
    whose ties go away from zero.
    """
    right = jnp.maximum(shift - 31, 0)
    x = x << jnp.maximum(31 - shift, 0)
    if rounding in RUNTIME_ROUNDINGS:
        return _in_64_bits(x, multiplier, right + 31, rounding, saturate=False)
    low = unsigned(x * multiplier)
    floor = (words.mulhi(x, multiplier) << 1) | signed(low >> 31)  # floor(x * M / 2**31)
    half = jnp.where(right == 0, signed(low >> 30), floor >> jnp.clip(right - 1, 0, 31)) & 1 == 1
    more = (x != 0) & (multiplier != 0) & (_trailing_zeros(x) + _trailing_zeros(multiplier) < 30 + right)
    whole = floor >> jnp.minimum(right, 31)
    return whole + signed(_increment(rounding, whole & 1 == 1, half, more, floor < 0))


def _in_64_bits(x: Array, multiplier: Array, shift: Array, rounding: str, saturate: bool) -> Array:
    """Apply one of the runtimes' rules, for a shift of 1 or more.

    With AVX-512, using int64 takes half the work of using 32-bit words.
    """
    shift, nudge = jnp.minimum(shift, 63), signed((shift > 31) & (rounding != "single")) << 30
    with jax.enable_x64():  # No 64-bit value leaves this block.
        x, multiplier, shift, nudge = (jnp.asarray(v).astype(jnp.int64) for v in (x, multiplier, shift, nudge))
        half = 1 << (shift - 1)
        offset = jnp.where(x < 0, half - nudge, half + nudge) if rounding == "double" else half + nudge
        y = (x * multiplier + offset) >> shift
        return signed(y.clip(-(2**30), 2**30) if saturate else y)


def _in_high_word(x: Array, scale: FixedScale, rounding: str) -> Array:
    """Apply one of the runtimes' rules as `_narrow` does, with 32-bit words. AVX2 is over twice as slow on int64.

    The operands are shifted left until the result lies in the high word of the product. Each rule adds a whole number
    of units of 2**30, so only the top two bits of the low word can carry into it.
    """
    spare = jnp.clip(32 - scale.shift, 0, jnp.maximum(lax.clz(scale.multiplier) - 1, 0))
    multiplier = jnp.where(scale.shift > 62, 0, scale.multiplier << spare)  # From a shift of 63 on, every result is 0.
    left, right = jnp.clip(32 - scale.shift - spare, 0, 30), jnp.clip(scale.shift - 32, 0, 30)
    # A left shift remains only for a scale of 1/2 or more, so an x that it would wrap saturates anyway.
    limit = jnp.where(left > 0, 2**30 >> left, 2**31 - 1)
    floor = jnp.where(left > 0, -limit, -(2**31))
    nudge = signed((scale.shift > 31) & (rounding != "single"))
    offset, if_negative = (2 << right) + nudge, nudge * (-2 if rounding == "double" else 0)
    multiplier, left, right, floor, limit = once((multiplier, left, right, floor, limit))
    x = jnp.clip(x, floor, limit) << left
    units = (unsigned(x * multiplier) >> 30) + unsigned(once(offset) + ((x >> 31) & once(if_negative)))
    return (words.mulhi(x, multiplier) + signed(units >> 2)) >> right


def _narrow(x: Array, scale: FixedScale, rounding: str) -> Array:
    """Apply the rule to an int32.

    The result is exact up to a magnitude of 2**28, and larger results stay at least that large.
    """
    if rounding in RUNTIME_ROUNDINGS and not backends.int64_vectors.value:
        return _in_high_word(x, scale, rounding)
    spare = jnp.clip(31 - scale.shift, 0, jnp.maximum(lax.clz(scale.multiplier) - 1, 0))
    shift = jnp.maximum(scale.shift + spare, 1)
    if rounding in RUNTIME_ROUNDINGS:
        return _in_64_bits(x, once(scale.multiplier << spare), once(shift), rounding, saturate=True)
    # A left shift remains only for a scale of 1/2 or more, so an x that it would wrap saturates anyway.
    limit = jnp.where(shift < 31, jnp.int32(1) << (shift - 1), 2**31 - 1)
    floor = jnp.where(shift < 31, -limit, -(2**31))
    floor, limit, multiplier, shift = map(once, (floor, limit, scale.multiplier << spare, shift))
    return multiply32(jnp.clip(x, floor, limit), multiplier, shift, rounding)


def _general(x: Words, scale: FixedScale, rounding: str) -> Words:
    """Apply the rule to a three-word integer, so that nothing can overflow."""
    product = words.multiply(x, unsigned(scale.multiplier))
    if rounding.startswith("double"):
        down = words.is_negative(x) & (rounding == "double")
        nudge = jnp.where(down, jnp.int32(-(2**30)), jnp.int32(2**30)) * signed(scale.shift > 31)
        product = words.add(product, words.extend([unsigned(nudge)], 3))
    # Adding two low zero words turns a left shift into a right shift. A left shift past 63 bits saturates every type.
    doubled = words.shift_right(words.constant(0, 2) + product, jnp.maximum(scale.shift, -63) + 63)
    up = jnp.uint32(1)
    if rounding not in RUNTIME_ROUNDINGS:
        x_zeros = jnp.where(x[0] == 0, 32 + _trailing_zeros(x[1]), _trailing_zeros(x[0]))
        zeros = x_zeros + _trailing_zeros(scale.multiplier)
        more = ((x[0] | x[1]) != 0) & (scale.multiplier != 0) & (zeros < scale.shift - 1)
        odd, half = doubled[0] & 2 == 2, doubled[0] & 1 == 1
        up = 2 * unsigned(_increment(rounding, odd, half, more, words.is_negative(doubled)))
    return words.shift_right(words.add(doubled, [up, *words.constant(0, 4)]), 1)


def without_overflow(x: Array | Wide, multiplier: Array, shift: Array, rounding: str) -> Array:
    """Apply the rule and return int32.

    The result is exact up to a magnitude of 2**28, and larger results stay at least that large.
    """
    scale = FixedScale.tree_unflatten(None, (multiplier, shift, multiplier))
    if isinstance(x, Wide):
        return signed(words.clamp(_general(to_words(x), scale, rounding), -(2**30), 2**30)[0][0])
    return _narrow(x, scale, rounding).clip(-(2**30), 2**30)


@functools.partial(jax.jit, static_argnames=("rounding", "dtype"))
def _rescale_narrow(
    x: Array, scale: FixedScale, zero_in: Array | None, zero_out: Array | None, rounding: str, dtype: IntType
) -> Array:
    """A zero point of None is 0, which then costs neither a transfer nor an addition."""
    zero_in, zero_out = (jnp.int32(0) if zero is None else signed(zero) for zero in (zero_in, zero_out))
    scaled = _narrow(signed(x) - zero_in, scale, rounding)
    return (jnp.clip(scaled, dtype.min - zero_out, dtype.max - zero_out) + zero_out).astype(dtype.storage)


@functools.partial(jax.jit, static_argnames=("rounding", "dtype"))
def _rescale_wide(
    x: Wide, scale: FixedScale, zero_in: Array, zero_out: Array, rounding: str, dtype: IntType
) -> tuple[Array | Wide, Array]:
    scaled = _general(words.subtract(to_words(x), to_words(wide(signed(zero_in)))), scale, rounding)
    shifted = words.add(scaled, words.extend([unsigned(signed(zero_out))], len(scaled)))
    clamped, inside = words.clamp(shifted, dtype.min, dtype.max)
    return from_words(clamped, dtype), inside


@functools.partial(jax.jit, static_argnames=("rounding", "dtype"))
def _rescale_float(
    x: Array, whole: Wide, scale: FixedScale, zero_in: Array, zero_out: Array, rounding: str, dtype: IntType
) -> Array:
    codes, inside = _rescale_wide(whole, scale, zero_in, zero_out, rounding, dtype)
    parts = wide(codes)
    if x.dtype == jnp.float32:
        exact = jnp.clip(to_float(parts), *whole_floats(dtype, x.dtype))
    else:
        exact = parts.high.astype(x.dtype) * 2.0**32 + parts.low.astype(x.dtype)
    centred = jnp.where(inside, x - zero_in.astype(x.dtype), 0)
    surrogate = centred * scale.value.astype(x.dtype) + jnp.where(inside, zero_out.astype(x.dtype), 0)
    return ste(jnp.where(jnp.isnan(x) | jnp.isnan(scale.value), jnp.nan, exact), surrogate)


def rescale(
    acc: Any,
    scale: FixedScale,
    rounding: str = "double",
    input_zero_point: Any = 0,
    output_zero_point: Any = 0,
    dtype: Any = "int8",
) -> Any:
    """Compute `clamp(rule((acc - input_zero_point) * scale) + output_zero_point)`, as TOSA's RESCALE does.

    Integers give integers. Floats give floats that hold the same whole numbers, with the slope
    `scale.value` inside the range of `dtype`, bounds included, and zero outside.

    >>> import jqsim as jq
    >>> quarter = jq.quantize_scale(0.25)
    >>> print(jq.rescale([1, 5, -2], quarter), jq.rescale([1, 5, -2], quarter, rounding="single"))
    [ 1  2 -1] [0 1 0]
    """
    if not isinstance(scale, FixedScale):
        raise Error(f"scale must be a FixedScale, not {type(scale).__name__}. Use jq.quantize_scale(scale).")
    rounding, out, int32 = choose("rounding", rounding, ROUNDINGS), int_type(dtype), INT_TYPES["int32"]
    x = acc if isinstance(acc, Wide) else as_array(acc, "acc")
    check_channels("scale", scale.multiplier.shape, x.shape)
    zero_in = as_zero_point(input_zero_point, "input_zero_point", x.shape, int32.min, int32.max)
    room = max(out.min, int32.min), min(out.max, int32.max)
    zero_out = as_zero_point(output_zero_point, "output_zero_point", x.shape, *room)
    rest = (scale, zero_in, zero_out, rounding, out)
    if is_float(x):
        return _rescale_float(as_float(x), _nearest_integers(x), *rest)
    if out.bits <= 16 and _difference_fits_int32(x, zero_in):
        zeros = (zero if is_traced(zero) or zero.ndim or zero else None for zero in (zero_in, zero_out))
        return _rescale_narrow(x, scale, *zeros, rounding, out)
    return deliver(_rescale_wide(wide(x), *rest)[0], acc)


def _nearest_integers(x: Any) -> Wide:
    if isinstance(x, np.ndarray):
        whole = round_float(np.asarray(np.nan_to_num(x), np.float64), "half_away")
        return wide(np.clip(whole, -(2.0**62), 2.0**62).astype(np.int64))
    return from_float(round_float(lax.stop_gradient(as_float(x)), "half_away"))


def _difference_fits_int32(x: Any, zero_point: Any) -> bool:
    if isinstance(x, Wide) or is_traced(zero_point):
        return False
    if x.dtype.itemsize <= 2:
        return bool((np.abs(zero_point.astype(np.int64)) < 2**30).all())
    return bool(x.dtype == np.int32 and not zero_point.any())
