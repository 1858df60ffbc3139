"""Operators on floats and plain integers, which a file may hold between its quantized layers."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jqsim.numerics import ieee
from jqsim.ops.base import Call, Op, Result, Shape, require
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

    def exact(self, call: Call) -> Result:
        return Result(self.reference(*call.codes), fails=(call.codes[1] == 0).any())


@dataclasses.dataclass(frozen=True)
class Sqrt(Op):
    """The `estimate` kernel's last bits depend on the processor. It is taken only where they provably vanish."""

    kind = "sqrt"

    def reference(self, *inputs: Array) -> Array:
        return ieee.sqrt(*inputs)


@dataclasses.dataclass(frozen=True)
class Cast(Op):
    """C's conversion, which ignores scales: a float is truncated, and an integer that does not fit wraps."""

    kind = "cast"
    failure = "it casts a float that its output type cannot hold, which C leaves undefined"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].astype(jnp.float32)

    def exact(self, call: Call) -> Result:
        (x,), storage = call.codes, call.result.storage
        if x.dtype != jnp.float32 or call.result.dtype in ("float32", "bool"):
            return Result(x.astype(storage))
        whole, limits = jnp.trunc(x), jnp.iinfo(storage)
        return Result(x.astype(storage), fails=~((whole >= float(limits.min)) & (whole < limits.max + 1.0)).all())


@dataclasses.dataclass(frozen=True)
class ShapeOf(Op):
    kind = "shape"
    typed = ()

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        return (len(x),)

    def reference(self, *inputs: Array) -> Array:
        return jnp.array(inputs[0].shape, jnp.int32)


@dataclasses.dataclass(frozen=True)
class ExpectShape(Op):
    """Stands beside an operator whose output shape is an operand, computed or given when the model runs."""

    kind = "expect_shape"
    failure = "its shape operand differs from the shape that the file declares, and jqsim runs fixed shapes only"
    to: Shape

    def shape(self, *inputs: Shape) -> Shape:
        require(inputs == ((len(self.to),),), f"its shape operand must have {len(self.to)} entries")
        return inputs[0]

    def exact(self, call: Call) -> Result:
        (given,) = call.codes
        return Result(given, fails=((given != jnp.array(self.to, jnp.int32)) & (given != -1)).any())
