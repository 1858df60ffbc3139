"""A traced model as data: arrays that depend on the input, and the equations that compute them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jqsim.ir.origin import Origin
from jqsim.ir.tensor import Shape


@dataclasses.dataclass(eq=False)
class TracedArray:
    """An array that depends on the model's input. An input itself has no equation."""

    shape: Shape
    dtype: Any
    equation: "Equation | None" = None


@dataclasses.dataclass(eq=False)
class Equation:
    """One call of a JAX primitive, with at least one traced array among its inputs, or one part of a loop.

    Attributes:
        inputs: TracedArrays and Exprs.
        position: Its place in running order.
        run: Computes its outputs from the values of its inputs.
    """

    name: str
    inputs: list[Any]
    outputs: list[TracedArray]
    params: dict[str, Any]
    origin: Origin
    position: int
    run: Callable[..., list[Any]]


def needed(equations: Sequence[Equation], outputs: Iterable[Any]) -> list[Equation]:
    """The equations that these outputs follow from."""
    live, kept = set(outputs), []
    for equation in reversed(equations):
        if live.intersection(equation.outputs):
            live.update(equation.inputs)
            kept.append(equation)
    return kept[::-1]
