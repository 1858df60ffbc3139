"""The parts of a loop over time, while it trains.

A loop's body is not a subgraph here. Its layers lie among all the others, each with the shape of one step, so that the
passes and the quantizer treat them like any layer. These operators mark where values enter and leave the loop.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from jqsim.ir.composite import StandIn
from jqsim.ir.graph import Graph, Node
from jqsim.ir.op import Role
from jqsim.ir.tensor import Shape


@dataclasses.dataclass(frozen=True)
class LoopPart(StandIn):
    """All the parts of one loop have the same fields, and `number` tells one loop from another."""

    shares_quant = selects = True
    number: int
    length: int
    reverse: bool

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]


class Step(LoopPart):
    """This step's element of a sequence, along the first axis."""

    kind = "step"

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0][1:]


class Carry(LoopPart):
    """A value that each step hands to the next. The operand is its value in the first step."""

    kind = "carry"


class Next(LoopPart):
    """Hands its second operand on as the next value of its first, a carry. Its own result holds nothing."""

    kind = "next"

    def shape(self, *inputs: Shape) -> Shape:
        return (1,)


class Exit(LoopPart):
    """A result of the loop. Its further operands are all the loop's `Next`s, which nothing else leads back to."""

    roles = (Role.DATA, Role.INDEX)


class Final(Exit):
    """A carry's value after the last step."""

    kind = "final"


class Stack(Exit):
    """A tensor's values at all the steps, along a new first axis."""

    kind = "stack"

    def shape(self, *inputs: Shape) -> Shape:
        return (self.length, *inputs[0])


class Loop(NamedTuple):
    """The nodes of one loop. `next_values` has the tensor that replaces each of the `carries`."""

    steps: list[Node]
    carries: list[Node]
    body: list[Node]
    next_values: list[int]
    exits: list[Node]

    @property
    def op(self) -> LoopPart:
        op = self.exits[0].op
        assert isinstance(op, LoopPart)
        return op

    @property
    def inner(self) -> list[int]:
        """The tensors that have a value for each step."""
        return [index for node in (*self.steps, *self.carries, *self.body) for index in node.outputs]

    @property
    def outer(self) -> list[int]:
        """The tensors from outside that the steps read, constants included."""
        read = [*(i for node in self.body for i in node.inputs), *self.next_values, *(n.inputs[0] for n in self.exits)]
        inner = set(self.inner)
        return [index for index in dict.fromkeys(read) if index not in inner]


@functools.lru_cache(maxsize=64)
def loops_of(graph: Graph) -> Mapping[int, Loop]:
    """The loop that each node is a part of, by the node's first output. Nodes outside all loops are left out."""
    loops: dict[int, Loop] = {}
    found: dict[int, Loop] = {}
    inside: dict[int, Loop] = {}
    handed_on = {node.inputs[0]: node.inputs[1] for node in graph.nodes if isinstance(node.op, Next)}
    for node in graph.nodes:
        loop = next((inside[index] for index in node.inputs if index in inside), None)
        if isinstance(node.op, LoopPart):
            loop = loops.setdefault(node.op.number, Loop([], [], [], [], []))
        if loop is None:
            continue
        found[node.output] = loop
        if isinstance(node.op, Exit):
            loop.exits.append(node)
        elif not isinstance(node.op, Next):
            inside.update(dict.fromkeys(node.outputs, loop))
            nodes = (
                loop.steps if isinstance(node.op, Step) else loop.carries if isinstance(node.op, Carry) else loop.body
            )
            nodes.append(node)
        if isinstance(node.op, Carry):
            loop.next_values.append(handed_on[node.output])
    return found


def step_counts(graph: Graph) -> dict[int, int]:
    """For each tensor inside a loop, the number of that loop's steps."""
    distinct = {id(loop): loop for loop in loops_of(graph).values()}
    return {index: loop.op.length for loop in distinct.values() for index in loop.inner}


@functools.lru_cache(maxsize=64)
def in_running_order(graph: Graph) -> list[Node | Loop]:
    """The graph's nodes, with each loop as one entry that comes after all that it reads."""
    loops, entries = loops_of(graph), dict[int, Node | Loop]()
    for node in graph.nodes:
        entry = loops.get(node.output, node)
        entries.setdefault(id(entry), entry)
    known = set(range(len(graph.tensors))).difference(index for node in graph.nodes for index in node.outputs)
    ordered: list[Node | Loop] = []
    waiting = list(entries.values())
    while waiting:
        entry = waiting.pop(next(i for i, candidate in enumerate(waiting) if known.issuperset(_operands(candidate))))
        ordered.append(entry)
        known.update(entry.outputs if isinstance(entry, Node) else (node.output for node in entry.exits))
    return ordered


def _operands(entry: Node | Loop) -> list[int]:
    if isinstance(entry, Node):
        return list(entry.inputs)
    return [*entry.outer, *(node.inputs[0] for node in (*entry.steps, *entry.carries))]
