"""Operators that move elements and compute nothing.

Some compute the same as others, as `Squeeze` and `Reshape` do. They are kept apart because a runtime may have them
for different types.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.errors import require
from jqsim.ir.graph import Graph, Node
from jqsim.ir.op import Op, Site
from jqsim.ir.tensor import Quant, Shape, Tensor, same_quant
from jqsim.ops import windows
from jqsim.ops.binary import broadcast
from jqsim.ops.windows import Pair


@dataclasses.dataclass(frozen=True)
class Movement(Op):
    shares_quant = selects = True


@dataclasses.dataclass(frozen=True)
class Reshaping(Movement):
    """Gives its operand the shape `to`. `detach` stands for a `stop_gradient`, which a `.tflite` does not record."""

    to: Shape
    detach: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        require(math.prod(x) == math.prod(self.to), f"it cannot turn shape {x} into {self.to}")
        return self.to

    def reference(self, *inputs: Array) -> Array:
        y = inputs[0].reshape(self.to)
        return lax.stop_gradient(y) if self.detach else y


class Reshape(Reshaping):
    kind = "reshape"


class Squeeze(Reshaping):
    kind = "squeeze"


class ExpandDims(Reshaping):
    kind = "expand_dims"


class ReadVariable(Reshaping):
    """Copies the present value of a resource variable, which is one of the graph's states."""

    kind = "read_variable"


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
class Fill(Movement):
    """Repeats one number. With `computed_shape`, the file works out the shape while it runs."""

    kind = "fill"
    to: Shape
    computed_shape: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        require(inputs == ((),), "its value must be one number")
        return self.to

    def reference(self, *inputs: Array) -> Array:
        return jnp.broadcast_to(inputs[0], self.to)

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        return {"computed shape": self.computed_shape}


@dataclasses.dataclass(frozen=True)
class Tile(Movement):
    kind = "tile"
    repeats: tuple[int, ...]

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        require(len(x) == len(self.repeats), f"its repeats {self.repeats} do not fit shape {x}")
        return tuple(n * count for n, count in zip(x, self.repeats, strict=True))

    def reference(self, *inputs: Array) -> Array:
        return jnp.tile(inputs[0], self.repeats)


@dataclasses.dataclass(frozen=True)
class Reverse(Movement):
    """The runtimes reverse only axes that lie next to each other."""

    kind = "reverse"
    axes: tuple[int, ...]

    def shape(self, *inputs: Shape) -> Shape:
        (x,), axes = inputs, self.axes
        adjacent = axes and axes == tuple(range(len(x)))[axes[0] : axes[-1] + 1]
        require(adjacent, f"its axes {axes} must be neighbouring axes of shape {x}")
        return x

    def reference(self, *inputs: Array) -> Array:
        return jnp.flip(inputs[0], self.axes)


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

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        return {"over 5 axes": len(self.order) > self.max_rank}


@dataclasses.dataclass(frozen=True)
class Slicing(Movement):
    """Keeps the indices in `ranges` along each axis.

    Steps may be negative. Each axis in `dropped` keeps one index, and is removed from the shape.
    """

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


class Slice(Slicing):
    kind = "slice"


class Crop(Slicing):
    """A slice whose steps are all 1."""

    kind = "crop"


@dataclasses.dataclass(frozen=True)
class Splitting(Movement):
    """Cuts its operand along `axis`, and has one output for each piece."""

    axis: int

    def pieces(self, shape: Shape) -> list[Slice]:
        """Return the slice that gives each output, for an operand of this shape."""
        raise NotImplementedError

    def _cut(self, shape: Shape, sizes: Sequence[int], dropped: tuple[int, ...] = ()) -> list[Slice]:
        require(sum(sizes) == shape[self.axis], f"its pieces do not make up shape {shape}")
        before, after = [*map(range, shape[: self.axis])], [*map(range, shape[self.axis + 1 :])]
        ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
        return [Slice((*before, range(*pair), *after), dropped) for pair in ends]

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        (x,) = inputs
        require(0 <= self.axis < len(x), f"its axis {self.axis} does not fit shape {x}")
        return tuple(piece.shape(x) for piece in self.pieces(x))

    def references(self, *inputs: Array) -> tuple[Array, ...]:
        (x,) = inputs
        return tuple(piece.reference(x) for piece in self.pieces(x.shape))

    def check(self, site: Site) -> None:
        require(site.result.dtype == site.operands[0].dtype, "its pieces must have the type of its input")


