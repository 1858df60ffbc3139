"""The static part of a model: which operators connect which tensors."""

import dataclasses
import functools
from collections.abc import Mapping

from jqsim.ops.base import Op, Quant, Site, Tensor


@dataclasses.dataclass(frozen=True)
class Node:
    op: Op
    inputs: tuple[int, ...]
    output: int
    updates: tuple[int, ...] = ()  # Where it writes its next state.


@dataclasses.dataclass(frozen=True)
class Graph:
    """Nodes in the order they run. Tensors are referred to by index, and a layer has its output's name.

    No tensor is written twice. A state is a pair: a constant that holds it after a reset, which a call reads,
    and the tensor that takes that one's place in the next call.
    """

    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    states: tuple[tuple[int, int], ...] = ()

    def name(self, node: Node) -> str:
        return self.tensors[node.output].name

    def site(self, node: Node, quants: Mapping[int, Quant]) -> Site:
        operands, inputs = [self.tensors[i] for i in node.inputs], [quants[i] for i in node.inputs]
        return Site(operands, self.tensors[node.output], inputs, quants[node.output])

    def weights(self, node: Node) -> list[int]:
        """The operands that are the same in every call."""
        return [index for index in node.inputs if index not in self._changing]

    @functools.cached_property
    def activations(self) -> tuple[int, ...]:
        """The inputs, and the output of each layer."""
        return (*self.inputs, *(node.output for node in self.nodes))

    @functools.cached_property
    def _changing(self) -> frozenset[int]:
        return frozenset(
            [*self.activations, *(now for now, _ in self.states), *(i for node in self.nodes for i in node.updates)]
        )

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.tensors, self.nodes, self.inputs, self.outputs, self.states))

    def __hash__(self) -> int:
        return self._hash  # `jit` asks on every call.
