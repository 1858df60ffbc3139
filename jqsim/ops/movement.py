"""Operators that move codes and compute nothing."""

import dataclasses
import math
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jqsim.ops.base import Call, Op, Result, Shape, require
from jqsim.ops.kernels import Pair


@dataclasses.dataclass(frozen=True)
class Movement(Op):
    shares_quant = selects = True


@dataclasses.dataclass(frozen=True)
class Reshape(Movement):
    """`detach` stands for the source model's `stop_gradient`; the file does not record it."""

    kind = "reshape"
    to: Shape
    detach: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        require(math.prod(x) == math.prod(self.to), f"it cannot turn shape {x} into {self.to}")
        return self.to

    def real(self, *inputs: Array) -> Array:
        y = inputs[0].reshape(self.to)
        return lax.stop_gradient(y) if self.detach else y


@dataclasses.dataclass(frozen=True)
class Transpose(Movement):
    kind = "transpose"
    max_rank: ClassVar[int] = 5
    order: tuple[int, ...]

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        require(sorted(self.order) == list(range(len(x))), f"its order {self.order} does not fit shape {x}")
        return tuple(x[axis] for axis in self.order)

    def real(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.order)


@dataclasses.dataclass(frozen=True)
class Slice(Movement):
    """The indices kept along each axis. Steps may be negative. The `dropped` axes keep one and vanish."""

    kind = "slice"
    max_rank: ClassVar[int] = 4
    ranges: tuple[range, ...]
    dropped: tuple[int, ...] = ()

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        inside = all(r and 0 <= r[0] < n and 0 <= r[-1] < n for r, n in zip(self.ranges, x, strict=False))
        require(inside and len(x) == len(self.ranges), f"its slice is empty or does not fit shape {x}")
        return tuple(len(r) for axis, r in enumerate(self.ranges) if axis not in self.dropped)

    def real(self, *inputs: Array) -> Array:
        rising = [r if r.step > 0 else r[::-1] for r in self.ranges]
        y = lax.slice(inputs[0], [r[0] for r in rising], [r[-1] + 1 for r in rising], [r.step for r in rising])
        return jnp.flip(y, [axis for axis, r in enumerate(self.ranges) if r.step < 0]).squeeze(self.dropped)


@dataclasses.dataclass(frozen=True)
class Pad(Movement):
    """Pads with real zero, which is the zero point, or with a second input of one element."""

    kind = "pad"
    max_rank: ClassVar[int] = 5
    widths: tuple[Pair, ...]

    def shape(self, *inputs: Shape) -> Shape:
        x, *fill = inputs
        fits = len(x) == len(self.widths) and all(min(pair) >= 0 for pair in self.widths)
        require(fits, f"its padding {self.widths} does not fit shape {x}")
        require(all(math.prod(shape) == 1 for shape in fill), "its fill value must be one number")
        return tuple(n + sum(pair) for n, pair in zip(x, self.widths, strict=True))

    def real(self, *inputs: Array) -> Array:
        x, fill = (*inputs, jnp.float32(0))[:2]
        return lax.pad(x, fill.reshape(()).astype(x.dtype), [(*pair, 0) for pair in self.widths])

    def exact(self, call: Call) -> Result:
        return Result(self.real(*call.codes, call.output.zero_point))


@dataclasses.dataclass(frozen=True)
class Concatenate(Movement):
    kind = "concatenate"
    max_rank: ClassVar[int] = 6
    max_inputs: ClassVar[int] = 10
    axis: int

    def shape(self, *inputs: Shape) -> Shape:
        others = {(len(x), x[: self.axis], x[self.axis + 1 :]) for x in inputs}
        require(len(others) == 1 and 0 <= self.axis < len(inputs[0]), f"it cannot join shapes {inputs}")
        _, before, after = others.pop()
        return (*before, sum(x[self.axis] for x in inputs), *after)

    def real(self, *inputs: Array) -> Array:
        return jnp.concatenate(inputs, self.axis)
