"""Kernels that add, subtract and multiply elementwise."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim import vela
from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.kernels.base import (
    Call,
    Constants,
    Kernel,
    MinimumScale,
    Ratio,
    Result,
    Sums,
    Vectorised,
    in_lanes,
    near_power_of_two,
)
from jqsim.kernels.sums import corner_sums
from jqsim.numerics.arrays import is_traced
from jqsim.numerics.fixedpoint import product, shift_round
from jqsim.numerics.multiplier import Multiplier, short
from jqsim.ops.binary import AddOrSub, Mul, SquaredDifference, paired_axes

_ONE_HALF: Any = np.int32(2**30), np.int32(31)  # This is the multiplier and the shift of 0.5.


def _to_common_scale(site: Site) -> tuple[list[Ratio], Array]:
    """Return the ratios that bring both operands to twice the larger of their scales, and that larger scale."""
    a, b = site.inputs[0].scale, site.inputs[1].scale
    larger = (jnp if is_traced((a, b)) else np).maximum(a, b)
    return [(a, 0.5, larger), (b, 0.5, larger)], larger


def _to_output_scale(site: Site) -> list[Ratio]:
    return [(quant.scale, 1.0, site.output.scale) for quant in site.inputs]


class Addition(Kernel):
    """Every addition brings both operands to one scale, adds them there, and rescales the sum."""

    computes = (AddOrSub,)

    def aligned(self, call: Call, index: int) -> Array:
        """Bring an operand to the common scale."""
        raise NotImplementedError

    def gain(self, site: Site) -> int:
        """Return the largest factor by which `aligned` can multiply an operand."""
        raise NotImplementedError

    def run(self, call: Call) -> Result:
        total = self.aligned(call, 0) + call.op.sign * self.aligned(call, 1)
        return Result(call.multipliers[2](total) + call.output.zero_point, accumulator=total)

    def minimum_scale(self, site: Site) -> MinimumScale:
        return MinimumScale(2.0**-18, first=(0, 1))

    def sums(self, site: Site, constants: Constants) -> Sums:
        first, second = site.span(0), sorted(site.op.sign * end for end in site.span(1))
        return Sums(self.gain(site) * (first[0] + second[0]), self.gain(site) * (first[1] + second[1]))

    def check(self, site: Site) -> None:
        larger, output = max(float(q.scale) for q in site.inputs), float(site.output.scale)
        bits = 14 if site.result.dtype == "int16" else 19
        require(
            larger < output * 2**bits,
            f"its output scale {output:.3g} must be above 2**-{bits} of its input scale {larger:.3g}, "
            "or the runtime aborts",
        )


class StandardAdd(Addition, Vectorised):
    """The common scale is 20 bits finer than twice the larger of the operands' scales, or 15 bits for int16.

    In the vector loop, an operand is shifted entirely before the multiplication. But a uint8 operand is shifted
    right after the multiplication, without rounding. So are both int8 operands if one repeats along the last axis.
    """

    def left_shift(self, site: Site) -> int:
        return 15 if site.result.dtype == "int16" else 20

    def gain(self, site: Site) -> int:
        return 2 ** (self.left_shift(site) - 1)

    def largest_operand(self, site: Site, constants: Constants) -> int:
        """Each operand is shifted left and then at least halved, so their sum is within the same bound."""
        return max(map(abs, (*site.span(0), *site.span(1)))) << self.left_shift(site)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        ratios, larger = _to_common_scale(site)
        return [*ratios, (larger, 2.0 ** (1 - self.left_shift(site)), site.output.scale)]

    def aligned(self, call: Call, index: int) -> Array:
        scale, x, left = call.multipliers[index], call.centred(index), self.left_shift(call)
        scalar = scale(x << left)
        if not self.lanes:
            return scalar
        right = scale.shift - 31
        last_axis = next((pair for pair in paired_axes(call.operands) if pair != (1, 1)), (1, 1))
        if call.result.dtype == "uint8" or last_axis[0] != last_axis[1]:
            vector = product(x << left, scale.multiplier) >> right
        else:
            vector = product(x << (left - right).clip(min=0) >> (right - left).clip(min=0), scale.multiplier)
        return jnp.where(in_lanes(call.result.shape, *self._vector_loop(call)), vector, scalar)

    def _vector_loop(self, site: Site) -> tuple[int, int]:
        """Return the run length and the lanes of LiteRT's optimised addition.

        It vectorises only simple broadcasts of 8-bit types.
        """
        axes = [pair for pair in paired_axes(site.operands) if pair != (1, 1)]
        # Each letter stands for an axis, innermost first. It says that the operands match, or which one repeats.
        pattern = "".join("=" if m == n else "a" if m == 1 else "b" for m, n in axes)
        if not pattern.strip("="):
            return site.result.size, self.lanes
        simple = re.fullmatch(r"(=*)(?:(a+)=*b*|(b+)=*a*)=*", pattern)
        if not simple or site.result.dtype == "int16":
            return 1, self.lanes
        matching, repeating = simple[1], simple[2] or simple[3]
        return math.prod(map(max, axes[: len(matching or repeating)])), self.lanes if matching else 8


class VelaAdd(StandardAdd):
    """The standard addition, with the multipliers that Vela derives."""

    name = "advanced"

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return ()

    def prepare(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        a, b, c = (quant.scale for quant in (*site.inputs, site.output))
        bits = 16 if site.result.dtype == "int16" else 8
        multiplier, shift, *total, operand = vela.advanced_elementwise_add_sub_scale(a, b, c, bits)
        smaller = multiplier, shift + self.left_shift(site)
        # Vela rescales the operand that has the smaller scale, and halves the other.
        pairs = [[jnp.where(operand == n, *both) for both in zip(smaller, _ONE_HALF, strict=True)] for n in (1, 2)]
        return [Multiplier(multiplier, shift, self.arithmetic.rounding) for multiplier, shift in (*pairs, total)]


class SimplifiedVelaAdd(VelaAdd):
    """Vela's addition for equal scales, whose common scale is only 16 bits finer.

    Vela chooses it if the scales are equal and the multiplier ends in 12 zero bits.
    """

    name = "simplified"

    def left_shift(self, site: Site) -> int:
        return 16

    def prepare(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        a, b, c = (quant.scale for quant in (*site.inputs, site.output))
        pairs = _ONE_HALF, _ONE_HALF, vela.simplified_elementwise_add_sub_scale(a, b, c)[2:]
        return [Multiplier(multiplier, shift, self.arithmetic.rounding) for multiplier, shift in pairs]

    def selected(self, site: Site, multipliers: Sequence[Multiplier]) -> Array:
        return (site.inputs[0].scale == site.inputs[1].scale) & (self.prepare(site, ())[2].multiplier & 0xFFF == 0)


class DirectAdd(Addition):
    """XNNPACK's addition. Each operand has a 21-bit multiplier to the output's scale, and the sum is rounded once."""

    name = "direct"

    def gain(self, site: Site) -> int:
        return 2**21

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return _to_output_scale(site)

    def prepare(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        shift = jnp.minimum(*(scale.shift for scale in multipliers)) - 10
        return [*(short(scale.float32, shift) for scale in multipliers), Multiplier(jnp.int32(1), shift, "short")]

    def aligned(self, call: Call, index: int) -> Array:
        return call.centred(index) * call.multipliers[index].multiplier


class ShiftAdd(Addition):
    """Addition for int16 scales that are all powers of two.

    The operand with the finer scale is shifted right and rounded.
    """

    name = "shift"

    def gain(self, site: Site) -> int:
        return 1

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return _to_output_scale(site)

    def selected(self, site: Site, multipliers: Sequence[Multiplier]) -> Array:
        return near_power_of_two(jnp.stack([quant.scale for quant in (*site.inputs, site.output)])).all()

    def prepare(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        counts = [(scale.shift - 30 - (scale.multiplier > 3 << 29)).clip(0, 31) for scale in multipliers]
        return [Multiplier(jnp.int32(1), count, "short") for count in (*counts, jnp.int32(0))]

    def aligned(self, call: Call, index: int) -> Array:
        return shift_round(call.centred(index), call.multipliers[index].shift)

    def check(self, site: Site) -> None:
        ratio = max(float(quant.scale) for quant in site.inputs) / float(site.output.scale)
        require(0.75 < ratio < 1.5, "with power-of-two scales, the output must have the larger input's")
        require(site.op.sign < 0 or not site.traits["broadcast"], "with power-of-two scales, it cannot broadcast")


class SquareOfDifference(Kernel):
    """The operands move to a common scale as in `StandardAdd`, but 7 bits finer for int8 and no finer for int16."""

    computes = (SquaredDifference,)

    def left_shift(self, site: Site) -> int:
        return 0 if site.result.dtype == "int16" else 7

    def ratios(self, site: Site) -> Sequence[Ratio]:
        ratios, larger = _to_common_scale(site)
        return [*ratios, (larger, larger, site.output.scale * 4.0 ** (self.left_shift(site) - 1))]

    def run(self, call: Call) -> Result:
        a, b = (call.multipliers[i](call.centred(i) << self.left_shift(call)) for i in (0, 1))
        square = jnp.square(a - b)
        return Result(call.multipliers[2](square) + call.output.zero_point, accumulator=square)

    def minimum_scale(self, site: Site) -> MinimumScale:
        return MinimumScale(2.0**-11, first=(0, 1), second=(0, 1))


class Multiplication(Kernel):
    computes = (Mul,)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, site.inputs[1].scale, site.output.scale)]

    def run(self, call: Call) -> Result:
        total = call.centred(0) * call.centred(1)
        return Result(call.multipliers[0](total) + call.output.zero_point, accumulator=total)

    def minimum_scale(self, site: Site) -> MinimumScale:
        return MinimumScale(2.0**-14, second=(1,))

    def sums(self, site: Site, constants: Constants) -> Sums:
        return Sums(*corner_sums(site, 1))

    def largest_operand(self, site: Site, constants: Constants) -> int:
        return self.sums(site, constants).magnitude
