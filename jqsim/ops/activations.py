"""The rectifiers: activations made of straight pieces, and hard-swish."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics.fixedpoint import product, shift_round
from jqsim.numerics.multiplier import Multiplier, short, shorten
from jqsim.ops.base import Call, Op, Quant, Ratio, Result, Site, require, within
from jqsim.ops.conversions import Requantize
from jqsim.ops.curves import Tabulated


@dataclasses.dataclass(frozen=True)
class Relu(Requantize):
    kind = "relu"
    activation: str = dataclasses.field(default="relu", kw_only=True)


@dataclasses.dataclass(frozen=True)
class Relu6(Op):
    """A clamp alone, with one scale for input and output: the only form that every runtime gets right."""

    kind = "relu6"
    shares_quant = selects = True
    activation: str = dataclasses.field(default="relu6", kw_only=True)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0]


@dataclasses.dataclass(frozen=True)
class RescaledRelu6(Relu):
    """With another scale for the output. The `plain` kernel ignores that, and clamps by the input's."""

    kind = "relu6"
    accumulates = False
    activation: str = dataclasses.field(default="relu6", kw_only=True)

    def traits(self, site: Site) -> Mapping[str, bool]:
        return {"rescaled": True}

    def activation_quant(self, site: Site) -> Quant:
        return site.inputs[0] if site.rule.kernel == "plain" else site.output

    def exact(self, call: Call) -> Result:
        return Result(call.codes[0]) if call.rule.kernel == "plain" else super().exact(call)


@dataclasses.dataclass(frozen=True)
class LeakyRelu(Op):
    """The `256ths` kernel has multipliers of 8 fractional bits. The `signed` one applies a slope's sign first."""

    kind = "leaky_relu"
    slope: float = 0.01

    def reference(self, *inputs: Array) -> Array:
        return jax.nn.leaky_relu(inputs[0], self.slope)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        slopes = [1.0] if site.rule.kernel == "256ths" else [1.0, abs(self.slope)]
        return [(site.inputs[0].scale, slope, site.output.scale) for slope in slopes]

    def suits(self, site: Site, multipliers: Sequence[Multiplier]) -> Array:
        assert site.rule.span
        return within(site.rule.span, multipliers[0].float32, multipliers[0].float32 * abs(self.slope))

    def applied(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        if site.rule.kernel != "256ths":
            return multipliers
        return [short(multipliers[0].float32 * slope, 8) for slope in (1.0, self.slope)]

    def exact(self, call: Call) -> Result:
        x, (above, below) = call.centred(), call.multipliers
        sign = 1 if call.rule.kernel == "256ths" else int(np.sign(self.slope))
        sloped = below(sign * x) if call.rule.kernel == "signed" else sign * below(x)
        return Result(jnp.where(x >= 0, above(x), sloped) + call.output.zero_point)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * (max(abs(self.slope), 1.0) * 2.0**-20)

    def check(self, site: Site) -> None:
        require(np.isfinite(self.slope), f"its slope is {self.slope}")


def _multiply16(x: Array, scale: Multiplier) -> Array:
    """x times the multiplier's top 16 bits, as a Q0.15 fraction, ties up."""
    return product(x, shorten(scale.multiplier), 16)


def _shift_saturate16(x: Array, count: Array) -> Array:
    return jnp.clip(x << jnp.clip(count, 0, 15), -32768, 32767)


def _shift_round16(x: Array, count: Array) -> Array:
    """The runtime's rounding shift of an int16. From 16 bits on its mask overflows, and it gives the sign."""
    return jnp.where(count < 16, shift_round(x, jnp.clip(count, 0, 15)), jnp.where(x < 0, -1, 1))


@dataclasses.dataclass(frozen=True)
class HardSwish(Tabulated):
    """x times a gate that rises from 0 at -3 to 1 at 3, both in 16-bit fixed point."""

    kind = "hard_swish"
    input_scales = (2.0**-20, 2.0**20)

    def reference(self, *inputs: Array) -> Array:
        return jax.nn.hard_swish(inputs[0])

    def in_float64(self, x: np.ndarray) -> np.ndarray:
        return x * (x + 3).clip(0, 6) / 6

    def ratios(self, site: Site) -> Sequence[Ratio]:
        scales = () if site.rule.kernel == "knots" else (site.output.scale, 3 / 32768)
        return [(site.inputs[0].scale, 2.0**-7, to) for to in scales]

    def curve(self, x: Array, call: Call) -> Array:
        (to_output, to_gate), fine = call.multipliers, x << 7
        left = 31 - to_gate.shift
        # The last bit of a left shift comes after the multiply, which could otherwise undo a saturation.
        gate = _multiply16(_shift_saturate16(fine, left - 1), to_gate)
        gate = _shift_round16(_shift_saturate16(gate, jnp.minimum(left, 1)), -left)
        gated = lax.div(((gate + 32768) >> 1) * _multiply16(fine, to_output), jnp.int32(32768))
        return _shift_round16(gated, to_output.shift - 31)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * 2.0**-6

    def check(self, site: Site) -> None:
        if site.rule.kernel == "knots":
            return self.check_knots(site)
        scale, output = float(site.inputs[0].scale), site.output
        require(scale < 2.0**24, f"its input scale {scale:.3g} makes the runtime's shift overflow")
        require(
            scale < 128 * float(output.scale),
            f"its output scale {output.scale:.3g} must be above 1/128 of its input scale {scale:.3g}",
        )
