"""Decide which inputs are integers. An input is int32 if its data is of integers and the model uses it as indices.

All other inputs are float32, so uint8 images are quantized like any other data.
"""

import contextlib
import itertools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from jqsim.capture.source import Source
from jqsim.capture.tracing import Trace, TracedArray, UntraceableError, trace
from jqsim.errors import Error


def trace_with_input_types(source: Source, rows: Sequence[jax.ShapeDtypeStruct]) -> Trace:
    """Trace one row, given the shape and the type of a row of each input's data."""

    def trace_with(integers: Collection[int]) -> Trace:
        types = [jnp.int32 if i in integers else jnp.float32 for i in range(len(rows))]
        return trace(source, [jax.ShapeDtypeStruct((1, *x.shape), t) for x, t in zip(rows, types, strict=True)])

    # Only a trace shows how an input is used, but an embedding refuses floats and a convolution may refuse integers.
    # So the candidates are tried as integers in each combination, starting with none, until the model can be traced.
    candidates = [i for i, row in enumerate(rows) if jnp.issubdtype(row.dtype, jnp.integer)]
    guesses = (guess for count in range(len(candidates) + 1) for guess in itertools.combinations(candidates, count))
    failures = []
    for guess in guesses:
        try:
            traced = trace_with(guess)
        except UntraceableError as failure:
            failures.append(failure)
            continue
        sources = _index_sources(traced)
        integers = {*guess, *(i for i in candidates if traced.inputs[i] in sources)}
        return traced if integers == set(guess) else trace_with(integers)
    first, last = failures[0], failures[-1]
    for index in set(range(len(rows))) - set(candidates):
        with contextlib.suppress(UntraceableError):
            trace_with([*candidates, index])
            raise Error(
                f"The model needs integers for its input {index}, and the calibration data for that is "
                f"{rows[index].dtype}. Convert it with .astype('int32')."
            ) from first.__cause__
    if first is last or "integer" in str(first.__cause__):  # The attempt on floats failed only for being on floats.
        raise last
    raise UntraceableError(f"{first.attempt}\nNor {last.attempt}", first.way_out) from first.__cause__


def _index_sources(traced: Trace) -> set[TracedArray]:
    """Every array that the indices of some lookup are computed from."""
    found: set[TracedArray] = set()
    for equation in reversed(traced.equations):
        if equation.name in ("gather", "dynamic_slice"):
            found.update(equation.inputs[1:])
        if not found.isdisjoint(equation.outputs):
            found.update(equation.inputs)
    return found
