"""The float model that a quantized one should be near to, and the distance between the two."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jqsim.engine.execution import Request, execute
from jqsim.engine.interpreter import evaluate_float
from jqsim.engine.model import contents, numbers
from jqsim.engine.ports import as_rows, pad_rows
from jqsim.engine.schedule import chunk_rows
from jqsim.ops.loops import step_counts
from jqsim.ops.softmax import Softmax
from jqsim.ops.weighted import Weighted
from jqsim.quantization.plan import Plan
from jqsim.quantization.quantizer import as_trained
from jqsim.quantization.simulation import Grid
from jqsim.quantization.state import QuantizerState

Rows = Sequence[Any]  # One array for each input, as [rows, *the file's shape].
Chunks = Iterator[tuple[int, dict[int, np.ndarray]]]  # The number of each chunk's first row, and its tensors.
_FEWEST_IN_CHUNK = 8


def as_graph_rows(plan: Plan, batch: Sequence[np.ndarray]) -> Rows:
    tensors = [plan.graph.tensors[index] for index in plan.graph.inputs]
    rows = zip(as_rows(plan.graph, batch)[0], tensors, strict=True)
    return [np.asarray(x, np.float32 if tensor.scaled else tensor.storage) for x, tensor in rows]


def products_in_row(plan: Plan) -> int:
    """About how much work one row is. It is at least 1."""
    graph, steps = plan.graph, step_counts(plan.graph)
    unknown: Any = dict.fromkeys(range(len(graph.tensors)))
    return max(sum(node.op.macs(graph.site(node, unknown)) * steps.get(node.output, 1) for node in graph.nodes), 1)


def _in_chunks(plan: Plan, rows: Rows) -> Iterator[tuple[int, int, list[np.ndarray]]]:
    """Each chunk's first row, its count of rows, and its arrays. Those have one size, so that they share code."""
    size = np.clip(chunk_rows(plan.graph), _FEWEST_IN_CHUNK, 64).item()
    for start in range(0, len(rows[0]), size):
        yield start, min(size, len(rows[0]) - start), [pad_rows(x[start : start + size], size) for x in rows]


def float_values(
    plan: Plan,
    constants: Mapping[int, Array],
    rows: Rows,
    wanted: tuple[int, ...],
    grids: Mapping[int, Grid] | None = None,
) -> Chunks:
    """The float model's values, with the tensors in `grids` rounded. Other values in those compile nothing."""
    grids = file_grids(plan) | dict(grids or {})
    for start, count, chunk in _in_chunks(plan, rows):
        found = jax.device_get(in_float(plan, wanted, constants, grids, chunk))
        yield start, {index: y[:count] for index, y in zip(wanted, found, strict=True)}


def file_grids(plan: Plan) -> dict[int, Grid]:
    """A loaded file is its own float model, and it has rounded its inputs and clipped its activations all along."""
    grids = {}
    for index in plan.loaded.quants.keys() & plan.graph.activations:
        tensor, (scale, zero_point) = plan.graph.tensors[index], plan.loaded.quants[index]
        if tensor.scaled:
            low, high = (code - int(zero_point) for code in (tensor.int_type.min, tensor.int_type.max))
            grid = Grid.of(np.float32(scale), low, high)
            grids[index] = grid if index in plan.graph.inputs else grid._replace(rounder=np.float32(0))
    return grids


@jax.jit(static_argnames=("plan", "wanted"))
def in_float(
    plan: Plan, wanted: tuple[int, ...], constants: Mapping[int, Array], grids: Mapping[int, Grid], rows: Rows
) -> list[Array]:
    axes = {node.inputs[1]: node.op.channel_axis for node in plan.graph.nodes if isinstance(node.op, Weighted)}

    def rounded(index: int, x: Array) -> Array:
        return grids[index].round(x, axes.get(index)) if index in grids else x

    with jax.default_matmul_precision("highest"):
        return evaluate_float(plan.graph, {i: rounded(i, x) for i, x in constants.items()}, rows, wanted, rounded)


def exact_values(plan: Plan, state: QuantizerState, rows: Rows, wanted: tuple[int, ...], used: Sequence[int]) -> Chunks:
    """The device's integers in real units. The program gives all of `wanted`, and only those `used` are converted."""
    model = as_trained(plan, state)
    graph, quants = contents(model).graph, jax.device_get(contents(model).quants)
    for start, count, chunk in _in_chunks(plan, rows):
        feeds = {
            index: port.quantize(x) if graph.tensors[index].scaled else x
            for index, port, x in zip(graph.inputs, model.inputs, chunk, strict=True)
        }
        codes = dict(zip(wanted, execute(Request(graph, wanted), numbers(model), feeds)[0], strict=True))
        reals = {index: np.asarray(codes[index][:count], np.float32) for index in used}
        for index in filter(lambda index: graph.tensors[index].scaled, reals):
            reals[index] = (reals[index] - np.float32(quants[index].zero_point)) * quants[index].scale
        yield start, reals


def judged(plan: Plan) -> tuple[int, ...]:
    """The outputs, with a softmax's logits in its place. Saturated probabilities err in too few rows to judge by."""
    logits = {node.output: node.inputs[0] for node in plan.graph.nodes if isinstance(node.op, Softmax)}
    return tuple(logits.get(index, index) for index in plan.graph.outputs)


def outputs_of(plan: Plan, chunks: Chunks, indices: Sequence[int] = ()) -> list[np.ndarray]:
    """The outputs for all the rows, or else the tensors `indices`."""
    parts = [[found[index] for index in indices or plan.graph.outputs] for _, found in chunks]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def relative_error(expected: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> float:
    """The error's power over the signal's, as a mean over the outputs."""
    pairs = [(np.ravel(a).astype(np.float64), np.ravel(b)) for a, b in zip(expected, found, strict=True)]
    return float(np.mean([np.square(b - a).sum() / (np.square(a).sum() or 1) for a, b in pairs]))
