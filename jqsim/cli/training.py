"""`jqsim train`."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from jqsim.training import report, run, runtime
from jqsim.training.config import read_config
from jqsim.training.folder import RunFolder


def train(path: Path, out: Path | None, settings: Sequence[str]) -> int:
    """Run and print, and return the exit status."""
    config, folder, console = read_config(path, settings), RunFolder(out, path), Console(highlight=False)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}"),
    )
    with Progress(*columns, console=console) as progress:
        metrics = run.train(config, folder, progress)
    table = Table("", Column(justify="right"), box=box.SIMPLE, show_header=False, pad_edge=False)
    for row in report.summary(metrics):
        table.add_row(*row)
    console.print(table)
    checked = metrics["runtime"]
    print(runtime.verdict(checked))
    print(f"Wrote {', '.join(map(str, folder.models))} and {folder.report}.")
    return 0 if "skipped" in checked or checked.get("differing") == 0 else 1
