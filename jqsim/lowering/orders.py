"""The order in which a chain of reshapes and transposes leaves the elements, worked out from the shapes alone.

An order is a list of nested loops over the flattened operand, with the outermost first. It has no loop of length 1, and
no two neighbours that could be one loop. So it has as many loops as the transposition of least rank has axes.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jqsim.ir.rewriter import Layer
from jqsim.ir.tensor import Shape
from jqsim.ops.builder import Builder
from jqsim.ops.movement import Reshape, Transpose

_LONGEST_CHAIN = 16  # Looking no further back keeps the time linear in the number of layers.


class Loop(NamedTuple):
    """It takes `size` elements that lie `stride` apart in the operand."""

    size: int
    stride: int


def chain_to(layer: Layer) -> list[Layer]:
    """The reshapes and transposes that end in this layer, in running order. One that stops gradients is not of them."""
    chain: list[Layer] = []
    while len(chain) < _LONGEST_CHAIN and layer.dtype == "float32" and _rearranges(layer):
        chain.append(layer)
        layer = layer.inputs[0]
    return chain[::-1]


def _rearranges(layer: Layer) -> bool:
    return isinstance(layer.op, Transpose) or (isinstance(layer.op, Reshape) and not layer.op.detach)


def order_after(chain: Sequence[Layer], shape: Shape) -> list[Loop] | None:
    """The order that the chain gives an operand of this shape, or None if no single transposition gives it."""
    order = merged([Loop(math.prod(shape), 1)])
    for layer in chain:
        if isinstance(layer.op, Transpose):
            axes = by_axis(order, layer.inputs[0].shape)
            if axes is None:
                return None
            order = merged(loop for axis in layer.op.order for loop in axes[axis])
    return order


def merged(loops: Iterable[Loop]) -> list[Loop]:
    """The same order with as few loops as possible."""
    order: list[Loop] = []
    for loop in loops:
        if order and order[-1].stride == loop.size * loop.stride:
            order[-1] = Loop(order[-1].size * loop.size, loop.stride)
        elif loop.size > 1:
            order.append(loop)
    return order


def by_axis(order: Sequence[Loop], shape: Shape) -> list[list[Loop]] | None:
    """The loops that make up each axis of a result of this shape, or None if an axis ends partway through a turn."""
    waiting, axes = list(order)[::-1], []
    for size in shape:
        loops = []
        while size > 1:
            loop = waiting.pop()
            taken = min(size, loop.size)
            if size % taken or loop.size % taken:
                return None
            left = loop.size // taken
            if left > 1:
                waiting.append(Loop(left, loop.stride))
            loops.append(Loop(taken, loop.stride * left))
            size //= taken
        axes.append(loops)
    return axes


@dataclasses.dataclass(frozen=True)
class Transposition:
    """View the operand as `view`, and put that view's axes in `axes` order."""

    view: Shape
    axes: tuple[int, ...]

    @classmethod
    def of(cls, loops: Sequence[Loop]) -> "Transposition":
        """The one with an axis for each loop."""
        outermost_first = sorted(range(len(loops)), key=lambda i: (-loops[i].stride, loops[i].size))
        axes = tuple(map(outermost_first.index, range(len(loops))))
        return cls(tuple(loops[i].size for i in outermost_first), axes)

    def build(self, build: Builder, x: Layer, shape: Shape) -> Layer:
        """Its layers, with a result of the given shape."""
        if len(self.axes) > 1:
            x = build.transpose(build.reshape(x, self.view), self.axes)
        return build.reshape(x, shape)
