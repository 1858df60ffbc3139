"""What `train` and `quantize` both show: a bar for each stage, and then the results."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from jqsim.text import printable
from jqsim.training.cluster import is_leader
from jqsim.training.report.summary import verdict


def progress_bars(title: str = "") -> Progress:
    if title:
        print(printable(title), flush=True)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(8),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}"),
    )
    return Progress(*columns, console=Console(highlight=False), disable=not is_leader())


def print_results(summary: Iterable[tuple[str, str]], metrics: dict[str, Any]) -> None:
    table = Table(Column(overflow="fold"), Column(justify="right"), box=box.SIMPLE, show_header=False, pad_edge=False)
    for label, value in summary:
        table.add_row(Text(printable(label)), value)
    Console(highlight=False).print(table)
    print(verdict(metrics["runtime"]))
    if metrics["warnings"]:
        print("Quantization may have ruined this model. Read the warning(s) above, which are also in the report.")
