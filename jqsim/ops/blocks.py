"""Operators that move blocks of an NHWC image's pixels into its channels or its batch, and back."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jqsim.errors import require
from jqsim.ir.tensor import Shape, Tensor
from jqsim.ops.movement import Movement
from jqsim.ops.windows import Pair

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


@dataclasses.dataclass(frozen=True)
class BatchBlocks(Movement):
    """The batch holds one image for each place in a block. A converter writes a dilated convolution with these.

    Attributes:
        block: The block's length along each axis between the batch and the channels.
        margins: What is padded before the blocks are taken apart, or cropped after they are put together.
    """

    block: tuple[int, ...]
    margins: tuple[Pair, ...]

    def _require_fit(self, x: Shape) -> None:
        fits = len(x) in (3, 4) and len(x) - 2 == len(self.block) == len(self.margins)
        positive = fits and min(self.block) > 0 and min(map(min, self.margins)) >= 0
        require(positive, f"its block {self.block} and margins {self.margins} do not fit shape {x}")


@dataclasses.dataclass(frozen=True)
class SpaceToBatch(BatchBlocks):
    """With `misdeclared`, the file declares too small a batch for the output."""

    kind = "space_to_batch"
    misdeclared: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        self._require_fit(x)
        parts = [divmod(n + sum(pair), size) for n, pair, size in zip(x[1:-1], self.margins, self.block, strict=True)]
        require(not any(rest for _, rest in parts), f"its block {self.block} does not divide its padded input")
        return (x[0] * math.prod(self.block), *(count for count, _ in parts), x[-1])

    def reference(self, *inputs: Array) -> Array:
        return self.filled(inputs[0], jnp.float32(0))

    def filled(self, x: Array, fill: Array) -> Array:
        shape, count = self.shape(x.shape), len(self.block)
        padded = lax.pad(x, fill.astype(x.dtype), [(*pair, 0) for pair in ((0, 0), *self.margins, (0, 0))])
        pairs = (n for pair in zip(shape[1:-1], self.block, strict=True) for n in pair)
        blocks = padded.reshape(len(x), *pairs, shape[-1])
        return jnp.moveaxis(blocks, range(2, 2 * count + 1, 2), range(count)).reshape(shape)

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        return {"padded": any(map(any, self.margins))}


class BatchToSpace(BatchBlocks):
    kind = "batch_to_space"

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        self._require_fit(x)
        require(x[0] % math.prod(self.block) == 0, f"its block {self.block} does not divide the batch of shape {x}")
        sizes = (n * size - sum(pair) for n, pair, size in zip(x[1:-1], self.margins, self.block, strict=True))
        return (x[0] // math.prod(self.block), *sizes, x[-1])

    def reference(self, *inputs: Array) -> Array:
        (x,), count = inputs, len(self.block)
        blocks = jnp.moveaxis(x.reshape(*self.block, -1, *x.shape[1:]), range(count), range(2, 2 * count + 1, 2))
        whole = blocks.reshape(-1, *(n * size for n, size in zip(x.shape[1:-1], self.block, strict=True)), x.shape[-1])
        starts = [0, *(before for before, _ in self.margins), 0]
        return lax.slice(whole, starts, [start + n for start, n in zip(starts, self.shape(x.shape), strict=True)])
