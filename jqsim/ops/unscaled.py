"""Operators on floats and plain integers, which a file may hold between its quantized layers."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jqsim.errors import require
from jqsim.ir.op import Op, Role
from jqsim.ir.tensor import Shape
from jqsim.numerics import ieee
from jqsim.numerics.ste import ste
from jqsim.ops.binary import Binary


@dataclasses.dataclass(frozen=True)
class Division(Binary):
    failure = "it divides by zero"

    def fails(self, *inputs: Array) -> Array | None:
        return (inputs[1] == 0).any()


class Div(Division):
    """A quotient of integers is truncated. Dividing a float by zero is no failure."""

    kind = "div"
    fuses_activation = True

    def reference(self, *inputs: Array) -> Array:
        if inputs[0].dtype == jnp.float32:
            return ieee.divide(*inputs)
        return lax.div(*jnp.broadcast_arrays(*inputs))

    def fails(self, *inputs: Array) -> Array | None:
        return None if inputs[0].dtype == jnp.float32 else super().fails(*inputs)


class FloorDiv(Division):
    """On floats it passes the gradient of the quotient straight through."""

    kind = "floor_div"

    def reference(self, *inputs: Array) -> Array:
        a, b = inputs
        return ste(a // b, a / b) if a.dtype == jnp.float32 else a // b


class FloorMod(Division):
    """The remainder that has the divisor's sign. For floats, a divisor of zero gives NaN and is no failure."""

    kind = "floor_mod"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0] % inputs[1]

    def fails(self, *inputs: Array) -> Array | None:
        return None if inputs[0].dtype == jnp.float32 else super().fails(*inputs)


@dataclasses.dataclass(frozen=True)
class Sqrt(Op):
    kind = "sqrt"
    failure = "it takes the root of a negative number"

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


class BroadcastArgs(Op):
    """The shape to which two shapes broadcast."""

    kind = "broadcast_args"
    failure = "its two shapes do not broadcast"

    def shape(self, *inputs: Shape) -> Shape:
        require([*map(len, inputs)] == [1, 1], f"its operands {inputs} must be two lists of lengths")
        return max(inputs)

    def _aligned(self, *inputs: Array) -> list[Array]:
        return [jnp.pad(x, (max(map(len, inputs)) - len(x), 0), constant_values=1) for x in inputs]

    def reference(self, *inputs: Array) -> Array:
        a, b = self._aligned(*inputs)
        return jnp.where(a == 1, b, a)

    def fails(self, *inputs: Array) -> Array:
        a, b = self._aligned(*inputs)
        return ((a != b) & (a != 1) & (b != 1)).any()


@dataclasses.dataclass(frozen=True)
class Range(Op):
    """`length` numbers. The operands are the first number, the limit and the step, which no input may change."""

    kind = "range"
    length: int

    def shape(self, *inputs: Shape) -> Shape:
        require(inputs == ((), (), ()), f"its operands {inputs} must be three numbers")
        return (self.length,)

    def reference(self, *inputs: Array) -> Array:
        first, _, step = inputs
        return first + step * jnp.arange(self.length, dtype=step.dtype)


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
