"""Kernels for ELU. Every runtime fills a table of 256 codes with float32 code, and they differ in its last bits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.kernels.base import Call, Kernel, MinimumScale, Result
from jqsim.kernels.tables import ByteTable, Float64Table, all_centred_codes, look_up, xnnpack_codes
from jqsim.numerics import exponential, libm
from jqsim.numerics.casts import round_float
from jqsim.numerics.fusion import rounded
from jqsim.numerics.softfloat import quotient32
from jqsim.ops.curves import Elu


class EluKernel(Kernel):
    computes = (Elu,)

    def minimum_scale(self, site: Site) -> MinimumScale:
        return MinimumScale(2.0**-20)

    def check(self, site: Site) -> None:
        scale, output = float(site.inputs[0].scale), float(site.output.scale)
        require(2.0**-60 < output < 2.0**60, f"its output scale {output:.3g} must be from 2**-60 to 2**60")
        require(  # Otherwise the runtimes overflow an int32 as they fill the table.
            scale < output * 2**22,
            f"its output scale {output:.3g} must be above 2**-22 of its input scale {scale:.3g}",
        )


@jax.jit
def _steps(centred: Array, input_scale: Array, output_scale: Array) -> Array:
    x = input_scale * centred.astype(jnp.float32)
    y = jnp.where(x < 0, exponential.exp_of_negative(x) - 1, x)
    return round_float(rounded(y * quotient32(jnp.float32(1), output_scale)), "half_away").clip(-512, 512)


class ExpElu(EluKernel):
    """TFLite Micro's, which takes 1 from `expf`. The table is made in JAX, so a training step never calls the host."""

    def table(self, site: Site) -> Array:
        steps = _steps(all_centred_codes(site), site.inputs[0].scale, site.output.scale)
        return steps.astype(jnp.int32) + site.output.zero_point

    def run(self, call: Call) -> Result:
        return Result(look_up(call.table, call))


def _in_float32(site: Site) -> np.ndarray:
    x = site.inputs[0].scale * all_centred_codes(site).astype(np.float32)
    return np.where(x < 0, libm.expm1(np.minimum(x, 0)), x)


class Expm1Elu(EluKernel, ByteTable):
    """LiteRT's, which uses the C library's `expm1f`, with ties away from zero."""

    name = "float_table"

    def entries(self, site: Site) -> np.ndarray:
        steps = _in_float32(site) * (np.float32(1) / site.output.scale)
        return round_float(steps, "half_away") + np.float32(site.output.zero_point)


class XnnpackElu(EluKernel, ByteTable):
    """XNNPACK's, which uses `expm1f` too, but adds the zero point before ties go to even."""

    name = "double_table"

    def entries(self, site: Site) -> np.ndarray:
        return xnnpack_codes(_in_float32(site), site, self.arithmetic.fused)


class VelaElu(EluKernel, Float64Table):
    """Vela's, which is in float64."""
