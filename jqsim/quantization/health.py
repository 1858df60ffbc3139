"""The health check: does the model survive its calibrated scales, and if not, which tensor is the first at fault?

Compiling the integer kernels would add a third to the wait for the first training step. So the check rounds each tensor
to its scale inside the float program that calibration has compiled already.
"""

import bisect
from collections.abc import Sequence

import numpy as np

from jqsim.quantization.calibration import Calibration
from jqsim.quantization.causes import likely_cause
from jqsim.quantization.damage import damage
from jqsim.quantization.plan import Plan

RUINED = "Quantization has ruined this model"  # This starts the one warning that comes from measuring the outputs.


class QuantizationWarning(UserWarning):
    """Quantization has left the model far from its float self, although its integers match the device's."""


def examine(plan: Plan, calibration: Calibration) -> str:
    """The text of a warning, or "" if the model is healthy."""
    return _constant_data(plan, calibration) or _far_off(plan, calibration) or _head_of_zeros(plan, calibration)


def output_damage(plan: Plan, expected: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> str:
    """A clause about the first output that is far from float, or "". Each array is [rows, *shape], in real units."""
    graph = plan.file_graph
    for index, wanted, got in zip(graph.outputs, expected, found, strict=True):
        resolutions = [group.fixed_scale for group in plan.groups if index in group.members and not group.pinned]
        if clause := damage(graph.tensors[index].name, wanted, got, *resolutions):
            return clause
    return ""


def _constant_data(plan: Plan, calibration: Calibration) -> str:
    graph, sample = plan.graph, calibration.sample
    advice = "so its ranges say nothing about real input, which would be clipped. Calibrate on typical rows."
    if all(group.fixed_scale for group in plan.groups):
        return ""
    if not sample.varies and (sample.rows_seen > 1 or all(x.min() == x.max() for x in sample.inputs)):
        return f"The calibration data for {graph.tensors[graph.inputs[0]].name!r} is constant, {advice}"
    for group, observer in zip(plan.groups, calibration.observers, strict=True):
        inputs = [index for index in graph.inputs if index in group.members]
        if inputs and group.observed and observer.low == observer.high and not group.fixed_scale:
            return f"The calibration data for {graph.tensors[inputs[0]].name!r} is a constant 0, {advice}"
    return ""


def _head_of_zeros(plan: Plan, calibration: Calibration) -> str:
    """Weights that start at zero make an output constant, which leaves no range to calibrate."""
    if all(calibration.simulation.weights[index].any() for index in plan.channel_axes if plan.constants[index].paths):
        return ""
    free = {index for group in plan.groups if not group.fixed_scale for index in group.members}
    for index, values in zip(plan.graph.outputs, calibration.sample.outputs, strict=True):
        if index in free and len(values) > 1 and (values == values[0]).all():
            name = plan.graph.tensors[index].name
            return (
                f"The output {name!r} is the same on every calibration row, because some weights start at zero. So its "
                "range is a guess, and it will clip if training needs much larger values. Train in float first, or pin "
                f"the range that your targets need with jq.Rule({name!r}, scale=..., zero_point=...)."
            )
    return ""


def _far_off(plan: Plan, calibration: Calibration) -> str:
    graph, sample = plan.graph, calibration.sample
    chunks = sample.chunks
    # The user expects error from a narrow type, and a range that is not calibrated holds for any input.
    bounded = {index for group in plan.groups if not group.observed for index in group.members}
    in_order = dict.fromkeys([*graph.inputs, *(i for node in graph.nodes for i in (*node.inputs, node.output))])
    tensors = [graph.tensors[index] for index in in_order]
    suspects = [
        index
        for index, tensor in zip(in_order, tensors, strict=True)
        if tensor.scaled and tensor.dtype in ("int8", "int16") and not tensor.narrow and index not in bounded
    ]

    def damage_from_first(count: int) -> str:
        found = calibration.simulation.rounding(set(suspects[:count]), calibration.scales, chunks)
        return output_damage(plan, sample.outputs, [y[: len(sample)] for y in found])

    clause = damage_from_first(len(suspects))
    if not clause:
        return ""
    culprit = suspects[bisect.bisect(range(1, len(suspects)), False, key=lambda count: bool(damage_from_first(count)))]
    return (
        f"{RUINED}: on the calibration data, {clause}. "
        f"{likely_cause(plan, calibration, culprit)} qat.noise(x) shows the error of each layer."
    )
