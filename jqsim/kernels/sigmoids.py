"""Kernels for the logistic function and tanh."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.kernels.base import Call, Kernel, Ratio, Result, near_power_of_two, within
from jqsim.kernels.tables import ByteTable, Float64Table, Knots, all_centred_codes, look_up, xnnpack_codes
from jqsim.numerics import fixedpoint, libm, softfloat, tables
from jqsim.numerics.casts import round_float
from jqsim.numerics.fixedpoint import shift_round
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.scales import log2_if_whole
from jqsim.ops.curves import Logistic, Tanh

_F32 = np.float32


def radius(scale: Multiplier, integer_bits: int) -> Array:
    """Return how far from zero an input can be while its rescaled value still fits the given integer bits."""
    return jnp.int32((2**integer_bits - 1) << (31 - integer_bits)) >> jnp.clip(31 - scale.shift, 0, 31)


def _is_tanh(site: Site) -> bool:
    return isinstance(site.op, Tanh)


def _whole_powers(site: Site) -> tuple[int, ...]:
    """Return the base-2 logarithms of the int16 input scales for which the runtimes need no multiplier."""
    return (-12, -11) if _is_tanh(site) else (-12,)


def _check_fixed_output(site: Site) -> None:
    step, zero_point = site.op.fixed_output
    if site.result.dtype == "uint8":
        zero_point += 128
    require(site.output == (step, zero_point), f"its output must have scale {step} and zero point {zero_point}")


class Sigmoid(Kernel):
    computes = (Logistic, Tanh)
    input_scales = (2.0**-27, 1.0)


class FixedPointSigmoid(Sigmoid):
    """gemmlowp's algorithm, on an input rescaled to Q4.27. It ignores the output's scale."""

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, 2.0**27, 1.0)]

    def run(self, call: Call) -> Result:
        x, (to_q4,) = all_centred_codes(call), call.multipliers
        if _is_tanh(call):
            codes = shift_round(fixedpoint.tanh(to_q4(x), 4), 24)
        else:
            codes = shift_round(fixedpoint.logistic(to_q4(x), 4), 23) - 128
        edge = radius(to_q4, 4)
        return Result(look_up(jnp.where(x <= -edge, -128, jnp.where(x >= edge, 127, jnp.minimum(codes, 127))), call))

    def check(self, site: Site) -> None:
        _check_fixed_output(site)
        scale = float(site.inputs[0].scale)
        require(2.0**-28 <= scale < 2.0**35, f"its input scale {scale:.3g} makes the runtime's shift overflow")


class SigmoidTable(Sigmoid, ByteTable):
    def check(self, site: Site) -> None:
        if not _is_tanh(site):
            _check_fixed_output(site)


class Float32SigmoidTable(SigmoidTable):
    """LiteRT's table. It is made with the C library's float32 functions, with ties away from zero."""

    name = "float_table"

    def entries(self, site: Site) -> np.ndarray:
        x = site.inputs[0].scale * all_centred_codes(site).astype(_F32)
        y = libm.tanh(x) if _is_tanh(site) else _F32(1) / (_F32(1) + libm.exp(-x))
        return round_float(y * (_F32(1) / site.output.scale), "half_away") + _F32(site.output.zero_point)


class XnnpackSigmoidTable(SigmoidTable):
    """XNNPACK's table. Its logistic is computed in float64, and the zero point is added before ties go to even."""

    name = "double_table"

    def entries(self, site: Site) -> np.ndarray:
        x = site.inputs[0].scale * all_centred_codes(site).astype(_F32)
        y = libm.tanh(x) if _is_tanh(site) else site.op.in_float64(x.astype(np.float64)).astype(_F32)
        return xnnpack_codes(y, site, self.arithmetic.fused)


class Float64SigmoidTable(SigmoidTable, Float64Table):
    """Vela's table."""


class SigmoidKnots(Sigmoid, Knots):
    """TOSA's table for int16."""


class Int16Sigmoid(Sigmoid):
    def check(self, site: Site) -> None:
        scale = float(site.inputs[0].scale)
        require(2.0**-40 <= scale < 16 / 3, f"its input scale {scale:.3g} makes the runtime's multiply overflow")
        require(log2_if_whole(site.output.scale) == -15, "its output must have scale 2**-15")


@functools.partial(jax.jit, static_argnames="whole_powers")
def _to_knots(scale: Array, whole_powers: tuple[int, ...]) -> Array:
    """Return the multiplier and the right shift that rescale an input to steps of 1 / (3 * 4096).

    The runtime doubles `scale * 3 * 4096`, at most 31 times, until it passes 32767 / 2, and then truncates it. Here
    that number is `triple * 2**-places`, so that all is exact in integers.
    """
    real = softfloat.unpack(scale)
    mantissa = (real.high >> 8).astype(jnp.int32)
    triple, places = 3 * mantissa, 12 - real.exponent
    too_small = (triple - 1) >> (places - 1 - jnp.arange(31, dtype=jnp.int32)).clip(0, 31) < 32767
    shift = too_small.sum(dtype=jnp.int32)
    found = jnp.stack([triple >> (places - shift).clip(0, 31), shift])
    # A scale counts as a power of two if its logarithm is within 0.001 of a whole number.
    just_above, just_below = mantissa <= math.floor(2**23.001), mantissa >= math.ceil(2**23.999)
    for power in whole_powers:
        is_power = (just_above & (real.exponent == power + 1)) | (just_below & (real.exponent == power))
        found = jnp.where(is_power, np.array([3 << (power + 12), 0], np.int32), found)
    return found


class InterpolatedSigmoid(Int16Sigmoid):
    """The int16 kernel. It interpolates linearly between 256 fixed knots."""

    name = "interpolated"

    def table(self, site: Site) -> Array:
        return _to_knots(site.inputs[0].scale, _whole_powers(site))

    def run(self, call: Call) -> Result:
        multiplier, shift = call.table
        x = (call.centred() * multiplier + (1 << shift >> 1)) >> shift
        return Result(tables.tanh16(x) if _is_tanh(call) else tables.logistic16(x))


class SixteenBitSigmoid(Int16Sigmoid):
    """gemmlowp's algorithm in 16-bit words. It takes an input in Q3.12, and for tanh in Q4.11 too."""

    name = "sixteen_bits"

    def selected(self, site: Site, multipliers: Sequence[Multiplier]) -> Array:
        scale = site.inputs[0].scale
        return near_power_of_two(scale) & within((0.75 * 2**-12, 1.5 * 2 ** _whole_powers(site)[-1]), scale)

    def run(self, call: Call) -> Result:
        x = call.centred() << (call.inputs[0].scale > 1.5 * 2**-12).astype(jnp.int32)
        function = fixedpoint.tanh if _is_tanh(call) else fixedpoint.logistic
        return Result(function(x.clip(-32768, 32767), 3, 16))
