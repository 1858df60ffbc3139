"""Turn a float model into one that trains on the target's integers."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jqsim import targets
from jqsim.capture import capture
from jqsim.capture.closures import warn_of_hidden_weights
from jqsim.capture.source import as_source
from jqsim.engine.model import IntegerModel
from jqsim.errors import Error, choose
from jqsim.ir.float_model import FloatModel
from jqsim.ir.keys import output_keys
from jqsim.lowering.passes import NEWEST, as_version, lower
from jqsim.lowering.rules import Rule, as_rules, layer_names, sets_only
from jqsim.numerics.arrays import is_traced
from jqsim.ptq import statistics
from jqsim.quantization import health
from jqsim.quantization.batches import Batch, read_batches
from jqsim.quantization.calibration import calibrate
from jqsim.quantization.controls import Controlled, apply_controls
from jqsim.quantization.imported import reopen
from jqsim.quantization.keywords import remembered
from jqsim.quantization.module import TrainableModel
from jqsim.quantization.narrowing import with_weight_types
from jqsim.quantization.originals import Originals
from jqsim.quantization.plan import make_plan
from jqsim.quantization.quantizer import bound_accumulators, freeze, init
from jqsim.quantization.ranges import METHODS
from jqsim.quantization.spreading import spread_inside_cells

_CONTROLS = ("frozen", "keep_zeros")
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
    kwargs: Mapping[str, Any] | None = None,
    lowering: int | None = None,
) -> TrainableModel:
    """Capture `model` in evaluation mode, calibrate it, and return a module to train in its place.

    If quantization leaves the model far from its float self, this gives a `QuantizationWarning` that says why.

    Args:
        model: An NNX module; or, with `variables`, a Linen `apply` or any `fn(variables, x)`; or any
            `fn(x)`, whose weights then stay fixed. It is not changed. An `IntegerModel` needs no calibration:
            training starts from its own integers and scales, or from narrower weights if rules ask for those.
        calibration: Typical input, as an array of rows or an iterable of batches. For a model with
            several inputs, each batch is a tuple. For one that takes a dict, it is a dict.
        target: A name or a `Target`. The default is an `IntegerModel`'s own, or else `tflm`.
        variables: The pytree that `model` takes first. If it has a "params" entry, only that trains.
        rules: Widths and controls by layer. Without any, everything trains, and is int8 unless it needs 16 bits.
        method: How an activation's range is chosen: "minmax", "percentile", or "mse" for the least
            squared error.
        percentile: For that method, the percentile that is the top of the range; 100 minus it is the bottom.
        learn_scales: Whether scales train too. If not, they keep their calibrated values.
        avoid_overflow: Whether to bound each channel's weights, so that no input can overflow the target's accumulator.
        reestimate: Whether to fit BatchNorm's statistics to the quantized layers. By default they are fitted if a layer
            has up to 4 bits, unless that takes the outputs further from float.
        kwargs: Keyword arguments for the model's call, such as {"train": False}.
        lowering: The version of the step from the model to its layers, for a state that an earlier release stored.
    """
    chosen, method = targets.target(target), choose("calibration method", method, METHODS)
    rules, version = as_rules(rules), as_version(lowering)
    if not isinstance(percentile, int | float) or not 50 < percentile <= 100:
        raise Error(f"percentile must be above 50 and at most 100, not {percentile!r}.")
    if isinstance(model, TrainableModel):
        raise Error("This TrainableModel is quantized already. Train it as it is, or give jq.prepare the float model.")
    if isinstance(model, IntegerModel):
        if variables is not None or kwargs or is_traced(model):
            raise Error(
                "An IntegerModel holds its own numbers. Call jq.prepare(model) outside jit, without `variables` or "
                "`kwargs`."
            )
        if calibration is not None and sets_only(rules, _CONTROLS):
            warnings.warn("An IntegerModel keeps its own scales, so the calibration data is not used.", stacklevel=2)
        return _reopen(model, model.target if target is None else chosen, rules, bool(learn_scales), avoid_overflow)
    if calibration is None:
        raise Error("jq.prepare needs calibration data: an array of typical input rows, or an iterable of batches.")
    source = as_source(model, variables, kwargs)
    inputs, batches = read_batches(calibration)
    captured, compare = capture(source.with_arguments(inputs.structure), inputs.rows, inputs.keys)
    plan, floats, trainable = plan_for(captured, rules, chosen, bool(learn_scales), version)
    is_narrow = any(t.int_type.bits <= 4 for t in plan.graph.tensors if t.dtype != "int64")
    sample: list[Batch] = []  # The batches can be read only once, so their first rows are kept as they go by.
    if reestimate or (reestimate is None and is_narrow):
        batches = _sampled(batches, sample, _SAMPLE_ROWS)
    calibrated = calibrate(plan, floats, batches, compare, method, percentile)
    state = init(plan, floats, calibrated.scales)
    if plan.pins_a_layer:
        freeze(plan, state)  # This refuses a pinned scale that a kernel cannot take.
    if not any(rule.frozen for rule in rules):
        warn_of_hidden_weights(captured)
    if problem := health.examine(plan, calibrated):
        warnings.warn(problem, health.QuantizationWarning, stacklevel=2)
    if avoid_overflow:
        plan = bound_accumulators(plan, state)
    before = state.variables
    if sample:
        plan, fitted = statistics.reestimate(plan, state, sample)
        if reestimate or fitted is state or not statistics.does_harm(plan, state, fitted, sample):
            state = fitted
    originals = Originals(before, state.variables)
    return TrainableModel(plan, state, trainable, source.variables, remembered(kwargs or {}), originals)


def plan_for(
    captured: FloatModel,
    rules: Sequence[Rule],
    target: targets.Target,
    learn_scales: bool = True,
    version: int = NEWEST,
) -> Controlled:
    """All the steps that need no data. They refuse a model or a rule that does not fit the target."""
    model = lower(captured, rules, target, version)
    graph, keys = model.graph, {index: model.graph.tensors[index].name for index in model.keyed_inputs}
    if version > 1:
        keys |= {index: key for index, key in zip(graph.outputs, output_keys(model.output_tree), strict=True) if key}
    plan = dataclasses.replace(make_plan(model, target, learn_scales), keys=keys)
    inner = [index for index, part in model.parts.items() if part.name]
    return apply_controls(Controlled(plan, model.variables, model.trainable), rules, layer_names(model), inner)


def _reopen(
    model: IntegerModel, target: targets.Target, rules: Sequence[Rule], learn_scales: bool, avoid_overflow: bool
) -> TrainableModel:
    if not sets_only(rules, (*_CONTROLS, "weights", "per_channel")):
        raise Error(
            "An IntegerModel keeps its activations' types and scales, so its rules may set only weights, per_channel, "
            "frozen and keep_zeros. Leave the others out, or prepare the float model."
        )
    narrowed, reals = with_weight_types(model, rules, target)
    plan, state = reopen(narrowed, target, learn_scales)
    names = {index: [plan.graph.tensors[index].name] for index in plan.graph.activations}
    variables = {path: jax.device_put(reals.get(path, x)) for path, x in state.variables.items()}
    plan, floats, trainable = apply_controls(Controlled(plan, variables, variables), rules, names)
    state = state._replace(variables=spread_inside_cells(plan, floats, but=reals))
    plan = bound_accumulators(plan, state) if avoid_overflow else plan
    return TrainableModel(plan, state, trainable, floats, originals=Originals(floats, state.variables))


def _sampled(batches: Iterable[Batch], sample: list[Batch], rows: int) -> Iterator[Batch]:
    """The batches, of which the first `rows` rows are also put in `sample`."""
    for batch in batches:
        if rows > 0:
            sample.append([x[:rows].copy() for x in batch])
        rows -= len(batch[0])
        yield batch
