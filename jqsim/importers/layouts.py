"""Keep images channels-last between ONNX's channels-first operators, so that the device transposes nothing there.

A transposition is only noted, in a `Permuted`. An operator that can work in any layout runs on the stored array, and
every other one asks for the `plain` value.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqsim.ir.tensor import Shape

Order = tuple[int, ...]
Operator = Callable[..., Any]  # It takes a node's inputs by position, and its attributes by name.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Permuted:
    """The value `array.transpose(order)`. So the file's axis `i` is the axis `order[i]` of the array."""

    array: Any
    order: Order = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape[axis] for axis in self.order)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.transpose(self.array, self.order)

    def reshape(self, shape: Sequence[int]) -> Any:
        """If the reshape only splits axes, or joins those that are stored side by side, it moves no element."""
        shape = tuple(jax.eval_shape(lambda x: plain(x).reshape(shape), self).shape)
        groups = _groups(self.shape, shape) if math.prod(shape) else []
        groups.sort(key=lambda group: self.order[group[0][0]])
        places = [self.order[axis] for before, _ in groups for axis in before]
        if not groups or places != sorted(places):
            y = plain(self).reshape(shape)
            return channels_last(y) if len(shape) == 4 else y
        axes = [axis for _, after in groups for axis in after]
        for axis in range(len(shape)):
            if axis not in axes:  # It has length 1, so it can be anywhere.
                axes.insert(axis, axis)
        return permuted(self.array.reshape([shape[axis] for axis in axes]), inverse(axes))


def _groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of axes that hold the same elements before and after a reshape. Axes of length 1 are left out."""
    ends = [{math.prod(shape[: axis + 1]) for axis in range(len(shape))} for shape in (before, after)]
    common = sorted((ends[0] & ends[1]) | {1})

    def between(shape: Shape, low: int, high: int) -> list[int]:
        return [axis for axis, size in enumerate(shape) if size > 1 and low < math.prod(shape[: axis + 1]) <= high]

    return [(between(before, *span), between(after, *span)) for span in itertools.pairwise(common)]


def inverse(order: Sequence[int]) -> Order:
    return tuple(np.argsort(order).tolist())


def permuted(array: Any, order: Sequence[int]) -> Any:
    return array if list(order) == sorted(order) else Permuted(array, tuple(order))


def stored(x: Any) -> tuple[Any, Order]:
    """The array as it is stored, and the place in it of each of the file's axes."""
    return (x.array, x.order) if isinstance(x, Permuted) else (x, tuple(range(len(x.shape))))


def stored_as(x: Any, order: Order) -> Any:
    """The array that holds `x` in this order. If `x` has fewer axes, it first gets leading ones of length 1."""
    if 0 < len(x.shape) < len(order) and list(order) != sorted(order):
        x = x.reshape((1,) * (len(order) - len(x.shape)) + x.shape)
    array, own = stored(x)
    moves = [own[axis] for axis in inverse(order)] if len(own) == len(order) else inverse(inverse(own))
    return array if list(moves) == sorted(moves) else array.transpose(moves)


def plain(x: Any) -> Any:
    """The value in the file's own layout."""
    return jnp.transpose(x.array, x.order) if isinstance(x, Permuted) else x


def image_order(rank: int) -> Order:
    """The order of a channels-first value that is stored channels-last."""
    return (0, rank - 1, *range(1, rank - 1))


def channels_last(x: Any) -> Any:
    order = image_order(len(x.shape))
    return permuted(stored_as(x, order), order)


def aligned(operands: Sequence[Any]) -> tuple[list[Any], Order]:
    """The operands' arrays in one order, which is that of the largest. A missing operand stays None."""
    present = [x for x in operands if x is not None]
    largest = max(present, key=lambda x: (len(x.shape), math.prod(x.shape), isinstance(x, Permuted)))
    _, order = stored(largest)
    return [x if x is None else stored_as(x, order) for x in operands], order


def in_any_layout(function: Operator) -> Operator:
    """For an elementwise operator."""

    @functools.wraps(function)
    def run(*operands: Any, **attributes: Any) -> Any:
        arrays, order = aligned(operands)
        return permuted(function(*arrays, **attributes), order)

    return run


def in_plain_layout(function: Operator) -> Operator:
    """For an operator that needs the file's own layout."""

    @functools.wraps(function)
    def run(*operands: Any, **attributes: Any) -> Any:
        return function(*map(plain, operands), **attributes)

    return run


def on_images(function: Operator) -> Operator:
    """For an operator that is written for a channels-last first operand and result."""

    @functools.wraps(function)
    def run(x: Any, *operands: Any, **attributes: Any) -> Any:
        order = image_order(len(x.shape))
        return permuted(function(stored_as(x, order), *map(plain, operands), **attributes), order)

    return run


def without_axes(array: Any, order: Order, dropped: Sequence[int]) -> Any:
    """The value of an array that was in this order, and has lost the stored axes `dropped`."""
    return permuted(array, inverse(inverse([place for place in order if place not in dropped])))
