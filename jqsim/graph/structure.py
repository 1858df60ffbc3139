"""The static part of a model: which operators connect which tensors."""

import dataclasses
import functools
import math

from jqsim.ops.base import Op, Shape


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape  # As in the file, which holds one row.
    dtype: str = "int8"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Node:
    op: Op
    inputs: tuple[int, ...]
    output: int


@dataclasses.dataclass(frozen=True)
class Graph:
    """Nodes in the order they run. Tensors are referred to by index, and a layer has its output's name."""

    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def name(self, node: Node) -> str:
        return self.tensors[node.output].name

    @functools.cached_property
    def activations(self) -> tuple[int, ...]:
        """The tensors that depend on the input."""
        return (*self.inputs, *(node.output for node in self.nodes))

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.tensors, self.nodes, self.inputs, self.outputs))

    def __hash__(self) -> int:
        return self._hash  # `jit` asks on every call.
