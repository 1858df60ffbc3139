"""Activations, and the change from one scale to another."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics import fixedpoint
from jqsim.numerics.fixedpoint import shift_round
from jqsim.numerics.fusion import once
from jqsim.ops.base import Call, Multiplier, Op, Quant, Ratio, Result, Shape, require


@dataclasses.dataclass(frozen=True)
class Requantize(Op):
    kind = "requantize"

    def real(self, *inputs: Array) -> Array:
        return inputs[0]

    def ratios(self, inputs: Sequence[Quant], output: Quant) -> Sequence[Ratio]:
        return [(inputs[0].scale, 1.0, output.scale)]

    def exact(self, call: Call) -> Result:
        return Result(call.multipliers[0](call.centred()) + call.output.zero_point)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * 2.0**-20


@dataclasses.dataclass(frozen=True)
class Relu(Requantize):
    kind = "relu"
    activation: str = dataclasses.field(default="relu", kw_only=True)


@dataclasses.dataclass(frozen=True)
class Relu6(Op):
    """A clamp alone: TFLite Micro does not rescale here."""

    kind = "relu6"
    shares_quant = selects = True
    activation: str = dataclasses.field(default="relu6", kw_only=True)

    def real(self, *inputs: Array) -> Array:
        return inputs[0]


@dataclasses.dataclass(frozen=True)
class LeakyRelu(Op):
    kind = "leaky_relu"
    slope: float = 0.01

    def real(self, *inputs: Array) -> Array:
        return jax.nn.leaky_relu(inputs[0], self.slope)

    def ratios(self, inputs: Sequence[Quant], output: Quant) -> Sequence[Ratio]:
        return [(inputs[0].scale, 1.0, output.scale), (inputs[0].scale, abs(self.slope), output.scale)]

    def exact(self, call: Call) -> Result:
        x, (above, below) = call.centred(), call.multipliers
        return Result(jnp.where(x >= 0, above(x), int(np.sign(self.slope)) * below(x)) + call.output.zero_point)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * (max(abs(self.slope), 1.0) * 2.0**-20)

    def check(self, inputs: Sequence[Quant], output: Quant) -> None:
        require(np.isfinite(self.slope), f"its slope is {self.slope}")


def _look_up(table: Array, index: Array) -> Array:
    return once(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Tabulated(Op):
    """A function of one int8 code, worked out for all 256 and then looked up."""

    def table(self, x: Array, call: Call) -> Array:
        """The output minus its zero point, for inputs minus theirs."""
        raise NotImplementedError

    def exact(self, call: Call) -> Result:
        table = self.table(jnp.arange(-128, 128, dtype=jnp.int32) - call.inputs[0].zero_point, call)
        return Result(_look_up(table + call.output.zero_point, call.codes[0].astype(jnp.int32) + 128))


def _radius(scale: Multiplier, integer_bits: int) -> Array:
    """How far from zero an input can be while its rescaled value still fits that many integer bits."""
    return jnp.int32((2**integer_bits - 1) << (31 - integer_bits)) >> jnp.clip(31 - scale.shift, 0, 31)


@dataclasses.dataclass(frozen=True)
class Logistic(Tabulated):
    kind = "logistic"
    fixed_output = (1 / 256, -128)
    input_scales = (2.0**-27, 1.0)
    saturates_at = 8.0

    def real(self, *inputs: Array) -> Array:
        return jax.nn.sigmoid(inputs[0])

    def curve(self, x: Array) -> Array:
        return shift_round(fixedpoint.logistic(x), 23)

    def ratios(self, inputs: Sequence[Quant], output: Quant) -> Sequence[Ratio]:
        return [(inputs[0].scale, 2.0**27, 1.0)]  # To Q4.

    def table(self, x: Array, call: Call) -> Array:
        to_q4, zero_point = call.multipliers[0], call.output.zero_point
        radius = _radius(to_q4, 4)
        inner = jnp.minimum(self.curve(to_q4(x)), 127 - zero_point)
        return jnp.where(x <= -radius, -128 - zero_point, jnp.where(x >= radius, 127 - zero_point, inner))

    def check(self, inputs: Sequence[Quant], output: Quant) -> None:
        scale = float(inputs[0].scale)
        require(2.0**-28 <= scale < 2.0**35, f"its input scale {scale:.3g} makes the runtime's shift overflow")


@dataclasses.dataclass(frozen=True)
class Tanh(Logistic):
    kind = "tanh"
    fixed_output = (1 / 128, 0)
    saturates_at = 4.0

    def real(self, *inputs: Array) -> Array:
        return jnp.tanh(inputs[0])

    def curve(self, x: Array) -> Array:
        return shift_round(fixedpoint.tanh(x), 24)


def _multiply16(x: Array, scale: Multiplier) -> Array:
    """x times the multiplier's top 16 bits, as a Q0.15 fraction, ties up."""
    short = jnp.minimum(((scale.multiplier >> 15) + 1) >> 1, 32767)
    return (x * short + (1 << 14)) >> 15


