"""Reductions over whole axes."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jqsim.errors import require
from jqsim.ir.op import Op, Site
from jqsim.ir.tensor import Shape, same_quant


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
    kind = "sum"
    accumulates = True

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].sum(self.axes, keepdims=self.keep_dims)


@dataclasses.dataclass(frozen=True)
class Mean(Reduction):
    kind = "mean"
    accumulates = True

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].mean(self.axes, keepdims=self.keep_dims)


class ReduceProd(Reduction):
    kind = "reduce_prod"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].prod(self.axes, inputs[0].dtype, keepdims=self.keep_dims)


class ReduceAll(Reduction):
    kind = "reduce_all"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].all(self.axes, keepdims=self.keep_dims)


class ReduceAny(Reduction):
    kind = "reduce_any"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].any(self.axes, keepdims=self.keep_dims)


class Extreme(Reduction):
    shares_quant = selects = True

    def check(self, site: Site) -> None:
        require(same_quant(*site.inputs, site.output), "its input and output must have one scale and zero point")


class ReduceMax(Extreme):
    kind = "reduce_max"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].max(self.axes, keepdims=self.keep_dims)


class ReduceMin(Extreme):
    kind = "reduce_min"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].min(self.axes, keepdims=self.keep_dims)


class ArgMax(Reduction):
    """The position of the largest element along one axis. Of several equal ones, it gives the first."""

    kind = "arg_max"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].argmax(self.axes[0]).astype(jnp.int32)


class ArgMin(Reduction):
    """The position of the smallest element along one axis. Of several equal ones, it gives the first."""

    kind = "arg_min"

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].argmin(self.axes[0]).astype(jnp.int32)
