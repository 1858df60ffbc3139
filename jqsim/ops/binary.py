"""Elementwise operators on two broadcast operands."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import Error
from jqsim.ir.op import Op
from jqsim.ir.tensor import Shape, Tensor


def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Error(f"its operands {' and '.join(map(str, shapes))} do not broadcast") from None


def paired_axes(operands: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """Pair up the two operands' lengths along each axis of the output, innermost first."""
    return list(itertools.zip_longest(*(tensor.shape[::-1] for tensor in operands), fillvalue=1))


@dataclasses.dataclass(frozen=True)
class Binary(Op):
    def shape(self, *inputs: Shape) -> Shape:
        a, b = inputs
        return broadcast(a, b)

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        return {"broadcast": any(m != n for m, n in paired_axes(operands))}


@dataclasses.dataclass(frozen=True)
class AddOrSub(Binary):
    """`a + sign * b`. With `may_shift`, the file allows shifts in place of multipliers for power-of-two scales."""

    fuses_activation = accumulates = True
    sign: ClassVar[int]
    may_shift: bool = dataclasses.field(default=False, kw_only=True)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0] + inputs[1] if self.sign > 0 else inputs[0] - inputs[1]

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        own = {"may shift": self.may_shift, "activation": self.activation != "none"}
        return {**super().traits(operands, result), **own}


@dataclasses.dataclass(frozen=True)
class Add(AddOrSub):
    kind = "add"
    sign = 1


@dataclasses.dataclass(frozen=True)
class Sub(AddOrSub):
    kind = "sub"
    sign = -1


@dataclasses.dataclass(frozen=True)
class SquaredDifference(Binary):
    kind = "squared_difference"
    accumulates = True

    def reference(self, *inputs: Array) -> Array:
        return jnp.square(inputs[0] - inputs[1])


@dataclasses.dataclass(frozen=True)
class Mul(Binary):
    kind = "mul"
    fuses_activation = accumulates = True

    def reference(self, *inputs: Array) -> Array:
        return inputs[0] * inputs[1]


@dataclasses.dataclass(frozen=True)
class Prelu(Binary):
    """x where x >= 0, and slope * x elsewhere. The operands are x and the slopes."""

    kind = "prelu"

    def reference(self, *inputs: Array) -> Array:
        x, slope = inputs
        return jnp.where(x >= 0, x, slope * x)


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
