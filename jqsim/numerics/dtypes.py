"""Integer types, as data."""

import dataclasses
from typing import Any

import numpy as np

from jqsim.errors import choose


@dataclasses.dataclass(frozen=True)
class IntType:
    """A range of whole numbers, and the narrowest NumPy type that stores it."""

    name: str
    bits: int
    signed: bool
    storage: type
    symmetric: bool = False  # The lowest value is left out, as the runtimes require of weights.
    odd: bool = False  # Only the odd values are used, as in binary weights.

    @property
    def min(self) -> int:
        if not self.signed:
            return 0
        lowest = -(1 << (self.bits - 1))
        return lowest + 1 if self.symmetric else lowest

    @property
    def max(self) -> int:
        magnitude_bits = self.bits - 1 if self.signed else self.bits
        return (1 << magnitude_bits) - 1

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """The nearest of this type's numbers, as floats."""
        return (2 * np.floor(values / 2) + 1 if self.odd else np.rint(values)).clip(self.min, self.max)

    def holds(self, values: Any) -> bool:
        values = np.asarray(values)
        valid = (values >= self.min) & (values <= self.max)
        if self.odd:
            valid &= values % 2 == 1
        return bool(valid.all())


INT_TYPES = {
    t.name: t
    for t in (
        IntType("bool", 1, False, np.bool_),
        IntType("int4", 4, True, np.int8),
        IntType("int8", 8, True, np.int8),
        IntType("uint8", 8, False, np.uint8),
        IntType("int16", 16, True, np.int16),
        IntType("uint16", 16, False, np.uint16),
        IntType("int32", 32, True, np.int32),
        IntType("int48", 48, True, np.int64),
    )
}

# A layer may also have one of these narrow types. Their codes are stored as int8.
NARROW_TYPES = {
    **{f"int{bits}": IntType(f"int{bits}", bits, True, np.int8) for bits in range(1, 8)},
    "ternary": IntType("ternary", 2, True, np.int8, symmetric=True),
    "binary": IntType("binary", 2, True, np.int8, symmetric=True, odd=True),
}


def type_name(dtype: Any) -> str:
    """Return the name of a type that is given as a string, or as a NumPy or JAX type."""
    if isinstance(dtype, str):
        return dtype
    try:
        return np.dtype(dtype).name
    except TypeError:
        return repr(dtype)


def int_type(dtype: Any) -> IntType:
    return INT_TYPES[choose("dtype", type_name(dtype), INT_TYPES)]
