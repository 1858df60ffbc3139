"""Show that the captured graph computes what the user's function does, or say why not."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jqsim.capture.source import Source
from jqsim.capture.tracing import Step, Value, trace
from jqsim.errors import Error
from jqsim.ir.expressions import evaluate
from jqsim.numerics.arrays import is_float


def verify(
    source: Source,
    inputs: Sequence[np.ndarray],
    expected: Sequence[Any],
    found: Sequence[Any],
    tolerance: float,
) -> None:
    """Compare the outputs of the user's function and of the graph, on a batch of at least two rows."""
    for number, (want, got) in enumerate(zip(expected, found, strict=True)):
        want = np.asarray(want, np.float32)
        error, allowed = np.abs(want - np.reshape(got, want.shape)).max(), tolerance * np.abs(want).max()
        if error <= allowed or error <= allowed + np.abs(want - _shaken(source, inputs)[number]).max():
            continue
        if step := _mixes_rows(source, inputs):
            raise step.origin.refuse(
                f"its `{step.name}` mixes the rows of a batch, and the device sees one row at a time",
                "Use fixed statistics, as BatchNorm does in evaluation mode, and leave the first axis alone.",
            )
        raise Error(
            f"The captured model differs from yours by {error:.3g}, on outputs of up to {np.abs(want).max():.3g}. "
            "A row's result must not depend on the batch's size or on chance: turn off dropout and noise."
        )


def _run(step: Step, values: Mapping[Value, Any], source: Source) -> dict[Value, Any]:
    operands = [values[x] if isinstance(x, Value) else evaluate([x], source.variables)[0] for x in step.inputs]
    return dict(zip(step.outputs, step.run(*operands), strict=True))


def _shaken(source: Source, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs with noise in the last bits of every step, to show how far the model magnifies rounding."""
    program, random = trace(source, [x.shape[1:] for x in inputs], len(inputs[0])), np.random.default_rng(0)
    values: dict[Value, Any] = dict(zip(program.inputs, inputs, strict=True))
    for step in program.steps:
        for value, y in _run(step, values, source).items():
            values[value] = y * random.uniform(1 - 2e-6, 1 + 2e-6, y.shape).astype(y.dtype) if is_float(y) else y
    return [np.asarray(values[y], np.float32) for y in program.outputs]


def _mixes_rows(source: Source, inputs: Sequence[np.ndarray]) -> Step | None:
    """The first step with an element that depends on both of two rows, found by making each row NaN in turn."""
    program = trace(source, [x.shape[1:] for x in inputs], rows=2)
    runs = [
        {v: jnp.asarray(x[:2]).at[row].set(jnp.nan) for v, x in zip(program.inputs, inputs, strict=True)}
        for row in (0, 1)
    ]
    for step in program.steps:
        for values in runs:
            values |= _run(step, values, source)
        if any((jnp.isnan(runs[0][y]) & jnp.isnan(runs[1][y])).any() for y in step.outputs):
            return step
    return None
