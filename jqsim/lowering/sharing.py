"""The pass that stores a weight once, however many layers read it."""

import dataclasses
from collections.abc import Hashable

from jqsim.ir.float_model import FloatModel
from jqsim.ir.graph import Node
from jqsim.ir.op import Role
from jqsim.ops.indexing import Gather

_SMALLEST_SHARED = 256  # A fixed constant with fewer elements than this is not worth sharing.


def share_weights(model: FloatModel) -> FloatModel:
    """Make equal constants of equal types one tensor, with one set of scales.

    A bias is not shared, as its scale follows its layer's input. Nor is a constant that has an activation's scale,
    unless it is an embedding's table. Nor are plain integers.
    """
    graph = model.graph
    first_use: dict[Hashable, int] = {}
    replaced = {}
    for node in graph.nodes:
        for position, index in enumerate(node.inputs):
            role, tensor = node.op.role(position), graph.tensors[index]
            if index not in model.weights or role is Role.BIAS or not tensor.scaled:
                continue
            if node.op.shares_quant and not isinstance(node.op, Gather):
                continue
            if not model.weights[index].paths and tensor.size < _SMALLEST_SHARED:
                continue
            form = dataclasses.replace(tensor, name=""), index in model.powers_of_two
            key = model.weights[index], form, role, node.op.channel_axis, node.op.shares_quant
            if first_use.setdefault(key, index) != index:
                replaced[index] = first_use[key]
    return _merge_tensors(model, replaced) if replaced else model


def _merge_tensors(model: FloatModel, replaced: dict[int, int]) -> FloatModel:
    """Remove each key of `replaced` in favour of its value, and number the remaining tensors again."""
    graph = model.graph
    kept = [index for index in range(len(graph.tensors)) if index not in replaced]
    new = {index: number for number, index in enumerate(kept)}
    new |= {index: new[other] for index, other in replaced.items()}

    def renumbered(indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(new[index] for index in indices)

    def moved(node: Node) -> Node:
        return Node(
            node.op, renumbered(node.inputs), renumbered(node.outputs), (), node.shortcut and moved(node.shortcut)
        )

    nodes = tuple(map(moved, graph.nodes))
    tensors, inputs, outputs = (
        tuple(graph.tensors[i] for i in kept),
        renumbered(graph.inputs),
        renumbered(graph.outputs),
    )
    return dataclasses.replace(
        model,
        graph=dataclasses.replace(graph, tensors=tensors, nodes=nodes, inputs=inputs, outputs=outputs),
        weights={new[i]: expression for i, expression in model.weights.items()},
        origins={new[i]: origin for i, origin in model.origins.items()},
        parts={new[i]: part for i, part in model.parts.items()},
        bounds={new[i]: dataclasses.replace(bound, source=new.get(bound.source)) for i, bound in model.bounds.items()},
        wide=frozenset(new[i] for i in model.wide),
        powers_of_two=frozenset(new[i] for i in model.powers_of_two),
    )
