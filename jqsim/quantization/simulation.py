"""Run a plan's graph in float, with any of its tensors rounded to their scales.

The scales are arguments, so calibration, which rounds nothing, and the health check share one compiled program.
"""

from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.engine.interpreter import evaluate_float
from jqsim.engine.ports import join_rows
from jqsim.ir.expressions import Path
from jqsim.numerics.packing import split
from jqsim.ops.indexing import Gather
from jqsim.quantization.batches import Batch
from jqsim.quantization.layout import layout_of
from jqsim.quantization.plan import Plan
from jqsim.quantization.state import StartingScales, real_constants

_NO_GRID = np.zeros(3, np.float32)


def _channels_last(plan: Plan) -> dict[int, tuple[int, ...]]:
    """For each weight, the order of its axes with the channels last, which is how the float layers read it anyway."""
    members = {index: member for tiles in layout_of(plan).tiles for index, member in tiles.members.items()}
    return {index: members[index].order for index in plan.channel_axes}


@jax.jit(static_argnames="plan")
def _constants(plan: Plan, variables: Mapping[Path, Array]) -> dict[int, Array]:
    with jax.default_matmul_precision("highest"):
        reals = real_constants(plan, variables)
    return reals | {index: reals[index].transpose(order) for index, order in _channels_last(plan).items()}


@jax.jit(static_argnames=("plan", "wanted"))
def _run(
    plan: Plan, wanted: tuple[int, ...], constants: dict[int, Array], grids: Mapping[int, Array], inputs: Batch
) -> list[Array]:
    """A grid is a scale, and the least and the greatest code less the zero point. A scale of 0 rounds nothing."""

    def rounded(index: int, x: Array) -> Array:
        if index not in grids:
            return x
        scale, low, high = jnp.unstack(grids[index])
        return lax.select(scale > 0, lax.clamp(low, lax.round(x / scale), high) * scale, x)

    constants = constants | {i: constants[i].transpose(np.argsort(order)) for i, order in _channels_last(plan).items()}
    with jax.default_matmul_precision("highest"):
        found = evaluate_float(plan.graph, constants, [jnp.asarray(x)[:, None] for x in inputs], wanted, rounded)
    # The layers compute with the rows merged into the first axis. In that shape, returning them compiles no more loops.
    return [join_rows(y) for y in found]


class Simulation:
    """The float graph with given variables. It gives each tensor that calibration watches, as [rows, *shape].

    Attributes:
        constants: The real value of each constant. A weight has its channels last.
    """

    def __init__(self, plan: Plan, variables: Mapping[Path, Array]) -> None:
        graph = plan.graph
        self.plan, self.constants = plan, jax.device_get(_constants(plan, variables))
        indices = [node.inputs[1] for node in graph.nodes if isinstance(node.op, Gather)]
        watched = {*indices, *(index for group in plan.groups for index in group.observed)}
        self._tables = {index: self.constants[index][None] for index in watched & self.constants.keys()}
        self._computed = tuple(sorted(watched - self.constants.keys()))
        computing = [*graph.inputs, *(node.output for node in graph.nodes if not node.op.selects)]
        self._no_grids = {index: _NO_GRID for index in computing if graph.tensors[index].scaled}

    def in_float(self, chunk: Batch) -> dict[int, np.ndarray]:
        return self._run(self.constants, self._no_grids, chunk) | self._tables

    def rounding(self, tensors: Collection[int], scales: StartingScales, chunks: Sequence[Batch]) -> list[np.ndarray]:
        """The outputs for these chunks, with `tensors` rounded and clipped as their integer types would make them."""
        plan, constants, grids = self.plan, dict(self.constants), dict(self._no_grids)
        for group, scale, zero_point in zip(plan.groups, scales.activations, scales.zero_points, strict=True):
            for index in set(group.members).intersection(tensors):
                dtype = plan.graph.tensors[index].int_type
                low, high = dtype.min - zero_point, dtype.max - zero_point
                if index in constants:
                    constants[index] = np.rint(constants[index].clip(low * scale, high * scale) / scale) * scale
                elif index in grids:
                    grids[index] = np.array([scale, low, high], np.float32)
        by_weight = split(scales.weights, [(plan.channels(index),) for index in plan.channel_axes])
        for index, scale in zip(plan.channel_axes, by_weight, strict=True):
            if index in tensors:
                limit = plan.int_type(index).max
                codes = np.rint(constants[index] / scale).clip(-limit, limit)
                constants[index] = (codes * scale).reshape(constants[index].shape)
        results = [self._run(constants, grids, chunk) for chunk in chunks]
        return [np.concatenate([found[index] for found in results]) for index in plan.graph.outputs]

    def _run(
        self, constants: dict[int, np.ndarray], grids: dict[int, np.ndarray], chunk: Batch
    ) -> dict[int, np.ndarray]:
        found = _run(self.plan, self._computed, constants, grids, chunk)
        shapes = (self.plan.graph.tensors[index].shape for index in self._computed)
        return {i: np.asarray(y).reshape(-1, *shape) for i, y, shape in zip(self._computed, found, shapes, strict=True)}
