"""The operators of a float `.tflite`, in the form that is rewritten before they become steps."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jqsim.formats.tflite.flatbuffer import Table


class Builtin(NamedTuple):
    """How one kind of operator computes.

    Attributes:
        function: It takes the operands, after the options if the kind has any.
        options: The name of the schema's table of its options.
        weights: For each position at which an operand is a weight, that weight's key in the module.
    """

    function: Callable[..., Any]
    options: str = ""
    weights: tuple[tuple[int, str], ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """Its tensors are given by their names. An operand that the file leaves out has the name ""."""

    kind: str
    layer: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    options: Table = dataclasses.field(default_factory=lambda: Table(""))
    bodies: tuple["Graph", ...] = ()


class Graph:
    """A subgraph, with its operators in running order."""

    def __init__(self, operators: Iterable[Operator], inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.operators, self.inputs, self.outputs = tuple(operators), tuple(inputs), tuple(outputs)
        self._producers = {name: operator for operator in self.operators for name in operator.outputs}

    def made_by(self, name: str, *kinds: str) -> Operator | None:
        """The operator that writes this tensor, if it is of one of these kinds and has no fused activation."""
        operator = self._producers.get(name)
        if operator is None or operator.kind not in kinds or operator.options.get("FusedActivationFunction"):
            return None
        return operator

    def producer(self, name: str) -> Operator | None:
        return self._producers.get(name)

    def giving(self, outputs: Sequence[str]) -> "Graph":
        """The part of the graph that these tensors need."""
        needed, kept = set(outputs), []
        for operator in reversed(self.operators):
            if needed.intersection(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        return Graph(reversed(kept), self.inputs, outputs)

    @property
    def read(self) -> list[str]:
        """The tensors that it reads or returns, and that none of its operators writes. They include the constants."""
        names = [name for operator in self.operators for name in operator.inputs]
        names += [name for operator in self.operators for name in operator_constants(operator)]
        return [name for name in dict.fromkeys([*names, *self.outputs]) if name and name not in self._producers]


def operator_constants(operator: Operator) -> list[str]:
    """The constants and weights that an operator's subgraphs read."""
    return [name for body in operator.bodies for name in body.read if name not in body.inputs]
