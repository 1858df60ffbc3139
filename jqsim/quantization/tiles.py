"""All the weights of one integer type as one matrix, so that a few array operations quantize them all.

Each weight is viewed as [taps, channels], padded with zeros to a multiple of `WIDTH` channels, and cut into rows of
`WIDTH`. A row then holds neighbouring channels of one weight, and looks up their scales together. Flax and the integer
kernels both keep the channels last, so this needs no transposition in memory. A large weight is a matrix of
its own, because joining it to others and looking up its scales would cost more time than compiling for it does.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics.dtypes import IntType
from jqsim.numerics.packing import join, raise_at, split, take

WIDTH = 16
LARGE = 2**17  # A weight of this many elements is quantized apart.


class Member(NamedTuple):
    """One weight in the matrix."""

    shape: tuple[int, ...]
    axis: int | None  # The axis of its channels. Without one, its elements fill the rows in order.
    slots: np.ndarray  # Where its scales are in the vector of all scales: one slot, or one for each channel.

    @property
    def channels(self) -> int:
        return math.prod(self.shape) if self.axis is None else self.shape[self.axis]

    @property
    def padded_shape(self) -> tuple[int, int]:
        return math.prod(self.shape) // self.channels, self.channels + -self.channels % WIDTH

    @property
    def order(self) -> tuple[int, ...]:
        """Its axes, with that of the channels last."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: axis == self.axis))

    def to_matrix(self, weight: Any) -> Any:
        matrix, padding = weight.transpose(self.order).reshape(-1, self.channels), -self.channels % WIDTH
        if not padding:
            return matrix
        if isinstance(matrix, np.ndarray):
            return np.pad(matrix, [(0, 0), (0, padding)])
        return lax.pad(matrix, np.zeros((), matrix.dtype), [(0, 0, 0), (0, padding, 0)])

    def from_matrix(self, matrix: Any) -> Any:
        if self.channels % WIDTH:
            matrix = matrix[:, : self.channels]
        if self.axis is None:
            return matrix.reshape(self.shape)
        others = self.shape[: self.axis] + self.shape[self.axis + 1 :]
        order = [*range(self.axis), len(others), *range(self.axis, len(others))]
        return matrix.reshape(*others, self.channels).transpose(order)


@dataclasses.dataclass(frozen=True, eq=False)
class Tiles:
    """The layout of the matrix. A tile is a set of rows that have the same scales."""

    dtype: IntType
    members: Mapping[int, Member]  # By tensor.
    tile_of_row: np.ndarray  # [rows]
    slots: np.ndarray  # [tiles, WIDTH]

    @classmethod
    def of(cls, dtype: IntType, members: Mapping[int, Member]) -> "Tiles":
        tile_of_row, slots = [], list[np.ndarray]()
        for member in members.values():
            taps, columns = member.padded_shape
            # The padding takes the last channel's scale. Its zeros change neither a maximum nor a gradient.
            tiles = np.pad(member.slots, (0, -len(member.slots) % WIDTH), "edge").reshape(-1, WIDTH)
            tile_of_row.append(len(slots) + np.arange(taps * columns // WIDTH, dtype=np.int32) % len(tiles))
            slots.extend(tiles)
        return cls(dtype, members, np.concatenate(tile_of_row), np.stack(slots))

    @property
    def shares_scales(self) -> np.ndarray:
        """For each row, as [rows, 1]: whether its weight has several channels, each with several elements."""
        members = self.members.values()
        shares = [1 < len(member.slots) < math.prod(member.shape) for member in members]
        return np.repeat(shares, [math.prod(member.padded_shape) // WIDTH for member in members])[:, None]

    def pack(self, weights: Mapping[int, Array]) -> Array:
        return join([member.to_matrix(weights[index]) for index, member in self.members.items()]).reshape(-1, WIDTH)

    def pack_on_host(self, values: Mapping[int, np.ndarray]) -> np.ndarray:
        """As `pack`, with zeros for the tensors that `values` lacks."""
        matrices = [
            member.to_matrix(np.broadcast_to(values.get(index, 0), member.shape)).reshape(-1, WIDTH)
            for index, member in self.members.items()
        ]
        return np.concatenate(matrices)

    def unpack(self, rows: Any) -> dict[int, Any]:
        matrices = split(rows.reshape(-1), [member.padded_shape for member in self.members.values()])
        return {i: member.from_matrix(m) for (i, member), m in zip(self.members.items(), matrices, strict=True)}

    def spread(self, by_slot: Any) -> Array:
        """For each element of the matrix, the value of its slot."""
        return take(take(by_slot, self.slots), self.tile_of_row)

    def largest(self, rows: Array) -> Array:
        """The largest magnitude in each column of each tile. It is NaN if any is."""
        return raise_at(jnp.zeros(self.slots.shape, rows.dtype), self.tile_of_row, jnp.abs(rows))


class LargeWeight(Tiles):
    """One weight, with all its tiles side by side in each row. Its scales are broadcast along the columns."""

    @property
    def shares_scales(self) -> np.ndarray:
        return super().shares_scales[0]

    def pack(self, weights: Mapping[int, Array]) -> Array:
        ((index, member),) = self.members.items()
        return member.to_matrix(weights[index]).reshape(-1, self.slots.size)

    def pack_on_host(self, values: Mapping[int, np.ndarray]) -> np.ndarray:
        return super().pack_on_host(values).reshape(-1, self.slots.size)

    def unpack(self, rows: Any) -> dict[int, Any]:
        return {index: member.from_matrix(rows.reshape(member.padded_shape)) for index, member in self.members.items()}

    def spread(self, by_slot: Any) -> Array:
        (member,) = self.members.values()
        if len(member.slots) == 1:
            return take(by_slot, member.slots)[0]
        return take(by_slot, self.slots.reshape(1, -1))

    def largest(self, rows: Array) -> Array:
        # XLA's maximum of floats can drop a NaN. Magnitudes are ordered as their bits are, and there a NaN is largest.
        bits = lax.bitcast_convert_type(jnp.abs(rows), jnp.int32).max(0)
        return lax.bitcast_convert_type(bits, jnp.float32).reshape(self.slots.shape)


def tiled(dtype: IntType, members: Mapping[int, Member]) -> list[Tiles]:
    """The matrices that hold these weights of one type."""
    small = {index: member for index, member in members.items() if math.prod(member.shape) < LARGE}
    large = [LargeWeight.of(dtype, {index: member}) for index, member in members.items() if index not in small]
    return [Tiles.of(dtype, small), *large] if small else large
