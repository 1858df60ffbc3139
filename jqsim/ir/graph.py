"""The static part of a model: which operators connect which tensors."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping

from jqsim.ir.op import Op, Role, Site
from jqsim.ir.tensor import Quant, Tensor


@dataclasses.dataclass(frozen=True)
class Node:
    """One operator, the tensors that it reads and writes, and the subgraphs that it runs.

    Attributes:
        shortcut: For training, a node whose float function gives the same values. The gradient goes through that, to
            its first operand alone, and so passes over the nodes between.
    """

    op: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    bodies: tuple["Subgraph", ...] = ()
    shortcut: "Node | None" = None

    @property
    def output(self) -> int:
        """The first output. It gives the node its name, and is its key in tables."""
        return self.outputs[0]

    @property
    def results(self) -> tuple[int, ...]:
        """The outputs other than the trailing ones that hold the next value of each state operand."""
        return self.outputs[: len(self.outputs) - self.op.roles.count(Role.STATE)]


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """The body of a loop or a branch. It uses its graph's table of tensors, and reads only its inputs and constants."""

    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield each node, followed by the nodes of its bodies."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from walk(body.nodes)


@dataclasses.dataclass(frozen=True)
class Graph:
    """Nodes in the order in which they run. They refer to tensors by index, and no tensor is written twice.

    Each entry of `states` is a pair of tensors. A call reads the first, a constant that holds the state after a
    reset. The call writes the second, whose value takes the place of the first in the next call.
    """

    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    states: tuple[tuple[int, int], ...] = ()

    def name(self, node: Node) -> str:
        return self.tensors[node.output].name

    def site(self, node: Node, quants: Mapping[int, Quant], result: int | None = None) -> Site:
        """Return the node with its tensors and their scales, for one of its results.

        The default is the first result.
        """
        result = node.output if result is None else result
        operands, inputs = [self.tensors[i] for i in node.inputs], [quants[i] for i in node.inputs]
        return Site(node.op, operands, self.tensors[result], inputs, quants[result])

    def weights(self, node: Node) -> list[int]:
        """Return the node's operands that have the same value in every call."""
        return [index for index in node.inputs if index not in self.changing]

    def producer(self, index: int) -> Node | None:
        """Return the node that writes a tensor, or None if no node does."""
        return next((node for node in self.all_nodes if index in node.outputs), None)

    @functools.cached_property
    def all_nodes(self) -> tuple[Node, ...]:
        """All the nodes, including those inside loops and branches."""
        return tuple(walk(self.nodes))

    @functools.cached_property
    def layers(self) -> tuple[int, ...]:
        """The results of the nodes. Users see each as a layer, so a split has one layer for each piece."""
        return tuple(index for node in self.nodes for index in node.results)

    @functools.cached_property
    def activations(self) -> tuple[int, ...]:
        """The inputs and the layers. Tensors inside a loop or a branch are not among them."""
        return (*self.inputs, *self.layers)

    @functools.cached_property
    def changing(self) -> frozenset[int]:
        """Every tensor whose value can differ from one call to the next."""
        written = [index for node in self.all_nodes for index in node.outputs]
        passed_in = [index for node in self.all_nodes for body in node.bodies for index in body.inputs]
        return frozenset([*self.inputs, *written, *passed_in, *(current for current, _ in self.states)])

    @functools.cached_property
    def passed_over(self) -> frozenset[int]:
        """The tensors that no gradient reaches, because of shortcuts."""
        reached, passed = set(self.outputs), set[int]()
        for node in reversed(self.nodes):
            if node.output in passed and node.output not in reached:
                passed.update(node.inputs)
            elif node.shortcut:
                passed.update(node.inputs)
                reached.add(node.shortcut.inputs[0])
            else:
                reached.update(node.inputs)
        return frozenset(passed - reached)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.tensors, self.nodes, self.inputs, self.outputs, self.states))

    def __hash__(self) -> int:
        return self._hash  # It is cached because `jit` asks for it on every call.
