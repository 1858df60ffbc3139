"""Expand a config's `[sweep]` table into the configs of its runs."""

import collections
import copy
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jqsim.errors import Error
from jqsim.text import printable
from jqsim.training.config.reading import set_key, validate
from jqsim.training.config.schema import Config
from jqsim.training.messages import one_line_errors

_MAX_RUNS = 10_000
Setting = tuple[str, Any]  # A dotted key and its value.


class GridCell(NamedTuple):
    """One combination of the sweep's values."""

    labels: dict[str, str]  # This cell's value on each axis.
    configs: list[Config]  # One for each seed.
    folder: str


def _folder_names(cells: Sequence[dict[str, str]]) -> list[str]:
    """A name such as "w4,multiplier_bits=8" for each cell's labels. Names that would be alike end in a checksum."""
    names = []
    for labels in cells:
        parts = [label if axis == "variant" else f"{axis.rpartition('.')[2]}={label}" for axis, label in labels.items()]
        names.append(re.sub(r"[^\w=,+-]+", "_", ",".join(parts) or "base", flags=re.ASCII)[:120])
    counts = collections.Counter(map(str.lower, names))
    return [
        name if counts[name.lower()] == 1 else f"{name}-{zlib.crc32(json.dumps(labels).encode()):08x}"
        for name, labels in zip(names, cells, strict=True)
    ]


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


@one_line_errors()
def _read_axes(path: Path, sweep: Any) -> tuple[dict[str, list[tuple[str, list[Setting]]]], list[Any] | None]:
    """Each axis with the label and the settings of each of its values; and the seeds, if the sweep lists any."""
    variants = sweep.get("variants", {}) if isinstance(sweep, dict) else None
    if not isinstance(variants, dict) or not all(isinstance(variant, dict) for variant in variants.values()):
        raise Error(f"{path}: write [sweep] as a table, and each entry of [sweep.variants] as a table of keys.")
    lists = dict(_dotted({key: value for key, value in sweep.items() if key != "variants"}))
    seeds = lists.pop("seeds", lists.pop("train.seed", None))
    listed = [variants, seeds, *lists.values()]
    if math.prod(len(values) or 1 for values in listed if isinstance(values, dict | list)) > _MAX_RUNS:
        raise Error(f"{path}: the sweep has more than {_MAX_RUNS:,} runs, the limit. Shorten its lists.")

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

    labels, configs = [], []
    for choices in itertools.product(*axes.values()):
        labels.append({axis: label for axis, (label, _) in zip(axes, choices, strict=True)})
        settings = [setting for _, settings_of_choice in choices for setting in settings_of_choice]
        configs.append([_config(path, base, settings + seed) for seed in seed_settings])
    cells = list(map(GridCell, labels, configs, _folder_names(labels)))

    problem = ""
    if len({config.data.task == "classification" for cell in cells for config in cell.configs}) > 1:
        problem = "accuracy and RMS error cannot share a table. Keep data.task out of the sweep."
    elif len({cell.folder.lower() for cell in cells}) < len(cells):
        problem = "two cells of the sweep would share a folder. Name them under [sweep.variants]."
    if problem:
        raise Error(f"{printable(path)}: {problem}")
    return cells
