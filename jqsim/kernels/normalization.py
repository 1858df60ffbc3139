"""Kernels that normalise the last axis: to a length of 1, or to the logarithms of its softmax."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.kernels.base import Call, Constants, Kernel, Ratio, Result, Sums
from jqsim.kernels.floats import sum_in_order
from jqsim.kernels.sigmoids import radius
from jqsim.kernels.softmax import exponentials
from jqsim.numerics import fixedpoint, libm, tables
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.fixedpoint import shift_round
from jqsim.numerics.fusion import multiply_add, once
from jqsim.numerics.multiplier import Multiplier
from jqsim.ops.softmax import LogSoftmax
from jqsim.ops.sums import L2Normalization


def _fixed_output(site: Site) -> tuple[float, int]:
    step, zero_point = site.op.fixed_output
    return step, zero_point + 128 * (site.result.dtype == "uint8")


def _check_output(site: Site) -> None:
    step, zero_point = _fixed_output(site)
    require(site.output == (step, zero_point), f"its output must have scale {step} and zero point {zero_point}")


class NewtonNormalization(Kernel):
    """Multiplies by the inverse root of the sum of squares, which it finds by Newton's method in fixed point."""

    computes = (L2Normalization,)

    def run(self, call: Call) -> Result:
        x = call.centred()
        multiplier, shift = once(fixedpoint.inverse_root_as_multiplier((x * x).sum(-1, keepdims=True, dtype=jnp.int32)))
        if call.result.dtype == "uint8":  # It shifts left first, and so rounds at another bit.
            return Result(Multiplier(multiplier, shift, self.arithmetic.rounding)(x << 7) + 128)
        return Result(Multiplier(multiplier, shift - 7, self.arithmetic.rounding)(x))

    def check(self, site: Site) -> None:
        _check_output(site)

    def sums(self, site: Site, constants: Constants) -> Sums:
        return Sums(0, max(end * end for end in site.span()) * site.result.shape[-1])


class LogSoftmaxKernel(Kernel):
    computes = (LogSoftmax,)
    input_scales = (2.0**-25, 15.0)

    def check(self, site: Site) -> None:
        _check_output(site)
        scale = float(site.inputs[0].scale)
        require(2.0**-26 < scale < 16, f"its input scale {scale:.3g} must be between 2**-26 and 16")


class FixedPointLogSoftmax(LogSoftmaxKernel):
    """Sums the exponentials as softmax does, and subtracts the sum's logarithm from each input, in Q5.26."""

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, 1.0, 2.0**-26)]

    def run(self, call: Call) -> Result:
        x, (to_q5,), dtype = call.codes[0].astype(jnp.int32), call.multipliers, INT_TYPES[call.result.dtype]
        gaps = x.max(-1, keepdims=True) - x
        total = shift_round(tables.look_up(exponentials(to_q5), gaps), 12).sum(-1, keepdims=True, dtype=jnp.int32)
        log_total = once(fixedpoint.log(total))
        # The runtimes give the lowest code where the difference would not fit Q5.26. That is below -31, and the
        # lowest code is already reached at -16.
        difference = jnp.maximum(to_q5(-gaps), -(2**30)) - log_total
        return Result(jnp.where(gaps <= radius(to_q5, 5), shift_round(difference, 22) + dtype.max, dtype.min))

    def check(self, site: Site) -> None:
        super().check(site)
        require(site.result.shape[-1] < 2**12, "its rows must be shorter than 4,096, or their sum can overflow")


class FloatLogSoftmax(LogSoftmaxKernel):
    """LiteRT's optimised kernel, which computes in float32 with the C library's `expf` and `logf`."""

    name = "float_table"
    table_on_host = runs_on_host = True

    def table(self, site: Site) -> np.ndarray:
        return libm.exp(-np.float32(site.inputs[0].scale) * np.arange(256, dtype=np.float32))

    def run(self, call: Call) -> Result:
        x, scale = call.codes[0].astype(jnp.int32), call.inputs[0].scale
        largest = x.max(-1, keepdims=True)
        log_total = libm.on_host(libm.log, sum_in_order(call.table[largest - x]))
        offset = multiply_add(scale, largest.astype(jnp.float32), log_total, self.arithmetic.fused)
        steps = multiply_add(scale, x.astype(jnp.float32), -offset, self.arithmetic.fused) * 16
        return Result(jnp.rint(steps).astype(jnp.int32) + call.output.zero_point)
