"""Which tensors share a scale, and where each scale is kept. This is the static part of a trainable model."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from jqsim.engine.clamping import Value
from jqsim.engine.program import Program, bind
from jqsim.ir.composite import Bound
from jqsim.ir.expressions import Expr, Path
from jqsim.ir.float_model import FloatModel
from jqsim.ir.graph import Graph, Node
from jqsim.ir.keys import with_keys
from jqsim.ir.tensor import Quant
from jqsim.kernels.base import MinimumScale
from jqsim.lowering.rules import ACTIVATION_SCALES
from jqsim.numerics.dtypes import IntType
from jqsim.numerics.wide import Wide
from jqsim.ops.formulas import Formula, Lookup
from jqsim.ops.indexing import Gather
from jqsim.ops.recurrent import Lstm, Svdf
from jqsim.ops.weighted import FullyConnected, Weighted
from jqsim.targets import Target

LEAST_WEIGHT_SCALE = 2.0**-60
# This stands in for infinite padding and bounds. It saturates as they would, and keeps gradients free of NaN.
HUGE = np.float32(2.0**80)


@dataclasses.dataclass
class Group:
    """Tensors that share one scale and zero point.

    Attributes:
        fixed_scale: The scale, if a runtime, a file or a rule fixes it, and otherwise 0.
        fixed_zero_point: The zero point, if it is fixed likewise.
        pinned: Whether it is a rule that fixes the scale.
        frozen: Whether the scale keeps its calibrated value, as when a frozen layer reads or writes these tensors.
        bounds: The least and the greatest scale that the kernels which read these tensors can take.
        observed: The tensors that calibration watches, each with the magnitude past which its values do not matter.
        follows: If this is set, the scale is not learned, and follows that of another group.
    """

    members: list[int]
    fixed_scale: float = 0
    fixed_zero_point: int | None = None
    pinned: bool = False
    frozen: bool = False
    bounds: tuple[float, float] = ACTIVATION_SCALES
    follows: Bound | None = None
    observed: dict[int, float] = dataclasses.field(default_factory=dict)

    @property
    def learns(self) -> bool:
        return not (self.fixed_scale or self.follows or self.frozen)

    def fix(self, scale: float, zero_point: int) -> None:
        self.fixed_scale, self.fixed_zero_point = scale, zero_point

    def narrow(self, bounds: tuple[float, float]) -> None:
        self.bounds = max(self.bounds[0], bounds[0]), min(self.bounds[1], bounds[1])


def join(group_of: dict[int, Group], indices: Iterable[int]) -> None:
    """Put these tensors, and all that share a scale with any of them, into one group."""
    members = {member for index in indices for member in group_of.get(index, Group([index])).members}
    group_of.update(dict.fromkeys(members, Group(sorted(members))))


def distinct(group_of: dict[int, Group]) -> list[Group]:
    """Each group once, in the order in which checkpoints hold their scales."""
    return [group for index, group in sorted(group_of.items()) if index == group.members[0]]


@dataclasses.dataclass(frozen=True, eq=False)
class Loaded:
    """What it takes to start training from the very integers of a model that was quantized already.

    Each dictionary is keyed by tensor. A model that comes from float has only `kept`, for its plain integers.

    Attributes:
        source: The bytes of the file.
        graph: Its own graph. The plan's has stand-ins where gradients need them.
        quants: Every scale and zero point, as it was.
        kept: The constants that do not train.
        types: The range of each constant that trains, biases aside.
        offsets: What must be added to a constant's codes because float32 cannot hold its real values exactly.
        dead: The channels whose scale is 0. They stay as they are.
        bias_sizes: The magnitude of each bias's codes. A bias may stay that large, even above training's limit.
        slack: A loaded scale may be below training's minimum, so these factors lower the minimum to it.
    """

    source: bytes | None = None
    graph: Graph | None = None
    quants: dict[int, Quant] = dataclasses.field(default_factory=dict)
    kept: dict[int, Value] = dataclasses.field(default_factory=dict)
    types: dict[int, IntType] = dataclasses.field(default_factory=dict)
    offsets: dict[int, Any] = dataclasses.field(default_factory=dict)
    dead: dict[int, Any] = dataclasses.field(default_factory=dict)
    bias_sizes: dict[int, Any] = dataclasses.field(default_factory=dict)
    slack: dict[int, float] = dataclasses.field(default_factory=dict)


def _hashable(value: Any) -> Hashable:
    """A value that is equal for two parts of a plan only if they hold the same, in the same order."""
    if isinstance(value, Group | Loaded):
        return _hashable(vars(value))
    if isinstance(value, dict):
        return tuple((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, np.ndarray | Wide):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return value


def along(x: Any, rank: int, axis: int | None) -> Any:
    """Values for each channel, shaped to broadcast along that axis."""
    return x if axis is None or not x.ndim else x.reshape(-1, *[1] * (rank - 1 - axis))


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """All of a trainable model that is not an array. It compares by value, so equal structures share compiled code.

    Attributes:
        constants: The expression for each constant that trains.
        output_tree: How the user's function nests its outputs.
        channel_axes: For each constant with scales of its own, the axis of its channels, or None if it has one scale.
        powers_of_two: The tensors whose scales must be powers of two.
        statistics: For each BatchNorm, the variables that hold its running mean and its running variance.
        bounded: For each layer whose accumulator must not overflow, the width of that accumulator.
        frozen_weights: The constants whose scales do not train.
        pinned_weights: The scales that rules give to constants.
        keys: The keys of the inputs and outputs that are in dicts.
        lowering: The oldest version of lowering that gives this graph.
    """

    graph: Graph
    constants: dict[int, Expr]
    output_tree: Any
    target: Target
    groups: list[Group]
    channel_axes: dict[int, int | None]
    learn_scales: bool
    loaded: Loaded = dataclasses.field(default_factory=Loaded)
    powers_of_two: frozenset[int] = frozenset()
    statistics: tuple[tuple[Path, Path], ...] = ()
    bounded: dict[int, int] = dataclasses.field(default_factory=dict)
    frozen_weights: frozenset[int] = frozenset()
    pinned_weights: dict[int, float] = dataclasses.field(default_factory=dict)
    keys: dict[int, str] = dataclasses.field(default_factory=dict)
    lowering: int = 1

    @functools.cached_property
    def _content(self) -> Hashable:
        return _hashable([getattr(self, field.name) for field in dataclasses.fields(self)])

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._content)

    def __hash__(self) -> int:
        return self._hash  # It is cached because `jit` asks for it on every call.

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Plan) and self._content == other._content)

    def __deepcopy__(self, _: Any) -> "Plan":
        return self  # It never changes.

    @property
    def program(self) -> Program:
        return bind(self.graph, self.target)

    @functools.cached_property
    def file_graph(self) -> Graph:
        """The graph of the frozen model, in which keys name the ports."""
        return with_keys(self.graph, self.keys)

    @property
    def pins_a_layer(self) -> bool:
        """Whether a rule pins a scale that a kernel could refuse. Any scale will do for an input."""
        pinned = [group for group in self.groups if group.pinned]
        return bool(self.pinned_weights) or any(set(self.graph.inputs).isdisjoint(group.members) for group in pinned)

    def int_type(self, index: int) -> IntType:
        """The codes that a constant may take. As the runtimes ask, weights of 8 bits or more leave out the lowest."""
        found = self.loaded.types.get(index, self.graph.tensors[index].int_type)
        symmetric = index in self.channel_axes and index not in self.loaded.types and found.bits >= 8
        return dataclasses.replace(found, symmetric=True) if symmetric else found

    def channels(self, index: int) -> int:
        axis = self.channel_axes[index]
        return 1 if axis is None else self.graph.tensors[index].shape[axis]


def products(graph: Graph) -> list[Node]:
    """A node for each sum of products that has a bias. An LSTM's gates, and an SVDF's filter in time, count as such."""
    found = []
    for node in graph.nodes:
        if isinstance(node.op, Weighted):
            found.append(node)
        elif isinstance(node.op, Lstm | Svdf):
            places = [(0, 1 + gate, 9 + gate) for gate in range(4)] if isinstance(node.op, Lstm) else [(4, 2, 3)]
            found += [Node(FullyConnected(), tuple(node.inputs[i] for i in three), node.outputs) for three in places]
    return found


def minimum_scale(program: Program, node: Node) -> MinimumScale | None:
    """What the node's kernel needs of its output's scale. That depends on its tensors, and on none of their scales."""
    unknown: Any = dict.fromkeys((*node.inputs, node.output))
    return program.kernel(node).minimum_scale(program.graph.site(node, unknown))


def make_plan(model: FloatModel, target: Target, learn_scales: bool) -> Plan:
    """Decide which tensors of a lowered model share a scale, and which values calibration must cover."""
    graph = model.graph
    group_of = {index: Group([index]) for index in graph.activations if graph.tensors[index].scaled}
    constants = {index: weight for index, weight in model.weights.items() if graph.tensors[index].scaled}
    integers = {i: Value(np.asarray(x.known, np.int32)) for i, x in model.weights.items() if i not in constants}
    channel_axes: dict[int, int | None] = {}
    for node in graph.nodes:
        if node.op.shares_quant:
            join(group_of, [i for i in (*node.inputs, node.output) if graph.tensors[i].scaled])
        elif isinstance(node.op, Weighted):
            channel_axes[node.inputs[1]] = node.op.channel_axis if graph.tensors[node.inputs[1]].per_channel else None
        else:
            channel_axes.update({i: None for i in node.inputs if i in constants})
    for node in graph.nodes:
        op, is_int16 = node.op, graph.tensors[node.output].dtype == "int16"
        reach = 1.5 if is_int16 else 1  # With finer codes, a curve's output goes on changing for larger inputs.
        if op.fixed_output:
            group_of[node.output].fix(*((2.0**-15, 0) if is_int16 else op.fixed_output))
        for index in group_of.keys() & node.inputs:
            group = group_of[index]
            if bounds := bind(graph, target).kernel(node).input_scales:
                group.narrow(bounds)
            # If an operator only selects values, those that it drops may saturate, so its input is not watched.
            if not op.selects:
                group.observed[index] = max(group.observed.get(index, 0), op.saturates_at * reach)
        if isinstance(op, Lookup) and isinstance(op.function, Formula) and any(op.function.tested_for_equality):
            group_of[node.inputs[0]].frozen = True  # A learned scale could leave the tested number out of range.
        if isinstance(op, Gather):  # The range must also cover the entries of a table that calibration never reads.
            group_of[node.output].observed[node.inputs[0]] = math.inf
    for index, bound in model.bounds.items():
        if bound.source is None:
            group_of[index].fix(bound.factor / graph.tensors[index].int_type.max, 0)
        else:
            group_of[index].follows = bound
        group_of[index].observed.clear()
    for index in graph.outputs:
        group_of[index].observed[index] = math.inf
    parts = graph, constants, model.output_tree, target, distinct(group_of), channel_axes, learn_scales
    return Plan(
        *parts,
        Loaded(kept=integers),
        powers_of_two=model.powers_of_two,
        statistics=model.statistics,
        lowering=model.lowering,
    )
