"""A ratio of scales in the form in which a runtime applies it to an accumulator.

These rounding rules add to those of `rescale.py`. M is the multiplier, s is the shift, and up(v, n) = floor(v / 2**n +
1/2):

    reduced     up(x * min(up(M, 16), 32767), s - 16), for accumulators of up to 48 bits
    rndnu16     up(v * up(M, 16), 15), where v is up(x, s - 31) saturated to int16; XNNPACK has it for small Arm cores
    float64     x * ratio in float64, ties away from zero
    float32     float32(x) * ratio in float32, ties to even
    short       up(x * M, s), for a signed M so short that the product fits 32 bits
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics import softfloat, words
from jqsim.numerics.arrays import AnyArray
from jqsim.numerics.rescale import RUNTIME_ROUNDINGS, multiply32, without_overflow
from jqsim.numerics.softfloat import Real
from jqsim.numerics.wide import Wide, wide
from jqsim.numerics.words import signed, unsigned


class _HighWord(NamedTuple):
    """One of the runtimes' rules, for an x under 2**29 and a shift of 31 or more. It takes half the usual time.

    The high word of 4 * x * M counts units of 2**30. Each rule adds a whole number of those, so no lower bit matters.
    """

    offset: np.ndarray
    if_negative: np.ndarray
    shift: np.ndarray

    def __call__(self, x: Array, multiplier: Array) -> Array:
        # Every layer traces this, and `lax` traces much faster than `jax.numpy`.
        multiplier, offset, if_negative, shift = (lax.broadcast_to_rank(part, x.ndim) for part in (multiplier, *self))
        nudge = lax.bitwise_and(lax.shift_right_arithmetic(x, np.int32(31)), if_negative)
        units = words.mulhi(lax.shift_left(x, np.int32(2)), multiplier)
        return lax.shift_right_arithmetic(lax.add(lax.add(units, offset), nudge), shift)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["multiplier", "shift", "ratio", "high_word"],
    meta_fields=["rule", "wraps"],
)
@dataclasses.dataclass(frozen=True)
class Multiplier:
    """The ratio `multiplier * 2**-shift` with its rounding rule. Call it to rescale an accumulator."""

    multiplier: Array
    shift: Array
    rule: str
    ratio: Real | None = None  # This is the ratio before conversion to fixed point, which the float64 rule uses.
    wraps: bool = True  # If true, overflow wraps as it does in the 32-bit registers of a runtime's kernel.
    high_word: _HighWord | None = None  # `up_to` sets this.

    def __call__(self, x: Array | Wide) -> Array:
        """Rescale `x` to int32. A 32-bit rule reads only the low word of a wide `x`."""
        if not self.wraps:
            return without_overflow(x, self.multiplier, self.shift, self.rule)
        if self.rule == "reduced":
            return _reduced(wide(x), self.multiplier, self.shift)
        if self.rule == "float64":
            assert self.ratio is not None
            return _in_float64(wide(x), self.ratio)
        x = signed(x.low) if isinstance(x, Wide) else x
        if self.rule == "float32":
            return signed(jnp.rint((x.astype(jnp.float32) * self.float32).clip(-(2.0**30), 2.0**30)))
        if self.rule == "rndnu16":
            multiplier, shift = _in_15_bits(self.multiplier, self.shift)
            return (_shift_to_int16(x, shift - 15) * multiplier + 2**14) >> 15
        if self.rule == "short":
            return (x * self.multiplier + (1 << self.shift >> 1)) >> self.shift
        if self.high_word:
            return self.high_word(x, self.multiplier)
        result = multiply32(x, self.multiplier, self.shift, self.rule)
        # This rule uses the whole 64-bit product, so a left shift cannot wrap before the multiplication.
        if self.rule == "single":
            return jnp.where(self.shift < 31, _shifted_product(x, self.multiplier, self.shift), result)
        return result

    def by(self, rule: str) -> "Multiplier":
        """Return the same ratio with another rounding rule."""
        return dataclasses.replace(self, rule=rule, high_word=None)

    def up_to(self, largest: int) -> "Multiplier":
        """Return a faster equivalent for operands of at most this magnitude, if there is one. Nothing may be traced."""
        shift = np.asarray(self.shift)
        if self.rule not in RUNTIME_ROUNDINGS or largest >= 2**29 or shift.min() < 31:
            return self
        right = np.minimum(shift - 31, 30)  # From 30 on, every result is 0.
        nudge = np.minimum(right, int(self.rule != "single"))
        parts = (1 << right) + nudge, nudge * (-2 if self.rule == "double" else 0), right + 1
        return dataclasses.replace(self, high_word=_HighWord(*(np.asarray(part, np.int32) for part in parts)))

    @property
    def programmed(self) -> tuple[np.ndarray, np.ndarray]:
        """The multiplier and the right shift that are actually applied to the accumulator, as NumPy arrays."""
        if self.ratio:  # The multiplier is then the whole 53-bit mantissa of the float64.
            high, low = (np.asarray(word, np.int64) for word in (self.ratio.high, self.ratio.low))
            return high << 21 | low >> 11, 53 - np.asarray(self.ratio.exponent)
        multiplier, shift = np.asarray(self.multiplier), np.asarray(self.shift)
        if self.rule == "rndnu16":
            return _in_15_bits(multiplier, shift)
        return (shorten(multiplier), shift - 16) if self.rule == "reduced" else (multiplier, shift)

    @property
    def float32(self) -> Array:
        """The ratio as a float32.

        This is exact for a ratio that was derived in float32, whose bits all fit the multiplier.
        """
        return self.multiplier.astype(jnp.float32) * softfloat.power_of_two(-self.shift.clip(-90, 90))


def short(ratio: Array | float, shift: Array | int) -> Multiplier:
    """Round a float32 ratio to `shift` fractional bits, with ties to even."""
    shift = jnp.int32(shift)
    return Multiplier(signed(jnp.rint(ratio * softfloat.power_of_two(shift))), shift, "short")


def shorten(multiplier: AnyArray) -> AnyArray:
    """Round a 31-bit multiplier to 15 bits."""
    return (((multiplier >> 15) + 1) >> 1).clip(max=32767)


def _in_15_bits(multiplier: AnyArray, shift: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Round a 31-bit multiplier to 15 bits. If it rounds up to 2**15, it is halved and the shift is one less."""
    nearest = ((multiplier >> 15) + 1) >> 1
    return nearest >> (nearest >> 15), shift - 16 - (nearest >> 15)


