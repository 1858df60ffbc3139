"""Sums that keep their operands' shape: of several tensors, along an axis, and of squares to normalise by."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax

from jqsim.errors import require
from jqsim.ir.op import Op
from jqsim.ir.tensor import Shape


class AddN(Op):
    kind = "add_n"

    def shape(self, *inputs: Shape) -> Shape:
        require(len(inputs) > 1 and len(set(inputs)) == 1, f"it needs two or more operands of one shape, not {inputs}")
        return inputs[0]

    def reference(self, *inputs: Array) -> Array:
        return functools.reduce(jnp.add, inputs)


@dataclasses.dataclass(frozen=True)
class Cumsum(Op):
    """The running sum along `axis`. With `exclusive`, each sum stops short of its own element."""

    kind = "cumsum"
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        require(0 <= self.axis < len(x), f"its axis {self.axis} does not fit shape {x}")
        return x

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        sums = lax.cumsum(x, self.axis, self.reverse)
        return sums - x if self.exclusive else sums


class L2Normalization(Op):
    """Divides by the Euclidean length along the last axis, or by `least_length` if that is more."""

    kind = "l2_normalization"
    fixed_output = (1 / 128, 0)
    least_length = 1e-6

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        require(1 <= len(x) <= 4, f"it takes from 1 to 4 axes, not shape {x}")
        return x

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return x * lax.rsqrt(jnp.maximum((x * x).sum(-1, keepdims=True), self.least_length**2))
