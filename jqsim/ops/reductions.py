"""Reductions over whole axes."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.numerics import softfloat
from jqsim.numerics.casts import round_float
from jqsim.numerics.fusion import rounded
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.scales import fix
from jqsim.ops.base import Call, Constants, Op, Ratio, Result, Shape, Site, Sums, require, same_quant


@dataclasses.dataclass(frozen=True)
class Reduction(Op):
    axes: tuple[int, ...]
    keep_dims: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        require(all(0 <= axis < len(x) for axis in self.axes), f"its axes {self.axes} do not fit shape {x}")
        return tuple(1 if i in self.axes else n for i, n in enumerate(x) if self.keep_dims or i not in self.axes)


@dataclasses.dataclass(frozen=True)
class Sum(Reduction):
    """The `float` kernel scales the raw codes' sum in float32, and adds an offset that holds both zero points."""

    kind = "sum"
    accumulates = True

    def count(self, site: Site) -> int:
        return math.prod(site.operands[0].shape[axis] for axis in self.axes)

    def divisor(self, site: Site) -> int:
        return 1

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].sum(self.axes, keepdims=self.keep_dims)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, 1.0, site.output.scale)]

    def applied(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        if site.rule.kernel != "float":
            return [_divided(multipliers[0], self.divisor(site))]
        ratio = multipliers[0].float32 * (np.float32(1) / np.float32(self.divisor(site)))
        return [Multiplier(*fix(softfloat.unpack(ratio), 31), "float32")]

    def exact(self, call: Call) -> Result:
        total, (scale,) = call.centred().sum(self.axes, keepdims=self.keep_dims, dtype=jnp.int32), call.multipliers
        if call.rule.kernel != "float":
            return Result(scale(total) + call.output.zero_point, accumulator=total)
        zeros, ratio = self.count(call) * call.inputs[0].zero_point, scale.float32
        offset = call.output.zero_point.astype(jnp.float32) - rounded(zeros.astype(jnp.float32) * ratio)
        codes = round_float(rounded((total + zeros).astype(jnp.float32) * ratio) + offset, call.rule.ties)
        return Result(codes.clip(-(2.0**30), 2.0**30).astype(jnp.int32), accumulator=total)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * 2.0**-20

    def sums(self, site: Site, constants: Constants) -> Sums:
        low, high = site.span()
        return Sums(low * self.count(site), high * self.count(site))


@functools.partial(jax.jit, static_argnames="count")
def _divided(scale: Multiplier, count: int) -> Multiplier:
    """The multiplier with 1 / count folded in, by a truncating division."""
    bits = count.bit_length() - 1
    quotient, remainder = jnp.divmod(scale.multiplier, count)
    for _ in range(bits):  # floor(multiplier * 2**bits / count), a bit at a time
        fits = (2 * remainder >= count).astype(jnp.int32)
        quotient, remainder = 2 * quotient + fits, 2 * remainder - fits * count
    used = jnp.minimum(bits, 62 - scale.shift)
    return Multiplier(quotient >> (bits - used), scale.shift + used, scale.rule)


@dataclasses.dataclass(frozen=True)
class Mean(Sum):
    kind = "mean"

    def divisor(self, site: Site) -> int:
        return self.count(site)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].mean(self.axes, keepdims=self.keep_dims)


@dataclasses.dataclass(frozen=True)
class ReduceMax(Reduction):
    kind = "reduce_max"
    shares_quant = selects = True

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].max(self.axes, keepdims=self.keep_dims)

    def check(self, site: Site) -> None:
        require(same_quant(*site.inputs, site.output), "its input and output must have one scale and zero point")


@dataclasses.dataclass(frozen=True)
class ArgMax(Reduction):
    """The first of the largest."""

    kind = "arg_max"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].argmax(self.axes[0]).astype(jnp.int32)
