"""Expand a config's `[sweep]` table into the configs of its runs."""

import copy
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jqsim.errors import Error
from jqsim.training.config.reading import set_key, validate
from jqsim.training.config.schema import Config

_MAX_RUNS = 10_000
Setting = tuple[str, Any]  # A dotted key and its value.


class GridCell(NamedTuple):
    """One combination of the sweep's values."""

    labels: dict[str, str]  # This cell's value on each axis.
    configs: list[Config]  # One for each seed.

    @property
    def folder(self) -> str:
        """The name of the cell's folder, such as "w4,multiplier_bits=8"."""
        parts = [
            label if axis == "variant" else f"{axis.rpartition('.')[2]}={label}" for axis, label in self.labels.items()
        ]
        return re.sub(r"[^\w=,+-]+", "_", ",".join(parts) or "base", flags=re.ASCII)[:120]


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[Setting]:
    """A nested table's values by their dotted keys. TOML nests a dotted key unless it is quoted, and both may occur."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _check_list(path: Path, key: str, values: Any) -> None:
    if not isinstance(values, list) or not values or len({*map(repr, values)}) < len(values):
        raise Error(f"{path}: sweep.{key} must be a list of different values, such as [1, 2].")


def _label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _read_axes(path: Path, sweep: Any) -> tuple[dict[str, list[tuple[str, list[Setting]]]], list[Any] | None]:
    """Each axis with the label and the settings of each of its values; and the seeds, if the sweep lists any."""
    variants = sweep.get("variants", {}) if isinstance(sweep, dict) else None
    if not isinstance(variants, dict) or not all(isinstance(variant, dict) for variant in variants.values()):
        raise Error(f"{path}: write [sweep] as a table, and each entry of [sweep.variants] as a table of keys.")
    lists = dict(_dotted({key: value for key, value in sweep.items() if key != "variants"}))
    seeds = lists.pop("seeds", lists.pop("train.seed", None))

    axes = {}
    if variants:
        axes["variant"] = [(name, list(_dotted(keys))) for name, keys in variants.items()]
    for key, values in lists.items():
        _check_list(path, key, values)
        axes[key] = [(_label(value), [(key, value)]) for value in values]
    if seeds is not None:
        _check_list(path, "seeds", seeds)
    return axes, seeds


def _config(path: Path, base: dict[str, Any], settings: Sequence[Setting]) -> Config:
    keys = copy.deepcopy(base)
    for key, value in settings:
        set_key(keys, key, copy.deepcopy(value), f"{path}: the sweep's {key}")
    return validate(path, keys)


def expand(path: Path, raw: dict[str, Any]) -> list[GridCell]:
    """The cells of the sweep in the config `raw`, which came from `path`. All are checked before any run starts."""
    base = {key: value for key, value in raw.items() if key != "sweep"}
    axes, seeds = _read_axes(path, raw["sweep"])
    seed_settings: list[list[Setting]] = [[("train.seed", seed)] for seed in seeds] if seeds else [[]]
    if math.prod(map(len, axes.values())) * len(seed_settings) > _MAX_RUNS:
        raise Error(f"{path}: the sweep has more than {_MAX_RUNS:,} runs. Shorten its lists.")

    cells = []
    for choices in itertools.product(*axes.values()):
        labels = {axis: label for axis, (label, _) in zip(axes, choices, strict=True)}
        settings = [setting for _, settings_of_choice in choices for setting in settings_of_choice]
        cells.append(GridCell(labels, [_config(path, base, settings + seed) for seed in seed_settings]))

    if len({config.data.task == "classification" for cell in cells for config in cell.configs}) > 1:
        raise Error(f"{path}: accuracy and RMS error cannot share a table. Keep data.task out of the sweep.")
    if len({cell.folder.lower() for cell in cells}) < len(cells):
        raise Error(f"{path}: two cells of the sweep would share a folder. Name them under [sweep.variants].")
    return cells
