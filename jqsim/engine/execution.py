"""Run a frozen graph on any number of rows, in chunks that fit the cache, on all cores."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jqsim.engine import devices
from jqsim.engine.clamping import Value
from jqsim.engine.devices import ROWS
from jqsim.engine.interpreter import Outcome, evaluate
from jqsim.engine.ports import join_rows, pad_rows
from jqsim.engine.schedule import QUICK, Options, chunk_rows, schedule
from jqsim.engine.setup import Setups
from jqsim.errors import Error
from jqsim.ir.graph import Graph
from jqsim.ir.tensor import Quant
from jqsim.numerics.arrays import AnyArray, is_traced
from jqsim.numerics.backends import cpu_only, few_rows
from jqsim.numerics.wide import Wide

Feeds = Mapping[int, AnyArray]  # The key is a tensor, and each array is [rows, *the file's shape].
State = tuple[Array, ...]  # It has the value of each of a graph's states.


class Numbers(NamedTuple):
    """All the arrays that a graph computes with."""

    setups: Setups
    quants: Mapping[int, Quant]
    constants: Mapping[int, Any]


class Request(NamedTuple):
    """Asks for the codes of the tensors `wanted`, followed by the accumulators of the layers `summed`."""

    graph: Graph
    wanted: tuple[int, ...]
    summed: tuple[int, ...] = ()


def _evaluate(request: Request, numbers: Numbers, feeds: Feeds, also: tuple[int, ...] = ()) -> Outcome:
    constants, fed = ({i: Value(codes) for i, codes in part.items()} for part in (numbers.constants, feeds))
    graph, wanted, summed = request
    return evaluate(graph, numbers.setups, numbers.quants, constants, fed, wanted + also, summed)


@functools.partial(jax.jit, static_argnames="request")
def _side_by_side(request: Request, numbers: Numbers, feeds: Feeds) -> Outcome:
    return _evaluate(request, numbers, feeds)


@functools.partial(jax.jit, static_argnames="request")
def _in_turn(request: Request, numbers: Numbers, feeds: Feeds, state: State, count: Array) -> tuple[State, Outcome]:
    """Runs the rows as successive calls. Those from `count` on are padding, and leave the state alone."""
    read, written = (tuple(pair[side] for pair in request.graph.states) for side in (0, 1))

    def call(state: State, row: tuple[Array, Feeds]) -> tuple[State, Outcome]:
        fed = {i: x[None] for i, x in {**row[1], **dict(zip(read, state, strict=True))}.items()}
        outcome = jax.tree.map(lambda y: y[0], _evaluate(request, numbers, fed, written))
        values, updates = outcome.values[: len(request.wanted)], outcome.values[len(request.wanted) :]
        state = tuple(jnp.where(row[0] < count, new.codes, old) for new, old in zip(updates, state, strict=True))
        return state, outcome._replace(values=values)

    return lax.scan(call, state, (jnp.arange(len(feeds[request.graph.inputs[0]])), feeds))


def _chunks(request: Request, depth: int, numbers: Numbers, feeds: Feeds, count: Array) -> Outcome:
    """Runs the rows in `depth` chunks, one after another in the same memory. Rows from `count` on are skipped."""
    if depth == 1:
        return _evaluate(request, numbers, feeds)
    chunks = {i: x.reshape(depth, -1, *x.shape[1:]) for i, x in feeds.items()}

    def one(index: Array) -> Outcome:
        return _side_by_side(request, numbers, {i: x[index] for i, x in chunks.items()})

    def store(index: Array, results: Outcome) -> Outcome:
        return jax.tree.map(lambda whole, y: whole.at[index].set(y), results, one(index))

    empty = jax.tree.map(lambda y: jnp.zeros((depth, *y.shape), y.dtype), jax.eval_shape(one, jnp.int32(0)))
    size = chunks[request.graph.inputs[0]].shape[1]
    return jax.tree.map(join_rows, lax.fori_loop(0, jnp.minimum(-(-count // size), depth), store, empty))


def _block(request: Request, depth: int, mesh: Mesh | None, numbers: Numbers, feeds: Feeds, count: Array) -> Outcome:
    work = functools.partial(_chunks, request, depth)
    if mesh is None:
        return work(numbers, feeds, count)

    def share(numbers: Numbers, feeds: Feeds, count: Array) -> Outcome:
        return work(numbers, feeds, count - lax.axis_index(ROWS) * len(feeds[request.graph.inputs[0]]))

    specs = jax.P(), jax.P(ROWS), jax.P()
    spread = jax.shard_map(share, mesh=mesh, in_specs=specs, out_specs=jax.P(ROWS), check_vma=False)
    return devices.gathered(spread(numbers, feeds, count), mesh)


@functools.cache
def compiled(options: Options) -> Any:
    """The function that runs one block of rows, under `jit` with these compiler options."""
    return jax.jit(_block, static_argnums=(0, 1, 2), compiler_options=dict(options))


def _in_threads(work: Callable[[int], Any], starts: range, threads: int) -> Iterator[Any]:
    """Gives the results in order. With over two threads the first call, which compiles, runs alone."""
    if threads > 2:
        yield work(starts[0])
        starts = starts[1:]
    with ThreadPoolExecutor(threads) as pool:
        running = collections.deque[Future[Any]]()
        for start in starts:
            running.append(pool.submit(work, start))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def execute(
    request: Request,
    numbers: Numbers,
    feeds: Feeds,
    state: State | None = None,
    advance: Callable[[int], Any] = lambda rows: None,
    mesh: Mesh | None = None,
    allocate: Callable[..., np.ndarray] = np.empty,
    optimize: bool = False,
) -> tuple[list[AnyArray], State | None]:
    """What was requested, each as [rows, *shape]. Given a state, the rows are successive calls that carry it on.

    Outside `jit` the results are NumPy arrays from `allocate`, `advance` hears of each block's rows, and rows that
    carry no state are shared out over `mesh`. With `optimize`, even a few rows run the code that many rows would.
    """
    graph, count = request.graph, len(feeds[request.graph.inputs[0]])
    feeds = {i: _in_words(x) if graph.tensors[i].dtype == "uint64" else x for i, x in feeds.items()}
    if is_traced((numbers, feeds, state)):
        if state is None:
            return _results(_traced(request, numbers, feeds, count)), None
        state, outcome = _in_turn(request, numbers, feeds, state, count)
        return _results(outcome), state
    serial = state is not None
    mesh = None if serial else mesh
    size, depth, threads, options = schedule(graph, request.wanted + request.summed, count, mesh, serial, optimize)
    room = size * depth * (mesh.size if mesh else 1)
    step = min(room, size * max(-(-count // (size * threads)), 1)) if threads > 1 else room
    feeds, results = {i: np.asarray(x) for i, x in feeds.items()}, list[np.ndarray]()
    numbers = devices.copied(numbers, mesh) if mesh else numbers

    def work(start: int) -> tuple[int, Outcome]:
        nonlocal state
        block, rows = {i: pad_rows(x[start : start + step], room) for i, x in feeds.items()}, min(step, count - start)
        with jax.core.eval_context(), cpu_only(jax.default_backend() == "cpu"), few_rows(options == QUICK):
            if state is None:
                placed = devices.by_rows(block, mesh)
                outcome = compiled(options)(request, depth, mesh, numbers, placed, np.int32(rows))
            else:
                state, outcome = _in_turn(request, numbers, block, state, np.int32(rows))
        return rows, jax.tree.map(lambda y: np.asarray(y)[:rows], outcome)

    starts = range(0, max(count, 1), step)
    blocks = _in_threads(work, starts, threads) if threads > 1 else map(work, starts)
    for start, (rows, outcome) in zip(starts, blocks, strict=True):
        _refuse_failures(graph, outcome.failures, start)
        parts = [np.asarray(y) for y in _results(outcome)]
        results = results or [allocate((count, *y.shape[1:]), y.dtype) for y in parts]
        for whole, part in zip(results, parts, strict=True):
            whole[start : start + rows] = part
        advance(rows)
    for position, index in enumerate(request.wanted):
        if graph.tensors[index].dtype == "int64":
            results[position] = results[position].astype(np.int64)
        if graph.tensors[index].dtype == "uint64":
            results[position] = results[position].view(np.uint64)[..., 0]
    return results, state


def _in_words(x: AnyArray) -> np.ndarray:
    """JAX has no uint64 arrays, so the two words of each value get an axis of their own."""
    return np.ascontiguousarray(x, np.uint64)[..., None].view(np.uint32)


def _results(outcome: Outcome) -> list[Array | Wide]:
    return [*(value.codes for value in outcome.values), *outcome.accumulators]


def _traced(request: Request, numbers: Numbers, feeds: Feeds, count: int) -> Outcome:
    size = 2 * chunk_rows(request.graph)  # Here XLA splits each loop among the cores.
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
