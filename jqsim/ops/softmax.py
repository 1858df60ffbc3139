"""Softmax over the last axis."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics import fixedpoint, libm, tables
from jqsim.numerics.casts import round_float
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.fixedpoint import shift_round
from jqsim.numerics.fusion import once, rounded
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.scales import fix_on_host
from jqsim.numerics.softfloat import quotient32
from jqsim.ops.base import Call, Op, Ratio, Result, Shape, Site, require
from jqsim.ops.curves import radius

_INTERPOLATED: dict[str, Any] = {"float32_knots": np.float32, "wrapping_knots": np.float32, "float64_knots": np.float64}


@functools.cache
def knots(kernel: str) -> tuple[np.ndarray, np.ndarray]:
    """exp on [-10, 0], and 1 / (1 + x) on [0, 1]."""
    ten, one, two = (_INTERPOLATED[kernel](n) / _INTERPOLATED[kernel](65535) for n in (10, 1, 2))
    return tables.sample(libm.exp, ten, 32767, two), tables.sample(lambda x: 1 / (1 + x), one, -32768, two)


@dataclasses.dataclass(frozen=True)
class Softmax(Op):
    """The kernels:

    standard        Exponentials in Q0, their sum in Q12, and its reciprocal by Newton's method.
    float_table     Exponentials from the C library, summed from first to last in float32.
    float32_knots   For int16: exp and the reciprocal interpolate in tables made in float32; or in `float64_knots`.
    wrapping_knots  CMSIS-NN's. A sum that rounds up to a power of two wraps, which doubles that row's results.
    """

    kind = "softmax"
    int16_offsets = True
    fixed_output = (1 / 256, -128)
    input_scales = (2.0**-25, 2.0**40)
    beta: float = 1.0

    def shape(self, *inputs: Shape) -> Shape:
        require(inputs[0], "it needs at least one axis")
        return super().shape(*inputs)

    def traits(self, site: Site) -> Mapping[str, bool]:
        return {"sum overflows": site.result.shape[-1] >= (2**16 if site.operands[0].dtype == "int16" else 2**12)}

    def reference(self, *inputs: Array) -> Array:
        return jax.nn.softmax(self.beta * inputs[0])

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, self.beta, 2.0**-26)] if site.rule.kernel == "standard" else []  # To Q5.

    def tabulate(self, site: Site) -> Any:
        scale, beta = np.float32(site.inputs[0].scale), np.float32(self.beta)
        if site.rule.kernel == "float_table":
            return libm.exp(-scale * beta * np.arange(256, dtype=np.float32))
        if site.rule.kernel in _INTERPOLATED:
            product = float(scale * beta) if site.rule.product == "float32" else float(scale) * float(beta)
            return np.array(fix_on_host(product / (10 / 65535)), np.int32)
        return None

    def exact(self, call: Call) -> Result:
        x = call.codes[0].astype(jnp.int32)
        kernel = {"standard": _fixed_point, "float_table": _float_table}.get(call.rule.kernel, _interpolated)
        return Result(jnp.minimum(kernel(x.max(-1, keepdims=True) - x, call), INT_TYPES[call.result.dtype].max))

    def check(self, site: Site) -> None:
        product, dtype = float(site.inputs[0].scale) * self.beta, INT_TYPES[site.result.dtype]
        require(2.0**-26 < product < np.inf, f"its input scale times beta, {product:.3g}, must be above 2**-26")
        step, zero_point = (2.0**-15, 0) if site.rule.kernel in _INTERPOLATED else (2.0**-dtype.bits, dtype.min)
        require(
            abs(site.output.scale / step - 1) <= 1e-3 and site.output.zero_point == zero_point,
            f"its output must have scale {step} and zero point {zero_point}",
        )


def exponentials(scale: Multiplier) -> Array:
    """exp(-gap) in Q0, for each gap from 0 to 255 below a row's largest code."""
    multiplier = jnp.where(scale.shift < 0, fixedpoint.ONE, scale.multiplier)
    to_q5, all_gaps = Multiplier(multiplier, jnp.maximum(scale.shift, 0), scale.rule), jnp.arange(256, dtype=jnp.int32)
    return jnp.where(all_gaps <= radius(to_q5, 5), fixedpoint.exp_negative(to_q5(-all_gaps), 5), 0)


def _fixed_point(gaps: Array, call: Call) -> Array:
    powers, dtype = tables.look_up(exponentials(call.multipliers[0]), gaps), INT_TYPES[call.result.dtype]
    total = shift_round(powers, 12).sum(-1, keepdims=True, dtype=jnp.int32)
    zeros = lax.clz(total)  # total = (1 + fraction) * 2**(12 - zeros)
    reciprocal = once(fixedpoint.one_over_one_plus((total << zeros) & fixedpoint.ONE))
    count = 43 - dtype.bits - zeros
    shares = shift_round(fixedpoint.product(reciprocal, powers), jnp.minimum(count, 31))
    return jnp.where(count > 31, 0, shares) + dtype.min


def _float_table(gaps: Array, call: Call) -> Array:
    powers = call.table[gaps]
    total = lax.scan(lambda total, x: (total + x, None), jnp.zeros_like(powers[..., 0]), jnp.moveaxis(powers, -1, 0))[0]
    shares = powers * quotient32(jnp.float32(1), total * call.output.scale)[..., None]
    whole = jnp.floor(rounded(shares) + 0.5) if call.result.dtype == "uint8" else round_float(shares, "half_away")
    return whole.astype(jnp.int32) + call.output.zero_point


def _interpolated(gaps: Array, call: Call) -> Array:
    exp, reciprocal = knots(call.rule.kernel)
    scaled = Multiplier(call.table[0], call.table[1], call.rule.rounding)(-gaps)
    powers = tables.interpolate(exp, (scaled + 32767).clip(-32768, 32767))
    total = powers.sum(-1, keepdims=True, dtype=jnp.int32)
    zeros = lax.clz(total)
    fraction = ((((total << (zeros - 1)) >> 13) + 1) >> 1) - (3 << 15)
    fraction = fraction << 16 >> 16 if call.rule.kernel == "wrapping_knots" else fraction.clip(-32768, 32767)
    shares = powers * tables.interpolate(reciprocal, fraction)
    return jnp.maximum(((shares >> (30 - zeros)) + 1) >> 1, 0)
