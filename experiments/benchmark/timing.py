"""What the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

ON_GPU = jax.default_backend() != "cpu"


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def in_turn(contenders: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """Each one's median time. They take turns, so that they share whatever else the machine is doing."""
    times = [[*map(seconds, contenders)] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [headings, ["---"] * len(headings), *rows])
