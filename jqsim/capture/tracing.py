"""Trace a model to a flat list of steps. All that depends on JAX's version is in this file.

The trace is of one row, as in the file, so every shape is concrete. A symbolic batch would turn plain
indexing into gathers. `verification` then shows that more rows behave the same.
"""

import dataclasses
import functools
import operator
import os
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import flax
import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jqsim.capture.source import SCOPE_MARK, Source
from jqsim.errors import Error
from jqsim.ir import expressions
from jqsim.ir.origin import Origin
from jqsim.ir.tensor import Shape
from jqsim.numerics.arrays import is_float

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
_JAX, _FLAX = (os.path.dirname(module.__file__ or "") + os.sep for module in (jax, flax))
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = (_JAX, _FLAX, _OURS + "capture", _OURS + "pipeline", "<frozen")
_STANDARD = sysconfig.get_path("stdlib")


@dataclasses.dataclass(eq=False)
class Value:
    """An array that depends on the model's input."""

    shape: Shape
    dtype: Any
    step: "Step | None" = None


@dataclasses.dataclass(eq=False)
class Step:
    """One JAX primitive with at least one `Value` among its inputs."""

    name: str
    inputs: list[Any]  # Values and Exprs.
    outputs: list[Value]
    params: dict[str, Any]
    origin: Origin
    position: int
    run: Callable[..., list[Any]]


@dataclasses.dataclass
class Program:
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]
    output_shapes: list[Shape]  # Each with a leading axis of rows.
    output_tree: Any

    @property
    def half_precision(self) -> bool:
        return any(is_float(v) and v.dtype.itemsize < 4 for step in self.steps for v in step.outputs)


def trace(source: Source, row_shapes: Sequence[Shape], rows: int = 1) -> Program:
    paths = list(source.variables)

    def function(leaves: list[jax.Array], *inputs: jax.Array) -> Any:
        return source.call(dict(zip(paths, leaves, strict=True)), *inputs)

    def traced(count: int) -> tuple[Any, Any]:
        inputs = [jax.ShapeDtypeStruct((count, *shape), jnp.float32) for shape in row_shapes]
        try:
            return jax.make_jaxpr(function, return_shape=True)(list(source.variables.values()), *inputs)
        except Exception as error:
            raise _untraceable(error, [x.shape for x in inputs]) from error

    closed, _ = traced(rows)
    results, output_tree = jax.tree.flatten(traced(rows + 1)[1])
    inputs = [Value((rows, *shape), jnp.dtype(jnp.float32)) for shape in row_shapes]
    steps: list[Step] = []
    variables = [expressions.variable(path, leaf.shape) for path, leaf in source.variables.items()]
    outputs = _inline(closed, [*variables, *inputs], _caller(), False, steps)
    if not outputs or not all(isinstance(y, Value) for y in outputs):
        raise Error("The model must return arrays that depend on its input. Leave out every other result.")
    for result in results:
        if result.shape[:1] != (rows + 1,):
            raise Error(
                f"For {rows + 1} rows the model returns shape {result.shape}. The device runs one row at a time, "
                "so keep the batch as the first axis of every output, and compute the loss outside the model."
            )
    return Program(inputs, _needed(steps, outputs), outputs, [(rows, *r.shape[1:]) for r in results], output_tree)


def _untraceable(error: Exception, shapes: list[Shape]) -> Error:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    place = f"\n  at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    cause = (str(error).strip().splitlines() or [""])[0]
    return Error(
        f"The model cannot be traced on float32 input of shape {' and '.join(map(str, shapes))}: "
        f"{type(error).__name__}: {cause}{place}\nCalibration batches must hold inputs only, rows first. "
        "The model must run under jax.jit in evaluation mode, for any number of rows."
    )


def _inline(closed: Any, arguments: list[Any], outer: Origin, in_library: bool, steps: list[Step]) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    known: dict[Any, Any] = dict(
        zip(jaxpr.constvars, map(expressions.literal, getattr(closed, "consts", ())), strict=True)
    )
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Any:
        return expressions.literal(atom.val) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        inputs, run = [*map(read, equation.invars)], functools.partial(_bind, equation)
        shapes = [getattr(v.aval, "shape", ()) for v in equation.outvars]
        results: list[Any]
        if not any(isinstance(x, Value) for x in inputs):
            together = expressions.derived(run, inputs, ())
            results = [expressions.derived(operator.itemgetter(i), [together], s) for i, s in enumerate(shapes)]
        else:
            # JAX caches the trace of a library function, with the source lines of whoever called it first.
            origin = outer if in_library else _origin(equation, outer)
            if equation.primitive.name in _CALLS:
                body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                library = (getattr(body, "jaxpr", body).debug_info.func_filename or "").startswith(_JAX)
                if library and not origin.function:
                    origin = dataclasses.replace(origin, function=str(equation.params.get("name", "")).strip("_"))
                results = _inline(body, inputs, origin, library, steps)
            else:
                step = Step(equation.primitive.name, inputs, [], equation.params, origin, len(steps), run)
                results = step.outputs = [
                    Value(s, v.aval.dtype, step) for s, v in zip(shapes, equation.outvars, strict=True)
                ]
                steps.append(step)
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _bind(equation: Any, *arguments: Any) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def _is_users(file: str) -> bool:
    return not file.startswith(_PLUMBING) and (not file.startswith(_STANDARD) or "site-packages" in file)


def _caller() -> Origin:
    """The line that called jqsim, which stands in where a model is made of library layers alone."""
    frame = next(frame for frame in reversed(traceback.extract_stack()) if _is_users(frame.filename))
    return Origin() if frame.filename.startswith(_OURS) else Origin(file=frame.filename, line=frame.lineno or 0)


def _library_name(file: str, function: str) -> str:
    """The name by which a user knows this frame, if it is a Flax layer or a public function of an `nn` package."""
    name = function.removesuffix(".__call__")
    is_layer = file.startswith(_FLAX) and name not in (function, "Sequential")
    is_public = f"{os.sep}nn{os.sep}" in file and name.isidentifier() and not name.startswith("_")
    return name if is_layer or is_public else ""


def _origin(equation: Any, outer: Origin) -> Origin:
    scopes = [entry.name for entry in equation.source_info.name_stack.stack if type(entry).__name__ == "Scope"]
    marked = [name.removeprefix(SCOPE_MARK) for name in scopes if name.startswith(SCOPE_MARK)]
    # Linen's scopes start with the root module's class, and add a method's name after a dot.
    linen = [name.split(".")[0] for name in scopes[0 if outer.layer else 1 :]]
    layer = marked[-1] if marked else "/".join(filter(None, [outer.layer, *linen]))
    function, stack = "", equation.source_info.traceback
    for frame in stack.frames if stack else ():
        if _is_users(frame.file_name):
            return Origin(layer, frame.file_name, frame.line_num, function)
        function = function or _library_name(frame.file_name, frame.function_name)
    return dataclasses.replace(outer, layer=layer, function=function or outer.function)


def _needed(steps: list[Step], outputs: list[Value]) -> list[Step]:
    live, kept = set(outputs), []
    for step in reversed(steps):
        if live.intersection(step.outputs):
            live.update(step.inputs)
            kept.append(step)
    return kept[::-1]
