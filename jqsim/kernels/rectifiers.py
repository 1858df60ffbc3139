"""Kernels for activations that have one slope above zero and another below it."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.ir.op import Site
from jqsim.kernels.base import Call, Kernel, MinimumScale, Ratio, Result, within
from jqsim.numerics.multiplier import Multiplier, short
from jqsim.ops.activations import LeakyRelu
from jqsim.ops.binary import Prelu


class Leaky(Kernel):
    """Uses one multiplier above zero and another below. A negative slope's sign is applied after the rounding."""

    computes = (LeakyRelu,)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, slope, site.output.scale) for slope in (1.0, abs(site.op.slope))]

    def below_zero(self, x: Array, scale: Multiplier, sign: int) -> Array:
        return sign * scale(x)

    def run(self, call: Call) -> Result:
        x, (above, below) = call.centred(), call.multipliers
        sloped = self.below_zero(x, below, int(np.sign(call.op.slope)))
        return Result(jnp.where(x >= 0, above(x), sloped) + call.output.zero_point)

    def minimum_scale(self, site: Site) -> MinimumScale:
        return MinimumScale(max(abs(site.op.slope), 1.0) * 2.0**-20)


class SignedLeaky(Leaky):
    """Applies the slope's sign before the rounding."""

    name = "signed"

    def below_zero(self, x: Array, scale: Multiplier, sign: int) -> Array:
        return scale(sign * x)


class LeakyIn256ths(Leaky):
    """XNNPACK's leaky ReLU, whose signed multipliers have 8 fractional bits."""

    name = "256ths"

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, 1.0, site.output.scale)]

    def selected(self, site: Site, multipliers: Sequence[Multiplier]) -> Array:
        assert self.span
        return within(self.span, multipliers[0].float32, multipliers[0].float32 * abs(site.op.slope))

    def prepare(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        return [short(multipliers[0].float32 * slope, 8) for slope in (1.0, site.op.slope)]

    def below_zero(self, x: Array, scale: Multiplier, sign: int) -> Array:
        return scale(x)


class ParametricLeaky(Kernel):
    """Below zero, it multiplies by the slopes' codes before it rescales."""

    computes = (Prelu,)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        x, slope = site.inputs
        return [(x.scale, 1.0, site.output.scale), (x.scale, slope.scale, site.output.scale)]

    def run(self, call: Call) -> Result:
        x, (above, below) = call.centred(), call.multipliers
        return Result(jnp.where(x >= 0, above(x), below(x * call.centred(1))) + call.output.zero_point)

    def minimum_scale(self, site: Site) -> MinimumScale:
        return MinimumScale(2.0**-14, second=(1,), at_least_one=True)
