"""Elementwise operators on two broadcast operands."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim import vela
from jqsim.errors import Error
from jqsim.numerics.fixedpoint import product, shift_round
from jqsim.numerics.multiplier import Multiplier, short
from jqsim.ops.base import Call, Constants, Op, Ratio, Result, Shape, Site, Sums, in_lanes, near_power_of_two, require
from jqsim.ops.weighted import corner_sums


def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Error(f"its operands {' and '.join(map(str, shapes))} do not broadcast") from None


def _paired_axes(site: Site) -> list[tuple[int, ...]]:
    """The two operands' lengths along each axis of the output, innermost first."""
    return list(itertools.zip_longest(*(tensor.shape[::-1] for tensor in site.operands), fillvalue=1))


@dataclasses.dataclass(frozen=True)
class Binary(Op):
    def shape(self, *inputs: Shape) -> Shape:
        a, b = inputs
        return broadcast(a, b)

    def traits(self, site: Site) -> Mapping[str, bool]:
        return {"broadcast": any(m != n for m, n in _paired_axes(site))}


def _to_common_scale(site: Site) -> tuple[list[Ratio], Array]:
    """The ratios that take both operands to twice the larger of their scales, and that larger scale."""
    a, b = site.inputs[0].scale, site.inputs[1].scale
    larger = jnp.maximum(a, b)
    return [(a, 0.5, larger), (b, 0.5, larger)], larger


def _vector_loop(site: Site) -> tuple[int, int]:
    """The run and the lanes of LiteRT's optimised addition. It vectorises only simple broadcasts of 8-bit types."""
    axes, lanes = [pair for pair in _paired_axes(site) if pair != (1, 1)], site.rule.lanes
    # For each axis, innermost first: whether the operands match, or which one repeats.
    pattern = "".join("=" if m == n else "a" if m == 1 else "b" for m, n in axes)
    if not pattern.strip("="):
        return site.result.size, lanes
    simple = re.fullmatch(r"(=*)(?:(a+)=*b*|(b+)=*a*)=*", pattern)
    if not simple or site.result.dtype == "int16":
        return 1, lanes
    matching, repeating = simple[1], simple[2] or simple[3]
    return math.prod(map(max, axes[: len(matching or repeating)])), lanes if matching else 8