@dataclasses.dataclass(frozen=True)
class SplittingBySizes(Splitting):
    sizes: tuple[int, ...]

    def pieces(self, shape: Shape) -> list[Slice]:
        return self._cut(shape, self.sizes)


class Split(SplittingBySizes):
    """A split into equal pieces."""

    kind = "split"


class SplitV(SplittingBySizes):
    """A split into pieces of any sizes."""

    kind = "split_v"


class Unpack(Splitting):
    """A split into pieces of length 1, from which the split axis is removed."""

    kind = "unpack"

    def pieces(self, shape: Shape) -> list[Slice]:
        require(shape[self.axis] <= 2**16, "it would have more than 65,536 outputs")
        return self._cut(shape, [1] * shape[self.axis], (self.axis,))


def layer_site(graph: Graph, node: Node, quants: Mapping[int, Quant], result: int) -> Site:
    """Return the site of one result, for code that handles results separately.

    A piece of a split appears as a `Slice`.
    """
    site = graph.site(node, quants, result)
    if not isinstance(node.op, Splitting):
        return site
    return dataclasses.replace(site, op=node.op.pieces(site.operands[0].shape)[node.outputs.index(result)])


@dataclasses.dataclass(frozen=True)
class Pad(Movement):
    """Pads with real zero, or with a second operand of one element."""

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
        x, *fill = inputs
        zero_padded = self.filled(x, jnp.float32(0))
        if not fill:
            return zero_padded
        # JAX 0.10 cannot differentiate `lax.pad` by its fill value alone, so a mask puts that value in.
        inside = np.pad(np.ones(x.shape, bool), self.widths)
        return jnp.where(inside, zero_padded, fill[0].reshape(()).astype(x.dtype))

    def filled(self, x: Array, fill: Array) -> Array:
        fill = fill.reshape(()).astype(x.dtype)
        if x.ndim == 4 and x.dtype.itemsize == 1 and self.widths[0] == self.widths[3] == (0, 0):
            return windows.padded(x, windows.Window((1, 1), (1, 1), (self.widths[1], self.widths[2])), fill)
        return lax.pad(x, fill, [(*pair, 0) for pair in self.widths])

    def check(self, site: Site) -> None:
        require(same_quant(*site.inputs[1:], site.output), "its fill value must have the output's scale and zero point")


@dataclasses.dataclass(frozen=True)
class MirrorPad(Movement):
    """Pads with the operand's mirror image. If `symmetric` is set, that image includes the element at the edge."""

    kind = "mirror_pad"
    max_rank: ClassVar[int] = 5
    widths: tuple[Pair, ...]
    symmetric: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        sides = ((width, n) for pair, n in zip(self.widths, x, strict=False) for width in pair)
        fits = len(x) == len(self.widths) and all(0 <= width < n + self.symmetric for width, n in sides)
        require(fits, f"its padding {self.widths} does not fit shape {x}")
        return tuple(n + sum(pair) for n, pair in zip(x, self.widths, strict=True))

    @property
    def mode(self) -> Literal["reflect", "symmetric"]:
        """NumPy's name for this padding."""
        return "symmetric" if self.symmetric else "reflect"

    def reference(self, *inputs: Array) -> Array:
        return jnp.pad(inputs[0], self.widths, self.mode)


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

    def reference(self, *inputs: Array) -> Array:
        return jnp.concatenate(inputs, self.axis)

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        return {"over 10 inputs": len(operands) > self.max_inputs}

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
