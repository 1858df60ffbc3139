"""Resizing an NHWC image. The coordinates follow from the shapes alone, so they are worked out on the host."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.numerics.casts import round_float
from jqsim.numerics.fusion import rounded
from jqsim.ops.base import Call, Op, Result, Shape, require
from jqsim.ops.windows import Pair

_HALF = np.float32(0.5)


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
        return (before - 1, after - 1) if self.align_corners and after > 1 else (before, after)

    def _grid(self, before: int, after: int) -> tuple[np.ndarray, np.float32]:
        """The output's positions, and the input's step for each."""
        source, target = self.spans(before, after)
        return np.arange(after, dtype=np.float32), np.float32(source) / np.float32(target)


@dataclasses.dataclass(frozen=True)
class ResizeNearest(Resize):
    kind = "resize_nearest_neighbor"
    selects = True

    def sources(self, before: int, after: int) -> np.ndarray:
        """For each output position on one axis, the input position that it copies."""
        positions, step = self._grid(before, after)
        places = (positions + _HALF * self.half_pixel) * step
        nearest = round_float(places, "half_away") if self.align_corners else np.floor(places)
        return nearest.astype(np.int32).clip(0, before - 1)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        for axis, after in zip((1, 2), self.size, strict=True):
            x = jnp.take(x, self.sources(x.shape[axis], after), axis, mode="clip")
        return x


@dataclasses.dataclass(frozen=True)
class ResizeBilinear(Resize):
    """The kernels:

    standard     Coordinates and weights of 10 fractional bits; ties away from zero.
    ties_up      The same, with ties up.
    float        Four float32 products, summed in order; the result plus a half is truncated.
    eleven_bits  XNNPACK's: float32 coordinates, weights of 11 fractional bits, and ties up.
    """

    kind = "resize_bilinear"

    def shape(self, *inputs: Shape) -> Shape:
        require(not (self.align_corners and self.half_pixel), "it cannot both align corners and use half pixels")
        return super().shape(*inputs)

    def _float_taps(self, before: int, after: int) -> Taps:
        positions, step = self._grid(before, after)
        places = (positions + _HALF) * step - _HALF if self.half_pixel else positions * step
        first = np.floor(places).clip(min=0)
        return Taps(first.astype(np.int32), np.ceil(places).astype(np.int32), places - first)

    def fixed_grid(self, before: int, after: int) -> Pair:
        """Where along the input the first output lies, and the step to each next one, in 1024ths."""
        source, target = self.spans(before, after)
        step = (1024 * source + target // 2) // target
        return (step // 2 - 512) * self.half_pixel, step

    def _fixed_taps(self, before: int, after: int) -> Taps:
        start, step = self.fixed_grid(before, after)
        places = start + np.arange(after) * step
        first = (places >> 10).clip(min=0)
        return Taps(first, (places + 1023) >> 10, (places - 1024 * first).astype(np.int32))

    def _eleven_bit_taps(self, before: int, after: int) -> Taps:
        positions, step = self._grid(before, after)
        places = (positions * step + (_HALF * step - _HALF) * self.half_pixel).clip(0, before - 1)
        first = places.astype(np.int32)
        return Taps(first, first + 1, np.rint((places - np.floor(places)) * 2048).astype(np.int32))

    def _corners(self, x: Array, taps: Callable[[int, int], Taps]) -> tuple[list[list[Array]], Any, Any]:
        """The four neighbours of each output as [row][column], and the second row's and column's weights."""
        rows, columns = map(taps, x.shape[1:3], self.size)
        lines = [jnp.take(x, row, 1, mode="clip") for row in rows[:2]]
        corners = [[jnp.take(line, column, 2, mode="clip") for column in columns[:2]] for line in lines]
        return corners, rows.weight[:, None, None], columns.weight[:, None]

    def reference(self, *inputs: Array) -> Array:
        corners, down, right = self._corners(inputs[0], self._float_taps)
        top, bottom = (a + (b - a) * right for a, b in corners)
        return top + (bottom - top) * down

    def exact(self, call: Call) -> Result:
        (x,), kernel = call.codes, call.rule.kernel
        if kernel == "float":
            corners, down, right = self._corners(x.astype(jnp.float32), self._float_taps)
            a, b, c, d = (
                rounded(rounded(corners[i][j] * (down if i else 1 - down)) * (right if j else 1 - right))
                for j in (0, 1)
                for i in (0, 1)
            )
            return Result((a + b + c + d + _HALF).astype(jnp.int32))
        bits, taps = (11, self._eleven_bit_taps) if kernel == "eleven_bits" else (10, self._fixed_taps)
        corners, down, right = self._corners(x.astype(jnp.int32), taps)
        top, bottom = ((a << bits) + (b - a) * right for a, b in corners)
        # top * 2**bits + (bottom - top) * down needs 36 bits for int16, so its low bits are kept apart.
        low = ((bottom - top) & ((1 << bits) - 1)) * down
        high = top + ((bottom - top) >> bits) * down + (low >> bits)
        negative_tie = (kernel == "standard") & (high < 0) & (low & ((1 << bits) - 1) == 0)
        return Result((high - negative_tie + (1 << (bits - 1))) >> bits)
