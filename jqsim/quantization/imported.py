"""Make a frozen model trainable again, from exactly its integers and scales."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jqsim.engine.checks import check
from jqsim.engine.clamping import Value
from jqsim.engine.model import IntegerModel, contents
from jqsim.engine.program import Program, bind
from jqsim.errors import Error
from jqsim.ir.composite import StandIn
from jqsim.ir.expressions import Path, variable
from jqsim.ir.graph import Graph
from jqsim.ir.op import Role
from jqsim.ir.tensor import Quant, same_quant
from jqsim.kernels.floats import Estimate
from jqsim.ops.circular_buffer import CircularBuffer
from jqsim.ops.recurrent import Lstm
from jqsim.ops.signal import Signal
from jqsim.ops.sums import AddN
from jqsim.ops.weighted import Weighted
from jqsim.quantization.parameters import INT32_FLOATS
from jqsim.quantization.plan import (
    LEAST_WEIGHT_SCALE,
    Group,
    Loaded,
    Plan,
    along,
    distinct,
    join,
    minimum_scale,
    products,
)
from jqsim.quantization.quantizer import init
from jqsim.quantization.reopening import with_stand_ins
from jqsim.quantization.state import QuantizerState, StartingScales
from jqsim.targets import Target

_MARGIN = 1 + 2.0**-20  # This is more than float32's rounding error.


def reopen(model: IntegerModel, target: Target, learn_scales: bool) -> tuple[Plan, QuantizerState]:
    """The plan and the state that freeze to this very model, for this target."""
    own = contents(model)
    if any(isinstance(node.op, Signal) for node in own.graph.all_nodes):
        raise Error("This model has an audio front end, which has nothing to train. Prepare the model that follows it.")
    check(bind(own.graph, target), own.quants, own.constants)
    quants, constants = jax.device_get((own.quants, own.constants))
    graph = with_stand_ins(own._replace(quants=quants, constants=constants))
    program = bind(graph, target)
    roles = _roles(graph, quants)
    roles |= {index: "kept" for index in constants if index not in roles}  # Such as those of a loop's condition.
    axes = {index: role for index, role in roles.items() if role is None or isinstance(role, int)}
    variables, loaded = _variables(Loaded(own.source, own.graph), program, quants, constants, roles)
    groups = _groups(program, quants, loaded)
    expressions = {i: variable((graph.tensors[i].name,), graph.tensors[i].shape) for i in roles if roles[i] != "kept"}
    outputs = jax.tree.structure(0 if len(graph.outputs) == 1 else graph.outputs)
    plan = Plan(graph, expressions, outputs, target, groups, axes, learn_scales, loaded)
    scales, zero_points = (np.array([quants[g.members[0]][i] for g in groups], np.float32) for i in (0, 1))
    bases = np.concatenate([np.zeros(0, np.float32), *(quants[index].scale.ravel() for index in axes)])
    return plan, init(plan, variables, StartingScales(scales, zero_points, bases))


def _roles(graph: Graph, quants: Mapping[int, Quant]) -> dict[int, Any]:
    """How each constant trains.

    A weight with scales of its own gets the axis of its channels, or None if it has one scale. The other roles are
    "bias", "grouped" for a constant that shares an activation's scale, and "kept" for one that does not train.
    """
    uses = defaultdict(list)
    for node in graph.nodes:
        for position, index in enumerate(node.inputs):
            if index not in graph.weights(node):
                continue
            role: Any = "grouped" if node.op.shares_quant or isinstance(node.op, AddN) else None
            if node.op.role(position) is Role.WEIGHT and quants[index].scale.ndim:
                role = node.op.channel_axis
            elif node.op.role(position) is Role.BIAS:
                role = "kept" if isinstance(node.op, Weighted) and not node.op.biased else "bias"
            elif isinstance(node.op, StandIn):
                role = "kept"
            narrow = graph.tensors[index].scaled and graph.tensors[index].dtype not in ("int32", "int64")
            uses[index].append(role if narrow or role == "bias" else "kept")
    # A constant that serves two purposes, or is the bias of two layers, cannot have a scale that suits both.
    alone = {i: len(roles) == 1 or (len(set(roles)) == 1 and roles[0] != "bias") for i, roles in uses.items()}
    found = {index: roles[0] if alone[index] else "kept" for index, roles in uses.items()}
    constant_outputs = [index for index in graph.outputs if index not in graph.changing]
    return found | dict.fromkeys([*constant_outputs, *(initial for initial, _ in graph.states)], "kept")


def _variables(
    loaded: Loaded, program: Program, quants: dict[int, Any], constants: dict[int, Any], roles: Mapping[int, Any]
) -> tuple[dict[Path, Any], Loaded]:
    """The trainable constants in real units, and what the plan needs to turn those into the same integers."""
    graph = program.graph
    variables, start = dict[Path, Any](), dict(quants)
    layers = {node.inputs: node.op.channel_axis for node in products(graph)}
    axes = {inputs[1]: axis for inputs, axis in layers.items()}
    for x, weights, bias in layers:  # The runtimes ignore the scale that a bias declares.
        start[bias] = Quant(quants[x].scale * quants[weights].scale, np.int32(0))  # type: ignore[arg-type]
        if (dead := quants[weights].scale < LEAST_WEIGHT_SCALE).any():
            loaded.dead.update({weights: dead, bias: dead})
    for index, role in roles.items():
        tensor, codes, (scale, zero_point) = graph.tensors[index], np.asarray(constants[index]), start[index]
        scale = along(scale, codes.ndim, axes.get(index, 0))
        real: Any = (codes.astype(np.int64) - zero_point).astype(np.float32) * scale
        if role == "kept":
            if tensor.dtype == "float32":
                real = codes
            elif not np.any(scale) and not tensor.scaled:
                real = None  # It holds indices.
            loaded.kept[index] = Value(constants[index], real)
            continue
        alive = ~along(loaded.dead.get(index, np.False_), codes.ndim, axes.get(index, 0))
        real = variables[tensor.name,] = np.where(alive, real, np.float32(0))
        # Quantize the real values as training will, and keep whatever that loses of the codes.
        again = np.rint(real / np.where(alive, scale, np.float32(1)))
        again = again.clip(*INT32_FLOATS) if tensor.dtype == "int32" else again.clip(-(2.0**62), 2.0**62)
        if (offsets := codes - again.astype(np.int64) - zero_point).any():
            loaded.offsets[index] = offsets
        if role == "bias":
            loaded.bias_sizes[index] = np.float32(np.abs(codes.astype(np.float64)) * _MARGIN)
        else:
            dtype = tensor.int_type
            symmetric = dtype.symmetric or (index in axes and dtype.signed and codes.min() > dtype.min)
            loaded.types[index] = dataclasses.replace(dtype, symmetric=bool(symmetric))
    loaded.quants.update(quants)
    for node in graph.nodes:
        if graph.tensors[node.output].scaled and (minimum := minimum_scale(program, node)):
            first, second = (
                [quants[node.inputs[i]].scale.max() for i in side] for side in (minimum.first, minimum.second)
            )
            if minimum.at_least_one or not second:
                second.append(np.float32(1))
            least = float(max(first) * max(second) * np.float32(minimum.factor))
            if least * _MARGIN > quants[node.output].scale:
                loaded.slack[node.output] = float(quants[node.output].scale) / (least * _MARGIN)
    return variables, loaded


def _groups(program: Program, quants: Mapping[int, Quant], loaded: Loaded) -> list[Group]:
    """The tensors that share a scale. Inputs and outputs keep theirs, as the code around a model relies on them."""
    graph = program.graph
    group_of = {index: Group([index]) for index in graph.activations if graph.tensors[index].scaled}
    pinned = {*graph.inputs, *graph.outputs, *loaded.kept, *(final for _, final in graph.states)}
    for node, result in [(n, index) for n in graph.nodes for index in n.results]:
        ends = [index for index in (*node.op.data(node.inputs), result) if graph.tensors[index].scaled]
        if node.op.shares_quant and same_quant(*(quants[index] for index in ends)):
            join(group_of, ends)
        elif node.op.shares_quant or node.op.kind == "cast":
            pinned.update(ends)
            group_of.update({index: Group([index]) for index in ends if index not in group_of})
        if node.op.fixed_output or isinstance(node.op, Lstm | CircularBuffer):  # Their outputs are their states.
            pinned.add(node.output)
        if isinstance(node.op, StandIn):
            pinned.update(ends)
        if isinstance(node.op, AddN) and graph.tensors[result].scaled:  # Its inputs must keep one scale.
            join(group_of, list(node.inputs))
        if isinstance(program.kernel(node), Estimate):  # It was accepted for the scales on both its sides.
            neighbours = [n for n in graph.nodes if n.output in node.inputs or result in n.inputs]
            pinned.update(index for n in neighbours for index in (*n.inputs, n.output))
    for node in graph.nodes:
        if bounds := program.kernel(node).input_scales:
            for index in group_of.keys() & node.op.data(node.inputs):
                group_of[index].narrow(bounds)
    groups = distinct(group_of)
    for group in groups:
        scale, zero_point = quants[group.members[0]]
        group.bounds = min(group.bounds[0], float(scale)), max(group.bounds[1], float(scale))
        if pinned.intersection(group.members):
            group.fix(float(scale), int(zero_point))
    return groups