def _shift_to_int16(x: Array, count: Array) -> Array:
    """Return up(x, count), saturated to int16. A negative count shifts left."""
    twice = x >> (count - 1).clip(0, 31)
    left = x.clip(-32768, 32767) << (-count).clip(0, 15)
    return jnp.where(count > 0, (twice >> 1) + (twice & 1), left).clip(-32768, 32767)


def _shifted_product(x: Array, multiplier: Array, shift: Array) -> Array:
    """Return the low word of up(x * multiplier, shift), for shifts from 1 to 31."""
    count = unsigned(shift)
    low, high = unsigned(x * multiplier), unsigned(words.mulhi(x, multiplier))
    floor = high << (32 - count) | low >> count
    return signed(floor + (low >> (count - 1) & 1))


def _reduced(x: Wide, multiplier: Array, shift: Array) -> Array:
    product = words.multiply([x.low, unsigned(x.high)], unsigned(shorten(multiplier)))
    twice = words.shift_right(product, jnp.maximum(shift - 17, 0))
    return signed(words.shift_right(words.add(twice, words.constant(1, 2)), 1)[0])


def _in_float64(x: Wide, ratio: Real) -> Array:
    size = softfloat.multiply(softfloat.from_integer(x.low, x.high), ratio, softfloat.PRECISION["float64"])
    rounded = softfloat.nearest_integer(size)
    overflows = (size.exponent > 31) & (size.high != 0)  # x86 converts such a float to the lowest int32.
    return jnp.where(overflows, -(2**31), jnp.where(x.high < 0, -rounded, rounded))
