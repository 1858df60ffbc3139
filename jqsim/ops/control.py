"""Operators that run subgraphs. Values pass in and out of a subgraph unchanged, whatever their scales."""

import dataclasses
from collections.abc import Mapping, Sequence

from jqsim.errors import require
from jqsim.ir.graph import Node
from jqsim.ir.op import Op, Role
from jqsim.ir.tensor import Tensor

MAX_ITERATIONS = 100_000

Link = tuple[Sequence[int], Sequence[int]]


@dataclasses.dataclass(frozen=True)
class ControlFlow(Op):
    """An operator whose node has two bodies. Its outputs' shapes follow from theirs."""

    def links(self, node: Node) -> list[Link]:
        """Pairs of lists of tensors, where each value in the first list is passed on to its place in the second."""
        raise NotImplementedError

    def condition(self, node: Node) -> int:
        """The tensor that holds the truth value which steers it."""
        raise NotImplementedError

    def body_traits(self, node: Node) -> Mapping[str, bool]:
        """The facts about its bodies on which a runtime's result may depend."""
        raise NotImplementedError

    def types(self, operands: Sequence[Tensor], result: Tensor) -> str:
        return "any"


@dataclasses.dataclass(frozen=True)
class If(ControlFlow):
    """If the first operand is true, the first body runs on the other operands. If not, the second body does."""

    kind = "if"
    roles = (Role.INDEX, Role.DATA)
    failure = "a layer in the branch that it takes has no defined result"

    def links(self, node: Node) -> list[Link]:
        passed_in: list[Link] = [(node.inputs[1:], body.inputs) for body in node.bodies]
        return passed_in + [(body.outputs, node.outputs) for body in node.bodies]

    def condition(self, node: Node) -> int:
        return node.inputs[0]

    def body_traits(self, node: Node) -> Mapping[str, bool]:
        computed = [[index for index in body.outputs if index not in body.inputs] for body in node.bodies]
        return {"repeated output": any(len(set(outputs)) < len(outputs) for outputs in computed)}


@dataclasses.dataclass(frozen=True)
class While(ControlFlow):
    """For as long as the first body gives true on the operands, the second body's outputs replace them."""

    kind = "while"
    failure = f"it does not end within {MAX_ITERATIONS:,} iterations, or a layer inside it has no defined result"

    def links(self, node: Node) -> list[Link]:
        test, body = node.bodies
        passed_in: list[Link] = [(node.inputs, test.inputs), (node.inputs, body.inputs)]
        return [*passed_in, (body.outputs, body.inputs), (body.outputs, node.outputs)]

    def condition(self, node: Node) -> int:
        require(len(node.bodies[0].outputs) == 1, "its condition must have one output")
        return node.bodies[0].outputs[0]

    def body_traits(self, node: Node) -> Mapping[str, bool]:
        """An input is "moved" if the body gives it a new value, and passes its old one on in a later place."""
        body, replaced, moved = node.bodies[1], set(), False
        for taken, given in zip(body.inputs, body.outputs, strict=False):
            moved = moved or given in replaced
            if given != taken:
                replaced.add(taken)
        return {"moved input": moved}
