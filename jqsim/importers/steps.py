"""A float model file as a list of steps in `jax.numpy`, and how those run. Every reader gives a `Description`.

A value that is a NumPy array is static: it is known while the model is traced, so it can serve as a shape or as a list
of axes. The result of a step whose operands are all static is static too, unless it is large.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim.capture.source import SCOPE_MARK
from jqsim.engine.structure import MAX_RANK, MAX_TOTAL_ELEMENTS
from jqsim.errors import Error, require
from jqsim.ir.tensor import MAX_ELEMENTS
from jqsim.text import printable

_LARGEST_STATIC = 4096  # A larger result is no shape, so it is left for the compiler to work out.


class Port(NamedTuple):
    """An input of the file. An axis whose length the file leaves open has the length None."""

    name: str
    shape: tuple[int | None, ...]
    dtype: np.dtype
    from_floats: bool = False  # Whether the file takes these integers as floats, and casts them itself.


class Weight(NamedTuple):
    """An array that the module holds as `params[layer][key]`, or in `batch_stats` if it does not train."""

    layer: str
    key: str
    values: np.ndarray
    trains: bool = True


@dataclasses.dataclass(frozen=True)
class Step:
    """One operator of the file.

    Attributes:
        layer: The name by which rules and messages know it.
        operator: The file's name for its kind.
        run: It takes the operands' values, with None for each that is named "". It returns a value or a tuple of them.
        reshapes: Whether it only gives its first operand a new shape.
    """

    layer: str
    operator: str
    run: Callable[..., Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reshapes: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Description:
    """A model without its weights. Its steps are in running order, and name their values as the file does."""

    inputs: tuple[Port, ...]
    outputs: tuple[str, ...]
    steps: tuple[Step, ...]
    constants: Mapping[str, np.ndarray]


def check_shape(what: str, shape: Sequence[int]) -> None:
    """Refuse an absurd array before anything is allocated for it."""
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or max([math.prod(shape), *shape]) > MAX_ELEMENTS:
        raise Error(
            f"{what} has shape {tuple(shape)}. The limit is 2**28 elements, on at most {MAX_RANK} axes. Export the "
            "model with smaller shapes."
        )


def static(value: Any, what: str) -> Any:
    """An operand as Python numbers. It must not depend on the input."""
    require(isinstance(value, np.ndarray), f"its {what} must be a constant, or follow from shapes alone")
    return value.tolist()


@functools.partial(jax.jit, static_argnums=0)
def run(description: Description, weights: Mapping[str, Any], inputs: Sequence[Any]) -> list[Any]:
    """The model's outputs."""
    values = all_values(description, weights, inputs)
    _check_sizes(description, values, rows=max([1, *inputs[0].shape[:1]]))
    return [jax.numpy.asarray(values[name]) for name in description.outputs]


def all_values(description: Description, weights: Mapping[str, Any], inputs: Sequence[Any]) -> dict[str, Any]:
    """Every value of the model, by its name."""
    values = {"": None, **description.constants, **weights}
    values.update(zip((port.name for port in description.inputs), inputs, strict=True))
    for step in description.steps:
        values.update(run_step(step, [values[name] for name in step.inputs]))
    return values


def run_step(step: Step, operands: Sequence[Any]) -> dict[str, Any]:
    """The step's results by name. Whatever goes wrong in it becomes an error that names the layer."""
    try:
        with jax.named_scope(SCOPE_MARK + printable(step.layer)):
            results = _results(step, operands)
        require(not any(step.outputs[len(results) :]), "it has an output that jqsim does not compute")
        return {name: y for name, y in zip(step.outputs, results, strict=False) if name}
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        shapes = ", ".join(str(x.shape) for x in operands if x is not None)
        raise Error(
            f"Layer {step.layer!r} ({printable(step.operator)}) cannot run on the shapes {shapes}: {printable(cause)}. "
            "Check the input's shape, or export the model again without that."
        ) from error


def _results(step: Step, operands: Sequence[Any]) -> tuple[Any, ...]:
    def compute() -> tuple[Any, ...]:
        result = step.run(*operands)
        return result if isinstance(result, tuple) else (result,)

    if all(x is None or isinstance(x, np.ndarray) for x in operands):
        if all(math.prod(y.shape) <= _LARGEST_STATIC for y in jax.eval_shape(compute)):
            with jax.ensure_compile_time_eval():
                return tuple(map(np.asarray, compute()))
        return jax.jit(compute)()
    return compute()


def check(description: Description, weights: Mapping[str, Weight]) -> None:
    """Refuse a model that is malformed or absurdly large. If its shapes are known, it is traced for that."""
    known = {"", *description.constants, *weights, *(port.name for port in description.inputs)}
    for step in description.steps:
        if missing := set(step.inputs) - known:
            raise Error(f"Layer {step.layer!r} reads {min(missing)!r} before any layer writes it. Export it again.")
        known.update(step.outputs)
    if not description.inputs or not description.outputs or not set(description.outputs) <= known - {""}:
        raise Error("The model lacks an input, an output, or a layer that writes one. Export it again.")
    for port in description.inputs:
        check_shape(f"The input {port.name!r}", [1 if size is None else size for size in port.shape])
    if all(None not in port.shape[1:] for port in description.inputs):
        examples = [
            jax.ShapeDtypeStruct([1 if size is None else size for size in port.shape], port.dtype)
            for port in description.inputs
        ]
        run.trace(description, {name: weight.values for name, weight in weights.items()}, examples)


def _check_sizes(description: Description, values: Mapping[str, Any], rows: int) -> None:
    """The limits are for one row."""
    total = 0
    for step in description.steps:
        for shape in (values[name].shape for name in step.outputs if name):
            total += math.prod(shape)
            if len(shape) > MAX_RANK or math.prod(shape) > MAX_ELEMENTS * rows:
                check_shape(f"The output of layer {step.layer!r}", shape)
    if total > MAX_TOTAL_ELEMENTS * rows:
        raise Error("The layers' outputs have more than 2**30 elements in all, which is the limit. Use smaller shapes.")
