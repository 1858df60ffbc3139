"""A grid of runs over seeds. Runs that differ only after float training share it, and finished ones are skipped."""

import contextlib
import copy
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from rich.progress import Progress

from jqsim.errors import Error
from jqsim.training.config.reading import read_config, set_key, validate
from jqsim.training.config.schema import Config
from jqsim.training.run import stages as run
from jqsim.training.run.folder import RunFolder
from jqsim.training.sweep import results as tables

_MOST_RUNS = 10_000


class Point(NamedTuple):
    """One cell of the grid: its value for each axis, and a config for each seed."""

    labels: dict[str, str]
    configs: list[Config]

    @property
    def folder(self) -> str:
        parts = (
            label if key == "variant" else f"{key.rpartition('.')[2]}={label}" for key, label in self.labels.items()
        )
        return re.sub(r"[^\w=,+-]+", "_", ",".join(parts) or "base", flags=re.ASCII)[:120]


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML nests a dotted key unless it is quoted. Either spelling will do."""
    for key, value in table.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def grid(path: Path, raw: dict[str, Any]) -> list[Point]:
    """Every run's config, checked before any of them starts."""
    base, sweep = {key: value for key, value in raw.items() if key != "sweep"}, raw["sweep"]
    variants = sweep.get("variants", {}) if isinstance(sweep, dict) else None
    if not isinstance(variants, dict) or not all(isinstance(variant, dict) for variant in variants.values()):
        raise Error(f"{path}: write [sweep] as a table, and each entry of [sweep.variants] as a table of keys.")
    axes = dict(_flat({key: value for key, value in sweep.items() if key != "variants"}))
    seeds = axes.pop("seeds", axes.pop("train.seed", None))
    for key, values in [*axes.items(), *[("seeds", seeds)] * (seeds is not None)]:
        if not isinstance(values, list) or not values or len({*map(repr, values)}) < len(values):
            raise Error(f"{path}: sweep.{key} must be a list of different values, such as [1, 2].")
    choices = [[("variant", name, [*_flat(keys)]) for name, keys in variants.items()]] * bool(variants)
    choices += [[(key, _label(value), [(key, value)]) for value in values] for key, values in axes.items()]
    points = []
    for cell in itertools.islice(itertools.product(*choices), _MOST_RUNS + 1):
        configs = []
        for seed in seeds or [None]:
            settings, keys = [pair for *_, pairs in cell for pair in pairs], copy.deepcopy(base)
            for key, value in settings + [("train.seed", seed)] * (seed is not None):
                set_key(keys, key, copy.deepcopy(value), f"{path}: the sweep's {key}")
            configs.append(validate(path, keys))
        points.append(Point({key: label for key, label, _ in cell}, configs))
        if len(points) * len(configs) > _MOST_RUNS:
            raise Error(f"{path}: the sweep has more than {_MOST_RUNS:,} runs. Shorten its lists.")
    if len({config.data.task == "classification" for point in points for config in point.configs}) > 1:
        raise Error(f"{path}: accuracy and RMS error cannot share a table. Keep data.task out of the sweep.")
    if len({point.folder.lower() for point in points}) < len(points):
        raise Error(f"{path}: two cells of the sweep would share a folder. Name them under [sweep.variants].")
    return points


def _label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def sweep(points: Sequence[Point], out: Path, progress: Callable[[str], Progress]) -> list[dict[str, Any]]:
    """Do the runs that are missing, write the table and the plot, and give the table's rows."""
    paths = {
        config.to_toml(): out / point.folder / f"seed{config.train.seed}"
        for point in points
        for config in point.configs
    }
    configs = {paths[config.to_toml()]: config for point in points for config in point.configs}
    done = {path: _is_finished(path, config) for path, config in configs.items()}
    results = []
    for point in points:
        found = []
        for config in point.configs:
            if not done[path := paths[config.to_toml()]]:
                with progress(str(path)) as bars, contextlib.closing(_start(path, config)) as folder:
                    run.train(config, folder, bars, out / "float")
                done[path] = True
                jax.clear_caches()
            found.append(json.loads((path / "metrics.json").read_text(encoding="utf-8")))
        results.append(tables.summarise(point.labels, point.folder, found))
    tables.write(out, results)
    return results


def _is_finished(path: Path, config: Config) -> bool:
    """A run's folder holds `sweep.toml`, its config as the sweep gave it, from the start, and its results last."""
    if not path.exists():
        return False
    finished = (path / "report.html").exists() and (path / "metrics.json").exists()
    if any(path.iterdir()) and (not (path / "sweep.toml").exists() or (finished and not _is_of(path, config))):
        raise Error(f"{path} holds a run of another config. Choose another --out, or move that folder away.")
    return finished


def _is_of(path: Path, config: Config) -> bool:
    return (path / "sweep.toml").exists() and read_config(path / "sweep.toml").to_toml() == config.to_toml()


def _start(path: Path, config: Config) -> RunFolder:
    """An interrupted run goes on, unless its config has changed."""
    folder = RunFolder(path, path, "resume" if _is_of(path, config) else "overwrite")
    try:
        path.mkdir(parents=True, exist_ok=True)
        for stale in folder.checkpoints.glob("*-resume.npz") if folder.mode == "overwrite" else ():
            stale.unlink()
    except OSError as error:
        raise Error(f"Cannot make the folder {path}: {error.strerror}. Choose another --out.") from None
    folder.write(path / "sweep.toml", config.to_toml().encode())
    return folder
