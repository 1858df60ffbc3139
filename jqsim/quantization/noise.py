"""Measure how far each layer's integers are from its float values."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jqsim.engine.execution import Request, execute
from jqsim.engine.interpreter import evaluate_float
from jqsim.engine.model import contents, numbers
from jqsim.engine.ports import as_rows, pad_rows
from jqsim.engine.schedule import chunk_rows
from jqsim.engine.table import as_text
from jqsim.errors import Error
from jqsim.ir.tensor import Tensor
from jqsim.quantization.damage import decibels
from jqsim.quantization.plan import Plan
from jqsim.quantization.quantizer import as_trained
from jqsim.quantization.state import QuantizerState, float_constants


@dataclasses.dataclass(frozen=True)
class LayerNoise:
    """One layer's distance from float, which includes all the error that has built up before it.

    Attributes:
        sqnr_db: The power of the float values over that of the error. It is infinite if there is no error.
        clipped: The fraction of the float values that lie outside the range of the layer's codes.
        worst_channel: The position along the last axis with the lowest such ratio, which is `worst_channel_db`.
    """

    sqnr_db: float
    clipped: float
    worst_channel: int
    worst_channel_db: float


class Noise(dict[str, LayerNoise]):
    """The noise of each input and layer, by name and in running order. It prints as a table."""

    def __repr__(self) -> str:
        rows = [
            [name, f"{x.sqnr_db:.1f}", f"{x.clipped:.2%}", str(x.worst_channel), f"{x.worst_channel_db:.1f}"]
            for name, x in self.items()
        ]
        return as_text(["layer"], ["signal / error, dB", "clipped", "worst channel", "its dB"], rows)


class Totals:
    """Running sums over one tensor's values, for each channel and in units of its scale."""

    def __init__(self, tensor: Tensor, scale: Any, zero_point: Any) -> None:
        self._type, self._scale, self._zero_point = tensor.int_type, scale, zero_point
        self._channels = tensor.shape[-1] if tensor.shape else 1
        self._signal, self._noise = np.zeros(self._channels), np.zeros(self._channels)
        self._clipped = self._count = 0

    def add(self, codes: np.ndarray, reals: np.ndarray) -> None:
        ideal = reals.reshape(-1, self._channels).astype(np.float64) / self._scale
        unrounded = ideal + self._zero_point
        self._signal += np.square(ideal).sum(0)
        self._noise += np.square(codes.reshape(ideal.shape) - unrounded).sum(0)
        self._clipped += int(((unrounded < self._type.min - 0.5) | (unrounded > self._type.max + 0.5)).sum())
        self._count += ideal.size

    def result(self) -> LayerNoise:
        # A channel that is zero in float has no ratio to speak of.
        by_channel = np.where(self._signal > 0, decibels(self._signal, self._noise), np.inf)
        whole, worst = float(decibels(self._signal.sum(), self._noise.sum())), int(by_channel.argmin())
        return LayerNoise(whole, self._clipped / self._count, worst, float(by_channel[worst]))


@jax.jit(static_argnames=("plan", "wanted"))
def in_float(plan: Plan, state: QuantizerState, rows: Sequence[Array], wanted: tuple[int, ...]) -> list[Array]:
    """The tensors `wanted`, with nothing rounded. They and the inputs are [rows, *the file's shape]."""
    with jax.default_matmul_precision("highest"):
        return evaluate_float(plan.graph, float_constants(plan, state.variables), rows, wanted)


def measure(plan: Plan, state: QuantizerState, floats: QuantizerState, inputs: Sequence[Any]) -> Noise:
    """Run the frozen model and the float graph on these inputs, a chunk at a time."""
    graph, model = plan.graph, as_trained(plan, state)
    rows, quants = [np.asarray(x) for x in as_rows(graph, inputs)[0]], jax.device_get(contents(model).quants)
    if not len(rows[0]):
        raise Error("qat.noise needs at least one row of input. A few hundred typical ones are enough.")
    wanted = tuple(index for index in graph.activations if graph.tensors[index].scaled)
    totals = [Totals(graph.tensors[index], *quants[index]) for index in wanted]
    types = [np.float32 if graph.tensors[i].scaled else graph.tensors[i].storage for i in graph.inputs]
    size = min(chunk_rows(graph), len(rows[0]))
    for start in range(0, len(rows[0]), size):
        count, chunk = min(size, len(rows[0]) - start), [pad_rows(x[start : start + size], size) for x in rows]
        feeds = {i: port.quantize(x) for i, port, x in zip(graph.inputs, model.inputs, chunk, strict=True)}
        all_codes, _ = execute(Request(contents(model).graph, wanted), numbers(model), feeds)
        all_reals = in_float(plan, floats, [x.astype(dtype) for x, dtype in zip(chunk, types, strict=True)], wanted)
        for total, codes, reals in zip(totals, all_codes, jax.device_get(all_reals), strict=True):
            total.add(codes[:count], reals[:count])
    return Noise({graph.tensors[index].name: total.result() for index, total in zip(wanted, totals, strict=True)})
