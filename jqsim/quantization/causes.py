"""Say in the user's terms why one tensor cannot be quantized well, and what to do about it."""

import dataclasses
import math

import numpy as np

from jqsim.ops.movement import Concatenate
from jqsim.ops.pooling import AveragePool
from jqsim.quantization.calibration import Calibration
from jqsim.quantization.damage import (
    OUTLIER_FACTOR,
    UNLIKE_FACTOR,
    by_channel,
    listed,
    ordinary_rows,
    usual_peak,
)
from jqsim.quantization.masking import without_masks
from jqsim.quantization.plan import Group, Plan
from jqsim.quantization.ranges import Observer


@dataclasses.dataclass(frozen=True)
class _Suspect:
    """A group of tensors with one scale.

    Attributes:
        values: The float values of the group's last tensor that is read, on the sample, as [rows, *shape].
        low, high: The range that its codes span.
    """

    plan: Plan
    group: Group
    observer: Observer
    values: np.ndarray
    low: float
    high: float
    rows_seen: int

    @property
    def is_input(self) -> bool:
        return not set(self.plan.graph.inputs).isdisjoint(self.group.members)

    def has(self, op: type) -> bool:
        return any(isinstance(node.op, op) and node.output in self.group.members for node in self.plan.graph.nodes)

    @property
    def wider(self) -> str:
        if self.plan.graph.tensors[self.group.members[0]].dtype == "int16":
            return "move that step outside the model"
        return "use 16 bits there and in the layers that read it, as jq.Rule('.*', activations='int16') does"


def likely_cause(plan: Plan, calibration: Calibration, index: int) -> str:
    """Sentences that name the tensor at fault, the cause and the way out."""
    graph, name = plan.graph, plan.graph.tensors[index].name
    number = next((number for number, group in enumerate(plan.groups) if index in group.members), None)
    if number is None or index in plan.constants:
        return f"The first at fault are the constants {name!r}. {_weight_cause(plan, index)}"
    group, scales = plan.groups[number], calibration.scales
    read = max(group.observed.keys() - plan.constants.keys())
    chunks = (without_masks(graph, calibration.simulation.in_float(chunk)) for chunk in calibration.sample.chunks)
    values = np.concatenate([found[read] for found in chunks])[: len(calibration.sample)]
    dtype, limit = graph.tensors[index].int_type, group.observed[read]
    low, high = (scales.activations[number] * (code - scales.zero_points[number]) for code in (dtype.min, dtype.max))
    suspect = _Suspect(
        plan,
        group,
        calibration.observers[number],
        values.clip(-limit, limit).astype(np.float64),
        low,
        high,
        calibration.sample.rows_seen,
    )
    causes = _pinned, _runtime_scale, _outlier, _clipped, _joined, _unlike_channels, _offset, _pooled, _unknown
    cause = next(filter(None, (find(suspect) for find in causes)))
    return f"The first {'tensor' if index in graph.inputs else 'layer'} at fault is {name!r}. {cause}"


def _weight_cause(plan: Plan, index: int) -> str:
    if index in plan.pinned_weights:
        return "The scale that a rule pins does not fit their values. Change that scale, or leave it out."
    return (
        "They join values of unlike ranges on one scale, so the small ones round to zero. If they make up for inputs "
        "in unlike units, standardize those inputs. If they are a mask, apply it just before a softmax or "
        "outside the model."
    )


def _pinned(suspect: _Suspect) -> str:
    if not suspect.group.pinned and (suspect.group.fixed_scale or suspect.group.fixed_zero_point is None):
        return ""
    return (
        f"A rule pins its range to [{suspect.low:.3g}, {suspect.high:.3g}], and its values lie in "
        f"[{suspect.observer.low:.3g}, {suspect.observer.high:.3g}]. Change the rule, or scale the data to match it."
    )


def _runtime_scale(suspect: _Suspect) -> str:
    if not suspect.group.fixed_scale:
        return ""
    return (
        f"The runtime fixes its scale at {suspect.group.fixed_scale:.3g}, which is too coarse for what later layers "
        f"do with its values. Return it and do that outside the model, or {suspect.wider}."
    )


