"""Turn a float model into one that trains on the target's integers."""

import warnings
from typing import Any

from jqsim import targets
from jqsim.capture import capture
from jqsim.capture.source import as_source
from jqsim.errors import Error, choose
from jqsim.graph.model import IntegerModel
from jqsim.numerics.arrays import is_traced
from jqsim.qat.calibration import calibrate, read_batches
from jqsim.qat.imported import reopen
from jqsim.qat.module import TrainableModel
from jqsim.qat.plan import make_plan
from jqsim.qat.ranges import METHODS


def prepare(
    model: Any,
    calibration: Any = None,
    target: str | targets.Target | None = None,
    *,
    variables: Any = None,
    method: str = "minmax",
    percentile: float = 99.99,
    learn_scales: bool = True,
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
        method: How an activation's range is chosen: "minmax", "percentile", or "mse" for the least
            squared error.
        percentile: For that method, the percentile that is the top of the range; 100 less it is the bottom.
        learn_scales: Whether scales train too. If not, they keep their calibrated values.
    """
    chosen, method = targets.target(target), choose("calibration method", method, METHODS)
    if not isinstance(percentile, int | float) or not 50 < percentile <= 100:
        raise Error(f"percentile must be above 50 and at most 100, not {percentile!r}.")
    if isinstance(model, TrainableModel):
        raise Error("This TrainableModel is quantized already. Train it as it is, or give jq.prepare the float model.")
    if isinstance(model, IntegerModel):
        if variables is not None or is_traced(model):
            raise Error(
                "An IntegerModel holds its own numbers. Call jq.prepare(model) outside jit, without `variables`."
            )
        if calibration is not None:
            warnings.warn("An IntegerModel keeps its own scales, so the calibration data is not used.", stacklevel=2)
        return reopen(model, model.target if target is None else chosen, bool(learn_scales))
    if calibration is None:
        raise Error("jq.prepare needs calibration data: an array of typical input rows, or an iterable of batches.")
    source = as_source(model, variables)
    row_shapes, batches = read_batches(calibration)
    captured = capture(source, row_shapes, chosen)
    plan = make_plan(captured, chosen, bool(learn_scales))
    ranges = calibrate(plan, source, batches, captured.tolerance, method, percentile)
    return TrainableModel(plan, source.variables, source.trainable, *ranges)
