"""Show how far a run has come."""

import contextlib
from collections.abc import Iterable, Iterator

from rich.progress import Progress

from jqsim.text import printable
from jqsim.training.cluster import is_leader


@contextlib.contextmanager
def stage(progress: Progress, label: str) -> Iterator[None]:
    """Show a bar for work that has no steps to count."""
    task = progress.add_task(label, total=None, note="")
    yield
    progress.update(task, total=1, completed=1)


def say(progress: Progress, lines: Iterable[str]) -> None:
    """Print lines above the bars."""
    for line in lines if is_leader() else ():
        progress.console.print(printable(line), markup=False, emoji=False, soft_wrap=True)
