"""Which tensors share a scale, and where each scale is kept. This is the static part of a trainable model."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jqsim.engine.interpreter import Value
from jqsim.engine.program import Program, bind
from jqsim.ir.composite import Bound
from jqsim.ir.expressions import Expr
from jqsim.ir.float_model import FloatModel
from jqsim.ir.graph import Graph, Node
from jqsim.ir.tensor import Quant
from jqsim.numerics.dtypes import IntType
from jqsim.ops.indexing import Gather
from jqsim.ops.weighted import Weighted
from jqsim.targets import Target

# With scales in these bounds, every product and ratio of them is a normal float32.
ACTIVATION_SCALES = (2.0**-40, 2.0**40)
LEAST_WEIGHT_SCALE = 2.0**-60


@dataclasses.dataclass
class Group:
    """Tensors with one scale and zero point."""

    members: list[int]
    fixed: tuple[float, int] | None = None
    bounds: tuple[float, float] = ACTIVATION_SCALES
    follows: Bound | None = None  # If it is set, the scale is not learned, and follows that of another group.
    # The members whose values matter, each with the magnitude past which they stop mattering.
    observed: dict[int, float] = dataclasses.field(default_factory=dict)

    def narrow(self, bounds: tuple[float, float]) -> None:
        self.bounds = max(self.bounds[0], bounds[0]), min(self.bounds[1], bounds[1])


def join(group_of: dict[int, Group], indices: Iterable[int]) -> None:
    """Put these tensors, and all that share a scale with any of them, into one group."""
    members = {member for index in indices for member in group_of.get(index, Group([index])).members}
    group_of.update(dict.fromkeys(members, Group(sorted(members))))


def distinct(group_of: dict[int, Group]) -> list[Group]:
    """Each group once, in the order in which checkpoints hold their scales."""
    return [group for index, group in sorted(group_of.items()) if index == group.members[0]]


@dataclasses.dataclass(frozen=True)
class Origin:
    """For a model that was quantized already: what it takes to start from its very integers. Keys are tensors."""

    source: bytes | None = None
    quants: dict[int, Quant] = dataclasses.field(default_factory=dict)  # As they were.
    kept: dict[int, Value] = dataclasses.field(default_factory=dict)  # Constants that do not train.
    types: dict[int, IntType] = dataclasses.field(default_factory=dict)  # The ranges of the others, biases aside.
    offsets: dict[int, Any] = dataclasses.field(default_factory=dict)  # What float32 loses of their codes.
    dead: dict[int, Any] = dataclasses.field(default_factory=dict)  # Channels with a scale of 0, which stay so.
    # A floor under a scale never starts above it. These are the sizes of the biases, and factors on other floors.
    bias_sizes: dict[int, Any] = dataclasses.field(default_factory=dict)
    slack: dict[int, float] = dataclasses.field(default_factory=dict)


def along(x: Any, rank: int, axis: int | None) -> Any:
    """Values for each channel, shaped to broadcast along that axis."""
    return x if axis is None or not x.ndim else x.reshape(-1, *[1] * (rank - 1 - axis))


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph
    constants: dict[int, Expr]
    output_tree: Any
    target: Target
    groups: list[Group]
    channel_axes: dict[int, int | None]  # For each constant that has scales of its own.
    learn_scales: bool
    origin: Origin = dataclasses.field(default_factory=Origin)  # Empty for a captured model.
    powers_of_two: frozenset[int] = frozenset()  # The tensors whose scales are.
    bounded: dict[int, int] = dataclasses.field(default_factory=dict)  # The widths that layers' sums must fit.

    def __deepcopy__(self, _: Any) -> "Plan":
        return self  # It never changes, and copies that share it share compiled code too.

    @property
    def program(self) -> Program:
        return bind(self.graph, self.target)

    def int_type(self, index: int) -> IntType:
        """The codes that a constant may take. As the runtimes ask, weights of 8 bits or more leave out the lowest."""
        found = self.origin.types.get(index, self.graph.tensors[index].int_type)
        symmetric = index in self.channel_axes and index not in self.origin.types and found.bits >= 8
        return dataclasses.replace(found, symmetric=True) if symmetric else found

    def channels(self, index: int) -> int:
        axis = self.channel_axes[index]
        return 1 if axis is None else self.graph.tensors[index].shape[axis]


def minimum_scale(program: Program, node: Node, scales: list[Any]) -> Any:
    site = program.graph.site(node, dict.fromkeys((*node.inputs, node.output), Quant(None, None)))  # type: ignore[arg-type]
    if (least := program.kernel(node).minimum_scale(site)) is None:
        return 0.0
    first, second = ([scales[i].max() for i in side] for side in (least.first, least.second))
    second = [*second, np.float32(1)] if least.at_least_one or not second else second
    return functools.reduce(jnp.maximum, first) * functools.reduce(jnp.maximum, second) * least.factor


def make_plan(model: FloatModel, target: Target, learn_scales: bool) -> Plan:
    graph = model.graph
    group_of = {index: Group([index]) for index in graph.activations if graph.tensors[index].scaled}
    channel_axes: dict[int, int | None] = {}
    for node in graph.nodes:
        if node.op.shares_quant:
            join(group_of, [i for i in (*node.inputs, node.output) if graph.tensors[i].scaled])
        elif isinstance(node.op, Weighted):
            channel_axes[node.inputs[1]] = node.op.channel_axis if graph.tensors[node.inputs[1]].per_channel else None
        else:
            channel_axes.update({i: None for i in node.inputs if i in model.weights})
    for node in graph.nodes:
        op, reach = node.op, 1.5 if graph.tensors[node.output].dtype == "int16" else 1  # Finer codes saturate later.
        if op.fixed_output:
            group_of[node.output].fixed = (
                (2.0**-15, 0) if graph.tensors[node.output].dtype == "int16" else op.fixed_output
            )
        for index in group_of.keys() & node.inputs:
            group = group_of[index]
            if bounds := bind(graph, target).kernel(node).input_scales:
                group.narrow(bounds)
            # Saturation commutes with selection, so only what is selected has to fit the range.
            if not op.selects:
                group.observed[index] = max(group.observed.get(index, 0), op.saturates_at * reach)
        if isinstance(op, Gather):  # The range must also cover the entries of a table that calibration never reads.
            group_of[node.output].observed[node.inputs[0]] = math.inf
    for index, bound in model.bounds.items():
        if bound.source is None:
            group_of[index].fixed = bound.factor / graph.tensors[index].int_type.max, 0
        else:
            group_of[index].follows = bound
    for index in graph.outputs:
        group_of[index].observed[index] = math.inf
    parts = graph, dict(model.weights), model.output_tree, target, distinct(group_of), channel_axes, learn_scales
    return Plan(*parts, powers_of_two=model.powers_of_two)
