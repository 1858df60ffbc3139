"""Operators that move square blocks of an NHWC image's pixels into its channels, and back."""

import dataclasses

from jax import Array

from jqsim.errors import require
from jqsim.ir.tensor import Shape
from jqsim.ops.movement import Movement

SWAP = (0, 2, 1, 3)  # Both operators apply this transposition to a view of their operand.


@dataclasses.dataclass(frozen=True)
class Blocks(Movement):
    """Blocks are `size` pixels high and wide. The channels hold a block pixel by pixel, in rows."""

    size: int

    def view(self, x: Shape) -> Shape:
        """Return the shape in which the operator only swaps the two middle axes."""
        raise NotImplementedError

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return x.reshape(self.view(x.shape)).transpose(SWAP).reshape(self.shape(x.shape))


class DepthToSpace(Blocks):
    kind = "depth_to_space"

    def shape(self, *inputs: Shape) -> Shape:
        (x,), size = inputs, self.size
        require(len(x) == 4 and size > 0 and x[3] % size**2 == 0, f"its block size {size} does not fit shape {x}")
        return (x[0], x[1] * size, x[2] * size, x[3] // size**2)

    def view(self, x: Shape) -> Shape:
        return (x[0] * x[1], x[2], self.size, x[3] // self.size)


class SpaceToDepth(Blocks):
    kind = "space_to_depth"

    def shape(self, *inputs: Shape) -> Shape:
        (x,), size = inputs, self.size
        fits = len(x) == 4 and size > 0 and x[1] % size == x[2] % size == 0
        require(fits, f"its block size {size} does not fit shape {x}")
        return (x[0], x[1] // size, x[2] // size, x[3] * size**2)

    def view(self, x: Shape) -> Shape:
        return (x[0] * x[1] // self.size, self.size, x[2] // self.size, self.size * x[3])
