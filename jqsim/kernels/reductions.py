"""Kernels for sums and means over whole axes, and for average pooling."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim import vela
from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.ir.tensor import same_quant
from jqsim.kernels.base import Call, Constants, Kernel, MinimumScale, Ratio, Result, Sums
from jqsim.numerics import softfloat, words
from jqsim.numerics.casts import round_float
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.fusion import multiply_add
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.scales import fix
from jqsim.ops.pooling import AveragePool
from jqsim.ops.reductions import Mean, Sum
from jqsim.ops.sums import AddN, Cumsum


def _count(site: Site) -> int:
    return math.prod(site.operands[0].shape[axis] for axis in site.op.axes)


def _divisor(site: Site) -> int:
    return _count(site) if isinstance(site.op, Mean) else 1


def _centred_sum(call: Call) -> Array:
    return call.centred().sum(call.op.axes, keepdims=call.op.keep_dims, dtype=jnp.int32)


@functools.partial(jax.jit, static_argnames="count")
def _divided(scale: Multiplier, count: int) -> Multiplier:
    """Fold 1 / count into the multiplier, by a truncating division."""
    bits = count.bit_length() - 1
    quotient, remainder = jnp.divmod(scale.multiplier, count)
    for _ in range(bits):  # This computes floor(multiplier * 2**bits / count), one bit at a time.
        fits = (2 * remainder >= count).astype(jnp.int32)
        quotient, remainder = 2 * quotient + fits, 2 * remainder - fits * count
    used = jnp.minimum(bits, 62 - scale.shift)
    return Multiplier(quotient >> (bits - used), scale.shift + used, scale.rule)


class IntegerSum(Kernel):
    """Sums the codes less their zero point. A mean's division is folded into the multiplier."""

    computes = (Sum, Mean)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, 1.0, site.output.scale)]

    def prepare(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        return [_divided(multipliers[0], _divisor(site))]

    def run(self, call: Call) -> Result:
        total = _centred_sum(call)
        real = total.astype(jnp.float32) * call.inputs[0].scale * (1 / _divisor(call))
        return Result(call.multipliers[0](total) + call.output.zero_point, real, total)

    def minimum_scale(self, site: Site) -> MinimumScale:
        return MinimumScale(2.0**-20)

    def sums(self, site: Site, constants: Constants) -> Sums:
        low, high = site.span()
        return Sums(low * _count(site), high * _count(site))


class FloatSum(IntegerSum):
    """Scales the sum of the raw codes in float32, and adds an offset that holds both zero points."""

    name = "float"

    def prepare(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        ratio = multipliers[0].float32 * (np.float32(1) / np.float32(_divisor(site)))
        return [Multiplier(*fix(softfloat.unpack(ratio), 31), "float32")]

    def run(self, call: Call) -> Result:
        total, zeros, ratio = _centred_sum(call), _count(call) * call.inputs[0].zero_point, call.multipliers[0].float32
        fused, ties = self.arithmetic.fused, self.arithmetic.ties
        offset = multiply_add(-zeros.astype(jnp.float32), ratio, call.output.zero_point.astype(jnp.float32), fused)
        codes = round_float(multiply_add((total + zeros).astype(jnp.float32), ratio, offset, fused), ties)
        return Result(codes.clip(-(2.0**30), 2.0**30).astype(jnp.int32), accumulator=total)


class ShiftedSum(Kernel):
    """TFLite Micro's ADD_N and CUMSUM, which sum in steps that are 19 bits finer than the input's.

    The sum starts at minus the input's zero point, where it should start at 0.
    """

    computes = (AddN, Cumsum)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, 2.0**-19, site.output.scale)]

    def run(self, call: Call) -> Result:
        total = (call.op.reference(*map(call.centred, range(len(call.codes)))) - call.inputs[0].zero_point) << 19
        return Result(call.multipliers[0](total) + call.output.zero_point, accumulator=total)

    def minimum_scale(self, site: Site) -> MinimumScale:
        return MinimumScale(2.0**-18)

    def check(self, site: Site) -> None:
        require(same_quant(*site.inputs), "its inputs must have one scale and zero point")
        require(site.inputs[0].scale * 2.0**-19 < site.output.scale, "its output scale is too small for its input's")

    def sums(self, site: Site, constants: Constants) -> Sums:
        count = site.result.shape[site.op.axis] if isinstance(site.op, Cumsum) else len(site.operands)
        low, high = (end * count - int(site.inputs[0].zero_point) for end in site.span())
        return Sums(low << 19, high << 19)


def _window_extremes(site: Site, low: int, high: int) -> Sums:
    count = int(site.op.counts(site.operands[0].shape).max())
    return Sums(low * count, high * count)


class DividingAverage(Kernel):
    """Divides each window's sum of raw codes by its count, with ties away from zero."""

    name = "plain"
    computes = (AveragePool,)
    reads_scales = False

    def run(self, call: Call) -> Result:
        (x,) = call.codes
        total, counts = call.op.window_sums(x.astype(jnp.int32)), call.op.counts(x.shape)
        return Result(jnp.sign(total) * ((jnp.abs(total) + counts // 2) // counts), accumulator=total)

    def sums(self, site: Site, constants: Constants) -> Sums:
        return _window_extremes(site, INT_TYPES[site.result.dtype].min, INT_TYPES[site.result.dtype].max)


@dataclasses.dataclass(frozen=True)
class ReciprocalAverage(DividingAverage):
    """Multiplies each window's sum of raw codes by a number of `bits` bits that is slightly more than 1 / count."""

    name = "reciprocal"
    reads_scales = True
    bits: int = dataclasses.field(default=31, kw_only=True)

    def reciprocals(self, site: Site) -> tuple[np.ndarray, np.ndarray]:
        """Return the uint32 multiplier and the shift for each output position, as [height, width, 1]."""
        return vela.quantise_pooling_scale(site.op.counts(site.operands[0].shape), 32 - self.bits)

    def run(self, call: Call) -> Result:
        return self._averaged(call, call.codes[0].astype(jnp.int32))

    def _averaged(self, call: Call, x: Array) -> Result:
        total, (multiplier, shift) = call.op.window_sums(x), map(jnp.asarray, self.reciprocals(call))
        twice = words.shift_right(words.multiply(words.extend([words.unsigned(total)], 2), multiplier), shift - 1)
        return Result((words.signed(twice[0]) + 1) >> 1, accumulator=total)


class CentredAverage(ReciprocalAverage):
    """TOSA's average pool. It subtracts the zero point from the codes before it multiplies by the reciprocal."""

    name = "centred"

    def run(self, call: Call) -> Result:
        result = self._averaged(call, call.centred())
        return result._replace(codes=result.codes + call.inputs[0].zero_point)

    def sums(self, site: Site, constants: Constants) -> Sums:
        return _window_extremes(site, *site.span())
