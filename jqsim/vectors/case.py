"""The arrays and defines that are written for one case or layer, and helpers for drawing them."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jqsim.errors import require
from jqsim.formats.tflite.tables import encode_values
from jqsim.ir.tensor import Shape
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.multiplier import Multiplier
from jqsim.vectors.specs import Spec

Bounds = tuple[int, int]
Random = np.random.RandomState


class Array(NamedTuple):
    """An array to write as a C header. If it has no values, it is written as a null pointer."""

    values: np.ndarray | None
    dtype: str
    names: tuple[str, ...]  # The first is the array's C name, and the others name pointers to it.
    included: bool = True  # If true, test_data.h includes its header.


@dataclasses.dataclass
class Case:
    """Everything that is written into one folder of test vectors."""

    defines: dict[str, Any] = dataclasses.field(default_factory=dict)
    arrays: dict[str, Array] = dataclasses.field(default_factory=dict)  # The keys are those of the .npz file.
    # This counts the outputs that each wrong rule would change.
    wrong_rules: dict[str, int] = dataclasses.field(default_factory=dict)
    misses_tie: bool = False  # If true, the case rescales, yet single and double rounding give the same outputs.
    tflite: bytes | None = None
    note: str = ""

    def add(self, key: str, values: Any, dtype: str, *names: str, included: bool = True) -> None:
        if dtype == "int4":
            values, dtype = encode_values(values, dtype).view(np.int8), "int8"
        values = None if values is None else np.asarray(values).astype(dtype)
        self.arrays[key] = Array(values, dtype, names or (key,), included)

    def compare(self, right: np.ndarray, wrong: Mapping[str, np.ndarray]) -> None:
        """Record what the wrong rules would change."""
        self.wrong_rules = {name: int((codes != right).sum()) for name, codes in wrong.items()}
        self.misses_tie = bool({"single", "double"} & wrong.keys()) and not exposing(right, wrong)["tie"].any()

    def echo(self, spec: Spec, keys: str) -> None:
        """Copy these keys of the spec into the defines, except those whose value is None."""
        self.defines |= {key: value for key in keys.split() if (value := getattr(spec, key)) is not None}


def exposing(right: np.ndarray, wrong: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a mask for each wrong rule of where it changes the output.

    The first entry, "tie", marks where single and double rounding differ.
    """
    single, double = (wrong.get(name, right) for name in ("single", "double"))
    return {"tie": single != double} | {name: codes != right for name, codes in wrong.items()}


def stream(seed: int, name: str) -> Random:
    """Return a case's own random stream, which no other case affects. NumPy never changes this kind of stream."""
    return np.random.RandomState(np.frombuffer(hashlib.sha256(f"{seed}/{name}".encode()).digest(), "<u4"))


def bounds(dtype: str, low: int | None = None, high: int | None = None, what: str = "") -> Bounds:
    """Intersect a type's range with [low, high]. int8 weights leave out -128, as the runtimes require."""
    info: Any = INT_TYPES.get(dtype) or np.iinfo(dtype)
    least = info.min + 1 if what == "weights" and dtype == "int8" else info.min
    found = max(least, least if low is None else low), min(info.max, info.max if high is None else high)
    require(found[0] <= found[1], f"{what}_min and {what}_max leave no {dtype} value")
    return found


def codes(random: Random, shape: Shape, limits: Bounds) -> np.ndarray:
    """Draw uniform codes. If there are more than three, they include both limits."""
    values = random.randint(limits[0], limits[1] + 1, check_size(shape), np.int64)
    if values.size > 3:
        values.ravel()[(random.randint(values.size) + np.array([0, values.size // 2])) % values.size] = limits
    return values


def check_size(shape: Iterable[int], what: str = "a tensor") -> Shape:
    shape = tuple(shape)
    require(math.prod(shape) <= 2**24, f"{what} would have {math.prod(shape):,} elements, and the limit is 2**24")
    return shape


def zero_point(random: Random, dtype: str, given: int | None, key: str) -> int:
    """Check a given zero point, or draw one. A drawn int8 zero point is never 0, to catch a kernel that ignores it."""
    if dtype == "int16":
        require(not given, f"{key} must be 0 for int16")
        return 0
    highest = 128 if key == "output_zp" else 127  # CMSIS-NN's own plan has an output offset of 128.
    require(given is None or -128 <= given <= highest, f"{key} must be from -128 to 127")
    return int(random.randint(1, 48) * random.choice([-1, 1])) if given is None else given


def stored(scale: Multiplier) -> tuple[Any, Any]:
    """Return a multiplier and its shift as CMSIS-NN takes them, where a positive shift is a left shift."""
    multiplier, shift = np.asarray(scale.multiplier), np.asarray(scale.shift)
    return multiplier.tolist(), (31 - shift).tolist()
