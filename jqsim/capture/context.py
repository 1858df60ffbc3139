"""What a translator works with. A translator turns one output of one JAX primitive into layers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jqsim.capture.equations import Equation, TracedArray
from jqsim.errors import Error
from jqsim.ir.expressions import Expr
from jqsim.ops.builder import Builder


@dataclasses.dataclass(frozen=True)
class Context(Builder):
    """The array to translate, and a builder for its layers.

    Attributes:
        equation: The equation that computes `value`.
        translate: Gives the layer for any traced array, and returns an expression unchanged.
        readers: For each traced array, the equations that read it.
        gives_integers: Whether `value` must be computed in int32, because it leads to indices or to a comparison.
    """

    equation: Equation
    value: TracedArray
    translate: Callable[[Any], Any]
    readers: Mapping[TracedArray, Sequence[Equation]]
    gives_integers: bool

    def operand(self, index: int = 0) -> Any:
        return self.translate(self.equation.inputs[index])

    def param(self, name: str) -> Any:
        return self.equation.params[name]

    def known(self, index: int) -> Any:
        """The value of an operand that must be fixed when the model is traced."""
        x = self.equation.inputs[index]
        if not isinstance(x, Expr) or x.known is None:
            raise self.refuse(
                f"its `{self.equation.name}` has indices that depend on the input or on a weight",
                "Use fixed indices, or look an integer input up along one axis.",
            )
        return x.known

    def refuse(self, problem: str, way_out: str) -> Error:
        return self.origin.refuse(problem, way_out)


Translator = Callable[[Context], Any]


def made_by(x: Any, *names: str) -> Equation | None:
    """The equation that computes `x`, if it is one of these primitives."""
    if isinstance(x, TracedArray) and x.equation is not None and x.equation.name in names:
        return x.equation
    return None


def scalar_of(x: Any) -> float | None:
    """The one number that an operand holds throughout, if it is a known constant that does."""
    return x.scalar if isinstance(x, Expr) else None
