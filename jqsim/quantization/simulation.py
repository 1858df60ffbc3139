"""Run a plan's graph in float, with any of its tensors rounded to their scales.

The scales are arguments, so calibration, which rounds nothing, and the health check share one compiled program.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.engine.interpreter import evaluate_float
from jqsim.engine.ports import join_rows
from jqsim.ir.expressions import Path
from jqsim.numerics.fusion import floats_once
from jqsim.numerics.packing import split
from jqsim.ops.indexing import Gather
from jqsim.ops.loops import step_counts
from jqsim.quantization.batches import Batch
from jqsim.quantization.layout import layout_of
from jqsim.quantization.plan import Plan, along
from jqsim.quantization.state import StartingScales, float_constants

_ROUNDER = np.float32(1.5 * 2**23)  # Adding this to a small float32 leaves no bits for its fraction.


class Grid(NamedTuple):
    """How one tensor is rounded. The defaults change no value, and need no branch or division to compile.

    Attributes:
        scale, inverse: One number, or one for each channel.
        low, high: The least and the greatest code, less the zero point.
    """

    scale: Any = np.float32(1)
    inverse: Any = np.float32(1)
    low: Any = np.float32(-np.inf)
    high: Any = np.float32(np.inf)
    rounder: Any = np.float32(0)

    @classmethod
    def of(cls, scale: Any, low: Any, high: Any) -> "Grid":
        return cls(scale, 1 / scale, np.float32(low), np.float32(high), _ROUNDER)

    def round(self, x: Array, axis: int | None = None) -> Array:
        scale, inverse = (along(factor, x.ndim, axis) for factor in (self.scale, self.inverse))
        return (lax.clamp(self.low, x * inverse, self.high) + self.rounder - self.rounder) * scale


@jax.jit(static_argnames=("plan", "watched"))
def _run(
    plan: Plan, watched: tuple[int, ...], variables: Mapping[Path, Array], grids: Mapping[int, Grid], inputs: Batch
) -> tuple[dict[int, Array], dict[int, Array]]:
    """The tensors `watched`, and each weight with its channels last, which is how the float layers read it anyway."""

    def rounded(index: int, x: Array) -> Array:
        if index not in grids:
            return x
        x = grids[index].round(x, plan.channel_axes.get(index))
        # These come in long elementwise chains, which XLA would otherwise compile again for each tensor along them.
        return floats_once(x) if plan.graph.tensors[index].dtype == "int16" else x

    with jax.default_matmul_precision("highest"):
        constants = {index: rounded(index, x) for index, x in float_constants(plan, variables).items()}
        computed = [index for index in watched if index not in constants]
        found = evaluate_float(plan.graph, constants, [jnp.asarray(x)[:, None] for x in inputs], computed, rounded)
    tables = {index: constants[index] for index in watched if index in constants}
    members = {index: member for tiles in layout_of(plan).tiles for index, member in tiles.members.items()}
    weights = {index: constants[index].transpose(members[index].order) for index in plan.channel_axes}
    # The layers compute with the rows merged into the first axis. In that shape, returning them compiles no more loops.
    return dict(zip(computed, map(join_rows, found), strict=True)) | tables, weights


class Simulation:
    """The float graph with given variables.

    Attributes:
        weights: Each constant that has scales of its own, with its channels last. `in_float` fills this in.
    """

    def __init__(self, plan: Plan, variables: Mapping[Path, Array]) -> None:
        graph = plan.graph
        self._plan, self._variables, self.weights = plan, variables, dict[int, np.ndarray]()
        self._step_counts = step_counts(graph)
        indices = [node.inputs[1] for node in graph.nodes if isinstance(node.op, Gather)]
        self._watched = tuple(sorted({*indices, *(index for group in plan.groups for index in group.observed)}))
        selected = {node.output for node in graph.nodes if node.op.selects}  # These are on their operands' grid.
        calibrated = [index for group in plan.groups if group.observed for index in group.members]
        self._no_grids = {index: Grid() for index in calibrated if index not in selected}
        for index, axis in plan.channel_axes.items():
            ones = np.ones(() if axis is None else plan.channels(index), np.float32)
            self._no_grids[index] = Grid(ones, ones)

    def in_float(self, chunk: Batch) -> dict[int, np.ndarray]:
        """Each tensor that calibration watches, as [rows, *shape]. Inside a loop, an axis of steps comes second."""
        found, weights = _run(self._plan, self._watched, self._variables, self._no_grids, chunk)
        self.weights = self.weights or jax.device_get(weights)
        return {index: self._by_row(index, values) for index, values in found.items()}

    def rounding(self, tensors: Collection[int], scales: StartingScales, chunks: Sequence[Batch]) -> list[np.ndarray]:
        """The outputs for these chunks, with `tensors` rounded and clipped as their integer types would make them."""
        plan, grids = self._plan, dict[int, Grid]()
        for group, scale, zero_point in zip(plan.groups, scales.activations, scales.zero_points, strict=True):
            dtype = plan.graph.tensors[group.members[0]].int_type
            grid = Grid.of(scale.clip(*group.bounds), dtype.min - zero_point, dtype.max - zero_point)
            grids |= dict.fromkeys(group.members, grid)
        by_weight = split(scales.weights, [self._no_grids[index].scale.shape for index in plan.channel_axes])
        for index, scale in zip(plan.channel_axes, by_weight, strict=True):
            grids[index] = Grid.of(scale, plan.int_type(index).min, plan.int_type(index).max)
        grids = {index: grids[index] if index in tensors else none for index, none in self._no_grids.items()}
        results = [_run(plan, self._watched, self._variables, grids, chunk)[0] for chunk in chunks]
        return [np.concatenate([self._by_row(i, found[i]) for found in results]) for i in plan.graph.outputs]

    def _by_row(self, index: int, values: Array) -> np.ndarray:
        steps = [self._step_counts[index]] if index in self._step_counts else []
        return np.asarray(values).reshape(-1, *steps, *self._plan.graph.tensors[index].shape)
