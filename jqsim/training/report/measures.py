"""Measure each layer of a trained model: its noise against float, its saturation and its accumulator's headroom."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim.analysis.inspection import inspect
from jqsim.engine.execution import Request, chunk_rows, execute
from jqsim.engine.hazards import width
from jqsim.engine.model import contents, find_accumulators, numbers
from jqsim.kernels.base import Sums
from jqsim.ops.loops import LoopPart, step_counts
from jqsim.quantization.module import TrainableModel
from jqsim.quantization.noise import LayerNoise, Totals, in_float
from jqsim.quantization.quantizer import as_trained
from jqsim.training.data.rows import Rows

MAX_MEASURED_ROWS = 256
_KEYS_FROM_INSPECT = ("name", "operator", "macs", "weight_bytes", "accumulator_bits", "accumulator_limit")


class Measures(NamedTuple):
    layers: list[dict[str, Any]]  # As `metrics.json` has them.
    noise: dict[int, LayerNoise]  # For each layer that has a scale, by the index of its output.
    float_outputs: np.ndarray  # The model's outputs on the measured rows, with nothing rounded.
    integer_outputs: np.ndarray  # The same from the integers, dequantized.


def _decibels(value: float) -> float | None:
    return round(value, 2) if np.isfinite(value) else None


def _noise_keys(noise: LayerNoise | None) -> dict[str, Any]:
    return {
        "sqnr_db": noise and _decibels(noise.sqnr_db),
        "saturated": noise and noise.clipped,
        "worst_channel": noise and noise.worst_channel,
        "worst_channel_db": noise and _decibels(noise.worst_channel_db),
    }


def measure_layers(qat: TrainableModel, rows: Rows) -> Measures:
    """Measure on an evenly spread sample of `rows`. A layer's noise includes all that has built up before it."""
    plan, state = qat._plan, qat._state()
    model = as_trained(plan, state)  # In the file, the layers inside a loop cannot be read.
    graph, quants = contents(model).graph, jax.device_get(contents(model).quants)
    markers, steps = {node.output for node in graph.nodes if isinstance(node.op, LoopPart)}, step_counts(graph)
    outputs, accumulating = [i for i in graph.layers if i not in markers], find_accumulators(graph, None)
    wanted = tuple(dict.fromkeys((*outputs, *graph.outputs)))

    count = min(len(rows), MAX_MEASURED_ROWS)
    batch_size = min(chunk_rows(graph), count)
    sample = np.linspace(0, len(rows) - 1, count).astype(int)[: count // batch_size * batch_size]
    totals = {i: Totals(graph.tensors[i], *quants[i]) for i in wanted if graph.tensors[i].scaled}
    float_outputs, output_codes = [], []
    bits_seen = dict.fromkeys(accumulating, 0)
    for batch in sample.reshape(batch_size, -1).T:
        x = rows[batch]
        feeds = {graph.inputs[0]: np.asarray(model.inputs[0].quantize(x))[:, None]}
        results, _ = execute(Request(graph, wanted, accumulating), numbers(model), feeds)
        codes, all_sums = dict(zip(wanted, results, strict=False)), results[len(wanted) :]
        reals = dict(zip(wanted, jax.device_get(in_float(plan, state, [x[:, None]], wanted)), strict=True))
        for index, total in totals.items():
            total.add(codes[index], reals[index])
        float_outputs.append(reals[graph.outputs[0]])
        output_codes.append(codes[graph.outputs[0]])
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
    integer_outputs = np.asarray(model.outputs[0].dequantize(np.concatenate(output_codes)))
    return Measures(layers, noise, np.concatenate(float_outputs), integer_outputs)
