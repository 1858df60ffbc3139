"""Trace a model to a flat list of equations. Whatever does not depend on the input becomes a weight expression.

Capture traces one row, as in the file, so every shape is concrete. A symbolic batch would turn plain indexing into
gathers. `comparison.py` then shows that more rows behave in the same way.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from jqsim.capture import advice, locations, scans
from jqsim.capture.equations import Equation, TracedArray, needed
from jqsim.capture.primitives import Output, PrimitiveCall, bind
from jqsim.capture.source import Source
from jqsim.errors import Error
from jqsim.ir.expressions import Expr, literal, variable
from jqsim.ir.origin import Origin
from jqsim.ir.tensor import Shape
from jqsim.numerics.arrays import is_float

# These primitives only call a jaxpr, which is inlined. Some names belong to one version of JAX.
_CALLS = {
    "jit",
    "pjit",
    "closed_call",
    "core_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "checkpoint",
    "remat",
    "remat2",
}


@dataclasses.dataclass
class Trace:
    """The equations that a model's outputs need, in running order.

    Attributes:
        output_shapes: These always have a first axis of rows, even if the model squeezes a single row away.
    """

    inputs: list[TracedArray]
    equations: list[Equation]
    outputs: list[TracedArray]
    output_shapes: list[Shape]
    output_tree: Any

    @property
    def half_precision(self) -> bool:
        return any(is_float(y) and y.dtype.itemsize < 4 for equation in self.equations for y in equation.outputs)


class UntraceableError(Error):
    """The user's function raised an exception while it was traced. `attempt` says on what input, and which."""

    def __init__(self, attempt: str, way_out: str) -> None:
        super().__init__(f"The model cannot be traced {attempt}\n{way_out}")
        self.attempt, self.way_out = attempt, way_out


def make_jaxpr(source: Source, inputs: Sequence[Any]) -> tuple[Any, Any]:
    """The jaxpr for inputs of these shapes and types, and the shapes of its outputs. The variables come first in it."""

    def function(variables: list[jax.Array], *inputs: jax.Array) -> Any:
        return source.call(dict(zip(source.variables, variables, strict=True)), *inputs)

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
    try:
        return jax.make_jaxpr(function, return_shape=True)(list(source.variables.values()), *types)
    except Exception as error:
        if isinstance(error, Error):  # A model from a file says by itself what is wrong.
            raise UntraceableError("on this input.", str(error)) from error
        names = " and ".join(dict.fromkeys(x.dtype.name for x in types))
        shapes = " and ".join(str(x.shape) for x in types)
        cause = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
        attempt = f"on {names} input of shape {shapes}: {cause}{locations.place_of(error)}"
        raise UntraceableError(attempt, advice.for_exception(error, len(inputs))) from error


def trace(source: Source, batch: Sequence[Any], unroll: bool = False) -> Trace:
    """Trace the model on inputs with the shapes and types of those in `batch`. With `unroll`, it gets no loops."""
    rows = batch[0].shape[0]
    closed, _ = make_jaxpr(source, batch)
    # A second trace, with one more row, shows whether the first axis of each output is the batch.
    _, larger = make_jaxpr(source, [jax.ShapeDtypeStruct((rows + 1, *x.shape[1:]), x.dtype) for x in batch])
    results, output_tree = jax.tree.flatten(larger)

    inputs = [TracedArray(x.shape, np.dtype(x.dtype)) for x in batch]
    variables = [variable(path, leaf.shape) for path, leaf in source.variables.items()]
    equations: list[Equation] = []
    outputs = _inline(closed, [*variables, *inputs], equations, _Place(locations.caller(), False, unroll))
    if not outputs or not all(isinstance(y, TracedArray) for y in outputs):
        raise Error("The model must return arrays that depend on its input. Leave out every other result.")
    for result in results:
        if result.shape[:1] != (rows + 1,):
            raise Error(
                f"For {rows + 1} rows the model returns shape {result.shape}. The device runs one row at a time, "
                "so keep the batch as the first axis of every output, and compute the loss outside the model."
            )
    shapes = [(rows, *result.shape[1:]) for result in results]
    return Trace(inputs, needed(equations, outputs), outputs, shapes, output_tree)


class _Place(NamedTuple):
    """Where a jaxpr is called: from which line, whether inside one of JAX's functions, and whether scans unroll."""

    origin: Origin
    in_library: bool
    unroll: bool


def _inline(closed: Any, arguments: list[Any], equations: list[Equation], place: _Place) -> list[Any]:
    """Append a jaxpr's equations to `equations`, with those of the calls in it, and return its outputs."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known: dict[Any, Any] = dict(zip(jaxpr.constvars, map(literal, getattr(closed, "consts", ())), strict=True))
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Any:
        return literal(atom.val) if isinstance(atom, Literal) else known[atom]

    for eqn in jaxpr.eqns:
        inputs = [read(atom) for atom in eqn.invars]
        results: list[Any]
        if not any(isinstance(x, TracedArray) for x in inputs):
            call = Expr(PrimitiveCall.of(eqn), inputs, ())
            results = [Expr(Output(i), [call], getattr(y.aval, "shape", ())) for i, y in enumerate(eqn.outvars)]
        else:
            # JAX caches the trace of a library function, with the source lines of whoever called it first.
            origin = place.origin if place.in_library else locations.origin_of(eqn, place.origin)
            if eqn.primitive.name in _CALLS:
                results = _inline_call(eqn, inputs, equations, place._replace(origin=origin))
            elif eqn.primitive.name == "scan":
                results = _inline_scan(scans.Scan.of(eqn, inputs), equations, place._replace(origin=origin))
            else:
                run = functools.partial(bind, eqn.primitive, eqn.params)
                equation = Equation(eqn.primitive.name, inputs, [], eqn.params, origin, len(equations), run)
                equation.outputs = [TracedArray(y.aval.shape, y.aval.dtype, equation) for y in eqn.outvars]
                equations.append(equation)
                results = equation.outputs
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _inline_call(eqn: Any, inputs: list[Any], equations: list[Equation], place: _Place) -> list[Any]:
    body, origin = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], place.origin
    in_library = locations.is_from_jax(getattr(body, "jaxpr", body))
    if in_library and not origin.function:
        origin = dataclasses.replace(origin, function=str(eqn.params.get("name", "")).strip("_"))
    return _inline(body, inputs, equations, _Place(origin, in_library, place.unroll))


def _inline_scan(scan: scans.Scan, equations: list[Equation], place: _Place) -> list[Any]:
    """Loops are not nested, so a scan inside a loop is unrolled."""
    if not place.unroll:
        inside = functools.partial(_inline, place=place._replace(unroll=True))
        if (outputs := scans.as_loop(scan, equations, inside, place.origin)) is not None:
            return outputs
    return scans.unroll(scan, equations, functools.partial(_inline, place=place))
