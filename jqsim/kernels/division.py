"""The kernel that divides codes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.kernels.base import Call, Kernel, Result
from jqsim.numerics import fixedpoint, softfloat
from jqsim.numerics.fixedpoint import shift_round
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.scales import fix_as_runtime
from jqsim.ops.unscaled import Div


@functools.partial(jax.jit, static_argnames=("product", "quotient"))
def _multiplier(scales: list[Array], product: str, quotient: str) -> Array:
    """Compute a / (b * c), with the product and the quotient in the float types that are named."""
    a, b, c = map(softfloat.unpack, scales)
    divisor = softfloat.multiply(b, c, softfloat.PRECISION[product])
    return jnp.stack(fix_as_runtime(softfloat.divide(a, divisor, softfloat.PRECISION[quotient])))


def _shifted_too_far(x: Array, count: Array) -> Array:
    """What the runtimes' rounding shift gives on x86-64 for a count of 32 or more, which C leaves undefined."""
    return jnp.where(count < 64, (x >> (count & 31)) + (x >= 0).astype(jnp.int32), shift_round(x, count & 31))


def _rounded_once(x: Array, multiplier: Array, shift: Array) -> Array:
    """Single rounding as x86-64 computes it, where a shift of 64 or more, which C leaves undefined, wraps."""
    with jax.enable_x64():  # No 64-bit value leaves this block.
        x, multiplier, shift = (jnp.asarray(value).astype(jnp.int64) for value in (x, multiplier, shift))
        return ((x * multiplier + (1 << ((shift - 1) & 63))) >> (shift & 63)).astype(jnp.int32)


class NewtonDivision(Kernel):
    """Inverts the divisor by Newton's method, multiplies by the dividend shifted as far left as fits, and rescales."""

    computes = (Div,)

    def table(self, site: Site) -> Array:
        scales = [quant.scale for quant in (*site.inputs, site.output)]
        return _multiplier(scales, self.arithmetic.product, self.arithmetic.quotient)

    def run(self, call: Call) -> Result:
        a, b = call.centred(0), call.centred(1)
        dividend, divisor = jnp.where(b < 0, -a, a), jnp.maximum(jnp.abs(b), 1)
        zeros, headroom = lax.clz(divisor), lax.clz(dividend ^ (dividend >> 31)) - 1
        reciprocal = fixedpoint.one_over_one_plus((divisor << zeros) & fixedpoint.ONE)
        quotient = fixedpoint.product(dividend << headroom, reciprocal)
        count = call.table[1] - zeros + headroom  # This is the right shift after the multiplication.
        if self.arithmetic.rounding == "single":
            codes = _rounded_once(quotient, call.table[0], count + 31)
        else:
            rescaled = Multiplier(call.table[0], count + 31, self.arithmetic.rounding)(quotient)
            too_far = _shifted_too_far(fixedpoint.product(quotient, call.table[0]), count)
            codes = jnp.where(count < 32, rescaled, too_far)
        return Result(codes + call.output.zero_point, fails=(b == 0).any())

    def check(self, site: Site) -> None:
        ratio = float(site.inputs[0].scale) / float(site.inputs[1].scale) / float(site.output.scale)
        limit = 2.0 ** (31 - 8 * np.dtype(site.result.dtype).itemsize)
        require(ratio < limit, f"its multiplier {ratio:.3g} must be below {limit:,.0f}")
