"""What a lowering rule works with."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jqsim.capture.tracing import Step, Value
from jqsim.errors import Error
from jqsim.ir.draft import Builder
from jqsim.ir.expressions import Expr


@dataclasses.dataclass(frozen=True)
class Site(Builder):
    """One output of one step, and the means to turn it into layers."""

    step: Step
    value: Value
    lower: Callable[[Any], Any]  # A Value's layer; an Expr as it is.
    readers: Mapping[Value, Sequence[Step]]

    def operand(self, index: int = 0) -> Any:
        return self.lower(self.step.inputs[index])

    def param(self, name: str) -> Any:
        return self.step.params[name]

    def known(self, index: int) -> Any:
        """The value of an operand that must be fixed when the model is traced."""
        x = self.step.inputs[index]
        if not isinstance(x, Expr) or x.known is None:
            raise self.refuse(
                f"its `{self.step.name}` has indices that depend on the input or on a weight",
                "Use fixed indices.",
            )
        return x.known

    def refuse(self, problem: str, way_out: str) -> Error:
        return self.origin.refuse(problem, way_out)


Rule = Callable[[Site], Any]


def made_by(x: Any, *names: str) -> Step | None:
    """The step that made `x`, if it is one of these primitives."""
    return x.step if isinstance(x, Value) and x.step is not None and x.step.name in names else None
