"""Measure each layer of a trained model: its noise against float, its saturation and its accumulator's headroom."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jqsim.analysis.inspection import inspect
from jqsim.engine.execution import Request, chunk_rows, execute
from jqsim.engine.hazards import width
from jqsim.engine.interpreter import evaluate_float
from jqsim.engine.model import IntegerModel, contents, find_accumulators, numbers
from jqsim.kernels.base import Sums
from jqsim.numerics.dtypes import IntType
from jqsim.quantization.module import TrainableModel
from jqsim.quantization.state import real_constants
from jqsim.training.data.rows import Rows

MAX_MEASURED_ROWS = 256
_KEYS_FROM_INSPECT = ("name", "operator", "macs", "weight_bytes", "accumulator_bits", "accumulator_limit")


def in_float(qat: TrainableModel, x: jax.Array, wanted: Sequence[int]) -> list[jax.Array]:
    """The tensors `wanted`, each as [rows, *shape], from the model's graph and weights with nothing rounded."""
    plan = qat._plan
    kept = {index: value.codes if value.real is None else value.real for index, value in plan.loaded.kept.items()}
    constants = kept | real_constants(plan, qat._state().variables)
    return evaluate_float(plan.graph, constants, [x[:, None]], wanted)


@dataclasses.dataclass
class _Noise:
    """Running totals over one tensor's values, in units of its scale."""

    signal_power: float = 0.0
    noise_power: float = 0.0
    saturated: int = 0
    values: int = 0

    def add(self, codes: np.ndarray, reals: np.ndarray, scale: Any, zero_point: Any, limits: IntType) -> None:
        ideal = reals.astype(np.float64) / scale
        self.signal_power += np.square(ideal).sum()
        self.noise_power += np.square(codes.astype(np.float64) - zero_point - ideal).sum()
        self.saturated += ((ideal + zero_point < limits.min - 0.5) | (ideal + zero_point > limits.max + 0.5)).sum()
        self.values += ideal.size

    def sqnr_db(self) -> float | None:
        if not (0 < self.signal_power < np.inf and self.noise_power):
            return None
        return round(float(10 * np.log10(self.signal_power / self.noise_power)), 2)

    def saturated_fraction(self) -> float | None:
        return float(self.saturated / self.values) if self.values else None


def measure_layers(qat: TrainableModel, model: IntegerModel, rows: Rows) -> list[dict[str, Any]]:
    """Measure on an evenly spread sample of `rows`. A layer's noise includes all that has built up before it."""
    graph, quants = contents(model).graph, jax.device_get(contents(model).quants)
    outputs, accumulating = graph.layers, find_accumulators(graph, None)
    run_in_float = jax.jit(lambda qat, x: in_float(qat, x, outputs))

    count = min(len(rows), MAX_MEASURED_ROWS)
    batch_size = min(chunk_rows(graph), count)
    sample = np.linspace(0, len(rows) - 1, count).astype(int)[: count // batch_size * batch_size]
    noise = {index: _Noise() for index in outputs}
    bits_seen = dict.fromkeys(accumulating, 0)
    for batch in sample.reshape(batch_size, -1).T:
        x = rows[batch]
        feeds = {graph.inputs[0]: np.asarray(model.inputs[0].quantize(x))[:, None]}
        results, _ = execute(Request(graph, outputs, accumulating), numbers(model), feeds)
        all_codes, all_sums = results[: len(outputs)], results[len(outputs) :]
        for index, codes, reals in zip(outputs, all_codes, jax.device_get(run_in_float(qat, x)), strict=True):
            if graph.tensors[index].scaled:
                scale, zero_point = quants[index]
                noise[index].add(codes, reals, scale, zero_point, graph.tensors[index].int_type)
        for index, sums in zip(accumulating, all_sums, strict=True):
            bits_seen[index] = max(bits_seen[index], width(Sums(int(sums.min()), int(sums.max()))))

    return [
        {
            **{key: layer[key] for key in _KEYS_FROM_INSPECT},
            "shape": layer["output"]["shape"],
            "type": layer["output"].get("narrow", layer["output"]["dtype"]),
            "sqnr_db": noise[index].sqnr_db(),
            "saturated": noise[index].saturated_fraction(),
            "accumulator_bits_seen": bits_seen.get(index),
        }
        for index, layer in zip(outputs, inspect(model)["layers"], strict=True)
    ]
