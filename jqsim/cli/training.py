"""`jqsim train`: do one run or a sweep, and print the results."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jqsim.cli.display import print_table, say
from jqsim.cli.stages import print_results, progress_bars
from jqsim.errors import Error
from jqsim.text import printable
from jqsim.training.cluster import Cluster, is_leader, joined
from jqsim.training.config.reading import read_keys, set_key, validate
from jqsim.training.report.summary import check_failed, rules_in_toml, summary_rows
from jqsim.training.run import stages
from jqsim.training.run.folder import Mode, RunFolder, default_path
from jqsim.training.sweep.grid import GridCell, expand
from jqsim.training.sweep.results import STAGES
from jqsim.training.sweep.runs import run_sweep


def train(path: Path, out: Path | None, settings: Sequence[str], mode: Mode, flags: dict[str, Any]) -> int:
    """Train, print the results, and return the exit status. `flags` override the keys of `[distributed]`."""
    keys = read_keys(path, settings)
    for key, value in flags.items():
        set_key(keys, f"distributed.{key}", value, f"--{key}")
    if "sweep" in keys:
        cells = expand(path, keys)
        if mode == "overwrite":
            raise Error("A sweep always resumes. Leave out --overwrite. To start again, choose another --out.")
        if any(cell.configs[0].distributed.cluster() != Cluster() for cell in cells):
            raise Error("A sweep runs in one process. Leave out the keys of [distributed], and their flags.")
        return _train_sweep(cells, out or Path("runs", path.stem))
    config = validate(path, keys)
    with (
        joined(config.distributed.cluster(), "Start them all again with --resume."),
        contextlib.closing(RunFolder(out or default_path(path.stem, mode), mode)) as folder,
    ):
        config = folder.fitted(config)
        if not folder.needs_training(config):
            if is_leader():
                print(f"{printable(folder.path)} is finished, so there is nothing to resume.")
            return 0
        try:
            with progress_bars() as progress:
                metrics = stages.train(config, folder, progress)
        except KeyboardInterrupt:
            hint = " Run the same command with --resume to go on." if folder.started else ""
            print(f"jqsim: interrupted.{hint}", file=sys.stderr)
            raise
        if metrics is None:  # Only the leading process has results.
            return 0
        _print_results(metrics, folder)
        return 1 if check_failed(metrics["runtime"]) else 0


def _print_results(metrics: dict[str, Any], folder: RunFolder) -> None:
    if metrics["budget"]:
        say("These rules were chosen. They go before any of your own:", *rules_in_toml(metrics["budget"]["rules"]))
    print_results(summary_rows(metrics), metrics)
    files = [*folder.models, *([folder.front_end] if "front_end" in metrics else [])]
    print(f"Wrote {', '.join(map(printable, files))} and {printable(folder.report)}.")


def _mean_and_spread(row: dict[str, Any], stage: str) -> str:
    mean, spread = row[f"{stage}_mean"], row[f"{stage}_spread"]
    return f"{mean:.2%} ± {100 * spread:.2f}" if row["metric"] == "accuracy" else f"{mean:.4g} ± {spread:.2g}"


def _train_sweep(cells: Sequence[GridCell], out: Path) -> int:
    rows, axes = run_sweep(cells, out, progress_bars), list(cells[0].labels)
    table = [[*row["settings"].values(), *(_mean_and_spread(row, stage) for stage in STAGES)] for row in rows]
    print_table([*axes, *STAGES.values()], table, left=len(axes))
    inexact = [row for row in rows if not row["exact"]]
    for row in inexact:
        print(f"The runtime gave other integers, or failed, for a run under {printable(out / row['folder'])}.")
    for row in rows:
        if count := row["runs_with_warnings"]:
            print(f"{count} run(s) under {printable(out / row['folder'])} drew a warning. Read their reports.")
    print(f"Wrote {printable(out / 'results.csv')}, results.json and results.png, over {rows[0]['seeds']} seed(s).")
    return 1 if inexact else 0
