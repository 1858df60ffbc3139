"""Do the runs of a sweep. Finished runs are skipped, and runs that differ only after float training share it.

A run's folder gets `sweep.toml`, its config as the sweep gave it, before anything else. Its results come last.
"""

import contextlib
import glob
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from rich.progress import Progress

from jqsim.errors import Error
from jqsim.text import printable
from jqsim.training.config.reading import read_stored_config
from jqsim.training.config.schema import Config
from jqsim.training.messages import one_line_errors
from jqsim.training.run.folder import RunFolder, lock_folder
from jqsim.training.run.stages import train
from jqsim.training.sweep import results
from jqsim.training.sweep.grid import GridCell


def run_sweep(cells: Sequence[GridCell], out: Path, new_progress: Callable[[str], Progress]) -> list[dict[str, Any]]:
    """Do the runs that are missing, write the table of results and its plot, and return the table's rows."""
    cells = _with_stored_lowering(cells, out)
    # Cells whose configs are equal share one run.
    paths = {
        config.to_toml(): out / cell.folder / f"seed{config.train.seed}" for cell in cells for config in cell.configs
    }
    configs = {paths[config.to_toml()]: config for cell in cells for config in cell.configs}
    with contextlib.ExitStack() as stack:
        stack.callback(lock_folder(out).release)
        unfinished = [folder for path, config in configs.items() if (folder := _unfinished_folder(path, config))]
        for folder in unfinished:
            with new_progress(str(folder.path)) as progress, contextlib.closing(folder):
                _claim(folder, configs[folder.path])
                train(configs[folder.path], folder, progress, float_cache_folder=out / "float")
            jax.clear_caches()  # A long sweep would otherwise keep every run's compiled code in memory.

        rows = []
        for cell in cells:
            files = [paths[config.to_toml()] / "metrics.json" for config in cell.configs]
            rows.append(results.summarise(cell, [json.loads(file.read_text(encoding="utf-8")) for file in files]))
        results.write(out, rows)
    return rows


def _with_stored_lowering(cells: Sequence[GridCell], out: Path) -> Sequence[GridCell]:
    """A sweep goes on with the version of lowering that it started with, so that its rows can be compared."""
    started = glob.glob("*/seed*/sweep.toml", root_dir=out)
    if not started:
        return cells
    version = read_stored_config(out / min(started)).quantization.lowering
    return [cell._replace(configs=[config.with_lowering(version) for config in cell.configs]) for cell in cells]


@one_line_errors()
def _unfinished_folder(path: Path, config: Config) -> RunFolder | None:
    """The folder of a run that has work left. An interrupted run is resumed, unless its config has changed.

    Raises an error if the folder is not the sweep's own, or if another config finished there.
    """
    folder = RunFolder(path, "overwrite", f"delete {printable(path)} to start that run again")
    if not any(path.glob("[!.]*")):
        return folder
    is_own, finished = (path / "sweep.toml").exists(), folder.report.exists() and folder.metrics.exists()
    if is_own and _was_started_with(folder, config):
        folder.mode = "resume"
    elif finished or not is_own:
        raise Error(f"{path} holds a run of another config. Choose another --out, or move that folder away.")
    return None if finished else folder


def _was_started_with(folder: RunFolder, config: Config) -> bool:
    """A single run with --overwrite leaves `sweep.toml` behind, so the run's own config has to agree too."""
    if read_stored_config(folder.path / "sweep.toml").to_toml() != config.to_toml():
        return False
    return not (folder.config.exists() and folder.changed_keys(config))


def _claim(folder: RunFolder, config: Config) -> None:
    folder.claim()
    if folder.mode == "overwrite":  # Once `sweep.toml` has the new config, old resume files would pass for its.
        folder.remove(list(folder.checkpoints.glob("*-resume.*")))
    folder.write(folder.path / "sweep.toml", config.to_toml().encode())
