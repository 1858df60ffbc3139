"""Operators on floats and plain integers, which a file may hold between its quantized layers."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jqsim.errors import require
from jqsim.ir.op import Op, Role
from jqsim.ir.tensor import Shape
from jqsim.numerics import ieee
from jqsim.ops.binary import Binary


@dataclasses.dataclass(frozen=True)
class Div(Binary):
    kind = "div"
    fuses_activation = True

    def reference(self, *inputs: Array) -> Array:
        return ieee.divide(*inputs)


@dataclasses.dataclass(frozen=True)
class FloorDiv(Binary):
    kind = "floor_div"
    failure = "it divides by zero"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0] // inputs[1]

    def fails(self, *inputs: Array) -> Array:
        return (inputs[1] == 0).any()


@dataclasses.dataclass(frozen=True)
class Less(Binary):
    kind = "less"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0] < inputs[1]


@dataclasses.dataclass(frozen=True)
class Sqrt(Op):
    kind = "sqrt"

    def reference(self, *inputs: Array) -> Array:
        return ieee.sqrt(*inputs)


@dataclasses.dataclass(frozen=True)
class Cast(Op):
    """A conversion of type that ignores scales."""

    kind = "cast"
    failure = "it casts a float that its output type cannot hold, which C leaves undefined"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class ShapeOf(Op):
    kind = "shape"
    roles = (Role.INDEX,)

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        return (len(x),)

    def reference(self, *inputs: Array) -> Array:
        return jnp.array(inputs[0].shape, jnp.int32)


@dataclasses.dataclass(frozen=True)
class ExpectShape(Op):
    """Checks a shape that a file computes while it runs against the fixed shape that jqsim uses in its place."""

    kind = "expect_shape"
    failure = "its shape operand differs from the shape that the file declares, and jqsim runs fixed shapes only"
    to: Shape

    def shape(self, *inputs: Shape) -> Shape:
        require(inputs == ((len(self.to),),), f"its shape operand must have {len(self.to)} entries")
        return inputs[0]

    def reference(self, *inputs: Array) -> Array:
        return inputs[0]

    def fails(self, *inputs: Array) -> Array:
        (given,) = inputs
        return ((given != jnp.array(self.to, jnp.int32)) & (given != -1)).any()
