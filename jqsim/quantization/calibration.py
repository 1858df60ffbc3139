"""Run the float graph on the calibration data: check the capture, and give each group a scale."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqsim.capture.source import Source
from jqsim.capture.verification import verify
from jqsim.engine.execution import chunk_rows
from jqsim.engine.interpreter import evaluate_float
from jqsim.errors import Error
from jqsim.ir.expressions import evaluate
from jqsim.ir.tensor import Shape
from jqsim.numerics.arrays import as_array, is_traced
from jqsim.quantization.plan import Plan
from jqsim.quantization.ranges import Observer

Batch = list[np.ndarray]  # One array for each input of the model.
_UNSEEN_RANGE = (
    -1.0,
    1.0,
)  # For a tensor that was zero throughout, such as one after zero-initialised weights.


def read_batches(calibration: Any) -> tuple[list[Shape], Iterator[Batch]]:
    """The shape of one row of each input, and the batches. An iterable is read once, as it is needed."""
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

    return shapes, map(checked, itertools.chain([first], batches))


def _as_batch(batch: Any) -> Batch:
    if is_traced(batch):
        raise Error("jq.prepare needs real calibration values. Call it outside jit.")
    arrays = [np.asarray(as_array(x, "A calibration batch")) for x in (batch if isinstance(batch, tuple) else (batch,))]
    if not all(x.ndim for x in arrays) or len({len(x) for x in arrays}) != 1:
        raise Error(
            "A calibration batch must be an array of rows, or a tuple of them, one for each input of the model."
        )
    return arrays


def _chunks(batches: Iterable[Batch], most: int) -> Iterator[tuple[Batch, int]]:
    """Chunks of one size, so that one compilation serves, each with its count of true rows."""
    size = 0
    for batch in batches:
        size = size or max(min(most, len(batch[0])), 2)
        for start in range(0, len(batch[0]), size):
            count = min(size, len(batch[0]) - start)
            chunk = [x[start + np.arange(size) % count].astype(np.float32) for x in batch]
            if not all(np.isfinite(x).all() for x in chunk):
                raise Error("The calibration data contains NaN or infinity. Replace or drop those rows.")
            if count == 1:  # Rows must differ, or a model that mixes them could pass the check.
                for x in chunk:
                    x[1] *= 0.5
            yield chunk, count


def calibrate(
    plan: Plan, source: Source, batches: Iterable[Batch], tolerance: float, method: str, percentile: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's scale and zero point."""
    graph, types = plan.graph, [plan.graph.tensors[group.members[0]].int_type for group in plan.groups]
    watched = sorted(index for group in plan.groups for index in group.observed)

    @jax.jit
    def run(variables: Any, inputs: Batch) -> tuple[dict[int, jax.Array], list[jax.Array]]:
        with jax.default_matmul_precision("highest"):
            values = (jnp.asarray(v, jnp.float32) for v in evaluate(plan.constants.values(), variables))
            found = evaluate_float(
                graph,
                dict(zip(plan.constants, values, strict=True)),
                [jnp.asarray(x)[:, None] for x in inputs],
                watched,
            )
            return dict(zip(watched, found, strict=True)), jax.tree.leaves(source.call(variables, *inputs))

    # With few codes, the extremes would leave nearly all values on one of them.
    observers = [Observer("mse" if dtype.bits < 8 and method == "minmax" else method) for dtype in types]
    for chunk, count in _chunks(batches, chunk_rows(graph)):
        found, expected = jax.device_get(run(source.variables, chunk))
        for index in watched:
            if not np.isfinite(found[index]).all():
                raise Error(
                    f"Layer {graph.tensors[index].name!r} gives NaN or infinity on the calibration data. "
                    "Check the float model's weights and statistics."
                )
        verify(source, chunk, expected, [found[index] for index in graph.outputs], tolerance)
        for group, observer in zip(plan.groups, observers, strict=True):
            for index, limit in group.observed.items():
                observer.see(found[index][:count].clip(-limit, limit))

    scales, zero_points = [], []
    for group, observer, dtype in zip(plan.groups, observers, types, strict=True):
        steps = dtype.max - dtype.min
        low, high = observer.range(percentile, steps)
        low, high = (low, high) if low < high else _UNSEEN_RANGE
        affine = (high - low) / steps, dtype.min + round(-low / (high - low) * steps)
        scale, zero_point = group.fixed or ((max(-low, high) / dtype.max, 0) if dtype.bits == 16 else affine)
        scales.append(scale)
        zero_points.append(zero_point)
    return np.array(scales, np.float32), np.array(zero_points, np.float32)
