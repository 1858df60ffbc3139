"""`jqsim train`."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from jqsim.cli.display import print_table
from jqsim.errors import Error
from jqsim.training.cluster import Cluster, joined, leads
from jqsim.training.config.reading import read_keys, set_key, validate
from jqsim.training.report import page as report
from jqsim.training.run import runtime_check as runtime
from jqsim.training.run import stages as run
from jqsim.training.run.folder import Mode, RunFolder
from jqsim.training.sweep import grid as sweep
from jqsim.training.sweep import results as tables


def _bars(title: str = "") -> Progress:
    if title:
        print(title, flush=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(8),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}"),
    )
    return Progress(*columns, console=Console(highlight=False), disable=not leads())


def train(path: Path, out: Path | None, settings: Sequence[str], mode: Mode, flags: dict[str, Any]) -> int:
    """Run and print, and return the exit status. `flags` are keys of the section `distributed`."""
    keys = read_keys(path, settings)
    for key, value in flags.items():
        set_key(keys, f"distributed.{key}", value, f"--{key}")
    if "sweep" in keys:
        points = sweep.grid(path, keys)
        if mode == "overwrite" or points[0].configs[0].distributed.cluster() != Cluster():
            raise Error(
                "A sweep runs in one process, and always resumes. Leave out --overwrite and the cluster's keys."
            )
        return _sweep(points, out or Path("runs", path.stem))
    config = validate(path, keys)
    with (
        joined(config.distributed.cluster(), "Start them all again with --resume."),
        contextlib.closing(RunFolder(out, path, mode)) as folder,
    ):
        if not folder.admits(config):
            if leads():
                print(f"{folder.path} is finished, so there is nothing to resume.")
            return 0
        try:
            with _bars() as progress:
                metrics = run.train(config, folder, progress)
        except KeyboardInterrupt:
            print(
                "jqsim: interrupted." + " Run the same command with --resume to go on." * folder.started,
                file=sys.stderr,
            )
            raise
        return _conclude(metrics, folder) if metrics else 0


def _conclude(metrics: dict[str, Any], folder: RunFolder) -> int:
    table = Table("", Column(justify="right"), box=box.SIMPLE, show_header=False, pad_edge=False)
    for row in report.summary(metrics):
        table.add_row(*row)
    Console(highlight=False).print(table)
    checked = metrics["runtime"]
    print(runtime.verdict(checked))
    print(f"Wrote {', '.join(map(str, folder.models))} and {folder.report}.")
    return 0 if "skipped" in checked or checked.get("differing") == 0 else 1


def _sweep(points: Sequence[sweep.Point], out: Path) -> int:
    def cells(row: dict[str, Any]) -> list[str]:
        pairs = ((row[f"{stage}_mean"], row[f"{stage}_spread"]) for stage in tables.STAGES)
        shares = row["metric"] == "accuracy"
        figures = (f"{a:.2%} ± {100 * b:.2f}" if shares else f"{a:.4g} ± {b:.2g}" for a, b in pairs)
        return [*row["settings"].values(), *figures]

    rows, axes = sweep.sweep(points, out, _bars), list(points[0].labels)
    print_table([*axes, *tables.STAGES.values()], map(cells, rows), left=len(axes))
    for row in (row for row in rows if not row["exact"]):
        print(f"The runtime gave other integers, or failed, for a run under {out / row['folder']}.")
    print(f"Wrote {out / 'results.csv'}, results.json and results.png, over {rows[0]['seeds']} seed(s).")
    return int(not all(row["exact"] for row in rows))
