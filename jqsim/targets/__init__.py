"""What each runtime computes, as data. No operator asks for a target's name."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection

from jqsim.errors import choose
from jqsim.targets import cmsis_nn, ethos_u, litert, tflm, tosa, xnnpack
from jqsim.targets.arithmetic import Arithmetic, Row


@dataclasses.dataclass(frozen=True)
class Target:
    """The arithmetic of one release of one runtime. Get one from `jq.target`; `name` is its pinned name."""

    name: str
    _rows: tuple[Row, ...] = dataclasses.field(repr=False, hash=False)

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
        "cmsis-nn@2026-07-15": cmsis_nn.ROWS,
        "cmsis-nn-single@2026-07-15": cmsis_nn.SINGLE_ROWS,
        "tosa@1.0": tosa.ROWS,
        "tosa-single@1.0": tosa.SINGLE_ROWS,
        "ethos-u55@5.2": ethos_u.U55_ROWS,
        "ethos-u85@5.2": ethos_u.U85_ROWS,
    }.items()
}
ALIASES = {
    "tflm": "tflm@2026-10-23",
    "litert-ref": "litert-ref@2.4",
    "litert-xnnpack": "litert-xnnpack@2.4",
    "cmsis-nn": "cmsis-nn@2026-07-15",
    "cmsis-nn-single": "cmsis-nn-single@2026-07-15",
    "tosa": "tosa@1.0",
    "tosa-single": "tosa-single@1.0",
    "ethos-u55": "ethos-u55@5.2",
    "ethos-u65": "ethos-u55@5.2",
    "ethos-u85": "ethos-u85@5.2",
}


def target(name: str | Target | None = "tflm") -> Target:
    """The target of that name.

    >>> import jqsim as jq
    >>> jq.target("tflm")
    Target(name='tflm@2026-10-23')
    """
    if isinstance(name, Target):
        return name
    name = choose("target", "tflm" if name is None else name, [*ALIASES, *TARGETS])
    return TARGETS[ALIASES.get(name, name)]


def find_row(target: Target, kind: str, types: str, traits: Collection[str]) -> Row | None:
    """The row that governs an operator: the last one whose traits it all has."""
    matches = (row for row in reversed(target._index.get((kind, types), ())) if set(row.traits) <= set(traits))
    return next(matches, None)


def arithmetic(target: Target, kind: str, types: str, traits: Collection[str]) -> Arithmetic | None:
    row = find_row(target, kind, types, traits)
    return row.arithmetic if row else None