def _outlier(suspect: _Suspect) -> str:
    usual = usual_peak(suspect.values)
    outliers = {row: value for row, value in suspect.observer.extremes if abs(value) > OUTLIER_FACTOR * usual}
    if not usual or not outliers or max(-suspect.low, suspect.high) <= OUTLIER_FACTOR * usual:
        return ""
    row, value = suspect.observer.extremes[0]
    others = f", and so do at least {len(outliers) - 1} more rows" if len(outliers) > 1 else ""
    # Every value of an outlying row may be large in later layers, so the percentile must leave out whole rows.
    percentile = max(math.floor(1000 - 1250 * len(outliers) / suspect.rows_seen) / 10, 90)
    return (
        f"An outlier stretches its range: row {row} of the calibration data gives it the value {value:.4g}, where most "
        f"rows stay within {usual:.3g}{others}. Correct or drop such rows, or calibrate with method='percentile' and "
        f"percentile={percentile}."
    )


def _clipped(suspect: _Suspect) -> str:
    values = suspect.values[ordinary_rows(suspect.values)]
    if np.square(values - values.clip(suspect.low, suspect.high)).sum() <= 0.01 * np.square(values).sum():
        return ""
    return (
        f"The calibration method clips it to [{suspect.low:.3g}, {suspect.high:.3g}], and its values lie in "
        f"[{values.min():.3g}, {values.max():.3g}]. Raise the percentile, or use method='minmax'."
    )


def _joined(suspect: _Suspect) -> str:
    if not suspect.has(Concatenate):
        return ""
    if set(suspect.plan.graph.outputs).isdisjoint(suspect.group.members):
        way_out = f"Scale the parts to similar ranges before you join them, or {suspect.wider}."
    else:
        way_out = "Return the parts as separate outputs, or scale them to similar ranges."
    return (
        "It is joined with values of unlike ranges, and a concatenation has one scale for all its parts, here for "
        f"[{suspect.low:.3g}, {suspect.high:.3g}]. {way_out}"
    )


def _unlike_channels(suspect: _Suspect) -> str:
    for axis in range(suspect.values.ndim - 1, 0, -1):
        peaks = np.abs(by_channel(suspect.values, axis)).max(1)
        small = (peaks > 0) & (peaks * UNLIKE_FACTOR < peaks.max())
        if not small.any():
            continue
        noun = "column" if suspect.is_input else "channel"
        largest = f"{noun} {peaks.argmax()} reaches {peaks.max():.3g}"
        sizes = f"{largest}, and {listed(small, noun)} only {peaks[small].max():.3g}"
        if suspect.is_input:
            return f"Its columns are in unlike units, and share one scale: {sizes}. Standardize each before the model."
        return (
            f"It joins values of unlike ranges on one scale: {sizes}. Bring them to similar ranges, split the layer, "
            f"or {suspect.wider}."
        )
    return ""


def _offset(suspect: _Suspect) -> str:
    mean, spread = suspect.values.mean(), suspect.values.std(0).mean()
    if abs(mean) < UNLIKE_FACTOR * spread:
        return ""
    way_out = "Subtract the mean before the model" if suspect.is_input else "Leave that offset outside the model"
    return (
        f"Its values lie near {mean:.4g} and vary by only {spread:.3g}, but its codes must also reach 0. "
        f"{way_out}, or {suspect.wider}."
    )


def _pooled(suspect: _Suspect) -> str:
    if not suspect.has(AveragePool):
        return ""
    return (
        "An average pool keeps the scale of its input, which is too coarse for the averages. Reshape the windows to "
        "axes of their own and take their mean, which has its own scale."
    )


def _unknown(suspect: _Suspect) -> str:
    return (
        f"Later layers need finer steps than its codes have over [{suspect.low:.3g}, {suspect.high:.3g}]. "
        f"Calibrate with method='mse', or {suspect.wider}."
    )