def _shift_saturate16(x: Array, count: Array) -> Array:
    return jnp.clip(x << jnp.clip(count, 0, 15), -32768, 32767)


def _shift_round16(x: Array, count: Array) -> Array:
    """The runtime's rounding shift of an int16. From 16 bits on its mask overflows, and it gives the sign."""
    return jnp.where(count < 16, shift_round(x, jnp.clip(count, 0, 15)), jnp.where(x < 0, -1, 1))


@dataclasses.dataclass(frozen=True)
class HardSwish(Tabulated):
    """x times a gate that rises from 0 at -3 to 1 at 3, both in 16-bit fixed point."""

    kind = "hard_swish"
    input_scales = (2.0**-20, 2.0**20)

    def real(self, *inputs: Array) -> Array:
        return jax.nn.hard_swish(inputs[0])

    def ratios(self, inputs: Sequence[Quant], output: Quant) -> Sequence[Ratio]:
        return [(inputs[0].scale, 2.0**-7, output.scale), (inputs[0].scale, 2.0**-7, 3 / 32768)]

    def table(self, x: Array, call: Call) -> Array:
        (to_output, to_gate), fine = call.multipliers, x << 7
        left = 31 - to_gate.shift
        # The last bit of a left shift comes after the multiply, which could otherwise undo a saturation.
        gate = _multiply16(_shift_saturate16(fine, left - 1), to_gate)
        gate = _shift_round16(_shift_saturate16(gate, jnp.minimum(left, 1)), -left)
        product = lax.div(((gate + 32768) >> 1) * _multiply16(fine, to_output), jnp.int32(32768))
        return _shift_round16(product, to_output.shift - 31)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * 2.0**-6

    def check(self, inputs: Sequence[Quant], output: Quant) -> None:
        scale = float(inputs[0].scale)
        require(scale < 2.0**24, f"its input scale {scale:.3g} makes the runtime's shift overflow")
        require(
            scale < 128 * float(output.scale),
            f"its output scale {output.scale:.3g} must be above 1/128 of its input scale {scale:.3g}",
        )


@dataclasses.dataclass(frozen=True)
class Softmax(Op):
    """Over the last axis: exponentials in Q0, their sum in Q12, and its reciprocal by Newton's method."""

    kind = "softmax"
    fixed_output = (1 / 256, -128)
    input_scales = (2.0**-25, 2.0**40)
    beta: float = 1.0

    def shape(self, *inputs: Shape) -> Shape:
        require(inputs[0], "it needs at least one axis")
        return super().shape(*inputs)

    def real(self, *inputs: Array) -> Array:
        return jax.nn.softmax(self.beta * inputs[0])

    def ratios(self, inputs: Sequence[Quant], output: Quant) -> Sequence[Ratio]:
        return [(inputs[0].scale, self.beta, 2.0**-26)]  # To Q5.

    def exact(self, call: Call) -> Result:
        multiplier, shift, rounding = call.multipliers[0]
        to_q5 = Multiplier(jnp.where(shift < 0, fixedpoint.ONE, multiplier), jnp.maximum(shift, 0), rounding)
        gaps = jnp.arange(256, dtype=jnp.int32)
        table = jnp.where(gaps <= _radius(to_q5, 5), fixedpoint.exp_negative(to_q5(-gaps), 5), 0)
        x = call.codes[0].astype(jnp.int32)
        powers = _look_up(table, x.max(-1, keepdims=True) - x)
        total = shift_round(powers, 12).sum(-1, keepdims=True, dtype=jnp.int32)
        zeros = lax.clz(total)  # total = (1 + fraction) * 2**(12 - zeros)
        reciprocal = once(fixedpoint.one_over_one_plus((total << zeros) & fixedpoint.ONE))
        count = 35 - zeros
        shares = shift_round(fixedpoint.product(reciprocal, powers), jnp.minimum(count, 31))
        return Result(jnp.minimum(jnp.where(count > 31, 0, shares) - 128, 127))

    def check(self, inputs: Sequence[Quant], output: Quant) -> None:
        product = float(inputs[0].scale) * self.beta
        require(2.0**-26 < product < np.inf, f"its input scale times beta, {product:.3g}, must be above 2**-26")
