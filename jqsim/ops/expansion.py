"""How a composite says which stock operators it becomes. `composites.py` has an example."""

import dataclasses
from collections.abc import Callable

from jqsim.ir.composite import Bound, Composite, Part
from jqsim.ir.expressions import Expr
from jqsim.ir.op import Op
from jqsim.ir.rewriter import Layer
from jqsim.ops.binary import Binary
from jqsim.ops.builder import Builder, before_rearranging

Expansion = Callable[..., Layer]  # It is called as expansion(build, op, *operands), and returns the result.

EXPANSIONS: dict[type[Op], Expansion] = {}


def expands(composite: type[Composite]) -> Callable[[Expansion], Expansion]:
    """Register the decorated function as the expansion of `composite`. In float it must compute the same function."""

    def register(expansion: Expansion) -> Expansion:
        EXPANSIONS[composite] = expansion
        return expansion

    return register


@dataclasses.dataclass(frozen=True)
class PartBuilder(Builder):
    """A builder that marks each of its layers as a part of the composite called `layer`.

    Attributes:
        wide: Whether the composite's result is to have 16 bits.
    """

    layer: str
    wide: bool = False

    def add(self, op: Op, *inputs: Layer | Expr) -> Layer:
        result = super().add(op, *inputs)
        result.part = Part(self.layer, op.kind)
        return result

    def part(self, name: str, op: Op, *inputs: Layer | Expr, at_least: str = "", bound: Bound | None = None) -> Layer:
        """An operator that computes new values, with the name, the least type and the bound of its output."""
        result = self.binary(op, *inputs) if isinstance(op, Binary) else self.add(op, *inputs)
        computed = before_rearranging(result)
        computed.part, computed.bound = Part(self.layer, name, at_least), bound
        if bound and bound.source:  # A later reshape could bypass a source that is itself a reshape.
            source = before_rearranging(bound.source)
            computed.bound = dataclasses.replace(bound, source=source)
            if source.bound:  # Such a source holds truth values, so its range is known.
                computed.bound = Bound(bound.factor * max(1, bound.least) ** bound.power)
        return result
