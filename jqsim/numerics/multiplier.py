"""A ratio of scales, as a runtime applies it to an accumulator.

Beside the rules of `rescale.py`, with up(v, n) = floor(v / 2**n + 1/2), a multiplier M and a shift s:

    reduced     up(x * min(up(M, 16), 32767), s - 16), for accumulators of up to 48 bits
    float64     x * ratio in float64, ties away from zero
    float32     float32(x) * ratio in float32, ties to even
    short       up(x * M, s), for a signed M so short that the product fits 32 bits
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.numerics import softfloat, words
from jqsim.numerics.arrays import AnyArray
from jqsim.numerics.rescale import multiply32, without_overflow
from jqsim.numerics.softfloat import Real
from jqsim.numerics.wide import Wide, wide
from jqsim.numerics.words import signed, unsigned


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["multiplier", "shift", "ratio"], meta_fields=["rule", "wraps"]
)
@dataclasses.dataclass(frozen=True)
class Multiplier:
    multiplier: Array
    shift: Array
    rule: str
    ratio: Real | None = None  # Before it was fixed, for the rules that use it so.
    wraps: bool = True  # It has the 32-bit registers of a runtime's kernel.

    def __call__(self, x: Array | Wide) -> Array:
        """The int32 result. A 32-bit rule reads only the low word of a wide `x`."""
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
        if self.rule == "short":
            return (x * self.multiplier + (1 << self.shift >> 1)) >> self.shift
        result = multiply32(x, self.multiplier, self.shift, self.rule)
        if self.rule == "single":  # It takes the whole 64-bit product, so no left shift wraps before the multiply.
            return jnp.where(self.shift < 31, _shifted_product(x, self.multiplier, self.shift), result)
        return result

    def by(self, rule: str) -> "Multiplier":
        return dataclasses.replace(self, rule=rule)

    @property
    def programmed(self) -> tuple[np.ndarray, np.ndarray]:
        """The multiplier and the right shift that the accumulator meets, on the host."""
        if self.ratio:  # All 53 bits of the float64.
            high, low = (np.asarray(word, np.int64) for word in (self.ratio.high, self.ratio.low))
            return high << 21 | low >> 11, 53 - np.asarray(self.ratio.exponent)
        multiplier, shift = np.asarray(self.multiplier), np.asarray(self.shift)
        return (shorten(multiplier), shift - 16) if self.rule == "reduced" else (multiplier, shift)

    @property
    def float32(self) -> Array:
        """A ratio that was derived in float32. All its bits are in the multiplier."""
        return self.multiplier.astype(jnp.float32) * softfloat.power_of_two(-self.shift.clip(-90, 90))


def short(ratio: Array | float, shift: Array | int) -> Multiplier:
    """A float32 ratio rounded to `shift` fractional bits, ties to even."""
    shift = jnp.int32(shift)
    return Multiplier(signed(jnp.rint(ratio * softfloat.power_of_two(shift))), shift, "short")


def shorten(multiplier: AnyArray) -> AnyArray:
    """A 31-bit multiplier rounded to 15 bits."""
    return (((multiplier >> 15) + 1) >> 1).clip(max=32767)


def _shifted_product(x: Array, multiplier: Array, shift: Array) -> Array:
    """The low word of up(x * multiplier, shift), for shifts from 1 to 31."""
    low, count = unsigned(x * multiplier), unsigned(shift)
    return signed((unsigned(words.mulhi(x, multiplier)) << (32 - count) | low >> count) + (low >> (count - 1) & 1))


def _reduced(x: Wide, multiplier: Array, shift: Array) -> Array:
    product = words.multiply([x.low, unsigned(x.high)], unsigned(shorten(multiplier)))
    twice = words.shift_right(product, jnp.maximum(shift - 17, 0))
    return signed(words.shift_right(words.add(twice, words.constant(1, 2)), 1)[0])


def _in_float64(x: Wide, ratio: Real) -> Array:
    size = softfloat.multiply(softfloat.from_integer(x.low, x.high), ratio, softfloat.PRECISION["float64"])
    rounded = softfloat.nearest_integer(size)
    overflows = (size.exponent > 31) & (size.high != 0)  # x86 converts such a float to the lowest int32.
    return jnp.where(overflows, -(2**31), jnp.where(x.high < 0, -rounded, rounded))
