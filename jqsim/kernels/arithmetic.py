"""How a runtime derives and applies multipliers. These are the choices that many kernels have in common."""

import dataclasses
from typing import Any

from jqsim.errors import choose
from jqsim.numerics.rescale import ROUNDINGS

_CHOICES = {
    "rounding": (*ROUNDINGS, "reduced", "rndnu16", "float32", "float64"),
    "product": ("float32", "float64"),
    "quotient": ("float32", "float64"),
    "scaling": ("tflite", "vela"),
    "ties": ("half_away", "half_even"),
    "library": ("", "cmsis-nn", "esp-nn"),
}


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """A kernel rescales by a multiplier that comes from a * b / c of the file's float32 scales.

    Attributes:
        rounding: How the multiplier is applied. `numerics/multiplier.py` defines each rule.
        product: The float type in which the runtime computes a * b.
        quotient: The float type in which it divides that by c.
        scaling: Whose method turns that ratio into an integer multiplier and a shift.
        ties: How it rounds a float to a code, as it does for the bounds of an activation.
        fused: Whether a float32 product and the sum that reads it round once, as compilers for arm64 arrange.
        limit: The runtime rejects a multiplier of this size or more.
        accumulator_bits: The width of a sum of products, if that is narrower than its type.
        overflow: Whether the finished sum will "wrap" or "saturate" at that width. Only `Target.replace` sets it.
        multiplier_bits: The multiplier's width. Only `Target.replace` sets it, and no step of the rescale then wraps.
        library: The library that the runtime calls for this kernel, if that library has known faults.
        one_scale: Whether unequal scales are refused, since this runtime would rescale codes that others copy.
        strict: Whether an overflow, or too large an operand of a rescale, has no defined result, as in TOSA.
    """

    rounding: str = "double"
    product: str = "float64"
    quotient: str = "float64"
    scaling: str = "tflite"
    ties: str = "half_away"
    fused: bool = False
    limit: float = 2.0**30
    accumulator_bits: int | None = None
    overflow: str | None = None
    multiplier_bits: int | None = None
    library: str = ""
    one_scale: bool = False
    strict: bool = False

    def __post_init__(self) -> None:
        for field, choices in _CHOICES.items():
            choose(field, getattr(self, field), choices)

    def but(self, **changes: Any) -> "Arithmetic":
        return dataclasses.replace(self, **changes)

    def for_running(self) -> "Arithmetic":
        """Return a copy with only the fields that still matter once the multipliers have been derived and checked."""
        return Arithmetic(
            self.rounding,
            ties=self.ties,
            fused=self.fused,
            accumulator_bits=self.accumulator_bits,
            overflow=self.overflow,
            multiplier_bits=self.multiplier_bits,
        )


DOUBLE = Arithmetic()
DOUBLE_UP = Arithmetic("double_up")
REDUCED = Arithmetic("reduced", limit=128)
PRODUCT32 = Arithmetic(product="float32")
DERIVED32 = Arithmetic(product="float32", quotient="float32")
XNNPACK_LIMIT = 256  # Only XNNPACK's convolutions and products have this limit on their multiplier.
