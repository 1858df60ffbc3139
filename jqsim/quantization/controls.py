"""Apply the rules that steer training: frozen layers, pinned scales and zero points, and weights that stay zero."""

import dataclasses
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim.errors import Error
from jqsim.ir.expressions import Path, apply, variable
from jqsim.ir.op import Role
from jqsim.lowering.rules import Names, Rule, check_reach, matches, settings
from jqsim.ops.indexing import Gather
from jqsim.quantization.plan import Group, Plan
from jqsim.quantization.state import real_constants


class Controlled(NamedTuple):
    """A plan with the variables that it reads, and those of them that an optimiser may change."""

    plan: Plan
    variables: Mapping[Path, Any]
    trainable: Collection[Path]


def apply_controls(model: Controlled, rules: Sequence[Rule], names: Names, inner: Collection[int] = ()) -> Controlled:
    """`names` has what the rules call each input and layer. The tensors `inner` are inside composites."""
    plan, graph = model.plan, model.plan.graph
    constants = {node.output: [i for i in node.inputs if i in plan.constants] for node in graph.nodes}
    prunable = {
        node.output: node.inputs[0 if isinstance(node.op, Gather) else 1]
        for node in graph.nodes
        if (isinstance(node.op, Gather) or Role.WEIGHT in node.op.roles) and constants[node.output]
    }
    pinnable = {index for index in names if graph.tensors[index].scaled and index not in inner}
    weight_names = {index: graph.tensors[index].name for index in plan.channel_axes}
    # A rule that matches any layer is meant for layers' outputs, even if it matches weights too.
    for_weights = [rule for rule in rules if not any(matches(rule, found) for found in names.values())]
    for rule in rules:
        check_reach(rule, "frozen", names, [output for output in constants if constants[output]], "weights")
        check_reach(rule, "keep_zeros", names, prunable, "weights")
        if rule not in for_weights or not matches(rule, weight_names.values()):
            check_reach(rule, "scale", names, pinnable, "scale")
            check_reach(rule, "zero_point", names, pinnable, "zero point")
    asked = {index: settings(rules, found) for index, found in names.items()}
    plan = dataclasses.replace(plan, groups=[dataclasses.replace(group) for group in plan.groups])
    for group in plan.groups:
        for index in sorted(pinnable.intersection(group.members)):
            _pin_group(plan, group, index, asked[index])
    pins = {index: _weight_pin(for_weights, name) for index, name in weight_names.items()}
    plan = dataclasses.replace(plan, pinned_weights={index: scale for index, scale in pins.items() if scale})
    model = model._replace(plan=plan)
    model = _keep_zeros(model, {w for i, w in prunable.items() if asked[i].get("keep_zeros") and w in plan.constants})
    return _freeze(model, {output for output in constants if asked[output].get("frozen")})


def _pin_group(plan: Plan, group: Group, index: int, asked: Mapping[str, Any]) -> None:
    tensor, scale, zero_point = plan.graph.tensors[index], asked.get("scale"), asked.get("zero_point")

    def refusal(problem: str) -> Error:
        return Error(f"The rules cannot pin {tensor.name!r}: {problem}")

    differs = scale is not None and group.fixed_scale and np.float32(scale) != np.float32(group.fixed_scale)
    if differs or (zero_point is not None and group.fixed_zero_point not in (None, zero_point)):
        sharing = ", ".join(repr(plan.graph.tensors[i].name) for i in group.members if i in plan.graph.activations)
        raise refusal(
            f"its runtime or another rule already fixes the scale ({group.fixed_scale or 'free'}) and the zero point "
            f"({'free' if group.fixed_zero_point is None else group.fixed_zero_point}) of {sharing}. "
            "Give those values, or leave it out of the rule."
        )
    if zero_point is not None:
        low, high = (0, 0) if tensor.dtype == "int16" else (tensor.int_type.min, tensor.int_type.max)
        if not low <= zero_point <= high:
            raise refusal(f"its type is {tensor.int_type.name}, so give it a zero point from {low} to {high}.")
        group.fixed_zero_point = int(zero_point)
    if scale is not None:
        if not group.bounds[0] <= scale <= group.bounds[1]:
            raise refusal(f"the layers that read it need a scale from {group.bounds[0]:.3g} to {group.bounds[1]:.3g}.")
        group.pinned = group.pinned or not group.fixed_scale
        group.fixed_scale = float(scale)


def _weight_pin(rules: Sequence[Rule], name: str) -> float | None:
    asked = settings(rules, [name])
    if asked.get("zero_point"):
        raise Error(f"The rules cannot pin {name!r}: the runtimes need a weight's zero point to be 0. Leave it out.")
    return float(asked["scale"]) if "scale" in asked else None


def nonzero_mask(plan: Plan, index: int) -> Path:
    """The variable that holds the mask of these weights, if they keep their zeros."""
    return "nonzero", plan.graph.tensors[index].name


def _keep_zeros(model: Controlled, weights: Collection[int]) -> Controlled:
    """Multiply each of these weights by a mask. The masks are variables, so a checkpoint holds them."""
    if not weights:
        return model
    plan, variables = model.plan, dict(model.variables)
    constants, reals = dict(plan.constants), jax.device_get(real_constants(plan, variables))
    for index in sorted(weights):
        tensor = plan.graph.tensors[index]
        if tensor.int_type.odd:
            raise Error(f"{tensor.name!r} is binary, so it has no zero to keep. Make it ternary, or drop keep_zeros.")
        path = nonzero_mask(plan, index)
        variables[path] = (reals[index] != 0).astype(np.float32)
        constants[index] = apply(operator.mul, constants[index], variable(path, tensor.shape))
    return Controlled(dataclasses.replace(plan, constants=constants), variables, model.trainable)


def _freeze(model: Controlled, layers: Collection[int]) -> Controlled:
    """Hold all that these layers' integers follow from: their variables, their scales, and their operands' scales."""
    plan = model.plan
    nodes = [node for node in plan.graph.nodes if node.output in layers]
    tensors = {index for node in nodes for index in (*node.inputs, *node.outputs)}
    for group in plan.groups:
        group.frozen |= not tensors.isdisjoint(group.members)
    paths = {path for index in tensors & plan.constants.keys() for path in plan.constants[index].paths}
    plan = dataclasses.replace(plan, frozen_weights=frozenset(tensors & plan.channel_axes.keys()))
    return Controlled(plan, model.variables, frozenset(model.trainable) - paths)
