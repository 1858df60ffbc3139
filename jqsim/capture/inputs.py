"""Decide which inputs are integers. An input is int32 if its data is of integers and the model needs it to be exact.

That is so for indices, and for lengths that are compared. All other inputs are float32, so uint8 images are quantized
like any other data.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jqsim.capture.elementwise import as_bound
from jqsim.capture.equations import Equation, TracedArray
from jqsim.capture.scans import LOOP_PART
from jqsim.capture.source import Source
from jqsim.capture.tracing import Trace, UntraceableError, trace
from jqsim.capture.truth import COMPARISONS, MOVES
from jqsim.errors import Error
from jqsim.ops.loops import Next

_MOST_GUESSES = 64  # This is enough for every combination of six inputs.


def trace_with_input_types(source: Source, rows: Sequence[jax.ShapeDtypeStruct]) -> tuple[Source, Trace]:
    """Trace one row, given the shape and the type of a row of each input's data. Also return the source for that."""

    def trace_with(exact: Collection[int]) -> tuple[Source, Trace]:
        booleans = [i for i in exact if rows[i].dtype == bool]
        types = [jnp.int32 if i in exact and i not in booleans else jnp.float32 for i in range(len(rows))]
        adapted = _with_truth_values(source, booleans)
        return adapted, trace(
            adapted, [jax.ShapeDtypeStruct((1, *x.shape), t) for x, t in zip(rows, types, strict=True)]
        )

    # Only a trace shows how an input is used, but an embedding refuses floats and a convolution may refuse integers.
    # So none of the candidates are tried as integers, then all, and then each combination, until one can be traced.
    candidates = [i for i, row in enumerate(rows) if not jnp.issubdtype(row.dtype, jnp.floating)]
    guesses = (guess for count in range(1, len(candidates)) for guess in itertools.combinations(candidates, count))
    failures = []
    for guess in dict.fromkeys([(), tuple(candidates), *itertools.islice(guesses, _MOST_GUESSES)]):
        try:
            adapted, traced = trace_with(guess)
        except UntraceableError as failure:
            failures.append(failure)
            continue
        indices, compared = _index_sources(traced), _compared(traced)
        needed = {i for i in candidates if traced.inputs[i] in indices}
        needed.update(i for i in candidates if traced.inputs[i] in compared and rows[i].dtype.itemsize >= 4)
        integers = needed.union(guess)
        for index in sorted(integers - needed):  # Any other input stays an integer only if the trace needs that.
            with contextlib.suppress(UntraceableError):
                trace_with(integers - {index})
                integers.remove(index)
        return (adapted, traced) if integers == set(guess) else trace_with(integers)
    first, last = failures[0], failures[min(1, len(failures) - 1)]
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


def _with_truth_values(source: Source, positions: Collection[int]) -> Source:
    """A source that takes 0 and 1 for these inputs, and gives the model booleans."""

    def call(variables: Any, *inputs: jax.Array) -> Any:
        return source.call(variables, *(x != 0 if i in positions else x for i, x in enumerate(inputs)))

    return dataclasses.replace(source, call=call) if positions else source


def _index_sources(traced: Trace) -> set[TracedArray]:
    """Every array that the indices of some lookup are computed from."""
    found: set[TracedArray] = set()
    for equation in reversed(traced.equations):
        if equation.name in ("gather", "dynamic_slice"):
            found.update(equation.inputs[1:])
        if not found.isdisjoint(equation.outputs):
            found.update(equation.inputs)
    return found


def _compared(traced: Trace) -> set[TracedArray]:
    """Every array that is only moved before it is compared, as lengths are. Rounding it could change the answer."""
    choices = [equation for equation in traced.equations if equation.name == "select_n"]
    clamps = {x.inputs[0] for x in choices if as_bound(x)}  # Such a comparison is part of a ReLU or the like.
    found: set[TracedArray] = set()
    for equation in reversed(traced.equations):
        compares = equation.name in COMPARISONS and equation.outputs[0] not in clamps
        if compares or (equation.name in MOVES and equation.outputs[0] in found):
            found.update(equation.inputs)
    return found


def needed_as_integers(equations: Sequence[Equation]) -> set[TracedArray]:
    """The arrays of integers that lead to indices or to a comparison, and so have to be exact."""
    found: set[TracedArray] = set()
    while True:  # In a loop, a carry also comes from later equations.
        count = len(found)
        for equation in reversed(equations):
            operands: Sequence[Any] = ()
            if equation.name in ("gather", "dynamic_slice"):
                operands = equation.inputs[1:]
            elif equation.outputs[0].dtype == bool or not found.isdisjoint(equation.outputs):
                operands = equation.inputs[:1] if equation.name == LOOP_PART else equation.inputs
            elif isinstance(equation.params.get("op"), Next) and equation.inputs[0] in found:
                operands = equation.inputs
            found.update(x for x in operands if isinstance(x, TracedArray) and jnp.issubdtype(x.dtype, jnp.integer))
        if len(found) == count:
            return found
