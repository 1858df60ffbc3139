"""Run a frozen graph on any number of rows, in chunks that fit the cache."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.errors import Error
from jqsim.graph.interpreter import Outcome, Value, evaluate
from jqsim.graph.ports import join_rows, pad_rows
from jqsim.graph.setup import Setups
from jqsim.graph.structure import Graph
from jqsim.numerics.arrays import AnyArray, is_traced
from jqsim.numerics.wide import Wide
from jqsim.ops.base import Quant

# Rows run in chunks whose largest tensor has about this many elements, so that they stay in cache.
CHUNK_ELEMENTS = 2**19

Feeds = Mapping[int, AnyArray]  # By tensor, each as [rows, *the file's shape].
State = tuple[Array, ...]


class Numbers(NamedTuple):
    """All the arrays that a graph computes with."""

    setups: Setups
    quants: Mapping[int, Quant]
    constants: Mapping[int, Any]


class Request(NamedTuple):
    graph: Graph
    wanted: tuple[int, ...]  # Tensors.
    summed: tuple[int, ...] = ()  # Layers whose accumulators follow them in the results.


def chunk_rows(graph: Graph) -> int:
    largest = max(graph.tensors[i].size for i in graph.activations)
    return 1 << min(max((CHUNK_ELEMENTS // largest).bit_length() - 1, 0), 10)


def _evaluate(request: Request, numbers: Numbers, feeds: Feeds, also: tuple[int, ...] = ()) -> Outcome:
    constants, fed = ({i: Value(codes) for i, codes in part.items()} for part in (numbers.constants, feeds))
    graph, wanted, summed = request
    return evaluate(graph, numbers.setups, numbers.quants, constants, fed, wanted + also, summed)


@functools.partial(jax.jit, static_argnames="request")
def _side_by_side(request: Request, numbers: Numbers, feeds: Feeds) -> Outcome:
    return _evaluate(request, numbers, feeds)


@functools.partial(jax.jit, static_argnames="request")
def _in_turn(request: Request, numbers: Numbers, feeds: Feeds, state: State, count: Array) -> tuple[State, Outcome]:
    """Rows as successive calls. Those from `count` on are padding, and leave the state alone."""
    read, written = (tuple(pair[side] for pair in request.graph.states) for side in (0, 1))

    def call(state: State, row: tuple[Array, Feeds]) -> tuple[State, Outcome]:
        fed = {i: x[None] for i, x in {**row[1], **dict(zip(read, state, strict=True))}.items()}
        outcome = jax.tree.map(lambda y: y[0], _evaluate(request, numbers, fed, written))
        values, updates = outcome.values[: len(request.wanted)], outcome.values[len(request.wanted) :]
        state = tuple(jnp.where(row[0] < count, new.codes, old) for new, old in zip(updates, state, strict=True))
        return state, outcome._replace(values=values)

    return lax.scan(call, state, (jnp.arange(len(feeds[request.graph.inputs[0]])), feeds))


def execute(
    request: Request,
    numbers: Numbers,
    feeds: Feeds,
    state: State | None = None,
    advance: Callable[[int], Any] = lambda rows: None,
) -> tuple[list[AnyArray], State | None]:
    """What was requested, each as [rows, *shape]. Given a state, the rows are successive calls that carry it on.

    Outside `jit` the results are NumPy arrays, and `advance` hears of each chunk's rows.
    """
    graph, count = request.graph, len(feeds[request.graph.inputs[0]])
    if is_traced((numbers, feeds, state)):
        if state is None:
            return _results(_traced(request, numbers, feeds, count)), None
        state, outcome = _in_turn(request, numbers, feeds, state, count)
        return _results(outcome), state
    # Chunks are padded to a power of two, so that few shapes are ever compiled.
    size = min(chunk_rows(graph), 1 << max(count - 1, 0).bit_length())
    feeds, results = {i: np.asarray(x) for i, x in feeds.items()}, list[np.ndarray]()
    for start in range(0, max(count, 1), size):
        chunk, rows = {i: pad_rows(x[start : start + size], size) for i, x in feeds.items()}, min(size, count - start)
        with jax.core.eval_context():
            if state is None:
                outcome = _side_by_side(request, numbers, chunk)
            else:
                state, outcome = _in_turn(request, numbers, chunk, state, np.int32(rows))
        outcome = jax.tree.map(lambda y, rows=rows: y[:rows], jax.device_get(outcome))
        _refuse_failures(graph, outcome.failures, start)
        parts = [np.asarray(y) for y in _results(outcome)]
        results = results or [np.empty((count, *y.shape[1:]), y.dtype) for y in parts]
        for whole, part in zip(results, parts, strict=True):
            whole[start : start + rows] = part
        advance(rows)
    for position, index in enumerate(request.wanted):
        if graph.tensors[index].dtype == "int64":
            results[position] = results[position].astype(np.int64)
    return results, state


def _results(outcome: Outcome) -> list[Array | Wide]:
    return [*(value.codes for value in outcome.values), *outcome.accumulators]


def _traced(request: Request, numbers: Numbers, feeds: Feeds, count: int) -> Outcome:
    size = chunk_rows(request.graph)
    if count <= size:
        return _side_by_side(request, numbers, feeds)
    chunks = {i: pad_rows(x, count + -count % size).reshape(-1, size, *x.shape[1:]) for i, x in feeds.items()}
    outcome = lax.map(lambda chunk: _side_by_side(request, numbers, chunk), chunks)
    return jax.tree.map(lambda y: join_rows(y)[:count], outcome)


def _refuse_failures(graph: Graph, failures: Mapping[int, Any], start: int) -> None:
    for node in graph.nodes:
        if node.output in failures and failures[node.output].any():
            raise Error(
                f"Layer {graph.name(node)!r} ({node.op.kind}) cannot run on row "
                f"{start + int(failures[node.output].argmax())}: {node.op.failure}. Correct or drop that row."
            )
