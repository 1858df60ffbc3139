"""Measure each layer of a trained model: its noise against float, its saturation and its accumulator's headroom."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim.analysis.inspection import inspect
from jqsim.engine.execution import Request, execute
from jqsim.engine.hazards import width
from jqsim.engine.model import contents, find_accumulators, numbers
from jqsim.engine.schedule import chunk_rows
from jqsim.kernels.base import Sums
from jqsim.ops.loops import LoopPart, step_counts
from jqsim.ptq.refining import Gain
from jqsim.ptq.teacher import as_graph_rows, in_float
from jqsim.quantization.module import TrainableModel, float_state
from jqsim.quantization.noise import LayerNoise, Totals
from jqsim.quantization.quantizer import as_trained
from jqsim.quantization.simulation import Grid
from jqsim.quantization.state import float_constants
from jqsim.training.data.rows import Rows

MAX_MEASURED_ROWS = 256
_KEYS_FROM_INSPECT = ("name", "operator", "macs", "weight_bytes", "accumulator_bits", "accumulator_limit")


class Measures(NamedTuple):
    layers: list[dict[str, Any]]  # As `metrics.json` has them.
    noise: dict[int, LayerNoise]  # For each layer that has a scale, by the index of its output.
    # Each of these has an array of the measured rows for each of the model's inputs or outputs.
    input_codes: list[np.ndarray]
    output_codes: list[np.ndarray]
    float_outputs: list[np.ndarray]  # Nothing is rounded in these.
    integer_outputs: list[np.ndarray]  # These are the codes, dequantized.


def finite_decibels(value: float) -> float | None:
    """JSON has no infinity, so a ratio without any error is None."""
    return round(value, 2) if np.isfinite(value) else None


def gain_metrics(gain: Gain | None) -> dict[str, Any] | None:
    if gain is None:
        return None
    return {"rows": gain.rows, "before_db": finite_decibels(gain.before_db), "after_db": finite_decibels(gain.after_db)}


def _noise_keys(noise: LayerNoise | None) -> dict[str, Any]:
    return {
        "sqnr_db": noise and finite_decibels(noise.sqnr_db),
        "saturated": noise and noise.clipped,
        "worst_channel": noise and noise.worst_channel,
        "worst_channel_db": noise and finite_decibels(noise.worst_channel_db),
    }


def measure_layers(
    qat: TrainableModel,
    inputs: Sequence[Rows | np.ndarray],
    most_rows: int = MAX_MEASURED_ROWS,
    grids: Mapping[int, Grid] | None = None,
) -> Measures:
    """Measure on an evenly spread sample of the rows. A layer's noise includes all that has built up before it.

    The float model rounds or clips the tensors that are in `grids`.
    """
    plan, constants = qat._plan, float_constants(qat._plan, float_state(qat).variables)
    model = as_trained(plan, qat._state())  # In the file, the layers inside a loop cannot be read.
    graph, quants = contents(model).graph, jax.device_get(contents(model).quants)
    markers, steps = {node.output for node in graph.nodes if isinstance(node.op, LoopPart)}, step_counts(graph)
    outputs, accumulating = [i for i in graph.layers if i not in markers], find_accumulators(graph, None)
    wanted = tuple(dict.fromkeys((*outputs, *graph.outputs)))

    count = min(len(inputs[0]), most_rows)
    batch_size = min(chunk_rows(graph), count)
    sample = np.linspace(0, len(inputs[0]) - 1, count).astype(int)[: count // batch_size * batch_size]
    totals = {i: Totals(graph.tensors[i], *quants[i]) for i in wanted if graph.tensors[i].scaled}
    input_codes, output_codes, float_outputs = [], [], []
    bits_seen = dict.fromkeys(accumulating, 0)
    for batch in sample.reshape(batch_size, -1).T:
        rows = as_graph_rows(plan, [x[batch] for x in inputs])
        input_codes.append([np.asarray(port.quantize(x)) for port, x in zip(model.inputs, rows, strict=True)])
        feeds = dict(zip(graph.inputs, input_codes[-1], strict=True))
        results, _ = execute(Request(graph, wanted, accumulating), numbers(model), feeds)
        codes, all_sums = dict(zip(wanted, results, strict=False)), results[len(wanted) :]
        reals = dict(zip(wanted, jax.device_get(in_float(plan, wanted, constants, grids or {}, rows)), strict=True))
        for index, total in totals.items():
            total.add(codes[index], reals[index])
        float_outputs.append([reals[index] for index in graph.outputs])
        output_codes.append([codes[index] for index in graph.outputs])
        for index, sums in zip(accumulating, all_sums, strict=True):
            bits_seen[index] = max(bits_seen[index], width(Sums(int(sums.min()), int(sums.max()))))

    noise = {index: total.result() for index, total in totals.items()}
    layers = [
        {
            **{key: layer[key] for key in _KEYS_FROM_INSPECT},
            "macs": layer["macs"] * steps.get(index, 1),
            "shape": layer["output"]["shape"],
            "type": layer["output"].get("narrow", layer["output"]["dtype"]),
            **_noise_keys(noise.get(index)),
            "accumulator_bits_seen": bits_seen.get(index),
        }
        for index, layer in zip(graph.layers, inspect(model)["layers"], strict=True)
        if index not in markers
    ]
    final_codes = _joined(output_codes)
    integer_outputs = [np.asarray(port.dequantize(y)) for port, y in zip(model.outputs, final_codes, strict=True)]
    return Measures(layers, noise, _joined(input_codes), final_codes, _joined(float_outputs), integer_outputs)


def _joined(batches: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]
