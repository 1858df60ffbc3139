"""Weight expressions: whatever a model computes that does not depend on its input.

They stay outside the graph as functions of the variables, so training passes through a folded BatchNorm, weight norm
and the like with no special case. They are data that compare and hash by value, so two models of the same structure
have equal expressions and share compiled code.
"""

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqsim.ir.tensor import Shape

Path = tuple[str, ...]  # The keys that lead to a variable.


class Function:
    """What an expression does with its arguments. Each subclass is a frozen dataclass that compares by value."""

    def __call__(self, *arguments: Any) -> Any:
        raise NotImplementedError

    def on_host(self, *arguments: Any) -> Any:
        """The same result for concrete arguments. A subclass uses NumPy if it can, since eager JAX has to compile."""
        return self(*arguments)


@dataclasses.dataclass(frozen=True)
class _ReadVariable(Function):
    path: Path


@dataclasses.dataclass(frozen=True)
class _Literal(Function):
    content: Hashable
    value: Any = dataclasses.field(compare=False)

    def __call__(self, *arguments: Any) -> Any:
        return self.value


@dataclasses.dataclass(frozen=True)
class _OnFloats(Function):
    function: Callable[..., Any]
    options: tuple[tuple[str, Hashable], ...]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*(jnp.asarray(x, jnp.float32) for x in arguments), **dict(self.options))

    def on_host(self, *arguments: Any) -> Any:
        return self.function(*(np.asarray(x, np.float32) for x in arguments), **dict(self.options))


class _Structure:
    """A token that all equal expressions share, so that comparing or hashing one never walks its arguments."""


_STRUCTURES: weakref.WeakValueDictionary[Hashable, _Structure] = weakref.WeakValueDictionary()


class Expr:
    """A function applied to other expressions. It never changes.

    Attributes:
        paths: The variables that it reads, in the order in which it first does so.
    """

    def __init__(self, function: Function, arguments: Iterable["Expr"], shape: Shape) -> None:
        self.function, self.arguments, self.shape = function, tuple(arguments), tuple(shape)
        self.paths: tuple[Path, ...] = tuple(dict.fromkeys(path for x in self.arguments for path in x.paths))
        if isinstance(function, _ReadVariable):
            self.paths = (function.path,)
        key = function, tuple(x._structure for x in self.arguments), self.shape
        self._structure: _Structure = _STRUCTURES.setdefault(key, _Structure())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._structure is other._structure

    def __hash__(self) -> int:
        return hash(self._structure)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.function, self.arguments, self.shape)  # A copy has to look its token up again.

    @functools.cached_property
    def known(self) -> np.ndarray | None:
        """Its value, or None if it reads a variable."""
        return None if self.paths else np.asarray(self._on_host)

    @functools.cached_property
    def holds_matrix(self) -> bool:
        """Whether it is computed from a given array of two or more axes, and not only from numbers and vectors."""
        if isinstance(self.function, _Literal):
            return len(self.shape) > 1
        return any(x.holds_matrix for x in self.arguments)

    @functools.cached_property
    def _on_host(self) -> Any:
        with np.errstate(all="ignore"):
            return self.function.on_host(*(x._on_host for x in self.arguments))

    @functools.cached_property
    def scalar(self) -> float | None:
        """The number that all of its elements hold, or None if they differ or are not known."""
        values = self.known
        if values is None or not values.size or not (values == values.flat[0]).all():
            return None
        return float(values.flat[0])


def content_of(array: Any) -> Hashable:
    """A short key that is equal for two arrays or numbers only if they have the same type, shape and bytes."""
    traced_type = jax.typeof(array)
    if jnp.issubdtype(traced_type.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    values = np.asarray(array)
    return traced_type, values.dtype, hashlib.sha256(values.tobytes()).digest()


def variable(path: Path, shape: Shape) -> Expr:
    return Expr(_ReadVariable(path), (), shape)


def literal(value: Any) -> Expr:
    if np.ndim(value) and not isinstance(value, jax.Array):
        value = np.array(value)  # The copy keeps the value true to its key if the owner changes the array later.
    return Expr(_Literal(content_of(value), value), (), np.shape(value))


def apply(function: Callable[..., Any], *arguments: Expr, **options: Hashable) -> Expr:
    """The expression `function(*arguments, **options)`, with the arguments taken as float32.

    `function` must be defined at the top of a module, because a lambda or a closure equals no other. It may be
    given NumPy arrays, so write it with operators and array methods where you can.
    """
    assert "<" not in function.__qualname__, f"{function.__qualname__} is not defined at the top of a module"
    call = _OnFloats(function, tuple(options.items()))
    return Expr(call, arguments, _result_shape(call, tuple(x.shape for x in arguments)))


@functools.lru_cache(maxsize=4096)
def _result_shape(call: _OnFloats, shapes: tuple[Shape, ...]) -> Shape:
    return jax.eval_shape(call, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)).shape


def evaluate(expressions: Iterable[Expr], variables: Mapping[Path, Any]) -> list[Any]:
    """The value of each expression. What several of them share is computed once."""
    values: dict[Expr, Any] = {}

    def value(expression: Expr) -> Any:
        if isinstance(expression.function, _ReadVariable):
            return variables[expression.function.path]
        if expression not in values:
            values[expression] = expression.function(*map(value, expression.arguments))
        return values[expression]

    return [value(expression) for expression in expressions]


# These functions for `apply` work on NumPy and JAX arrays alike, as do those of the `operator` module.


def reshaped(x: Any, shape: Shape) -> Any:
    return x.reshape(shape)


def transposed(x: Any, order: tuple[int, ...]) -> Any:
    return x.transpose(order)


def broadcast(x: Any, shape: Shape) -> Any:
    return x.__array_namespace__().broadcast_to(x, shape)


def concatenated(*parts: Any, axis: int) -> Any:
    return parts[0].__array_namespace__().concatenate(parts, axis)


def reciprocal(x: Any) -> Any:
    return x.__array_namespace__().reciprocal(x)


def compact(values: np.ndarray) -> np.ndarray:
    """The smallest array of the same rank that broadcasts to these values."""
    for axis in range(values.ndim):
        first = values.take([0], axis)
        if (values == first).all():
            values = first
    return values


def compacted(expression: Expr) -> Expr:
    """The expression with length 1 on each axis along which it is known not to vary."""
    return expression if expression.known is None else literal(compact(expression.known))


ONE, ZERO, MINUS_ONE = (literal(np.float32(value)) for value in (1, 0, -1))


def is_constant(expression: Expr, value: float) -> bool:
    """Whether every element is known to be `value`, to within the rounding of a few float32 operations."""
    return expression.known is not None and np.allclose(expression.known, value, rtol=3e-7, atol=0)
