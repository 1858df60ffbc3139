"""Run the float graph on the calibration data, and give each group a scale."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jqsim.errors import Error
from jqsim.ir.expressions import Path
from jqsim.ir.graph import Graph, Node
from jqsim.numerics.dtypes import IntType
from jqsim.ops.indexing import Gather
from jqsim.quantization.batches import Batch, Sample, chunks
from jqsim.quantization.lookups import without_flat_ends
from jqsim.quantization.masking import without_masks
from jqsim.quantization.plan import Group, Plan
from jqsim.quantization.ranges import Observer
from jqsim.quantization.scales import calibrated_bases
from jqsim.quantization.simulation import Simulation
from jqsim.quantization.state import StartingScales

_UNSEEN_RANGE = -1.0, 1.0  # For a tensor that was zero throughout, such as one after weights that start at zero.


class Calibration(NamedTuple):
    """The scales, and what the health check needs to judge them. There is one observer for each group."""

    scales: StartingScales
    simulation: Simulation
    observers: list[Observer]
    sample: Sample


def calibrate(
    plan: Plan,
    variables: Mapping[Path, jax.Array],
    batches: Iterable[Batch],
    check: Callable[[Batch, Batch], None],
    method: str,
    percentile: float,
) -> Calibration:
    """Choose every scale and zero point. `check` is called with each chunk of inputs and the graph's outputs for it."""
    graph, types = plan.graph, [plan.graph.tensors[group.members[0]].int_type for group in plan.groups]
    simulation, sample = Simulation(plan, variables), Sample(graph)
    # If a type with few codes spanned the extremes, nearly all values would fall on one code.
    observers = [Observer("mse" if dtype.bits < 8 and method == "minmax" else method) for dtype in types]
    for chunk, count in chunks(graph, batches):
        found = simulation.in_float(chunk)
        _check_values(graph, found)
        outputs = [found[index] for index in graph.outputs]
        check(chunk, outputs)
        found = without_flat_ends(graph, without_masks(graph, found))
        for group, observer in zip(plan.groups, observers, strict=True):
            for index, limit in group.observed.items():
                observer.see(found[index][:count].clip(-limit, limit), sample.rows_seen)
        sample.see(chunk, outputs, count)

    quants = [
        _covering(*observer.range(percentile, dtype.max - dtype.min), dtype, group)
        for group, observer, dtype in zip(plan.groups, observers, types, strict=True)
    ]
    scales, zero_points = np.array(quants, np.float32).reshape(-1, 2).T
    bases = calibrated_bases(plan, variables, simulation.weights)
    return Calibration(StartingScales(scales, zero_points, bases), simulation, observers, sample)


def _check_values(graph: Graph, found: Mapping[int, np.ndarray]) -> None:
    for node in graph.nodes:
        if isinstance(node.op, Gather):
            _check_indices(graph, node, found[node.inputs[1]])
    for index, values in sorted(found.items()):
        if not np.isfinite(values).all():
            raise Error(
                f"Layer {graph.tensors[index].name!r} gives NaN or infinity on the calibration data. "
                "Check the float model's weights and statistics."
            )


def _check_indices(graph: Graph, lookup: Node, indices: np.ndarray) -> None:
    assert isinstance(lookup.op, Gather)
    size = graph.tensors[lookup.inputs[0]].shape[lookup.op.axis]
    if (outside := indices[(indices < 0) | (indices >= size)]).size:
        raise Error(
            f"Layer {graph.name(lookup)!r} has a table of {size} entries, but the calibration data has the index "
            f"{outside[0]}, on which the device would stop. Keep every index from 0 to {size - 1}."
        )


def _covering(low: float, high: float, dtype: IntType, group: Group) -> tuple[float, int]:
    """The scale and zero point at which the type's codes span this range, unless the group fixes them."""
    if low >= high:
        low, high = _UNSEEN_RANGE
    steps, zero_point = dtype.max - dtype.min, group.fixed_zero_point
    if dtype.bits == 16:  # The runtimes need its zero point to be 0.
        scale, zero_point = max(-low, high) / dtype.max, 0
    elif zero_point is None:
        scale, zero_point = (high - low) / steps, dtype.min + round(-low / (high - low) * steps)
    else:
        ends = (low, dtype.min - zero_point), (high, dtype.max - zero_point)
        scale = max(end / room for end, room in ends if room) or (high - low) / steps
    return group.fixed_scale or scale, zero_point
