"""Operators that move codes and compute nothing."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics.casts import round_float
from jqsim.numerics.fusion import rounded
from jqsim.numerics.softfloat import quotient32
from jqsim.ops.base import Call, Op, Result, Shape, Site, require, same_quant
from jqsim.ops.binary import broadcast
from jqsim.ops.windows import Pair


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

    def reference(self, *inputs: Array) -> Array:
        y = inputs[0].reshape(self.to)
        return lax.stop_gradient(y) if self.detach else y


@dataclasses.dataclass(frozen=True)
class BroadcastTo(Movement):
    kind = "broadcast_to"
    to: Shape

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        require(broadcast(x, self.to) == self.to, f"it cannot broadcast shape {x} to {self.to}")
        return self.to

    def reference(self, *inputs: Array) -> Array:
        return jnp.broadcast_to(inputs[0], self.to)


@dataclasses.dataclass(frozen=True)
class Transpose(Movement):
    kind = "transpose"
    max_rank: ClassVar[int] = 5
    order: tuple[int, ...]

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        require(sorted(self.order) == list(range(len(x))), f"its order {self.order} does not fit shape {x}")
        return tuple(x[axis] for axis in self.order)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.order)

    def traits(self, site: Site) -> Mapping[str, bool]:
        return {"over 5 axes": len(self.order) > self.max_rank}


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

    def reference(self, *inputs: Array) -> Array:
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

    def reference(self, *inputs: Array) -> Array:
        x, fill = (*inputs, jnp.float32(0))[:2]
        fill, config = fill.reshape(()).astype(x.dtype), [(*pair, 0) for pair in self.widths]
        if len(inputs) == 1 or x.dtype != jnp.float32:
            return lax.pad(x, fill, config)
        # JAX 0.10 cannot differentiate `lax.pad` by its fill value alone, so a mask puts that value in.
        inside = np.pad(np.ones(x.shape, bool), self.widths)
        return jnp.where(inside, lax.pad(x, jnp.float32(0), config), fill)

    def exact(self, call: Call) -> Result:
        return Result(self.reference(*call.codes, call.output.zero_point))

    def check(self, site: Site) -> None:
        require(same_quant(*site.inputs[1:], site.output), "its fill value must have the output's scale and zero point")


@dataclasses.dataclass(frozen=True)
class Concatenate(Movement):
    """The `rescaling` kernel, for uint8, takes each input to the output's scale in float32."""

    kind = "concatenate"
    max_rank: ClassVar[int] = 6
    max_inputs: ClassVar[int] = 10
    axis: int

    def shape(self, *inputs: Shape) -> Shape:
        others = {(len(x), x[: self.axis], x[self.axis + 1 :]) for x in inputs}
        require(len(others) == 1 and 0 <= self.axis < len(inputs[0]), f"it cannot join shapes {inputs}")
        _, before, after = others.pop()
        return (*before, sum(x[self.axis] for x in inputs), *after)

    def reference(self, *inputs: Array) -> Array:
        return jnp.concatenate(inputs, self.axis)

    def traits(self, site: Site) -> Mapping[str, bool]:
        return {"over 10 inputs": len(site.operands) > self.max_inputs}

    def exact(self, call: Call) -> Result:
        if call.rule.kernel != "rescaling":
            return super().exact(call)
        inverse, parts = quotient32(jnp.float32(1), call.output.scale), []
        for x, quant in zip(call.codes, call.inputs, strict=True):
            ratio = rounded(quant.scale * inverse)
            steps = rounded(x.astype(jnp.float32) * ratio) - rounded(quant.zero_point.astype(jnp.float32) * ratio)
            codes = round_float(steps, "half_away").clip(-256, 256).astype(jnp.int32) + call.output.zero_point
            parts.append(codes.clip(0, 255).astype(jnp.uint8))
        return Result(self.reference(*parts))

    def check(self, site: Site) -> None:
        if site.result.dtype == "int8":
            require(same_quant(*site.inputs, site.output), "its inputs and output must have one scale and zero point")


@dataclasses.dataclass(frozen=True)
class Pack(Movement):
    kind = "pack"
    axis: int

    def shape(self, *inputs: Shape) -> Shape:
        require(len(set(inputs)) == 1 and 0 <= self.axis <= len(inputs[0]), f"it cannot stack shapes {inputs}")
        return (*inputs[0][: self.axis], len(inputs), *inputs[0][self.axis :])

    def reference(self, *inputs: Array) -> Array:
        return jnp.stack(inputs, self.axis)


# These compute the same as their bases. They are kinds of their own because runtimes have them for other types.
class Squeeze(Reshape):
    kind = "squeeze"


class ExpandDims(Reshape):
    kind = "expand_dims"


class ReadVariable(Reshape):
    kind = "read_variable"


class Crop(Slice):
    kind = "crop"


class Split(Slice):
    kind = "split"


class SplitV(Slice):
    kind = "split_v"


class Unpack(Slice):
    kind = "unpack"
