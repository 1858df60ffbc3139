"""Turn a float model into one that trains on the target's integers."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jqsim import targets
from jqsim.capture import capture
from jqsim.capture.source import as_source
from jqsim.engine.model import IntegerModel
from jqsim.errors import Error, choose
from jqsim.lowering.passes import lower
from jqsim.lowering.rules import Rule, as_rules
from jqsim.numerics.arrays import is_traced
from jqsim.ptq import statistics
from jqsim.quantization.calibration import Batch, calibrate, read_batches
from jqsim.quantization.imported import reopen
from jqsim.quantization.module import TrainableModel
from jqsim.quantization.plan import make_plan
from jqsim.quantization.quantizer import bound_accumulators, init
from jqsim.quantization.ranges import METHODS

_SAMPLE_ROWS = 512  # BatchNorm's statistics are re-estimated on this many calibration rows.


def prepare(
    model: Any,
    calibration: Any = None,
    target: str | targets.Target | None = None,
    *,
    variables: Any = None,
    rules: Sequence[Rule] = (),
    method: str = "minmax",
    percentile: float = 99.99,
    learn_scales: bool = True,
    avoid_overflow: bool = False,
    reestimate: bool | None = None,
) -> TrainableModel:
    """Capture `model` in evaluation mode, calibrate it, and return a module to train in its place.

    Args:
        model: An NNX module; or, with `variables`, a Linen `apply` or any `fn(variables, x)`; or any
            `fn(x)`, whose weights then stay fixed. It is not changed. An `IntegerModel` needs no calibration:
            training starts from its own integers and scales.
        calibration: Typical input, as an array of rows or an iterable of batches. For a model with
            several inputs, each batch is a tuple.
        target: A name or a `Target`. The default is an `IntegerModel`'s own, or else `tflm`.
        variables: The pytree that `model` takes first. If it has a "params" entry, only that trains.
        rules: Widths by layer. Without any, weights and activations are int8.
        method: How an activation's range is chosen: "minmax", "percentile", or "mse" for the least
            squared error.
        percentile: For that method, the percentile that is the top of the range; 100 minus it is the bottom.
        learn_scales: Whether scales train too. If not, they keep their calibrated values.
        avoid_overflow: Whether to bound each channel's weights, so that no input can overflow the target's accumulator.
        reestimate: Whether to fit BatchNorm's statistics to the quantized layers. By default, if any has up to 4 bits.
    """
    chosen, method = targets.target(target), choose("calibration method", method, METHODS)
    rules = as_rules(rules)
    if not isinstance(percentile, int | float) or not 50 < percentile <= 100:
        raise Error(f"percentile must be above 50 and at most 100, not {percentile!r}.")
    if isinstance(model, TrainableModel):
        raise Error("This TrainableModel is quantized already. Train it as it is, or give jq.prepare the float model.")
    if isinstance(model, IntegerModel):
        if variables is not None or is_traced(model):
            raise Error(
                "An IntegerModel holds its own numbers. Call jq.prepare(model) outside jit, without `variables`."
            )
        if rules:
            raise Error("An IntegerModel keeps its own types. Leave `rules` out, or prepare the float model.")
        if calibration is not None:
            warnings.warn("An IntegerModel keeps its own scales, so the calibration data is not used.", stacklevel=2)
        plan, state = reopen(model, model.target if target is None else chosen, bool(learn_scales))
        return TrainableModel(bound_accumulators(plan, state) if avoid_overflow else plan, state, state.variables)
    if calibration is None:
        raise Error("jq.prepare needs calibration data: an array of typical input rows, or an iterable of batches.")
    source = as_source(model, variables)
    rows, batches = read_batches(calibration)
    captured, compare = capture(source, rows)
    lowered = lower(captured, rules, chosen)
    plan = make_plan(lowered, chosen, bool(learn_scales))
    if reestimate is None:
        reestimate = any(t.int_type.bits <= 4 for t in plan.graph.tensors if t.dtype != "int64")
    sample: list[Batch] = []  # The batches can be read only once, so their first rows are kept as they go by.
    if reestimate:
        batches = _sampled(batches, sample, _SAMPLE_ROWS)
    state = init(plan, lowered.variables, calibrate(plan, lowered.variables, batches, compare, method, percentile))
    if avoid_overflow:
        plan = bound_accumulators(plan, state)
    if sample:
        plan, state = statistics.reestimate(plan, state, sample)
    return TrainableModel(plan, state, lowered.trainable)


def _sampled(batches: Iterable[Batch], sample: list[Batch], rows: int) -> Iterator[Batch]:
    """The batches, of which the first `rows` rows are also put in `sample`."""
    for batch in batches:
        if rows > 0:
            sample.append([x[:rows].copy() for x in batch])
        rows -= len(batch[0])
        yield batch
