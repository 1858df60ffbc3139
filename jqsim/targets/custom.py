"""Custom targets, which change the arithmetic of the operators that accumulate products, to model new hardware."""

import operator
from collections.abc import Mapping
from typing import Any

from jqsim.errors import Error, choose, suggestion
from jqsim.numerics.rescale import ROUNDINGS
from jqsim.targets.rows import CONVOLUTIONS, Row

_PRODUCTS = (*CONVOLUTIONS.split(), "conv_3d", "fully_connected", "batch_matmul")
_CHOICES = {
    "rounding": ROUNDINGS,
    "multiplier_bits": range(1, 32),
    "accumulator_bits": range(2, 49),
    "overflow": ("wrap", "saturate"),
}


def checked(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Check the changes and put them in a fixed order. A number may be given as text, as in a target's name."""
    for key in changes:
        if key not in _CHOICES:
            raise Error(f"A target has no {key!r}.{suggestion(key, _CHOICES)} Choose from: {', '.join(_CHOICES)}.")
    return {key: _value(key, changes[key]) for key in _CHOICES if key in changes}


def _value(key: str, value: Any) -> Any:
    choices: Any = _CHOICES[key]
    if not isinstance(choices, range):
        return choose(key, value, choices)
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = 0
    if number not in choices or isinstance(value, bool):
        raise Error(f"{key} must be a whole number from {choices[0]} to {choices[-1]}, not {value!r}.")
    return number


def changed(row: Row, changes: Mapping[str, Any]) -> Row:
    """Apply the changes to a row, keeping its other options.

    The rule `reduced` is treated as single rounding with a 15-bit multiplier.
    """
    if row.kernel is None or row.kind not in _PRODUCTS:
        return row
    kernel = row.kernel.but(library="", strict=False)
    rounding, bits = kernel.arithmetic.rounding, kernel.arithmetic.accumulator_bits
    if changes.keys() & {"accumulator_bits", "overflow"}:
        usual = bits or (48 if row.types.startswith("int16") and rounding != "double" else 32)
        bits = changes.get("accumulator_bits", usual)
        sums = {"accumulator_bits": bits, "overflow": changes.get("overflow", "wrap")}
        kernel = kernel.but(**sums, otherwise=kernel.otherwise and kernel.otherwise.but(**sums))
    # A runtime's own rounding rule reads only the low 32 bits of a sum, unless it is a rule for 16x8.
    too_wide = (bits or 0) > 32 and rounding not in ("reduced", "float64")
    if too_wide or changes.keys() & {"rounding", "multiplier_bits"}:
        arithmetic = kernel.arithmetic.but(
            rounding=changes.get("rounding", rounding if rounding in ROUNDINGS else "single"),
            multiplier_bits=changes.get("multiplier_bits", 15 if rounding == "reduced" else 31),
            scaling="tflite",
            limit=2.0**30,
        )
        kernel = type(kernel)(arithmetic)  # The custom kernel has no vector loop and no fallback.
    return row._replace(kernel=kernel)
