"""Make a model that was exported with a fixed batch of several rows take one row, as a device does.

The batch's size is written into its reshapes, and into constants that the exporter has repeated for each row. This
module traces both sizes side by side, shortens those, and then checks the result on random data.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jqsim.errors import Error
from jqsim.importers.layouts import plain
from jqsim.importers.steps import Description, Step, all_values, run, run_step
from jqsim.ir.tensor import Shape

_MOST_CHECKED = 2**24  # Inputs with more elements than this take too long to try.
_MOST_TRIED = 64  # This is enough for every subset of six operands.


def for_one_row(description: Description, weights: Mapping[str, np.ndarray]) -> Description | None:
    """A description that takes one row and computes what this one does for each row, or None if none was found."""
    batches = {port.shape[:1] for port in description.inputs}
    if batches <= {(1,), (None,)}:
        return description
    shapes: list[Any] = [port.shape for port in description.inputs]
    if (
        len(batches) > 1
        or () in batches
        or any(None in shape or not 0 < math.prod(shape) <= _MOST_CHECKED for shape in shapes)
    ):
        return None
    random = np.random.default_rng(0)
    batch = [
        (random.normal(size=shape) if port.dtype.kind == "f" else random.integers(2, size=shape)).astype(port.dtype)
        for port, shape in zip(description.inputs, shapes, strict=True)
    ]
    steps: list[Step] = []
    try:
        jax.eval_shape(functools.partial(_shorten, description, steps), dict(weights), batch)
        shorter = dataclasses.replace(description, steps=tuple(steps))
        whole = run(description, weights, batch)
        last = run(shorter, weights, [x[-1:] for x in batch])
    except (Error, IndexError):  # The second is from a value whose number of axes depends on the batch.
        return None
    return shorter if all(_agree(np.asarray(a), np.asarray(b)) for a, b in zip(whole, last, strict=True)) else None


def _agree(whole: np.ndarray, last: np.ndarray) -> bool:
    if not whole.ndim or whole[-1:].shape != last.shape:
        return False
    tolerance = 1e-3 * np.abs(np.nan_to_num(last.astype(np.float32))).max(initial=0)
    return np.allclose(whole[-1:], last, rtol=0, atol=tolerance, equal_nan=True)


def _shorten(description: Description, steps: list[Step], weights: Mapping[str, Any], batch: Sequence[Any]) -> None:
    """Append the steps for one row to `steps`."""
    rows, whole = len(batch[0]), all_values(description, weights, batch)
    values = whole | {port.name: x[:1] for port, x in zip(description.inputs, batch, strict=True)}
    for step in description.steps:
        operands = [values[name] for name in step.inputs]
        # For each operand that has become shorter: its position, and the axis of its rows, counted from the end.
        shorter = [
            (position, axis - len(x.shape))
            for position, (name, x) in enumerate(zip(step.inputs, operands, strict=True))
            for axis in range(len(x.shape) if name else 0)
            if x.shape[axis] != whole[name].shape[axis]
        ]
        if shorter:
            position, axis = shorter[0]
            before, after = whole[step.inputs[position]].shape, whole[next(filter(None, step.outputs))].shape
            if step.reshapes:
                step = dataclasses.replace(step, run=functools.partial(_reshape, _reshaped(before, axis, after, rows)))
            else:
                step = _fitted(step, operands, _Cut(axis, before[axis], before[axis] // rows), math.prod(after) // rows)
        steps.append(step)
        values.update(run_step(step, operands))


class _Cut(NamedTuple):
    """The axis of the rows, counted from the end, and its length for the whole batch and for one row."""

    axis: int
    before: int
    after: int

    def applies_to(self, x: Any) -> bool:
        lengths = x.tolist() if _is_shape(x) else () if x is None else x.shape
        return len(lengths) >= -self.axis and lengths[self.axis] == self.before

    def __call__(self, x: Any) -> Any:
        if _is_shape(x):
            return np.where(np.arange(-len(x), 0) == self.axis, self.after, x)
        return lax.slice_in_dim(plain(x), 0, self.after, axis=self.axis)


def _is_shape(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind == "i"


def _fitted(step: Step, operands: Sequence[Any], cut: _Cut, size: int) -> Step:
    """The step with the fewest operands cut that gives a result of this size, or else the step as it is."""
    candidates = [position for position, x in enumerate(operands) if cut.applies_to(x)]
    subsets = (itertools.combinations(candidates, count) for count in range(len(candidates) + 1))
    for positions in itertools.islice(itertools.chain.from_iterable(subsets), _MOST_TRIED if candidates else 0):
        tried = dataclasses.replace(step, run=functools.partial(_with_cuts, step.run, cut, positions))
        with contextlib.suppress(Error):
            if math.prod(next(iter(run_step(tried, operands).values())).shape) == size:
                return tried
    return step


def _with_cuts(function: Any, cut: _Cut, positions: Sequence[int], *operands: Any) -> Any:
    return function(*(cut(x) if position in positions else x for position, x in enumerate(operands)))


def _reshaped(before: Shape, axis: int, after: Shape, rows: int) -> Shape:
    """`after` for one row. The rows are on an axis whose strides overlap those of the axis that had them before."""
    inner, outer = math.prod(before[axis:][1:]), math.prod(before[axis:])
    places = [
        place
        for place, size in enumerate(after)
        if size % rows == 0 and min(outer, math.prod(after[place:])) >= rows * max(inner, math.prod(after[place + 1 :]))
    ]
    chosen = min(places, key=lambda place: after[place] != rows, default=None)
    return tuple(size // rows if place == chosen else size for place, size in enumerate(after))


def _reshape(shape: Shape, x: Any, *_: Any) -> Any:
    return x.reshape(shape)
