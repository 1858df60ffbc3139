"""Show that the captured graph computes what the user's function does, or say why it does not.

The graph comes from a trace of one row. Comparing it with the user's function on whole batches catches rows that
interact, results that depend on the batch's size, and any pattern that was recognised wrongly.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jqsim.capture.equations import Equation, TracedArray
from jqsim.capture.primitives import jaxpr_key
from jqsim.capture.source import Source
from jqsim.capture.tracing import make_jaxpr, trace
from jqsim.errors import Error
from jqsim.ir.expressions import evaluate
from jqsim.numerics.arrays import is_float


@dataclasses.dataclass(frozen=True)
class _UsersFunction:
    """The user's function at one batch size. It compares by value, so that models of one structure compile once."""

    key: Hashable
    jaxpr: Any = dataclasses.field(compare=False)


# This code runs only on the calibration data, so optimizing it would take longer than it saves.
@functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
def _call(function: _UsersFunction, arguments: list[Any]) -> list[jax.Array]:
    return jaxpr_as_fun(function.jaxpr)(*arguments)


class Comparison:
    """Call it with each batch and the graph's outputs for it. It raises an Error if the user's function disagrees.

    Args:
        tolerance: How far float rounding may set the two apart, as a fraction of the largest output.
    """

    def __init__(self, source: Source, tolerance: float) -> None:
        self._source, self._tolerance = source, tolerance
        self._functions: dict[int, _UsersFunction] = {}  # The key is the batch's size.

    def __call__(self, inputs: Sequence[np.ndarray], outputs: Sequence[Any]) -> None:
        """The batch must have at least two rows, and they should differ."""
        for number, (expected, found) in enumerate(zip(self._expected(inputs), outputs, strict=True)):
            error, largest = np.abs(expected - np.reshape(found, expected.shape)).max(), np.abs(expected).max()
            allowed = self._tolerance * largest
            if error <= allowed:
                continue
            if error <= allowed + np.abs(expected - _with_rounding_noise(self._source, inputs)[number]).max():
                continue
            if equation := _first_to_mix_rows(self._source, inputs):
                raise equation.origin.refuse(
                    f"its `{equation.name}` mixes the rows of a batch, and the device sees one row at a time",
                    "Use fixed statistics, as BatchNorm does in evaluation mode, and leave the first axis alone.",
                )
            raise Error(
                f"The captured model differs from yours by {error:.3g}, on outputs of up to {largest:.3g}. "
                "A row's result must not depend on the batch's size or on chance: turn off dropout and noise."
            )

    def _expected(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows = len(inputs[0])
        if rows not in self._functions:
            with jax.default_matmul_precision("highest"):
                jaxpr, _ = make_jaxpr(self._source, inputs)
            self._functions[rows] = _UsersFunction(jaxpr_key(jaxpr, derivatives=False), jaxpr)
        outputs = _call(self._functions[rows], [*self._source.variables.values(), *inputs])
        return [np.asarray(y, np.float32) for y in outputs]


def _run(equation: Equation, values: Mapping[TracedArray, Any], source: Source) -> dict[TracedArray, Any]:
    operands = [
        values[x] if isinstance(x, TracedArray) else evaluate([x], source.variables)[0] for x in equation.inputs
    ]
    return dict(zip(equation.outputs, equation.run(*operands), strict=True))


def _with_rounding_noise(source: Source, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs with noise in the last bits of every equation, which shows how far the model magnifies rounding."""
    traced, random = trace(source, inputs, unroll=True), np.random.default_rng(0)
    values: dict[TracedArray, Any] = dict(zip(traced.inputs, inputs, strict=True))
    for equation in traced.equations:
        for array, y in _run(equation, values, source).items():
            values[array] = y * random.uniform(1 - 2e-6, 1 + 2e-6, y.shape).astype(y.dtype) if is_float(y) else y
    return [np.asarray(values[y], np.float32) for y in traced.outputs]


def _first_to_mix_rows(source: Source, inputs: Sequence[np.ndarray]) -> Equation | None:
    """The first equation with an element that depends on two rows, found by making each of them NaN in turn."""
    pairs = [jnp.asarray(x[:2]) for x in inputs]
    traced = trace(source, pairs, unroll=True)
    first, second = (
        {array: x.at[row].set(jnp.nan) if is_float(x) else x for array, x in zip(traced.inputs, pairs, strict=True)}
        for row in (0, 1)
    )
    for equation in traced.equations:
        first |= _run(equation, first, source)
        second |= _run(equation, second, source)
        if any((jnp.isnan(first[y]) & jnp.isnan(second[y])).any() for y in equation.outputs):
            return equation
    return None
