"""Elementary functions of each element, which only loaded files have. A Flax model gets a table for such a function."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jqsim.ir.op import Op
from jqsim.numerics.ste import ste, with_finite_slopes
from jqsim.ops.binary import Binary


class Abs(Op):
    kind = "abs"

    def reference(self, *inputs: Array) -> Array:
        return jnp.abs(inputs[0])


class Neg(Op):
    kind = "neg"

    def reference(self, *inputs: Array) -> Array:
        return -inputs[0]


class Sign(Op):
    kind = "sign"

    def reference(self, *inputs: Array) -> Array:
        return jnp.sign(inputs[0])


class Square(Op):
    kind = "square"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0] * inputs[0]


class ZerosLike(Op):
    kind = "zeros_like"

    def reference(self, *inputs: Array) -> Array:
        return jnp.zeros_like(inputs[0])


class Floor(Op):
    """This, `Ceil` and `Round` pass the gradient straight through, as quantization does."""

    kind = "floor"

    def reference(self, *inputs: Array) -> Array:
        return ste(jnp.floor(inputs[0]), inputs[0])


class Ceil(Op):
    kind = "ceil"

    def reference(self, *inputs: Array) -> Array:
        return ste(jnp.ceil(inputs[0]), inputs[0])


class Round(Op):
    """Ties go to even."""

    kind = "round"

    def reference(self, *inputs: Array) -> Array:
        return ste(jnp.rint(inputs[0]), inputs[0])


class Sin(Op):
    kind = "sin"

    def reference(self, *inputs: Array) -> Array:
        return jnp.sin(inputs[0])


class Cos(Op):
    kind = "cos"

    def reference(self, *inputs: Array) -> Array:
        return jnp.cos(inputs[0])


class Exp(Op):
    kind = "exp"

    def reference(self, *inputs: Array) -> Array:
        return with_finite_slopes(jnp.exp, *inputs)


class Log(Op):
    kind = "log"

    def reference(self, *inputs: Array) -> Array:
        return with_finite_slopes(jnp.log, *inputs)


@dataclasses.dataclass(frozen=True)
class Gelu(Op):
    """x times the normal distribution's integral up to x. With `approximate`, a tanh stands in for that integral."""

    kind = "gelu"
    approximate: bool = False

    def reference(self, *inputs: Array) -> Array:
        return jax.nn.gelu(inputs[0], self.approximate)


class Pow(Binary):
    kind = "pow"

    def reference(self, *inputs: Array) -> Array:
        return with_finite_slopes(jnp.power, *jnp.broadcast_arrays(*inputs))
