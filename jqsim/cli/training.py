"""`jqsim train`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from jqsim.cli.display import print_table
from jqsim.training import report, run, runtime, sweep, tables
from jqsim.training.config import read_keys, validate
from jqsim.training.folder import RunFolder


def _bars(title: str = "") -> Progress:
    if title:
        print(title, flush=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}"),
    )
    return Progress(*columns, console=Console(highlight=False))


def train(path: Path, out: Path | None, settings: Sequence[str]) -> int:
    """Run and print, and return the exit status."""
    keys = read_keys(path, settings)
    if "sweep" in keys:
        return _sweep(sweep.grid(path, keys), out or Path("runs", path.stem))
    config, folder = validate(path, keys), RunFolder(out, path)
    with _bars() as progress:
        metrics = run.train(config, folder, progress)
    table = Table("", Column(justify="right"), box=box.SIMPLE, show_header=False, pad_edge=False)
    for row in report.summary(metrics):
        table.add_row(*row)
    progress.console.print(table)
    checked = metrics["runtime"]
    print(runtime.verdict(checked))
    print(f"Wrote {', '.join(map(str, folder.models))} and {folder.report}.")
    return 0 if "skipped" in checked or checked.get("differing") == 0 else 1


def _sweep(points: Sequence[sweep.Point], out: Path) -> int:
    def cells(row: dict[str, Any]) -> list[str]:
        figures = (f"{row[f'{stage}_mean']:.2%} ± {100 * row[f'{stage}_spread']:.2f}" for stage in tables.STAGES)
        return [*row["settings"].values(), *figures]

    rows, axes = sweep.sweep(points, out, _bars), list(points[0].labels)
    print_table([*axes, *tables.STAGES.values()], map(cells, rows), left=len(axes))
    for row in (row for row in rows if not row["exact"]):
        print(f"The runtime gave other integers, or failed, for a run under {out / row['folder']}.")
    print(f"Wrote {out / 'results.csv'}, results.json and results.png, over {rows[0]['seeds']} seed(s).")
    return int(not all(row["exact"] for row in rows))
