"""How each layer of a trained model fares: its noise against float, its saturation and its accumulator's headroom."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jqsim.analysis.inspection import inspect
from jqsim.engine.execution import Request, chunk_rows, execute
from jqsim.engine.hazards import width
from jqsim.engine.interpreter import evaluate_float
from jqsim.engine.model import IntegerModel, find_accumulators, numbers
from jqsim.kernels.base import Sums
from jqsim.quantization import quantizers
from jqsim.quantization.module import TrainableModel
from jqsim.training.data.rows import Rows

MOST_ROWS = 256


def in_float(qat: TrainableModel, x: jax.Array, wanted: Sequence[int]) -> list[jax.Array]:
    """The same graph and weights with nothing rounded, each tensor as [rows, *shape]."""
    plan = qat._plan
    kept = {index: value.codes if value.real is None else value.real for index, value in plan.origin.kept.items()}
    constants = kept | quantizers.real_constants(plan, qat._state().variables)
    return evaluate_float(plan.graph, constants, [x[:, None]], wanted)


def layers(qat: TrainableModel, model: IntegerModel, rows: Rows) -> list[dict[str, Any]]:
    """On rows spread evenly through `rows`. The noise is all that has built up by that layer."""
    graph, described = model._graph, inspect(model)["layers"]
    wanted, summed = graph.layers, find_accumulators(graph, None)
    count = min(len(rows), MOST_ROWS)
    size, chosen = min(chunk_rows(graph), count), np.linspace(0, len(rows) - 1, count).astype(int)
    floats = jax.jit(lambda qat, x: in_float(qat, x, wanted))
    totals, peaks = {index: np.zeros(4) for index in wanted}, dict.fromkeys(summed, 0)
    for part in chosen[: count // size * size].reshape(size, -1).T:
        x = rows[part]
        feeds = {graph.inputs[0]: np.asarray(model.inputs[0].quantize(x))[:, None]}
        found, _ = execute(Request(graph, wanted, summed), numbers(model), feeds)
        for index, codes, real in zip(wanted, found, jax.device_get(floats(qat, x)), strict=False):
            if (tensor := graph.tensors[index]).scaled:
                scale, zero_point = jax.device_get(model._quants[index])
                ideal, limits = real.astype(np.float64) / scale, tensor.int_type
                clipped = (ideal + zero_point < limits.min - 0.5) | (ideal + zero_point > limits.max + 0.5)
                error = codes.astype(np.float64) - zero_point - ideal
                totals[index] += np.square(ideal).sum(), np.square(error).sum(), clipped.sum(), ideal.size
        for index, sums in zip(summed, found[len(wanted) :], strict=True):
            peaks[index] = max(peaks[index], width(Sums(int(sums.min()), int(sums.max()))))
    results = []
    for index, layer in zip(wanted, described, strict=True):
        signal, noise, clipped, values = totals[index]
        kept = ("name", "operator", "macs", "weight_bytes", "accumulator_bits", "accumulator_limit")
        measured = {
            "shape": layer["output"]["shape"],
            "type": layer["output"].get("narrow", layer["output"]["dtype"]),
            "sqnr_db": round(float(10 * np.log10(signal / noise)), 2) if 0 < signal < np.inf and noise else None,
            "saturated": float(clipped / values) if values else None,
            "accumulator_bits_seen": peaks.get(index),
        }
        results.append({key: layer[key] for key in kept} | measured)
    return results
