"""Operators that pick elements by indices or by a condition."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqsim.errors import require
from jqsim.ir.op import Op, Role, Site
from jqsim.ir.tensor import Shape, Tensor
from jqsim.ops.binary import broadcast
from jqsim.ops.movement import Movement


@dataclasses.dataclass(frozen=True)
class Indexed(Movement):
    """An operator with one operand of integer indices."""

    def _indices(self, operands: Sequence[Tensor]) -> Tensor:
        return operands[self.roles.index(Role.INDEX)]

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        return {"int64 indices": self._indices(operands).dtype == "int64"}

    def check(self, site: Site) -> None:
        dtype = self._indices(site.operands).dtype
        require(dtype in ("int32", "int64"), f"its indices are {dtype}")


@dataclasses.dataclass(frozen=True)
class Gather(Indexed):
    """Takes slices along `axis`. The data and the indices share their first `batch_dims` axes."""

    kind = "gather"
    roles = (Role.DATA, Role.INDEX)
    failure = "an index is out of range"
    axis: int = 0
    batch_dims: int = 0

    def shape(self, *inputs: Shape) -> Shape:
        (x, indices), batch = inputs, self.batch_dims
        fits = 0 <= batch <= self.axis < len(x) and x[:batch] == indices[:batch]
        require(fits, f"its indices {indices} and axis {self.axis} do not fit shape {x}")
        return x[: self.axis] + indices[batch:] + x[self.axis + 1 :]

    def reference(self, *inputs: Array) -> Array:
        def take(x: Array, indices: Array) -> Array:
            return jnp.take(x, indices, self.axis - self.batch_dims, mode="clip")

        for _ in range(self.batch_dims):
            take = jax.vmap(take)
        return take(*inputs)

    def fails(self, *inputs: Array) -> Array:
        x, indices = inputs
        return ((indices < 0) | (indices >= x.shape[self.axis])).any()


@dataclasses.dataclass(frozen=True)
class GatherNd(Indexed):
    """The last axis of the indices holds coordinates on the first axes of the data."""

    kind = "gather_nd"
    roles = (Role.DATA, Role.INDEX)
    failure = "an index is out of range"

    def shape(self, *inputs: Shape) -> Shape:
        x, indices = inputs
        require(indices and indices[-1] <= len(x), f"its indices {indices} do not fit shape {x}")
        return indices[:-1] + x[indices[-1] :]

    def reference(self, *inputs: Array) -> Array:
        x, indices = inputs
        return x.at[jnp.unstack(indices, axis=-1)].get(mode="clip")

    def fails(self, *inputs: Array) -> Array:
        x, indices = inputs
        return ((indices < 0) | (indices >= jnp.array(x.shape[: indices.shape[-1]], jnp.int32))).any()


class EmbeddingLookup(Indexed):
    """Takes rows of a table. The operands are a list of indices and that table."""

    kind = "embedding_lookup"
    roles = (Role.INDEX, Role.DATA)
    failure = "an index is out of range"

    def shape(self, *inputs: Shape) -> Shape:
        indices, table = inputs
        require(len(indices) == 1 and len(table) > 1, f"it takes a list of indices and a table, not shapes {inputs}")
        return indices + table[1:]

    def reference(self, *inputs: Array) -> Array:
        return Gather().reference(*inputs[::-1])

    def fails(self, *inputs: Array) -> Array:
        return Gather().fails(*inputs[::-1])

    def check(self, site: Site) -> None:
        require(site.operands[0].dtype == "int32", f"its indices are {site.operands[0].dtype}")


class DequantizingLookup(Op):
    """An EMBEDDING_LOOKUP that gives floats from a table of codes."""

    kind = "embedding_lookup"
    stored_as = "dequantizing_lookup"
    roles = EmbeddingLookup.roles
    failure = EmbeddingLookup.failure

    def shape(self, *inputs: Shape) -> Shape:
        return EmbeddingLookup().shape(*inputs)

    def reference(self, *inputs: Array) -> Array:
        return EmbeddingLookup().reference(*inputs)

    def check(self, site: Site) -> None:
        EmbeddingLookup().check(site)
        require(site.inputs[1].zero_point == 0, "its table must have zero point 0")


class DynamicUpdateSlice(Indexed):
    """The operands are the data, a block to write over part of it, and where that starts. It is moved to fit."""

    kind = "dynamic_update_slice"
    roles = (Role.DATA, Role.DATA, Role.INDEX)

    def shape(self, *inputs: Shape) -> Shape:
        x, block, start = inputs
        fits = start == (len(x),) == (len(block),) and all(m <= n for m, n in zip(block, x, strict=True))
        require(fits, f"its block {block} and start {start} do not fit shape {x}")
        return x

    def reference(self, *inputs: Array) -> Array:
        x, block, start = inputs
        return lax.dynamic_update_slice(x, block, jnp.unstack(jnp.maximum(start, 0)))


@dataclasses.dataclass(frozen=True)
class TopK(Movement):
    """The `count` largest elements along the last axis, and their positions. Of equal ones, the first comes first."""

    kind = "top_k"
    count: int

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        (x,) = inputs
        require(x and 0 < self.count <= x[-1], f"it cannot take {self.count} elements from shape {x}")
        return ((*x[:-1], self.count),) * 2

    def references(self, *inputs: Array) -> tuple[Array, ...]:
        return tuple(lax.top_k(inputs[0], self.count))


@dataclasses.dataclass(frozen=True)
class OneHot(Indexed):
    """The operands are the indices, the value to put at each index, and the value to put elsewhere."""

    kind = "one_hot"
    roles = (Role.INDEX, Role.DATA)
    depth: int
    axis: int

    def shape(self, *inputs: Shape) -> Shape:
        indices, on, off = inputs
        require(0 <= self.axis <= len(indices), f"its axis {self.axis} does not fit shape {indices}")
        require(math.prod(on) == math.prod(off) == 1, "its on and off values must be single numbers")
        return (*indices[: self.axis], self.depth, *indices[self.axis :])

    def reference(self, *inputs: Array) -> Array:
        indices, on, off = inputs
        hot = jax.nn.one_hot(indices, self.depth, dtype=bool, axis=self.axis)
        return jnp.where(hot, on.reshape(()), off.reshape(()))


@dataclasses.dataclass(frozen=True)
class Choice(Movement):
    """The operands are a condition, the values to take where it holds, and the values to take elsewhere."""

    roles = (Role.INDEX, Role.DATA)

    def check(self, site: Site) -> None:
        require(site.operands[0].dtype == "bool", f"its condition is {site.operands[0].dtype}")


@dataclasses.dataclass(frozen=True)
class SelectV2(Choice):
    """All three operands broadcast."""

    kind = "select_v2"

    def shape(self, *inputs: Shape) -> Shape:
        return broadcast(*inputs)

    def reference(self, *inputs: Array) -> Array:
        condition, a, b = inputs
        return jnp.where(condition, a, b)


@dataclasses.dataclass(frozen=True)
class Select(Choice):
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
