"""Make a model that was exported with a fixed batch of several rows take one row, as a device does.

The batch's size is written into its reshapes, and into constants that the exporter has repeated for each row. This
module traces both sizes side by side, shortens those, and then checks the result on random data.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jqsim.errors import Error
from jqsim.importers.steps import Description, Step, all_values, run, run_step
from jqsim.ir.tensor import Shape

_MOST_CHECKED = 2**24  # Inputs with more elements than this take too long to try.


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
        jax.eval_shape(functools.partial(_shorten, description, weights, steps), dict(weights), batch)
        shorter = dataclasses.replace(description, steps=tuple(steps))
        whole = jax.jit(functools.partial(run, description))(weights, batch)
        last = jax.jit(functools.partial(run, shorter))(weights, [x[-1:] for x in batch])
    except Error:
        return None
    return shorter if all(_agree(np.asarray(a), np.asarray(b)) for a, b in zip(whole, last, strict=True)) else None


def _agree(whole: np.ndarray, last: np.ndarray) -> bool:
    if not whole.ndim or whole[-1:].shape != last.shape:
        return False
    tolerance = 1e-3 * np.abs(np.nan_to_num(last.astype(np.float32))).max(initial=0)
    return np.allclose(whole[-1:], last, rtol=0, atol=tolerance, equal_nan=True)


def _shorten(
    description: Description,
    fixed: Mapping[str, np.ndarray],
    steps: list[Step],
    weights: Mapping[str, Any],
    batch: Sequence[Any],
) -> None:
    """Append the steps for one row to `steps`. `fixed` has the weights' values, and `weights` has them traced."""
    rows, whole = len(batch[0]), all_values(description, weights, batch)
    values = whole | {port.name: x[:1] for port, x in zip(description.inputs, batch, strict=True)}
    for step in description.steps:
        # For each operand that has become shorter: the axis of its rows, counted from the end.
        axes = {
            name: axis - len(whole[name].shape)
            for name in filter(None, step.inputs)
            for axis, (before, after) in enumerate(zip(whole[name].shape, values[name].shape, strict=False))
            if before != after
        }
        if step.reshapes and step.inputs[0] in axes:
            before, after = whole[step.inputs[0]].shape, whole[step.outputs[0]].shape
            shape = _reshaped(before, axes[step.inputs[0]], after, rows)
            step = dataclasses.replace(step, run=functools.partial(_reshape, shape))
        elif axes:
            name, axis = next(iter(axes.items()))
            known = [fixed.get(operand, values[operand]) for operand in step.inputs]
            repeated = [i for i, x in enumerate(known) if _repeats(x, axis, whole[name].shape[axis], rows)]
            cut = functools.partial(_with_cuts, step.run, repeated, axis, values[name].shape[axis])
            step = dataclasses.replace(step, run=cut)
        steps.append(step)
        values.update(run_step(step, [values[name] for name in step.inputs]))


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


def _repeats(x: Any, axis: int, length: int, rows: int) -> bool:
    """Whether this is a constant with the same values for each row."""
    if not isinstance(x, np.ndarray) or x.ndim < -axis or x.shape[axis] != length or length % rows:
        return False
    first, *others = np.split(x, rows, axis)
    return all(np.array_equal(first, other) for other in others)


def _with_cuts(function: Any, positions: Sequence[int], axis: int, length: int, *operands: Any) -> Any:
    cut = [lax.slice_in_dim(x, 0, length, axis=axis) if i in positions else x for i, x in enumerate(operands)]
    return function(*cut)
