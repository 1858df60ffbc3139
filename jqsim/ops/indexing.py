"""Operators that pick elements by indices or by a condition."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jqsim.ops.base import Call, Op, Result, Shape, Site, require
from jqsim.ops.binary import broadcast
from jqsim.ops.movement import Movement


@dataclasses.dataclass(frozen=True)
class Gather(Movement):
    """Slices along `axis`. The first `batch_dims` axes of the data and of the indices go together."""

    kind = "gather"
    typed = (0,)
    failure = "an index is out of range"
    axis: int = 0
    batch_dims: int = 0

    def shape(self, *inputs: Shape) -> Shape:
        (x, indices), batch = inputs, self.batch_dims
        fits = 0 <= batch <= self.axis < len(x) and x[:batch] == indices[:batch]
        require(fits, f"its indices {indices} and axis {self.axis} do not fit shape {x}")
        return x[: self.axis] + indices[batch:] + x[self.axis + 1 :]

    def traits(self, site: Site) -> Mapping[str, bool]:
        return {"int64 indices": site.operands[1].dtype == "int64"}

    def limits(self, x: Shape, indices: Shape) -> Array:
        return jnp.int32(x[self.axis])

    def reference(self, *inputs: Array) -> Array:
        def take(x: Array, indices: Array) -> Array:
            return jnp.take(x, indices, self.axis - self.batch_dims, mode="clip")

        for _ in range(self.batch_dims):
            take = jax.vmap(take)
        return take(*inputs)

    def exact(self, call: Call) -> Result:
        x, indices = call.codes
        outside = (indices < 0) | (indices >= self.limits(x.shape, indices.shape))
        return Result(self.reference(x, indices), fails=outside.any())

    def check(self, site: Site) -> None:
        require(site.operands[1].dtype in ("int32", "int64"), f"its indices are {site.operands[1].dtype}")


@dataclasses.dataclass(frozen=True)
class GatherNd(Gather):
    """The last axis of the indices holds coordinates on the first axes of the data."""

    kind = "gather_nd"

    def shape(self, *inputs: Shape) -> Shape:
        x, indices = inputs
        require(indices and indices[-1] <= len(x), f"its indices {indices} do not fit shape {x}")
        return indices[:-1] + x[indices[-1] :]

    def limits(self, x: Shape, indices: Shape) -> Array:
        return jnp.array(x[: indices[-1]], jnp.int32)

    def reference(self, *inputs: Array) -> Array:
        x, indices = inputs
        return x.at[jnp.unstack(indices, axis=-1)].get(mode="clip")


@dataclasses.dataclass(frozen=True)
class SelectV2(Movement):
    """The inputs are a condition, the values where it holds, and the others. All three broadcast."""

    kind = "select_v2"
    typed = (1, 2)

    def shape(self, *inputs: Shape) -> Shape:
        return broadcast(*inputs)

    def reference(self, *inputs: Array) -> Array:
        condition, a, b = inputs
        return jnp.where(condition, a, b)

    def check(self, site: Site) -> None:
        require(site.operands[0].dtype == "bool", f"its condition is {site.operands[0].dtype}")


@dataclasses.dataclass(frozen=True)
class Select(SelectV2):
    """Nothing broadcasts, but the condition may be one value, or one for each entry of the first axis."""

    kind = "select"

    def shape(self, *inputs: Shape) -> Shape:
        condition, a, b = inputs
        single = all(math.prod(shape) == 1 for shape in inputs)
        require(single or (a == b and condition in ((), a[:1], a)), f"its operands {inputs} do not match")
        return a

    def reference(self, *inputs: Array) -> Array:
        condition, a, b = inputs
        shape = condition.shape + (1,) * (a.ndim - condition.ndim) if condition.size > 1 else ()
        return jnp.where(condition.reshape(shape), a, b.reshape(a.shape))


@dataclasses.dataclass(frozen=True)
class OneHot(Op):
    """The inputs are the indices, the value at each index, and the value elsewhere."""

    kind = "one_hot"
    typed = (1, 2)
    shares_quant = selects = True
    depth: int
    axis: int

    def shape(self, *inputs: Shape) -> Shape:
        indices, on, off = inputs
        require(0 <= self.axis <= len(indices), f"its axis {self.axis} does not fit shape {indices}")
        require(math.prod(on) == math.prod(off) == 1, "its on and off values must be single numbers")
        return (*indices[: self.axis], self.depth, *indices[self.axis :])

    def traits(self, site: Site) -> Mapping[str, bool]:
        return {"int64 indices": site.operands[0].dtype == "int64"}

    def reference(self, *inputs: Array) -> Array:
        indices, on, off = inputs
        hot = jax.nn.one_hot(indices, self.depth, dtype=bool, axis=self.axis)
        return jnp.where(hot, on.reshape(()), off.reshape(()))

    def check(self, site: Site) -> None:
        require(site.operands[0].dtype in ("int32", "int64"), f"its indices are {site.operands[0].dtype}")
