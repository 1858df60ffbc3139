"""What each runtime computes, as data. No operator asks for a target's name."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from jqsim.errors import Error, choose
from jqsim.targets import arm64, cmsis_nn, custom, esp_nn, ethos_u, litert, tflm, tosa, xnnpack
from jqsim.targets.rows import Row


@dataclasses.dataclass(frozen=True)
class Target:
    """The arithmetic of one release of one runtime. Get one from `jq.target`; `name` is its pinned name."""

    name: str
    _rows: tuple[Row, ...] = dataclasses.field(repr=False, hash=False)

    def replace(self, **changes: Any) -> "Target":
        """Return this target with other arithmetic in its convolutions, fully connected layers and matrix products.

        Args:
            rounding: A rule of `jq.rescale`.
            multiplier_bits: From 1, which is a pure shift, to 31.
            accumulator_bits: From 2 to 48, the sign included.
            overflow: "wrap" or "saturate": what the finished sum, with its bias, does at that width.

        >>> import jqsim as jq
        >>> jq.target("tflm").replace(rounding="single", multiplier_bits=4)
        Target(name='tflm@2026-10-23+rounding=single+multiplier_bits=4')
        """
        base, *earlier = self.name.split("+")
        given = {key: value for key, value in changes.items() if value is not None}
        merged = custom.checked(dict(part.split("=") for part in earlier) | given)
        name = "+".join([base, *(f"{key}={value}" for key, value in merged.items())])
        return Target(name, tuple(custom.changed(row, merged) for row in TARGETS[base]._rows)) if merged else self

    @functools.cached_property
    def _index(self) -> dict[tuple[str, str], list[Row]]:
        index = defaultdict(list)
        for row in self._rows:
            index[row.kind, row.types].append(row)
        return dict(index)


TARGETS = {
    name: Target(name, rows)
    for name, rows in {
        "tflm@2026-10-23": tflm.ROWS,
        "tflm@2026-10-09": tflm.OLDER_ROWS,
        "litert-ref@2.4": litert.ROWS,
        "litert-ref@2.3": litert.OLDER_ROWS,
        "litert-xnnpack@2.4": xnnpack.ROWS,
        "litert-arm64@2.4": arm64.ROWS,
        "litert-cortex-a53@2.4": arm64.CORTEX_A53_ROWS,
        "tflm-single@2026-10-23": tflm.SINGLE_ROWS,
        "tflm-single@2026-10-09": tflm.OLDER_SINGLE_ROWS,
        "cmsis-nn@2026-07-15": cmsis_nn.ROWS,
        "cmsis-nn-single@2026-07-15": cmsis_nn.SINGLE_ROWS,
        "cmsis-nn-tflm-single@2026-07-15": tuple(cmsis_nn.over(tflm.SINGLE_ROWS, "single")),
        # These have the same CMSIS-NN, in the TFLite Micro of that date.
        "cmsis-nn@2026-10-09": tuple(cmsis_nn.over(tflm.OLDER_ROWS, "double")),
        "cmsis-nn-single@2026-10-09": tuple(cmsis_nn.over(tflm.OLDER_ROWS, "single")),
        "cmsis-nn-tflm-single@2026-10-09": tuple(cmsis_nn.over(tflm.OLDER_SINGLE_ROWS, "single")),
        "esp-nn@1.4": esp_nn.ROWS,
        "tosa@1.0": tosa.ROWS,
        "tosa-single@1.0": tosa.SINGLE_ROWS,
        "ethos-u55@5.2": ethos_u.U55_ROWS,
        "ethos-u85@5.2": ethos_u.U85_ROWS,
    }.items()
}
ALIASES = {
    "tflm": "tflm@2026-10-23",
    "tflm-single": "tflm-single@2026-10-23",
    "litert-ref": "litert-ref@2.4",
    "litert-xnnpack": "litert-xnnpack@2.4",
    "litert-arm64": "litert-arm64@2.4",
    "litert-cortex-a53": "litert-cortex-a53@2.4",
    "cmsis-nn": "cmsis-nn@2026-07-15",
    "cmsis-nn-single": "cmsis-nn-single@2026-07-15",
    "cmsis-nn-tflm-single": "cmsis-nn-tflm-single@2026-07-15",
    "esp-nn": "esp-nn@1.4",
    "tosa": "tosa@1.0",
    "tosa-single": "tosa-single@1.0",
    "ethos-u55": "ethos-u55@5.2",
    "ethos-u65": "ethos-u55@5.2",
    "ethos-u85": "ethos-u85@5.2",
}


def target(name: str | Target | None = "tflm") -> Target:
    """Return the target that has this name.

    >>> import jqsim as jq
    >>> jq.target("tflm")
    Target(name='tflm@2026-10-23')
    """
    if isinstance(name, Target):
        return name
    if isinstance(name, str) and "+" in name:
        base, *changes = name.split("+")
        if not all(change.count("=") == 1 for change in changes):
            raise Error(f"Cannot read the target {name!r}. Write it as tflm+multiplier_bits=4+rounding=single.")
        return target(base).replace(**dict(change.split("=") for change in changes))
    name = choose("target", "tflm" if name is None else name, [*ALIASES, *TARGETS])
    return TARGETS[ALIASES.get(name, name)]


def is_custom(target: Target) -> bool:
    return "+" in target.name


def is_tflite_micro(target: Target) -> bool:
    """Return whether the target is a build of TFLite Micro that needs no NPU."""
    return target.name.startswith(("tflm", "cmsis-nn", "esp-nn"))


def library(target: Target) -> str:
    """Name the kernel library that the target's runtime calls, if that library has known faults."""
    return max((row.kernel.arithmetic.library for row in target._rows if row.kernel), default="")


def all_rows(target: Target) -> tuple[Row, ...]:
    return target._rows


def look_up(target: Target, kind: str, types: str, traits: Collection[str]) -> Row | None:
    """Return the row for an operator with these traits. It is the last row whose traits are all among them."""
    matches = (row for row in reversed(target._index.get((kind, types), ())) if set(row.traits) <= set(traits))
    return next(matches, None)
