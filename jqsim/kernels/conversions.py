"""Kernels that quantize floats, dequantize codes, and take codes from one scale to another."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jqsim.ir.op import Site
from jqsim.ir.tensor import Quant
from jqsim.kernels.base import Call, Kernel, MinimumScale, Ratio, Result, Vectorised, in_lanes
from jqsim.numerics import softfloat
from jqsim.numerics.affine import steps
from jqsim.numerics.multiplier import Multiplier, short
from jqsim.ops.activations import Relu, Relu0To1, ReluN1To1, RescaledRelu6
from jqsim.ops.conversions import Dequantize, Quantize, Requantize
from jqsim.ops.indexing import DequantizingLookup, EmbeddingLookup


def to_codes(x: Array, quant: Quant, reciprocal: bool) -> Array:
    """Convert floats to unclamped int32 codes.

    This either divides by the scale and rounds ties away from zero, or multiplies by its reciprocal and rounds ties to
    even.
    """
    whole = jnp.rint(x * softfloat.quotient32(jnp.float32(1), quant.scale)) if reciprocal else steps(x, quant.scale)
    return whole.clip(-(2.0**30), 2.0**30).astype(jnp.int32) + quant.zero_point


class DividingQuantize(Kernel):
    """Divides by the scale.

    A quotient beyond int32 becomes the lowest int32, as on x86-64, and adding the zero point may then wrap.
    """

    computes = (Quantize,)
    int16_offsets = True

    def run(self, call: Call) -> Result:
        (x,) = call.codes
        whole = steps(x, call.output.scale)
        codes = jnp.where(jnp.abs(whole) < 2.0**31, whole, -(2.0**31)).astype(jnp.int32)
        return Result(codes + call.output.zero_point, fails=jnp.isnan(x).any())


class ReciprocalQuantize(Vectorised):
    """Multiplies by the scale's reciprocal. If there is a vector loop, the scalar loop after it divides in float64."""

    name = "reciprocal"
    computes = (Quantize,)
    int16_offsets = True

    def run(self, call: Call) -> Result:
        (x,) = call.codes
        codes, undefined = to_codes(x, call.output, reciprocal=True), jnp.isnan(x)
        if self.lanes:
            undefined |= jnp.abs(codes - call.output.zero_point) >= 2**30
        if self.lanes and (count := x.size % self.lanes):
            rest = x.ravel()[-count:]
            quotient = softfloat.divide(softfloat.unpack(rest), softfloat.unpack(call.output.scale), 53)
            size = softfloat.nearest_integer(quotient)
            codes = codes.ravel().at[-count:].set(jnp.where(rest < 0, -size, size) + call.output.zero_point)
        return Result(codes.reshape(x.shape), fails=undefined.any())


class Dequantizing(Kernel):
    computes = (Dequantize,)
    int16_offsets = True

    def run(self, call: Call) -> Result:
        return Result(call.centred().astype(jnp.float32) * call.inputs[0].scale)


class DequantizingRows(Kernel):
    computes = (DequantizingLookup,)

    def run(self, call: Call) -> Result:
        rows = call.op.reference(*call.codes).astype(jnp.float32) * call.inputs[1].scale
        return Result(rows, fails=EmbeddingLookup().fails(*call.codes))


@dataclasses.dataclass(frozen=True)
class Rescale(Vectorised):
    """Applies one multiplier to the codes. In the vector loop, the second rounding rounds ties up."""

    computes = (Requantize, Relu, RescaledRelu6, Relu0To1, ReluN1To1)
    int16_offsets = True

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, 1.0, site.output.scale)]

    def run(self, call: Call) -> Result:
        x, (scale,) = call.centred(), call.multipliers
        codes = scale(x)
        if self.lanes:
            codes = jnp.where(in_lanes(x.shape, x.size, self.lanes), scale.by("double_up")(x), codes)
        return Result(codes + call.output.zero_point, accumulator=x)

    def minimum_scale(self, site: Site) -> MinimumScale:
        return MinimumScale(2.0**-20)


class RescaleIn256ths(Rescale):
    """XNNPACK's rescale, whose multiplier has 8 fractional bits."""

    name = "256ths"

    def prepare(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        return [short(multipliers[0].float32, 8)]


class SkippedRescale(Rescale):
    """TFLite Micro's RELU6. It ignores the output's scale, and computes the clamp's bounds with the input's scale."""

    name = "plain"
    reads_scales = False

    def activation_quant(self, site: Site) -> Quant:
        return site.inputs[0]

    def run(self, call: Call) -> Result:
        return Result(call.codes[0])
