"""Where each scale, weight and bias lies in the flat arrays that the quantizer computes with.

All scales are in one vector, and a position in it is called a slot. In order, the vector holds one scale for each
group of activations, one for each channel of each weight that trains, and the scales of a file's other tensors.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jqsim.ir.graph import Node
from jqsim.numerics.dtypes import IntType
from jqsim.ops.weighted import Weighted
from jqsim.quantization.plan import Plan, products
from jqsim.quantization.tiles import Member, Tiles, tiled


def flat(parts: Iterable[Any], dtype: type) -> np.ndarray:
    """The elements of all the parts in one vector, which is empty if there are none."""
    return np.concatenate([np.zeros(0, dtype), *(np.ravel(part).astype(dtype) for part in parts)])


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    slots: Mapping[int, np.ndarray]  # By tensor, in the shape of its scale. Biases that are derived have none.
    kept_scales: np.ndarray  # The last part of the vector, which never changes.
    own_zero_points: np.ndarray  # For each slot after those of the groups.
    dead: np.ndarray  # For each slot: whether it is a channel whose scale in the file is zero.
    tiles: tuple[Tiles, ...]  # The constants other than biases, by integer type.
    layers: Mapping[int, Node]  # By bias: each layer whose bias scale is its input's scale times its weights'.
    biases: Mapping[int, Node]  # Those of `layers` whose bias trains.

    def by_channel(self, plan: Plan, biases: Iterable[int], values: Mapping[int, Any], dtype: type) -> np.ndarray:
        """One value for each channel of these biases. A bias that `values` lacks gets zeros."""
        return flat((np.broadcast_to(values.get(i, 0), plan.graph.tensors[i].shape) for i in biases), dtype)

    def operand_slots(self, plan: Plan, biases: Iterable[int], position: int) -> np.ndarray:
        """For each channel of these biases, the slot of its layer's input (position 0) or weights (position 1)."""
        slots = {bias: self.slots[self.layers[bias].inputs[position]] for bias in biases}
        return self.by_channel(plan, slots, slots, np.int32)


@functools.lru_cache(maxsize=64)
def layout_of(plan: Plan) -> Layout:
    graph, loaded = plan.graph, plan.loaded
    weighted = [(node, node.op) for node in products(graph) if isinstance(node.op, Weighted)]
    layers = {n.inputs[2]: n for n, op in weighted if n.inputs[2] in plan.constants or not op.biased}
    biases = {bias: node for bias, node in layers.items() if bias in plan.constants}

    slots = {i: np.array(number, np.int32) for number, group in enumerate(plan.groups) for i in group.members}
    own_shapes: dict[int, tuple[int, ...]]
    own_shapes = {i: () if axis is None else (plan.channels(i),) for i, axis in plan.channel_axes.items()}
    taken = slots.keys() | own_shapes.keys() | layers.keys()
    kept = {index: quant.scale for index, quant in loaded.quants.items() if index not in taken}
    own_shapes |= {index: np.shape(scale) for index, scale in kept.items()}
    count = len(plan.groups)
    for index, shape in own_shapes.items():
        slots[index] = count + np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)
        count += slots[index].size

    zero_points, dead = np.zeros(count, np.int32), np.zeros(count, bool)
    for index in own_shapes.keys() & loaded.quants.keys():
        zero_points[slots[index]] = loaded.quants[index].zero_point
        dead[slots[index]] = loaded.dead.get(index, False)

    axes = {node.inputs[1]: op.channel_axis for node, op in weighted}
    members = defaultdict[IntType, dict[int, Member]](dict)
    for index in plan.constants:
        if index not in biases:
            axis = plan.channel_axes.get(index)
            member = Member(graph.tensors[index].shape, axes.get(index) if axis is None else axis, slots[index].ravel())
            members[plan.int_type(index)][index] = member
    tiles = tuple(matrix for dtype, of_type in members.items() for matrix in tiled(dtype, of_type))
    return Layout(slots, flat(kept.values(), np.float32), zero_points[len(plan.groups) :], dead, tiles, layers, biases)
