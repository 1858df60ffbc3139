"""From floats to codes, from codes to floats, and from one scale to another."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jqsim.numerics import softfloat
from jqsim.numerics.affine import steps
from jqsim.numerics.multiplier import Multiplier, short
from jqsim.numerics.softfloat import quotient32
from jqsim.ops.base import Call, Op, Quant, Ratio, Result, Site, in_lanes


def to_codes(x: Array, quant: Quant, reciprocal: bool) -> Array:
    """Floats as int32 codes, not yet clamped: by division with ties away, or by the reciprocal with ties to even."""
    whole = jnp.rint(x * quotient32(jnp.float32(1), quant.scale)) if reciprocal else steps(x, quant.scale)
    return whole.clip(-(2.0**30), 2.0**30).astype(jnp.int32) + quant.zero_point


@dataclasses.dataclass(frozen=True)
class Quantize(Op):
    """Beyond int32, the standard kernel takes the lowest int32, as x86-64 does, and the zero point may wrap that."""

    kind = "quantize"
    int16_offsets = True
    failure = "it quantizes NaN, or a value too large for a defined code"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0]

    def exact(self, call: Call) -> Result:
        (x,) = call.codes
        if call.rule.kernel != "reciprocal":
            whole = steps(x, call.output.scale)
            codes = jnp.where(jnp.abs(whole) < 2.0**31, whole, -(2.0**31)).astype(jnp.int32)
            return Result(codes + call.output.zero_point, fails=jnp.isnan(x).any())
        codes = to_codes(x, call.output, reciprocal=True)
        fails = (jnp.isnan(x) | (jnp.abs(codes - call.output.zero_point) >= 2**30) & bool(call.rule.lanes)).any()
        if call.rule.lanes and (count := x.size % call.rule.lanes):  # The scalar loop divides in float64.
            rest = x.ravel()[-count:]
            quotient = softfloat.divide(softfloat.unpack(rest), softfloat.unpack(call.output.scale), 53)
            size = softfloat.nearest_integer(quotient)
            codes = codes.ravel().at[-count:].set(jnp.where(rest < 0, -size, size) + call.output.zero_point)
        return Result(codes.reshape(x.shape), fails=fails)


@dataclasses.dataclass(frozen=True)
class Dequantize(Op):
    kind = "dequantize"
    int16_offsets = True

    def reference(self, *inputs: Array) -> Array:
        return inputs[0]

    def exact(self, call: Call) -> Result:
        return Result(call.centred().astype(jnp.float32) * call.inputs[0].scale)


@dataclasses.dataclass(frozen=True)
class Requantize(Op):
    """The `256ths` kernel has a multiplier of 8 fractional bits. In `lanes`, the second tie goes up."""

    kind = "requantize"
    int16_offsets = True
    accumulates = True

    def reference(self, *inputs: Array) -> Array:
        return inputs[0]

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, 1.0, site.output.scale)]

    def applied(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        return [short(multipliers[0].float32, 8)] if site.rule.kernel == "256ths" else multipliers

    def exact(self, call: Call) -> Result:
        x, (scale,) = call.centred(), call.multipliers
        codes = scale(x)
        if call.rule.lanes:
            codes = jnp.where(in_lanes(x.shape, x.size, call.rule.lanes), scale.by("double_up")(x), codes)
        return Result(codes + call.output.zero_point, accumulator=x)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * 2.0**-20
