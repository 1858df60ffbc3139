"""`jq.refine`: bring a quantized model nearer to its float self, from rows without labels."""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import Progress

from jqsim.errors import Error
from jqsim.numerics.arrays import is_traced
from jqsim.ptq import layerwise
from jqsim.ptq.teacher import (
    as_graph_rows,
    exact_values,
    float_values,
    judged,
    outputs_of,
    products_in_row,
    relative_error,
)
from jqsim.quantization import offsets
from jqsim.quantization.batches import read_rows
from jqsim.quantization.damage import decibels
from jqsim.quantization.module import TrainableModel, float_state, rebuilt
from jqsim.quantization.plan import Plan
from jqsim.quantization.state import float_constants

MOST_ROWS = 1024
FEWEST_ROWS = 8
_ROWS_ALWAYS_USED = 256
_MOST_PRODUCTS = 2**37  # A large model uses only as many rows as take this much work.
_HELD_OUT = 8  # One row in this many judges the result, and is not fitted.


class Gain(NamedTuple):
    """The ratio of signal to error on the held-out rows, before and after refining, ahead of any last softmax."""

    rows: int
    before_db: float
    after_db: float


def refine(qat: TrainableModel, calibration: Any, *, progress: bool | Progress = True) -> TrainableModel:
    """Return a new model whose integer weights and biases are chosen to keep it near the float model.

    It needs no labels. It holds some rows out, and if it gains nothing on those, the result computes what `qat` does.

    Args:
        qat: A model from `jq.prepare`, best before any training. It is not changed.
        calibration: A few hundred typical rows, in any form that `jq.prepare` takes. It uses the first 1,024, or as
            few as 256 for a large model.
        progress: Whether to show a bar in a terminal or a notebook. It may also be a `rich` Progress to add the bar to.
    """
    if not isinstance(qat, TrainableModel):
        raise Error(f"jq.refine takes the result of jq.prepare, not {type(qat).__name__}. Prepare the model first.")
    if is_traced(qat._state()):
        raise Error("jq.refine measures actual values. Call it outside jit.")
    if not isinstance(progress, Progress):
        shown = progress and (sys.stderr.isatty() or Console().is_jupyter)
        with Progress(console=Console(stderr=True), transient=True, disable=not shown) as own:
            return refine(qat, calibration, progress=own)
    return refine_and_measure(qat, calibration, progress)[0]


def changed_constants(plan: Plan) -> list[int]:
    """The weights and biases that get offsets."""
    return [index for node in layerwise.fitted_layers(plan) for index in node.inputs[1:] if index in plan.constants]


def refine_and_measure(qat: TrainableModel, calibration: Any, progress: Progress) -> tuple[TrainableModel, Gain]:
    plan = qat._plan
    most = min(max(_MOST_PRODUCTS // products_in_row(plan), _ROWS_ALWAYS_USED), MOST_ROWS)
    rows = as_graph_rows(plan, read_rows(calibration, most)[1])
    if len(rows[0]) < FEWEST_ROWS:
        raise Error(f"jq.refine needs at least {FEWEST_ROWS} rows, and got {len(rows[0])}. Give it a few hundred.")
    order = np.random.default_rng(0).permutation(len(rows[0]))
    held_out, fitted = ([x[part] for x in rows] for part in np.split(order, [len(order) // _HELD_OUT]))

    changed = changed_constants(plan)
    plan, start = offsets.added(plan, qat._state(), changed)
    teacher = offsets.added(qat._plan, float_state(qat), changed)[1]
    task = progress.add_task("Refining", total=len(layerwise.stages_of(plan)) + 1, note="")
    states = start, layerwise.refit(plan, teacher, fitted, functools.partial(progress.advance, task))

    wanted, ends = layerwise.watched(plan), judged(plan)
    expected = outputs_of(plan, float_values(plan, float_constants(plan, teacher.variables), held_out, wanted), ends)
    found = (outputs_of(plan, exact_values(plan, state, held_out, wanted, ends), ends) for state in states)
    errors = [relative_error(expected, outputs) for outputs in found]
    best = np.argmin(errors)
    progress.advance(task)
    gain = Gain(len(held_out[0]), float(decibels(1, errors[0])), float(decibels(1, errors[best])))
    return rebuilt(qat, plan, states[best]), gain
