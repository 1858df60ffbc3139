"""Resizing an NHWC image. The coordinates follow from the shapes alone, so NumPy works them out."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import require
from jqsim.ir.op import Op
from jqsim.ir.tensor import Shape
from jqsim.numerics.casts import round_float
from jqsim.ops.windows import Pair

HALF = np.float32(0.5)
# These are the ways to place the samples, as options of a resize. The first is JAX's.
SAMPLINGS: tuple[dict[str, Any], ...] = ({"half_pixel": True}, {"align_corners": True}, {})


def is_exportable(before: int, after: int) -> bool:
    """Return whether an axis with these lengths is inside the limits of TOSA's RESIZE, which are the strictest."""
    return max(before, after) < 16384 and before < 16 * after and after <= 256 * before


class Taps(NamedTuple):
    """For each output position on one axis: the two input positions, and the weight of the second."""

    first: np.ndarray
    second: np.ndarray
    weight: np.ndarray


@dataclasses.dataclass(frozen=True)
class Resize(Op):
    shares_quant = True
    size: Pair
    align_corners: bool = False
    half_pixel: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        require(len(x) == 4, f"it needs an NHWC input, not shape {x}")
        return (x[0], *self.size, x[3])

    def spans(self, before: int, after: int) -> Pair:
        """Return the two lengths whose ratio is the sampling step, for an axis resized from `before` to `after`."""
        return (before - 1, after - 1) if self.align_corners and after > 1 else (before, after)

    def grid(self, before: int, after: int) -> tuple[np.ndarray, np.float32]:
        """Return the output's positions, and how far the input coordinate advances from one to the next."""
        source, target = self.spans(before, after)
        return np.arange(after, dtype=np.float32), np.float32(source) / np.float32(target)


@dataclasses.dataclass(frozen=True)
class ResizeNearest(Resize):
    kind = "resize_nearest_neighbor"
    selects = True

    def sources(self, before: int, after: int) -> np.ndarray:
        """Return, for each output position on one axis, the input position that it copies."""
        positions, step = self.grid(before, after)
        places = (positions + HALF if self.half_pixel else positions) * step
        nearest = round_float(places, "half_away") if self.align_corners else np.floor(places)
        return nearest.astype(np.int32).clip(0, before - 1)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        for axis, after in zip((1, 2), self.size, strict=True):
            sources, copies = self.sources(x.shape[axis], after), after // x.shape[axis]
            if np.array_equal(sources, np.arange(x.shape[axis]).repeat(copies)):
                x = jnp.repeat(x, copies, axis)  # Its gradient is a sum, which is faster than a gather's scatter.
            else:
                x = jnp.take(x, sources, axis, mode="clip")
        return x


@dataclasses.dataclass(frozen=True)
class ResizeBilinear(Resize):
    kind = "resize_bilinear"

    def shape(self, *inputs: Shape) -> Shape:
        require(not (self.align_corners and self.half_pixel), "it cannot both align corners and use half pixels")
        return super().shape(*inputs)

    def taps(self, before: int, after: int) -> Taps:
        positions, step = self.grid(before, after)
        places = (positions + HALF) * step - HALF if self.half_pixel else positions * step
        first = np.floor(places).clip(min=0)
        return Taps(first.astype(np.int32), np.ceil(places).astype(np.int32), places - first)

    def matrix(self, before: int, after: int) -> np.ndarray:
        """Return the weight of each input position in each output position, as [after, before]."""
        first, second, weight = self.taps(before, after)
        matrix, rows = np.zeros((after, before), np.float32), np.arange(after)
        matrix[rows, first.clip(max=before - 1)] += 1 - weight
        matrix[rows, second.clip(0, before - 1)] += weight
        return matrix

    def corners(self, x: Array, taps: Callable[[int, int], Taps]) -> tuple[list[list[Array]], Any, Any]:
        """Return the four neighbours of each output as [row][column], then the weights of the second row and column."""
        rows, columns = map(taps, x.shape[1:3], self.size)
        lines = [jnp.take(x, row, 1, mode="clip") for row in rows[:2]]
        corners = [[jnp.take(line, column, 2, mode="clip") for column in columns[:2]] for line in lines]
        return corners, rows.weight[:, None, None], columns.weight[:, None]

    def reference(self, *inputs: Array) -> Array:
        corners, down, right = self.corners(inputs[0], self.taps)
        top, bottom = (a + (b - a) * right for a, b in corners)
        return top + (bottom - top) * down
