"""`jq.sensitivity`: how much error each layer adds to a model's outputs at each width."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jqsim.engine.model import IntegerModel
from jqsim.engine.table import as_text
from jqsim.ir.graph import Node
from jqsim.ir.tensor import Tensor
from jqsim.lowering.rules import Rule, as_rules
from jqsim.lowering.widths import weights_form
from jqsim.pipeline import prepare
from jqsim.ptq.refining import MOST_ROWS
from jqsim.ptq.teacher import Rows, as_graph_rows, file_grids, float_values, outputs_of, products_in_row, relative_error
from jqsim.quantization.batches import read_rows
from jqsim.quantization.damage import decibels
from jqsim.quantization.module import TrainableModel, float_state
from jqsim.quantization.narrowing import has_own_weights
from jqsim.quantization.plan import Plan
from jqsim.quantization.quantizer import snapshot
from jqsim.quantization.scales import starting_scale
from jqsim.quantization.simulation import Grid
from jqsim.quantization.state import float_constants
from jqsim.targets import Target

_MEASURED_PRODUCTS = 2**34  # Each measurement runs on about this many products, within the bounds on its rows.
_MEASURED_ROWS = 16, 256


@dataclasses.dataclass(frozen=True)
class LayerCost:
    """The ratio of signal to error at the model's outputs, in dB, if only this layer is rounded. Lower is worse.

    Attributes:
        weights: The ratio by the type of the layer's weights. It is empty for a layer without any.
        activations: The ratio by the type of the layer's output.
        weight_count: The number of its weights.
    """

    weights: dict[str, float]
    activations: dict[str, float]
    weight_count: int


class Sensitivity(dict[str, LayerCost]):
    """The cost of each layer, by name and in running order. It prints as a table."""

    def __repr__(self) -> str:
        rows = []
        for name, cost in self.items():
            ratios = [*map(cost.weights.get, ("int4", "int8")), *map(cost.activations.get, ("int8", "int16"))]
            count = f"{cost.weight_count:,}" if cost.weight_count else ""
            rows.append([name, count, *("" if ratio is None else f"{ratio:.1f}" for ratio in ratios)])
        table = as_text(["layer"], ["weights", "int4 weights", "int8 weights", "int8 output", "int16 output"], rows)
        return f"The model's signal to error in dB, with one layer rounded. Lower is worse.\n{table}"


class Subject:
    """A model and its calibration rows, which can be prepared again and again under other rules."""

    def __init__(self, model: Any, calibration: Any, target: Any, rules: Any, options: Mapping[str, Any]) -> None:
        inputs, self._batch = read_rows(calibration, MOST_ROWS)
        self.is_file, self.rules = isinstance(model, IntegerModel), as_rules(rules)
        self._arguments = model, None if self.is_file else [tuple(inputs.structure.unflatten(self._batch))], target
        self._options = options

    def prepared(self, rules: Sequence[Rule] = ()) -> TrainableModel:
        """The model under these rules and then the user's own. Its health is judged when the user prepares it."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return prepare(*self._arguments, rules=[*rules, *self.rules], **self._options)

    def as_saved(self, qat: TrainableModel) -> IntegerModel:
        """The model whose file has to fit a budget."""
        return qat.freeze()

    def measured_rows(self, plan: Plan) -> Rows:
        count = np.clip(_MEASURED_PRODUCTS // products_in_row(plan), *_MEASURED_ROWS)
        chosen = np.random.default_rng(0).permutation(len(self._batch[0]))[:count]
        return as_graph_rows(plan, [x[chosen] for x in self._batch])


def sensitivity(
    model: Any, calibration: Any, target: str | Target | None = None, *, rules: Sequence[Rule] = (), **options: Any
) -> Sensitivity:
    """Measure what each layer costs with int4 and int8 weights, and with an int8 and an int16 output.

    The arguments are those of `jq.prepare`, so the model may be a float one or an `IntegerModel`. Weights are rounded
    to the nearest code, with the scales that the target allows for their type.
    """
    subject = Subject(model, calibration, target, rules, options)
    qat = subject.prepared()
    return measure(qat, subject.measured_rows(qat._plan))


def weights_as(plan: Plan, node: Node, dtype: str) -> Tensor:
    """The form that a layer's weights would have on the target in this type."""
    operands, result = [plan.graph.tensors[index] for index in node.inputs], plan.graph.tensors[node.output]
    return weights_form(node.op, operands, result, {"weights": dtype}, plan.target)[0]


def measure(qat: TrainableModel, rows: Rows, activations: bool = True) -> Sensitivity:
    """Without `activations`, only the weights are measured."""
    plan, graph, quants = qat._plan, qat._plan.graph, snapshot(qat._plan, qat._state()).quants
    constants = float_constants(plan, float_state(qat).variables)
    computing = [node for node in graph.nodes if graph.tensors[node.output].scaled and not node.op.shares_quant]
    layers = [node for node in computing if plan.loaded.quants or ":" not in graph.name(node)]  # The rest are parts.
    weighted = [node for node in layers if has_own_weights(graph, node)]
    no_grids = {node.output: Grid() for node in layers} | file_grids(plan)
    no_grids |= {n.inputs[1]: Grid(*np.ones((2, graph.tensors[n.inputs[2]].size), np.float32)) for n in weighted}

    def outputs(grids: Mapping[int, Grid]) -> list[np.ndarray]:
        return outputs_of(plan, float_values(plan, constants, rows, graph.outputs, no_grids | dict(grids)))

    def ratio(index: int, scale: Any, low: float, high: float) -> float:
        scales = np.where(scale > 0, scale, 1).astype(np.float32) * np.ones_like(no_grids[index].scale)
        return float(decibels(1, relative_error(expected, outputs({index: Grid.of(scales, low, high)}))))

    expected, found = outputs({}), Sensitivity()
    for node in layers:
        by_weights, by_output, count = {}, {}, 0
        for name in ("int4", "int8") if node in weighted else ():
            form = weights_as(plan, node, name)
            axis, dtype, count = node.op.channel_axis if form.per_channel else None, form.int_type, form.size
            scales = starting_scale(np.asarray(constants[node.inputs[1]]), dtype, axis)
            by_weights[name] = ratio(node.inputs[1], scales, dtype.min, dtype.max)
        dtype, (scale, zero_point) = graph.tensors[node.output].int_type, quants[node.output]
        for bits in (8, 16) if activations else ():  # Either type spans the range that the output has now.
            finer = 2.0 ** (bits - dtype.bits)
            low, high = (np.rint((code - int(zero_point)) * finer) for code in (dtype.min, dtype.max))
            by_output[f"int{bits}"] = ratio(node.output, scale / finer, low, high)
        found[graph.name(node)] = LayerCost(by_weights, by_output, count)
    return found