@dataclasses.dataclass(frozen=True)
class Add(Binary):
    """The kernels:

    standard     Both operands move to a common scale, 20 bits (15 for int16) finer than twice the larger of
                 theirs, and add there. In `lanes`, an operand takes its whole shift before the multiply,
                 or for uint8 its right shift without rounding.
    direct       Each operand has a 21-bit multiplier to the output's scale, and the sum is rounded once.
    shift        For int16 scales that are powers of two, where the file allows it: the finer operand is rounded.
    advanced     The standard one, with Vela's multipliers.
    simplified   Vela's for equal scales, where the sum's multiplier ends in 12 zero bits: only 16 bits finer.
    """

    kind = "add"
    fuses_activation = accumulates = True
    sign: ClassVar[int] = 1
    may_shift: bool = dataclasses.field(default=False, kw_only=True)

    def traits(self, site: Site) -> Mapping[str, bool]:
        return {**super().traits(site), "may shift": self.may_shift, "activation": self.activation != "none"}

    def reference(self, *inputs: Array) -> Array:
        return inputs[0] + inputs[1] if self.sign > 0 else inputs[0] - inputs[1]

    def left_shift(self, site: Site) -> int:
        return 16 if site.rule.kernel == "simplified" else 15 if site.result.dtype == "int16" else 20

    def _from_vela(self, site: Site) -> list[Multiplier]:
        a, b, c = (quant.scale for quant in (*site.inputs, site.output))
        half: Any = np.int32(2**30), np.int32(31)
        if site.rule.kernel == "simplified":
            pairs = [half, half, vela.simplified_elementwise_add_sub_scale(a, b, c)[2:]]
        else:
            bits = 16 if site.result.dtype == "int16" else 8
            multiplier, shift, *total, operand = vela.advanced_elementwise_add_sub_scale(a, b, c, bits)
            smaller = multiplier, shift + self.left_shift(site)
            pairs = [[jnp.where(operand == n, *both) for both in zip(smaller, half, strict=True)] for n in (1, 2)]
            pairs.append(total)
        return [Multiplier(multiplier, shift, site.rule.rounding) for multiplier, shift in pairs]

    def ratios(self, site: Site) -> Sequence[Ratio]:
        if site.rule.kernel in ("advanced", "simplified"):
            return []
        if site.rule.kernel in ("direct", "shift"):
            return [(quant.scale, 1.0, site.output.scale) for quant in site.inputs]
        ratios, larger = _to_common_scale(site)
        return [*ratios, (larger, 2.0 ** (1 - self.left_shift(site)), site.output.scale)]

    def suits(self, site: Site, multipliers: Sequence[Multiplier]) -> Array:
        if site.rule.kernel == "simplified":
            return (site.inputs[0].scale == site.inputs[1].scale) & (self._from_vela(site)[2].multiplier & 0xFFF == 0)
        if site.rule.kernel != "shift":
            return super().suits(site, multipliers)
        return near_power_of_two(jnp.stack([quant.scale for quant in (*site.inputs, site.output)])).all()

    def applied(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        one = jnp.int32(1)
        if site.rule.kernel in ("advanced", "simplified"):
            return self._from_vela(site)
        if site.rule.kernel == "direct":
            shift = jnp.minimum(*(scale.shift for scale in multipliers)) - 10
            return [*(short(scale.float32, shift) for scale in multipliers), Multiplier(one, shift, "short")]
        if site.rule.kernel == "shift":
            counts = [(scale.shift - 30 - (scale.multiplier > 3 << 29)).clip(0, 31) for scale in multipliers]
            return [Multiplier(one, count, "short") for count in (*counts, jnp.int32(0))]
        return multipliers

    def exact(self, call: Call) -> Result:
        total = self._aligned(call, 0) + self.sign * self._aligned(call, 1)
        return Result(call.multipliers[2](total) + call.output.zero_point, accumulator=total)

    def _aligned(self, call: Call, index: int) -> Array:
        scale, x, left = call.multipliers[index], call.centred(index), self.left_shift(call)
        if call.rule.kernel == "direct":
            return x * scale.multiplier
        if call.rule.kernel == "shift":
            return shift_round(x, scale.shift)
        aligned = scale(x << left)
        if not call.rule.lanes:
            return aligned
        right = scale.shift - 31
        if call.result.dtype == "uint8":
            vector = product(x << left, scale.multiplier) >> right
        else:
            vector = product(x << (left - right).clip(min=0) >> (right - left).clip(min=0), scale.multiplier)
        return jnp.where(in_lanes(call.result.shape, *_vector_loop(call)), vector, aligned)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return jnp.maximum(*scales) * 2.0**-18

    def sums(self, site: Site, constants: Constants) -> Sums:
        gain = {"direct": 2**21, "shift": 1}.get(site.rule.kernel, 2 ** (self.left_shift(site) - 1))
        first, second = site.span(0), sorted(self.sign * end for end in site.span(1))
        return Sums(gain * (first[0] + second[0]), gain * (first[1] + second[1]))

    def check(self, site: Site) -> None:
        larger, output = max(float(q.scale) for q in site.inputs), float(site.output.scale)
        if site.rule.kernel == "shift":
            require(0.75 < larger / output < 1.5, "with power-of-two scales, the output must have the larger input's")
            require(
                self.sign < 0 or not self.traits(site)["broadcast"], "with power-of-two scales, it cannot broadcast"
            )
        bits = 14 if site.result.dtype == "int16" else 19
        require(
            larger < output * 2**bits,
            f"its output scale {output:.3g} must be above 2**-{bits} of its input scale {larger:.3g}, "
            "or the runtime aborts",
        )


@dataclasses.dataclass(frozen=True)
class Sub(Add):
    kind = "sub"
    sign = -1


@dataclasses.dataclass(frozen=True)
class SquaredDifference(Binary):
    """The operands move to a common scale as in `Add`, 7 bits finer for int8 and no finer for int16."""

    kind = "squared_difference"
    accumulates = True

    def reference(self, *inputs: Array) -> Array:
        return jnp.square(inputs[0] - inputs[1])

    def left_shift(self, site: Site) -> int:
        return 0 if site.result.dtype == "int16" else 7

    def ratios(self, site: Site) -> Sequence[Ratio]:
        ratios, larger = _to_common_scale(site)
        return [*ratios, (larger, larger, site.output.scale * 4.0 ** (self.left_shift(site) - 1))]

    def exact(self, call: Call) -> Result:
        a, b = (call.multipliers[i](call.centred(i) << self.left_shift(call)) for i in (0, 1))
        square = self.reference(a, b)
        return Result(call.multipliers[2](square) + call.output.zero_point, accumulator=square)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return jnp.square(jnp.maximum(*scales)) * 2.0**-11


@dataclasses.dataclass(frozen=True)
class Mul(Binary):
    kind = "mul"
    fuses_activation = accumulates = True

    def reference(self, *inputs: Array) -> Array:
        return inputs[0] * inputs[1]

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, site.inputs[1].scale, site.output.scale)]

    def exact(self, call: Call) -> Result:
        total = call.centred(0) * call.centred(1)
        return Result(call.multipliers[0](total) + call.output.zero_point, accumulator=total)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * scales[1] * 2.0**-14

    def sums(self, site: Site, constants: Constants) -> Sums:
        return Sums(*corner_sums(site, 1))


@dataclasses.dataclass(frozen=True)
class Prelu(Binary):
    """x where x >= 0, and slope * x elsewhere. The inputs are x and the slopes."""

    kind = "prelu"

    def reference(self, *inputs: Array) -> Array:
        x, slope = inputs
        return jnp.where(x >= 0, x, slope * x)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        x, slope = site.inputs
        return [(x.scale, 1.0, site.output.scale), (x.scale, slope.scale, site.output.scale)]

    def exact(self, call: Call) -> Result:
        x, (above, below) = call.centred(), call.multipliers
        return Result(jnp.where(x >= 0, above(x), below(x * call.centred(1))) + call.output.zero_point)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * jnp.maximum(scales[1], 1) * 2.0**-14


@dataclasses.dataclass(frozen=True)
class Maximum(Binary):
    kind = "maximum"
    shares_quant = selects = True

    def reference(self, *inputs: Array) -> Array:
        return jnp.where(inputs[0] >= inputs[1], inputs[0], inputs[1])


@dataclasses.dataclass(frozen=True)
class Minimum(Binary):
    kind = "minimum"
    shares_quant = selects = True

    def reference(self, *inputs: Array) -> Array:
        return jnp.where(inputs[0] <= inputs[1], inputs[0], inputs[1])
