"""JAX's primitives and jaxprs as data that compare by value, so that tracing a model again gives equal results."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jqsim.ir.expressions import Function, content_of
from jqsim.numerics.arrays import is_float

# These hold their derivative as a Python function, which is a new object in every trace.
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


def bind(primitive: Any, params: Mapping[str, Any], *arguments: Any) -> list[Any]:
    """Run a primitive. The result is a list, however many outputs it has."""
    results = primitive.bind(*arguments, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


@dataclasses.dataclass(frozen=True)
class PrimitiveCall(Function):
    """A primitive with its parameters, as the function of a weight expression. It gives the list of its outputs."""

    key: Hashable
    primitive: Any = dataclasses.field(compare=False)
    params: Mapping[str, Any] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, equation: Any) -> "PrimitiveCall":
        return cls(_equation_key(equation, derivatives=True), equation.primitive, equation.params)

    def __call__(self, *arguments: Any) -> list[Any]:
        return bind(self.primitive, self.params, *arguments)

    def on_host(self, *arguments: Any) -> list[Any]:
        # These two are how JAX spreads a number such as the 0 in `where(x > 0, x, 0)`.
        if self.primitive.name == "broadcast_in_dim" and not np.ndim(arguments[0]):
            return [np.broadcast_to(np.asarray(arguments[0], jax.typeof(arguments[0]).dtype), self.params["shape"])]
        if self.primitive.name == "convert_element_type" and self.params["new_dtype"] == np.float32:
            return [np.asarray(arguments[0], jax.typeof(arguments[0]).dtype).astype(np.float32)]
        return self(*arguments)


@dataclasses.dataclass(frozen=True)
class Output(Function):
    """Picks one output of a PrimitiveCall."""

    position: int

    def __call__(self, *arguments: Any) -> Any:
        return arguments[0][self.position]


def jaxpr_key(closed: Any, derivatives: bool) -> Hashable:
    """A key that two jaxprs share only if they compute the same function, with the same constants.

    If `derivatives` is set, their first derivatives must also be the same.
    """
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers = {var: number for number, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    types = tuple(var.aval for var in numbers)

    def operand(atom: Any) -> Hashable:
        return (atom.aval, content_of(atom.val)) if isinstance(atom, Literal) else numbers[atom]

    equations = []
    for position, equation in enumerate(jaxpr.eqns):
        equations.append((_equation_key(equation, derivatives), tuple(map(operand, equation.invars))))
        numbers.update({var: (position, output) for output, var in enumerate(equation.outvars)})  # type: ignore[misc]
    constants = tuple(map(content_of, getattr(closed, "consts", ())))
    return types, constants, tuple(equations), tuple(map(operand, jaxpr.outvars))


def _equation_key(equation: Any, derivatives: bool) -> Hashable:
    params = equation.params
    if equation.primitive.name in _CUSTOM_DERIVATIVES:
        params = {"function": params["call_jaxpr"]}
        if derivatives:
            params["derivative"] = _derivative_key(equation)
    return equation.primitive, tuple((name, _parameter_key(params[name], derivatives)) for name in sorted(params))


def _derivative_key(equation: Any) -> Hashable:
    """Tell custom derivatives apart by tracing them."""

    def total(arguments: list[Any]) -> Any:
        return sum(y.sum() for y in bind(equation.primitive, equation.params, *arguments) if is_float(y))

    types = [atom.aval for atom in equation.invars]
    arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]
    try:
        gradient = jax.make_jaxpr(jax.grad(total, allow_int=True))(arguments)
    except Exception:  # The rule is the user's code and may never be needed, so this call just equals no other.
        return object()
    return jaxpr_key(gradient, derivatives=False)


def _parameter_key(value: Any, derivatives: bool) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return jaxpr_key(value, derivatives)
    if isinstance(value, tuple | list):
        return tuple(_parameter_key(item, derivatives) for item in value)
    if isinstance(value, float | np.ndarray | jax.Array):
        return repr(value) if isinstance(value, float) else content_of(value)
    return value  # JAX requires every other parameter to be hashable.
