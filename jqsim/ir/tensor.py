"""A tensor's static description, and its quantization parameters."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jax import Array

from jqsim.numerics.dtypes import INT_TYPES, NARROW_TYPES, IntType

Shape = tuple[int, ...]

UNSCALED_TYPES = ("int64", "uint32", "uint64", "float32")  # A tensor may have these beside the types of codes.
MAX_ELEMENTS = 2**28  # This is the limit for one tensor of one row.


@dataclasses.dataclass(frozen=True)
class Tensor:
    """All that is known of a tensor apart from its values and its scale.

    Attributes:
        shape: The shape in the file, which holds one row.
        dtype: The type in the file.
        scaled: Whether it holds codes with a scale. If not, it holds floats, indices or truth values.
        stray_axis: Whether the file gives it one scale, yet names a quantized dimension other than 0.
        narrow: The name of a type narrower than `dtype` if its codes stay inside one, such as "int3" in an int8.
        per_channel: Whether its scale is a vector, with one entry for each output channel.
        keyed: Whether it is an input or an output whose name is its key in a dict of the user's model. Files keep
            that name as the port's key in the signature, where other ports are `input0`, `output0` and so on.
    """

    name: str
    shape: Shape
    dtype: str = "int8"
    scaled: bool = True
    stray_axis: bool = False
    narrow: str = ""
    per_channel: bool = False
    keyed: bool = False

    @property
    def int_type(self) -> IntType:
        return NARROW_TYPES[self.narrow] if self.narrow else INT_TYPES[self.dtype]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def storage(self) -> type:
        """The array type that jqsim computes this tensor in.

        int64 indices are held as int32, and an int64 bias as `Wide`. Inside a program, a uint64 is two uint32 words.
        """
        others = {"float32": np.float32, "int64": np.int32, "uint32": np.uint32, "uint64": np.uint64}
        return others[self.dtype] if self.dtype in others else INT_TYPES[self.dtype].storage

    @property
    def bytes(self) -> int:
        return (self.size + 1) // 2 if self.dtype == "int4" else self.size * np.dtype(self.dtype).itemsize


class Quant(NamedTuple):
    """A code stands for the real number `scale * (code - zero_point)`. A tensor that is not scaled has scale 0."""

    scale: Array
    zero_point: Array


def same_quant(*quants: Quant) -> bool:
    """Return whether all these have the same scale and zero point. They must not be traced."""
    return all(np.array_equal(a, b) for quant in quants[1:] for a, b in zip(quant, quants[0], strict=True))
