"""Do the runs of a sweep. Finished runs are skipped, and runs that differ only after float training share it.

A run's folder gets `sweep.toml`, its config as the sweep gave it, before anything else. Its results come last.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from rich.progress import Progress

from jqsim.errors import Error
from jqsim.training.config.reading import read_config
from jqsim.training.config.schema import Config
from jqsim.training.run.folder import RunFolder
from jqsim.training.run.stages import train
from jqsim.training.sweep import results
from jqsim.training.sweep.grid import GridCell


def run_sweep(cells: Sequence[GridCell], out: Path, new_progress: Callable[[str], Progress]) -> list[dict[str, Any]]:
    """Do the runs that are missing, write the table of results and its plot, and return the table's rows."""
    # Cells whose configs are equal share one run.
    paths = {
        config.to_toml(): out / cell.folder / f"seed{config.train.seed}" for cell in cells for config in cell.configs
    }
    configs = {paths[config.to_toml()]: config for cell in cells for config in cell.configs}
    unfinished = [path for path, config in configs.items() if not _is_finished(path, config)]
    for path in unfinished:
        with new_progress(str(path)) as progress, contextlib.closing(_open_folder(path, configs[path])) as folder:
            train(configs[path], folder, progress, float_cache_folder=out / "float")
        jax.clear_caches()  # A long sweep would otherwise keep every run's compiled code in memory.

    rows = []
    for cell in cells:
        files = [paths[config.to_toml()] / "metrics.json" for config in cell.configs]
        rows.append(results.summarise(cell, [json.loads(file.read_text(encoding="utf-8")) for file in files]))
    results.write(out, rows)
    return rows


def _is_finished(path: Path, config: Config) -> bool:
    """Raises an error if the folder is not the sweep's own, or if another config finished there."""
    if not path.exists() or not any(path.iterdir()):
        return False
    finished = (path / "report.html").exists() and (path / "metrics.json").exists()
    if not (path / "sweep.toml").exists() or (finished and not _was_started_with(path, config)):
        raise Error(f"{path} holds a run of another config. Choose another --out, or move that folder away.")
    return finished


def _was_started_with(path: Path, config: Config) -> bool:
    return (path / "sweep.toml").exists() and read_config(path / "sweep.toml").to_toml() == config.to_toml()


def _open_folder(path: Path, config: Config) -> RunFolder:
    """An interrupted run is resumed, unless its config has changed."""
    folder = RunFolder(path, "resume" if _was_started_with(path, config) else "overwrite")
    try:
        path.mkdir(parents=True, exist_ok=True)
        if folder.mode == "overwrite":  # Once `sweep.toml` has the new config, old resume files would pass for its.
            for stale in folder.checkpoints.glob("*-resume.npz"):
                stale.unlink()
    except OSError as error:
        raise Error(f"Cannot make the folder {path}: {error.strerror}. Choose another --out.") from None
    folder.write(path / "sweep.toml", config.to_toml().encode())
    return folder
