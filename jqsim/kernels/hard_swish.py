"""Kernels for hard-swish."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.kernels.base import Call, Kernel, MinimumScale, Ratio, Result, Vectorised, in_lanes
from jqsim.kernels.tables import Knots, all_centred_codes, look_up
from jqsim.numerics.fixedpoint import product, shift_round
from jqsim.numerics.multiplier import Multiplier, shorten
from jqsim.ops.curves import HardSwish


def _multiply16(x: Array, scale: Multiplier) -> Array:
    """Multiply x by the multiplier's top 16 bits, read as a Q0.15 fraction, and round ties up."""
    return product(x, shorten(scale.multiplier), 16)


def _shift_saturate16(x: Array, count: Array) -> Array:
    return jnp.clip(x << jnp.clip(count, 0, 15), -32768, 32767)


def _shift_round16(x: Array, count: Array) -> Array:
    """Shift an int16 right with rounding, as the runtime does.

    For a shift of 16 or more the runtime's mask overflows, and the result is the sign.
    """
    return jnp.where(count < 16, shift_round(x, jnp.clip(count, 0, 15)), jnp.where(x < 0, -1, 1))


def _shift_ties_up(x: Array, count: Array) -> Array:
    count = jnp.clip(count, 0, 16)
    return (x + (1 << count >> 1)) >> count


def _gated(call: Call, shift_right: Callable[[Array, Array], Array], drop_15_bits: Callable[[Array], Array]) -> Array:
    (to_output, to_gate), fine = call.multipliers, all_centred_codes(call) << 7
    left = 31 - to_gate.shift
    # The last bit of a left shift comes after the multiply, which could otherwise undo a saturation.
    gate = _multiply16(_shift_saturate16(fine, left - 1), to_gate)
    gate = shift_right(_shift_saturate16(gate, jnp.minimum(left, 1)), -left)
    gated = drop_15_bits(((gate + 32768) >> 1) * _multiply16(fine, to_output))
    return look_up(shift_right(gated, to_output.shift - 31) + call.output.zero_point, call)


class HardSwishKernel(Kernel):
    computes = (HardSwish,)
    input_scales = (2.0**-20, 2.0**20)

    def minimum_scale(self, site: Site) -> MinimumScale:
        return MinimumScale(2.0**-6)


class FixedPointHardSwish(HardSwishKernel, Vectorised):
    """Computes x and its gate in 16-bit fixed point. jqsim does that once for each of the 256 codes.

    In the vector loop, the right shifts round ties up, and the product with the gate rounds down and not toward zero.
    """

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, 2.0**-7, to) for to in (site.output.scale, 3 / 32768)]

    def run(self, call: Call) -> Result:
        codes = _gated(call, _shift_round16, lambda x: lax.div(x, jnp.int32(32768)))
        if self.lanes:
            vector_codes = _gated(call, _shift_ties_up, lambda x: x >> 15)
            codes = jnp.where(in_lanes(codes.shape, codes.size, self.lanes), vector_codes, codes)
        return Result(codes)

    def check(self, site: Site) -> None:
        scale, output = float(site.inputs[0].scale), site.output
        require(scale < 2.0**24, f"its input scale {scale:.3g} makes the runtime's shift overflow")
        require(
            scale < 128 * float(output.scale),
            f"its output scale {output.scale:.3g} must be above 1/128 of its input scale {scale:.3g}",
        )


class HardSwishKnots(HardSwishKernel, Knots):
    """TOSA's table for int16."""
