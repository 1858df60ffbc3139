"""Run the float graph on the calibration data, and give each group a scale."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqsim.engine.execution import chunk_rows
from jqsim.engine.interpreter import evaluate_float
from jqsim.engine.ports import join_rows
from jqsim.errors import Error
from jqsim.ir.expressions import Path
from jqsim.ir.graph import Graph, Node
from jqsim.numerics.arrays import as_array, is_traced
from jqsim.numerics.dtypes import IntType
from jqsim.ops.indexing import Gather
from jqsim.quantization.layout import layout_of
from jqsim.quantization.plan import Plan
from jqsim.quantization.ranges import Observer
from jqsim.quantization.scales import calibrated_bases
from jqsim.quantization.state import StartingScales, real_constants

Batch = list[np.ndarray]  # One array for each input of the model.
_UNSEEN_RANGE = -1.0, 1.0  # For a tensor that was zero throughout, such as one after weights that start at zero.


def read_batches(calibration: Any) -> tuple[list[jax.ShapeDtypeStruct], Iterator[Batch]]:
    """The type of one row of each input, and the batches. An iterable is read once, as it is needed."""
    if hasattr(calibration, "shape"):
        calibration = [calibration]
    if not isinstance(calibration, Iterable) or isinstance(calibration, str | Mapping):
        raise Error(f"calibration must be an array or an iterable of batches, not {type(calibration).__name__}.")
    batches = (batch for batch in map(_as_batch, calibration) if len(batch[0]))
    first = next(batches, None)
    if first is None:
        raise Error("The calibration data is empty. Give some rows of typical input; a few hundred are enough.")
    shapes = [x.shape[1:] for x in first]

    def checked(batch: Batch) -> Batch:
        if (found := [x.shape[1:] for x in batch]) != shapes:
            raise Error(f"Calibration batches have rows of shape {shapes} and of shape {found}. Make them the same.")
        return batch

    return [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in first], map(checked, itertools.chain([first], batches))


def _as_batch(batch: Any) -> Batch:
    if is_traced(batch):
        raise Error("jq.prepare needs real calibration values. Call it outside jit.")
    arrays = [np.asarray(as_array(x, "A calibration batch")) for x in (batch if isinstance(batch, tuple) else (batch,))]
    if not all(x.ndim for x in arrays) or len({len(x) for x in arrays}) != 1:
        raise Error(
            "A calibration batch must be an array of rows, or a tuple of them, one for each input of the model."
        )
    return arrays


def as_inputs(graph: Graph, batch: Batch) -> Batch:
    """The batch as float32, or as int32 for the inputs that are indices."""
    arrays = []
    for index, x in zip(graph.inputs, batch, strict=True):
        if graph.tensors[index].scaled:
            arrays.append(x.astype(np.float32))
        elif np.issubdtype(x.dtype, np.integer) and (x.astype(np.int32) == x).all():
            arrays.append(x.astype(np.int32))
        else:
            raise Error(
                f"The model uses {graph.tensors[index].name} as indices, so its data must be integers that fit int32."
            )
    return arrays


def _check_indices(graph: Graph, lookup: Node, indices: np.ndarray) -> None:
    assert isinstance(lookup.op, Gather)
    size = graph.tensors[lookup.inputs[0]].shape[lookup.op.axis]
    if (outside := indices[(indices < 0) | (indices >= size)]).size:
        raise Error(
            f"Layer {graph.name(lookup)!r} has a table of {size} entries, but the calibration data has the index "
            f"{outside[0]}, on which the device would stop. Keep every index from 0 to {size - 1}."
        )


def _chunks(graph: Graph, batches: Iterable[Batch], most: int) -> Iterator[tuple[Batch, int]]:
    """Chunks of one size, so that one compilation serves them all. Each comes with its count of real rows."""
    size = 0
    for batch in batches:
        size = size or max(min(most, len(batch[0])), 2)
        for start in range(0, len(batch[0]), size):
            count = min(size, len(batch[0]) - start)
            chunk = as_inputs(graph, [x[start + np.arange(size) % count] for x in batch])
            if not all(np.isfinite(x).all() for x in chunk):
                raise Error("The calibration data contains NaN or infinity. Replace or drop those rows.")
            if count == 1:  # Rows must differ, or a model that mixes them could pass the check.
                for x in chunk:
                    x[1] = x[1] * 0.5
            yield chunk, count


@jax.jit(static_argnames=("plan", "watched"))
def _run_in_float(
    plan: Plan, watched: tuple[int, ...], variables: Mapping[Path, jax.Array], inputs: Batch
) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
    """The tensors `watched`, and each weight with its channels last, which is how the float layers read it anyway."""
    with jax.default_matmul_precision("highest"):
        constants = real_constants(plan, variables)
        computed = [index for index in watched if index not in constants]
        found = evaluate_float(plan.graph, constants, [jnp.asarray(x)[:, None] for x in inputs], computed)
    tables = {index: constants[index] for index in watched if index in constants}
    members = {index: member for tiles in layout_of(plan).tiles for index, member in tiles.members.items()}
    weights = {index: members[index].channels_last(constants[index]) for index in plan.channel_axes}
    # The layers compute with the rows merged into the first axis. In that shape, returning them compiles no more loops.
    return dict(zip(computed, map(join_rows, found), strict=True)) | tables, weights


def calibrate(
    plan: Plan,
    variables: Mapping[Path, jax.Array],
    batches: Iterable[Batch],
    check: Callable[[Batch, Batch], None],
    method: str,
    percentile: float,
) -> StartingScales:
    """Choose every scale and zero point. `check` is called with each chunk of inputs and the graph's outputs for it."""
    graph, types = plan.graph, [plan.graph.tensors[group.members[0]].int_type for group in plan.groups]
    lookups = [node for node in graph.nodes if isinstance(node.op, Gather)]
    watched = sorted({*(i for group in plan.groups for i in group.observed), *(node.inputs[1] for node in lookups)})
    # If a type with few codes spanned the extremes, nearly all values would fall on one code.
    observers = [Observer("mse" if dtype.bits < 8 and method == "minmax" else method) for dtype in types]
    for chunk, count in _chunks(graph, batches, chunk_rows(graph)):
        tensors, weights = _run_in_float(plan, tuple(watched), variables, chunk)
        found = {i: np.asarray(y).reshape(-1, *graph.tensors[i].shape) for i, y in tensors.items()}
        for node in lookups:
            _check_indices(graph, node, found[node.inputs[1]])
        for index in watched:
            if not np.isfinite(found[index]).all():
                raise Error(
                    f"Layer {graph.tensors[index].name!r} gives NaN or infinity on the calibration data. "
                    "Check the float model's weights and statistics."
                )
        check(chunk, [found[index] for index in graph.outputs])
        for group, observer in zip(plan.groups, observers, strict=True):
            for index, limit in group.observed.items():
                observer.see(found[index][:count].clip(-limit, limit))

    quants = [
        group.fixed or _covering(*observer.range(percentile, dtype.max - dtype.min), dtype)
        for group, observer, dtype in zip(plan.groups, observers, types, strict=True)
    ]
    scales, zero_points = np.array(quants, np.float32).reshape(-1, 2).T
    return StartingScales(scales, zero_points, calibrated_bases(plan, variables, jax.device_get(weights)))


def _covering(low: float, high: float, dtype: IntType) -> tuple[float, int]:
    """The scale and zero point at which the type's codes span this range. An int16's zero point must be 0."""
    if low >= high:
        low, high = _UNSEEN_RANGE
    if dtype.bits == 16:
        return max(-low, high) / dtype.max, 0
    steps = dtype.max - dtype.min
    return (high - low) / steps, dtype.min + round(-low / (high - low) * steps)
