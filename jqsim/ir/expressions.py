"""Weight expressions: whatever a model computes that does not depend on its input.

They stay outside the graph as functions of the variables, so BatchNorm folding, weight norm and the
like are trained through with no special case.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Expr:
    """`function(*arguments)`, or with no function the variable at `paths[0]`."""

    function: Callable[..., Any] | None
    arguments: tuple["Expr", ...]
    shape: tuple[int, ...]
    paths: tuple[Path, ...]  # The variables that it reads.

    @functools.cached_property
    def known(self) -> np.ndarray | None:
        """Its value, if no variable can change it."""
        return None if self.paths else np.asarray(evaluate([self], {})[0])

    @functools.cached_property
    def scalar(self) -> float | None:
        """The one number that it holds throughout, if it is known and does."""
        values = self.known
        return (
            float(values.flat[0]) if values is not None and values.size and (values == values.flat[0]).all() else None
        )


def variable(path: Path, shape: tuple[int, ...]) -> Expr:
    return Expr(None, (), shape, (path,))


def literal(value: Any) -> Expr:
    return Expr(lambda: value, (), np.shape(value), ())


def derived(function: Callable[..., Any], arguments: Iterable[Expr], shape: tuple[int, ...]) -> Expr:
    arguments = tuple(arguments)
    return Expr(function, arguments, shape, tuple(dict.fromkeys(p for a in arguments for p in a.paths)))


def apply(function: Callable[..., Any], *arguments: Expr) -> Expr:
    """`function` of the arguments, taken as float32."""

    def on_floats(*values: Any) -> Any:
        return function(*(jnp.asarray(value, jnp.float32) for value in values))

    shapes = (jax.ShapeDtypeStruct(a.shape, jnp.float32) for a in arguments)
    return derived(on_floats, arguments, jax.eval_shape(function, *shapes).shape)


def evaluate(expressions: Iterable[Expr], variables: Mapping[Path, Any]) -> list[Any]:
    values: dict[Expr, Any] = {}

    def value(e: Expr) -> Any:
        if e not in values:
            values[e] = e.function(*map(value, e.arguments)) if e.function else variables[e.paths[0]]
        return values[e]

    return [*map(value, expressions)]
