"""Kernels for the absolute value and the square root of codes, and LiteRT's tables of EXP, LOG and GELU."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.kernels.base import Call, Kernel, MinimumScale, Ratio, Result
from jqsim.kernels.tables import ByteTable, all_centred_codes
from jqsim.numerics import ieee, libm, softfloat, tables
from jqsim.numerics.casts import round_float
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.fusion import multiply_add
from jqsim.ops.elementary import Abs, Exp, Gelu, Log
from jqsim.ops.unscaled import Sqrt

_F32 = np.float32


class RescaledAbs(Kernel):
    computes = (Abs,)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, 1.0, site.output.scale)]

    def run(self, call: Call) -> Result:
        size = jnp.abs(call.centred())
        return Result(call.multipliers[0](size) + call.output.zero_point, accumulator=size)

    def minimum_scale(self, site: Site) -> MinimumScale:
        return MinimumScale(2.0**-14)


class TruncatedSqrt(Kernel):
    """LiteRT's, which computes in float32 and then drops the fraction where other kernels round it."""

    name = "truncated"
    computes = (Sqrt,)

    def run(self, call: Call) -> Result:
        x = call.centred()
        steps = softfloat.quotient32(ieee.sqrt(x.astype(jnp.float32) * call.inputs[0].scale), call.output.scale)
        return Result(steps.astype(jnp.int32) + call.output.zero_point, fails=(x < 0).any())

    def check(self, site: Site) -> None:
        largest = math.sqrt(site.span()[1] * float(site.inputs[0].scale)) / float(site.output.scale)
        require(largest < 2.0**30, "its output scale is so small that the runtime overflows an int32")


def _in_float32(site: Site, fused: bool, x: np.ndarray) -> np.ndarray:
    """The operator's function, in the steps by which LiteRT fills its table."""
    if isinstance(site.op, Exp):
        return libm.exp(x)
    if isinstance(site.op, Log):
        lowest = _F32(INT_TYPES[site.result.dtype].min - site.output.zero_point) * _F32(site.output.scale)
        return np.where(x > 0, libm.log(x), lowest)
    if site.op.approximate:
        cubic = multiply_add(_F32(0.044715) * x * x, x, x, fused)
        return 0.5 * x * (1 + libm.tanh(_F32(math.sqrt(2 / math.pi)) * cubic))
    return 0.5 * x * libm.erfc(x * _F32(-math.sqrt(0.5)))


class Float32Table(ByteTable):
    """LiteRT's table for 8-bit codes, which it fills in float32."""

    name = "float_table"
    computes = (Exp, Gelu, Log)

    def entries(self, site: Site) -> np.ndarray:
        y = _in_float32(site, self.arithmetic.fused, site.inputs[0].scale * all_centred_codes(site).astype(_F32))
        return round_float(y * (_F32(1) / site.output.scale), self.arithmetic.ties) + _F32(site.output.zero_point)


class Float32Knots(Kernel):
    """The int16 kernel. It interpolates linearly between 513 knots."""

    name = "interpolated"
    computes = (Exp, Gelu, Log)
    table_on_host = True

    def table(self, site: Site) -> np.ndarray:
        fused, scale, output = self.arithmetic.fused, _F32(site.inputs[0].scale), _F32(site.output.scale)
        return tables.sample(lambda x: _in_float32(site, fused, x), scale, 0, output, fused)

    def run(self, call: Call) -> Result:
        return Result(tables.interpolate(call.table, call.centred()))
