"""Lines, tables and progress bars for the commands."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from jqsim.text import printable

_BAR_DELAY = 1.0  # A bar appears after this many seconds of work.
_NAME_WIDTH = 32


@contextlib.contextmanager
def progress(label: str, rows: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each finished batch's count of rows. Long work gets a bar on stderr.

    The first batch waits for the compiler, so on a terminal a timer shows the bar in the meantime.
    """
    columns = label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.fields[note]}"
    bar = Progress(*columns, console=Console(stderr=True))
    task, start = bar.add_task(label, total=rows, note="compiling"), time.monotonic()
    timer = threading.Timer(_BAR_DELAY, bar.start if bar.console.is_terminal else lambda: None)
    timer.start()

    def advance(count: int) -> None:
        bar.update(task, advance=count, note="")
        if not bar.finished and time.monotonic() - start > _BAR_DELAY:
            bar.start()

    try:
        yield advance
    except BaseException:
        bar.live.transient = True  # Erase the bar, so that only the error's message remains.
        raise
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()


def say(*lines: str) -> None:
    """Print each line, with any control characters that a name brought into it shown as text."""
    for line in lines:
        print(printable(line))


def shorten(name: str) -> str:
    """Keep only the end of a long name. That is where the names from a converter differ most."""
    return name if len(name) <= _NAME_WIDTH else "..." + name[3 - _NAME_WIDTH :]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], left: int) -> None:
    """The first `left` columns are text, and the rest numbers. No cell is ever cut or wrapped."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, heading in enumerate(headings):
        table.add_column(Text(printable(heading)), justify="left" if position < left else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text("" if cell is None else printable(cell)) for cell in row))
    console = Console(width=1000, highlight=False, file=sys.stdout)
    console.print(table)
