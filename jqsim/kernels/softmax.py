"""Kernels for softmax. Each works on the "gaps": how far each of a row's codes lies below the row's largest code."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.kernels.base import Call, Kernel, Ratio, Result
from jqsim.kernels.floats import sum_in_order
from jqsim.kernels.sigmoids import radius
from jqsim.numerics import fixedpoint, libm, softfloat, tables
from jqsim.numerics.casts import round_float
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.fixedpoint import shift_round
from jqsim.numerics.fusion import once, rounded
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.scales import fix_as_runtime, ratio
from jqsim.ops.softmax import Softmax


class SoftmaxKernel(Kernel):
    computes = (Softmax,)
    int16_offsets = True
    input_scales = (2.0**-25, 2.0**40)

    def shares(self, gaps: Array, call: Call) -> Array:
        """Compute the output's codes, which may exceed the largest value of their type by one."""
        raise NotImplementedError

    def output_quant(self, site: Site) -> tuple[float, int]:
        """Return the scale and the zero point that the output must have."""
        dtype = INT_TYPES[site.result.dtype]
        return 2.0**-dtype.bits, dtype.min

    def run(self, call: Call) -> Result:
        x = call.codes[0].astype(jnp.int32)
        return Result(jnp.minimum(self.shares(x.max(-1, keepdims=True) - x, call), INT_TYPES[call.result.dtype].max))

    def check(self, site: Site) -> None:
        product, (step, zero_point) = float(site.inputs[0].scale) * site.op.beta, self.output_quant(site)
        require(2.0**-26 < product < np.inf, f"its input scale times beta, {product:.3g}, must be above 2**-26")
        require(
            abs(site.output.scale / step - 1) <= 1e-3 and site.output.zero_point == zero_point,
            f"its output must have scale {step} and zero point {zero_point}",
        )


def exponentials(scale: Multiplier) -> Array:
    """Compute exp(-gap) in Q0.31, for each gap from 0 to 255."""
    multiplier = jnp.where(scale.shift < 0, fixedpoint.ONE, scale.multiplier)
    to_q5, all_gaps = Multiplier(multiplier, jnp.maximum(scale.shift, 0), scale.rule), jnp.arange(256, dtype=jnp.int32)
    return jnp.where(all_gaps <= radius(to_q5, 5), fixedpoint.exp_negative(to_q5(-all_gaps), 5), 0)


class FixedPointSoftmax(SoftmaxKernel):
    """Rescales the gaps to Q5.26, sums their exponentials in Q12.19, and inverts the sum by Newton's method."""

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, site.op.beta, 2.0**-26)]

    def shares(self, gaps: Array, call: Call) -> Array:
        powers, dtype = tables.look_up(exponentials(call.multipliers[0]), gaps), INT_TYPES[call.result.dtype]
        total = shift_round(powers, 12).sum(-1, keepdims=True, dtype=jnp.int32)
        zeros = lax.clz(total)  # The total is (1 + fraction) * 2**(12 - zeros).
        reciprocal = once(fixedpoint.one_over_one_plus((total << zeros) & fixedpoint.ONE))
        count = 43 - dtype.bits - zeros
        shares = shift_round(fixedpoint.product(reciprocal, powers), jnp.minimum(count, 31))
        return jnp.where(count > 31, 0, shares) + dtype.min


class FloatTableSoftmax(SoftmaxKernel):
    """Takes the exponentials from the C library, and sums them from first to last in float32."""

    name = "float_table"
    table_on_host = True

    def table(self, site: Site) -> np.ndarray:
        scale, beta = np.float32(site.inputs[0].scale), np.float32(site.op.beta)
        return libm.exp(-scale * beta * np.arange(256, dtype=np.float32))

    def shares(self, gaps: Array, call: Call) -> Array:
        powers = call.table[gaps]
        shares = powers * softfloat.quotient32(jnp.float32(1), sum_in_order(powers) * call.output.scale)
        whole = jnp.floor(rounded(shares) + 0.5) if call.result.dtype == "uint8" else round_float(shares, "half_away")
        return whole.astype(jnp.int32) + call.output.zero_point


class Uint16TableSoftmax(FloatTableSoftmax):
    """LiteRT's on arm64. It rounds the exponentials to 16 bits, and multiplies each by its row's reciprocal sum."""

    name = "uint16_table"

    def table(self, site: Site) -> np.ndarray:
        return round_float(super().table(site) * np.float32(65535), "half_away").astype(np.int32)

    def shares(self, gaps: Array, call: Call) -> Array:
        powers = tables.look_up(call.table, gaps)
        total = powers.sum(-1, keepdims=True, dtype=jnp.int32).astype(jnp.float32)
        reciprocal = softfloat.quotient32(jnp.float32(1), total * call.output.scale)
        multiplier, shift = once(fix_as_runtime(softfloat.unpack(reciprocal)))
        return Multiplier(multiplier, shift, self.arithmetic.rounding)(powers) + call.output.zero_point


@functools.cache
def _knots(real: Any) -> tuple[np.ndarray, np.ndarray]:
    ten, one, two = (real(n) / real(65535) for n in (10, 1, 2))
    return tables.sample(libm.exp, ten, 32767, two), tables.sample(lambda x: 1 / (1 + x), one, -32768, two)


@functools.partial(jax.jit, static_argnames="product")
def _to_table_steps(scale: Array, beta: Array, product: str) -> Array:
    """Return the multiplier and the shift that rescale gaps to steps of 10 / 65535, a float64 in the runtimes."""
    step = softfloat.unpack(np.array(10 / 65535, np.float64))
    return jnp.stack(fix_as_runtime(ratio(softfloat.unpack(scale), softfloat.unpack(beta), step, product)))


class InterpolatedSoftmax(SoftmaxKernel):
    """The int16 softmax. It interpolates the exponential and the reciprocal in fixed tables, computed in float32."""

    name = "float32_knots"
    knot_type: ClassVar[type] = np.float32

    @property
    def knots(self) -> tuple[np.ndarray, np.ndarray]:
        """The tables of exp(x) from -10 to 0, and of 1 / (1 + x) from 0 to 1."""
        return _knots(self.knot_type)

    def output_quant(self, site: Site) -> tuple[float, int]:
        return 2.0**-15, 0

    def table(self, site: Site) -> Array:
        return _to_table_steps(site.inputs[0].scale, np.float32(site.op.beta), self.arithmetic.product)

    def to_int16(self, fraction: Array) -> Array:
        return fraction.clip(-32768, 32767)

    def shares(self, gaps: Array, call: Call) -> Array:
        exp, reciprocal = self.knots
        scaled = Multiplier(call.table[0], call.table[1], self.arithmetic.rounding)(-gaps)
        powers = tables.interpolate(exp, (scaled + 32767).clip(-32768, 32767))
        total = powers.sum(-1, keepdims=True, dtype=jnp.int32)
        zeros = lax.clz(total)
        fraction = self.to_int16(((((total << (zeros - 1)) >> 13) + 1) >> 1) - (3 << 15))
        shares = powers * tables.interpolate(reciprocal, fraction)
        return jnp.maximum(((shares >> (30 - zeros)) + 1) >> 1, 0)


class Float64InterpolatedSoftmax(InterpolatedSoftmax):
    """The int16 softmax with tables that are computed in float64."""

    name = "float64_knots"
    knot_type = np.float64


class WrappingSoftmax(InterpolatedSoftmax):
    """CMSIS-NN's int16 softmax. A sum that rounds up to a power of two wraps, which doubles that row's results."""

    name = "wrapping_knots"

    def to_int16(self, fraction: Array) -> Array:
        return fraction << 16 >> 16
