"""Elementwise operators on two broadcast operands."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import Error
from jqsim.ops.base import Call, Op, Quant, Ratio, Result, Shape, require


@dataclasses.dataclass(frozen=True)
class Binary(Op):
    def shape(self, *inputs: Shape) -> Shape:
        a, b = inputs
        try:
            return np.broadcast_shapes(a, b)
        except ValueError:
            raise Error(f"its operands {a} and {b} do not broadcast") from None


@dataclasses.dataclass(frozen=True)
class Add(Binary):
    """Both operands move to a common scale, 20 bits finer than twice the larger of theirs, and add there."""

    kind = "add"
    fuses_activation = True
    sign: ClassVar[int] = 1
    left_shift: ClassVar[int] = 20

    def real(self, *inputs: Array) -> Array:
        return inputs[0] + self.sign * inputs[1]

    def ratios(self, inputs: Sequence[Quant], output: Quant) -> Sequence[Ratio]:
        a, b = inputs[0].scale, inputs[1].scale
        larger = jnp.maximum(a, b)
        return [(a, 0.5, larger), (b, 0.5, larger), (larger, 2.0 ** (1 - self.left_shift), output.scale)]

    def exact(self, call: Call) -> Result:
        a, b = (call.multipliers[i](call.centred(i) << self.left_shift) for i in (0, 1))
        return Result(call.multipliers[2](a + self.sign * b) + call.output.zero_point)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return jnp.maximum(*scales) * 2.0 ** (2 - self.left_shift)

    def check(self, inputs: Sequence[Quant], output: Quant) -> None:
        larger = max(float(q.scale) for q in inputs)
        require(
            larger < float(output.scale) * 2 ** (self.left_shift - 1),
            f"its output scale {output.scale:.3g} must be above 2**-{self.left_shift - 1} of its input scale "
            f"{larger:.3g}, or the runtime aborts",
        )


@dataclasses.dataclass(frozen=True)
class Sub(Add):
    kind = "sub"
    sign = -1


@dataclasses.dataclass(frozen=True)
class Mul(Binary):
    kind = "mul"
    fuses_activation = True

    def real(self, *inputs: Array) -> Array:
        return inputs[0] * inputs[1]

    def ratios(self, inputs: Sequence[Quant], output: Quant) -> Sequence[Ratio]:
        return [(inputs[0].scale, inputs[1].scale, output.scale)]

    def exact(self, call: Call) -> Result:
        return Result(call.multipliers[0](call.centred(0) * call.centred(1)) + call.output.zero_point)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * scales[1] * 2.0**-14


@dataclasses.dataclass(frozen=True)
class Prelu(Binary):
    """x where x >= 0, and slope * x elsewhere. The inputs are x and the slopes."""

    kind = "prelu"

    def real(self, *inputs: Array) -> Array:
        x, slope = inputs
        return jnp.where(x >= 0, x, slope * x)

    def ratios(self, inputs: Sequence[Quant], output: Quant) -> Sequence[Ratio]:
        return [(inputs[0].scale, 1.0, output.scale), (inputs[0].scale, inputs[1].scale, output.scale)]

    def exact(self, call: Call) -> Result:
        x, (above, below) = call.centred(), call.multipliers
        return Result(jnp.where(x >= 0, above(x), below(x * call.centred(1))) + call.output.zero_point)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * jnp.maximum(scales[1], 1) * 2.0**-14


@dataclasses.dataclass(frozen=True)
class Maximum(Binary):
    kind = "maximum"
    shares_quant = selects = True

    def real(self, *inputs: Array) -> Array:
        return jnp.where(inputs[0] >= inputs[1], inputs[0], inputs[1])


@dataclasses.dataclass(frozen=True)
class Minimum(Binary):
    kind = "minimum"
    shares_quant = selects = True

    def real(self, *inputs: Array) -> Array:
        return jnp.where(inputs[0] <= inputs[1], inputs[0], inputs[1])
