"""Choose how a frozen graph runs on some rows: in what chunks, on how many threads, and with which compiler options."""

import collections
import os
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jqsim.ir.graph import Graph
from jqsim.numerics.backends import gpu_paths

# Rows run in chunks whose largest tensor has about this many elements, so that they stay in cache.
CHUNK_ELEMENTS = 2**19
# A call costs about a millisecond, so it runs many chunks. Their inputs and results have at most this many elements.
_BLOCK_ELEMENTS = 2**23
# Giving this many elements takes a few times as long as a call does.
_CALL_ELEMENTS = 2**22
# Without LLVM's optimizer, code compiles a third sooner and runs three times slower. So a program runs that way only
# until it has given this many elements, which loses a few hundredths of a second.
QUICK_ELEMENTS = 2**21

Options = tuple[tuple[str, Any], ...]
_WIDE: Options = (("xla_cpu_prefer_vector_width", 512),)  # This applies only if the processor has such registers.
# When each core has a block of its own, splitting every loop among the cores as well would only add waiting.
_UNSPLIT: Options = (("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),)
QUICK: Options = (("xla_backend_optimization_level", 0), *_UNSPLIT)  # This is for code that runs briefly.

_computed = collections.Counter[int]()  # How many elements each program has given, by the program's hash.


class Schedule(NamedTuple):
    """One call gives one device a block of `depth` chunks. `size` is a power of two, so few shapes compile."""

    size: int
    depth: int = 1
    threads: int = 1
    options: Options = ()


def _power_of_two(rows: int, most: int) -> int:
    return min(1 << max(rows.bit_length() - 1, 0), most)


def _sizes(graph: Graph) -> list[int]:
    return [graph.tensors[i].size for i in graph.activations]


def chunk_rows(graph: Graph) -> int:
    return _power_of_two(CHUNK_ELEMENTS // max(_sizes(graph)), 1024)


def _deserves_optimizing(graph: Graph, results: tuple[int, ...], rows: int) -> bool:
    """Count a call on a few rows, and say whether such calls have now done enough work."""
    program = hash((graph, results, rows))
    _computed[program] += rows * sum(_sizes(graph))
    return _computed[program] > QUICK_ELEMENTS


def schedule(
    graph: Graph, results: tuple[int, ...], count: int, mesh: Mesh | None, serial: bool, optimize: bool
) -> Schedule:
    """Plan a run on `count` rows that gives the tensors `results`. Rows that are `serial` run one after another."""
    enough, sizes = 1 << max(-(-count // (mesh.size if mesh else 1)) - 1, 0).bit_length(), _sizes(graph)
    if serial:
        return Schedule(min(chunk_rows(graph), enough))
    if jax.default_backend() != "cpu":
        # With a few threads, one block is copied to the device while another runs.
        size = min(_power_of_two(32 * CHUNK_ELEMENTS // max(sizes), 2**14), enough)
        return Schedule(size, threads=3 if size < enough and not mesh else 1)
    # A chunk fits one core's own cache, unless more rows are needed to pay for reading the weights.
    # It has at least two rows, because XLA has no fast product for one.
    cached = max(_power_of_two(CHUNK_ELEMENTS // 3 // max(sizes), 1024), 2)
    weights = sum(graph.tensors[i].size for node in graph.nodes for i in graph.weights(node))
    size = max(cached, _power_of_two(5 * weights // sum(sizes), 512))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = 1 if mesh or gpu_paths.value else cores
    if enough > size == cached:
        held = size * sum(graph.tensors[i].size for i in (*graph.inputs, *results))
        deep = max(_power_of_two(_BLOCK_ELEMENTS // held, 128), 8)
        # A block is padded to its full depth, so a deep one needs enough rows.
        return Schedule(size, deep if enough >= size * deep // 2 else 8, threads, _WIDE + _UNSPLIT)
    if enough > size:
        return Schedule(size, 1, threads, _WIDE + _UNSPLIT)
    # A few rows make one chunk, unless each core's share of them is worth a call of its own.
    share = max(_power_of_two(enough // threads, size), _power_of_two(_CALL_ELEMENTS // sum(sizes), enough))
    threads = min(threads, enough // share)
    if not (optimize or _deserves_optimizing(graph, results, share)):
        return Schedule(share, 1, threads, QUICK)
    return Schedule(share, 1, threads, _WIDE + _UNSPLIT if threads > 1 else _WIDE)
