"""Kernels for 1 / sqrt(x). An input of 0 gives the highest code."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.kernels.base import Call, Kernel, Result
from jqsim.numerics import fixedpoint, softfloat, tables
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.scales import fix_as_runtime
from jqsim.ops.curves import Rsqrt


@functools.partial(jax.jit, static_argnames="product")
def _multiplier(input_scale: Array, output_scale: Array, product: str) -> Array:
    """Compute 1 / (sqrt(input_scale) * output_scale), with the root and the product in the float type `product`."""
    precision = softfloat.PRECISION[product]
    root = softfloat.square_root(softfloat.unpack(input_scale), precision)
    divisor = softfloat.multiply(root, softfloat.unpack(output_scale), precision)
    one = softfloat.unpack(np.ones((), np.float32))
    return jnp.stack(fix_as_runtime(softfloat.divide(one, divisor, softfloat.PRECISION["float64"])))


@functools.cache
def _inverse_roots(count: int) -> np.ndarray:
    """The runtimes' root of each code. It depends on no scale, and a lookup compiles far faster than its steps do."""
    with jax.core.eval_context():
        return np.asarray(jax.jit(fixedpoint.inverse_root)(np.arange(count, dtype=np.int32).clip(min=1)))


class NewtonRsqrt(Kernel):
    """Takes the root of the code by Newton's method in fixed point, and rescales it."""

    computes = (Rsqrt,)

    def table(self, site: Site) -> Any:
        return _multiplier(site.inputs[0].scale, site.output.scale, self.arithmetic.product)

    def run(self, call: Call) -> Result:
        x, scale = call.centred(), Multiplier(call.table[0], call.table[1] + 20, self.arithmetic.rounding)
        roots = _inverse_roots(256 if call.result.dtype == "int8" else 2**15)
        codes = scale(tables.look_up(roots, x.clip(0, len(roots) - 1))) + call.output.zero_point
        return Result(jnp.where(x == 0, INT_TYPES[call.result.dtype].max, codes), fails=(x < 0).any())

    def check(self, site: Site) -> None:
        ratio = 1 / (math.sqrt(site.inputs[0].scale) * float(site.output.scale))
        require(2.0**-12 <= ratio < 2.0**30, f"its multiplier {ratio:.3g} must be from 2**-12 to 2**30")


class InterpolatedRsqrt(NewtonRsqrt):
    """The int16 kernel. It interpolates linearly between 513 knots, which are computed in float32."""

    name = "interpolated"
    table_on_host = True

    def table(self, site: Site) -> Any:
        scale, output = np.float32(site.inputs[0].scale), np.float32(site.output.scale)
        fused = self.arithmetic.fused
        return tables.sample(lambda x: np.where(x > 0, 1 / np.sqrt(x), 32767 * output), scale, 0, output, fused)

    def run(self, call: Call) -> Result:
        x = call.centred()
        return Result(tables.interpolate(call.table, x), fails=(x < 0).any())
