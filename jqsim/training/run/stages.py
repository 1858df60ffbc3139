"""A whole run: float training, calibration, exact training, export, and the check on the runtime."""

import dataclasses
import math
import operator
import re
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from rich.progress import Progress

from jqsim.capture import capture
from jqsim.capture.source import as_source
from jqsim.errors import Error
from jqsim.ir.float_model import FloatModel
from jqsim.lowering.passes import lower
from jqsim.lowering.rules import Rule
from jqsim.pipeline import plan_for, prepare
from jqsim.ptq.refining import MOST_ROWS
from jqsim.quantization import module
from jqsim.quantization.plan import Plan
from jqsim.training.cluster import is_leader
from jqsim.training.config.schema import Config, ExportSection
from jqsim.training.data import load_data
from jqsim.training.data.byte_grid import byte_grid
from jqsim.training.data.rows import Dataset
from jqsim.training.data.scores import metric_name, score
from jqsim.training.messages import one_line_errors
from jqsim.training.models.building import build_model, explaining_errors, for_capture
from jqsim.training.models.float_file import FittedToData, is_float_file
from jqsim.training.report import findings, measures, page, summary
from jqsim.training.run import budgeting, distillation, export, fine_tuning, float_cache, loop, post_training
from jqsim.training.run.evaluation import Evaluator
from jqsim.training.run.folder import RunFolder
from jqsim.training.run.held import held_values
from jqsim.training.run.progress import say, stage

_MAX_LISTED_CLASSES = 20
_LEAST_PROBABILITY = 1e-30


class _Prepared(NamedTuple):
    """Everything that exact training starts from. The config and the data have been fitted to the model."""

    config: Config
    data: Dataset
    qat: module.TrainableModel
    predict: Callable[..., Any]  # The loss is computed from `predict(qat, x)`.
    float_score: float
    float_history: loop.History
    warnings: list[str]  # What calibration found wrong.
    budget: dict[str, Any] | None  # This is what the search for rules found.


def _check_model(net: nnx.Module, data: Dataset, config: Config) -> tuple[FloatModel, Plan]:
    """Refuse now a model that would be refused after float training. Returns it lowered, and its plan."""
    with explaining_errors(config.model.source, data.shape):
        captured, _ = capture(as_source(*for_capture(net)), [jax.ShapeDtypeStruct(data.shape, np.float32)])
    keys = config.quantization
    lowered = lower(captured, keys.chosen_rules(), keys.chosen_target(), keys.lowering)
    plan = plan_for(captured, keys.chosen_rules(), keys.chosen_target(), version=keys.lowering).plan
    shapes = [captured.graph.tensors[i].shape[1:] for i in captured.graph.outputs]
    count = math.prod(shapes[0])
    fits = len(shapes[0]) == 1 and count >= data.outputs if data.classes else count == data.outputs
    if captured.output_tree.num_nodes != 1 or not fits:
        raise Error(
            f"For this data, the model must return one array with {data.outputs} "
            f"{'logits' if data.classes else 'values'} for each row, but its rows have shape "
            f"{' and '.join(map(str, shapes))}. Change its last layer."
        )
    return lowered, plan


def _byte_rules(config: Config, data: Dataset, plan: Plan) -> list[Rule]:
    """The rule that pins the scale of an input of bytes, unless the user's own rules say what the input is."""
    (index,) = plan.graph.inputs
    port, group = plan.graph.tensors[index], next((group for group in plan.groups if index in group.members), None)
    if config.quantization.lowering == 1 or not group or port.dtype != "int8" or port.narrow:
        return []
    if group.fixed_scale or group.fixed_zero_point is not None or plan.powers_of_two.intersection(group.members):
        return []
    grid = byte_grid(data.train.x)
    if not grid or not group.bounds[0] <= grid[0] <= group.bounds[1]:
        return []
    return [Rule(re.escape(port.name), scale=grid[0], zero_point=grid[1])]


def _check_export(prepared: Callable[[], module.TrainableModel], config: Config, folder: RunFolder) -> None:
    """Refuse before any training the types of input and output that the model's file cannot have, or its budget."""
    if config.export != ExportSection() or config.quantization.has_budget():
        with warnings.catch_warnings(action="ignore"):  # They would be about a model that is not trained yet.
            shipped = export.as_shipped(prepared().freeze(), config.export)
            export.files(folder, shipped)
        if config.quantization.has_budget():
            post_training.check_budget(shipped)


def _describe_data(data: Dataset, progress: Progress) -> None:
    if not is_leader():
        return
    counts = ", ".join(f"{len(split.x):,} {name}" for name, split in data.splits.items())
    lines = [*data.notes, f"Rows of shape {data.shape}: {counts}."]
    if data.columns:
        lines.append(f"Columns: {', '.join(data.columns)}.")
    if data.classes:
        sizes = np.bincount(data.train.y[:], minlength=data.outputs)
        listed = [f"{name} ({size:,})" for name, size in zip(data.classes[:_MAX_LISTED_CLASSES], sizes, strict=False)]
        if len(data.classes) > _MAX_LISTED_CLASSES:
            listed.append("...")
        lines.append(f"Classes, from output 0 on: {', '.join(listed)}.")
    say(progress, lines)


def _build(config: Config, data: Dataset) -> tuple[nnx.Module, Dataset]:
    if not config.model.file:
        return build_model(config.model, data.shape, data.outputs, config.train.seed), data
    with one_line_errors():
        net = FittedToData(config.model.file, data)
    if net.moves_channels:
        note = "The file has its channels first. The trained model has them last, as the data does."
        data = dataclasses.replace(data, notes=(*data.notes, note))
    return net, data


def _prepare_float_model(
    config: Config, data: Dataset, folder: RunFolder, progress: Progress, cache_folder: Path | None
) -> _Prepared:
    """Build the config's model, train it in float, and calibrate it."""
    with stage(progress, "Building"):
        net, data = _build(config, data)
        lowered, plan = _check_model(net, data, config)
        data = data.for_outputs(math.prod(lowered.graph.tensors[lowered.graph.outputs[0]].shape[1:]))
        arguments = config.quantization.prepare_arguments()
        # Without weights to start from, there is nothing to keep yet.
        held = held_values(net, lowered, arguments["rules"]) if config.model.weights or config.model.file else {}
        arguments["rules"] = [*_byte_rules(config, data, plan), *arguments["rules"]]
        rows = post_training.calibration_rows(config, data)

        def calibrated() -> module.TrainableModel:
            function, variables = for_capture(net)
            return prepare(function, data.train.x[rows], variables=variables, **arguments)

        _check_export(calibrated, config, folder)
        _describe_data(data, progress)
        folder.create(config.to_toml())

    # The loss takes logits, and a classifier from a file may give probabilities.
    gives_probabilities = config.model.file and data.classes and fine_tuning.final_softmax(plan.graph)
    predict_float, predict = (
        (_log_of_output, fine_tuning.logits) if gives_probabilities else (operator.call, operator.call)
    )
    evaluator = Evaluator(net, lambda net, x: [net(x).astype(jnp.float32)])
    cached = float_cache.file_for(cache_folder, config, data, held) if cache_folder else None
    if cached and cached.exists():
        history = float_cache.restore(cached, net)
    else:
        with explaining_errors(config.model.source, data.shape, always=False):
            history = loop.fit("float", evaluator, predict_float, data, config, folder, progress, held)
        if cached:
            float_cache.store(cached, net, history)

    folder.write_checkpoint("float", net)
    budget = None
    if config.quantization.has_budget():
        (function, variables), x = for_capture(net), data.train.x[rows[:MOST_ROWS]]
        given = arguments | {"variables": variables}
        arguments["rules"], budget = post_training.with_chosen_rules(function, x, given, config, folder, progress)

    with stage(progress, "Calibration"):
        with findings.caught_warnings() as caught:
            qat = calibrated()
        problems = [findings.in_config_terms(text, data, rows) for text in caught]
        (outputs,) = evaluator(data.test.x)
    return _Prepared(config, data, qat, predict, score(outputs, data.test), history, problems, budget)


def _log_of_output(net: Any, x: jax.Array) -> jax.Array:
    return jnp.log(net(x) + _LEAST_PROBABILITY)


def _prepare_file(config: Config, data: Dataset, folder: RunFolder, progress: Progress) -> _Prepared:
    """Open the config's quantized file for fine-tuning. Its float score is that of its graph run in float."""
    with stage(progress, "Opening"):
        model, config, data = fine_tuning.open_file(config, data)
        arguments, rows = config.quantization.prepare_arguments(), post_training.calibration_rows(config, data)
        qat = prepare(model, **arguments)
        export.input_codes(model, data)  # An input without a scale may refuse the data, so try that before training.
        _check_export(lambda: qat, config, folder)
        _describe_data(data, progress)
        folder.create(config.to_toml())
        in_float = distillation.teacher_of(qat)
        (outputs,) = Evaluator(nnx.Module(), lambda _, x: [in_float(x)])(data.test.x)
    budget = None
    if config.quantization.has_budget():
        x = data.train.x[rows[:MOST_ROWS]]
        arguments["rules"], budget = post_training.with_chosen_rules(model, x, arguments, config, folder, progress)
        qat = prepare(model, **arguments)
    predict = fine_tuning.logits if data.classes else operator.call
    history = loop.History(losses=[], validation=[])
    return _Prepared(config, data, qat, predict, score(outputs, data.test), history, [], budget)


def _values_and_codes(qat: module.TrainableModel, x: jax.Array) -> list[Any]:
    """The output of the training forward pass, dequantized and as integers."""
    (value,) = module.run(qat, [x], qat._plan.graph.outputs)
    return [value.real, value.codes]


def train(
    config: Config, folder: RunFolder, progress: Progress, float_cache_folder: Path | None = None
) -> dict[str, Any] | None:
    """Do a run and fill its folder. Returns the metrics in the leading process, and None in the others.

    With a `float_cache_folder`, the result of float training is taken from there, or stored there for other runs.
    """
    started = time.perf_counter()
    with stage(progress, "Loading"):
        data = load_data(config)
    if config.model.file and not is_float_file(config.model.file):
        prepared = _prepare_file(config, data, folder, progress)
    else:
        prepared = _prepare_float_model(config, data, folder, progress, float_cache_folder)
    config, data, qat = prepared.config, prepared.data, prepared.qat
    gain, early_problems = None, prepared.warnings
    if config.quantization.refine:
        x = data.train.x[post_training.calibration_rows(config, data)[:MOST_ROWS]]
        qat, gain = post_training.refined(qat, x, data, folder, progress)
        early_problems = findings.after_refining(early_problems, qat, gain, [x])
    say(progress, (f"Warning: {problem}" for problem in early_problems))

    evaluator = Evaluator(qat, _values_and_codes)
    scores = {"float": prepared.float_score, "ptq": score(evaluator(data.test.x)[0], data.test)}
    # The teacher is taken before `fit` restores a checkpoint, so a resumed run has the same one.
    teacher = (
        distillation.teacher_of(qat, prepared.predict is fine_tuning.logits) if config.train.distillation else None
    )
    qat_history = loop.fit("qat", evaluator, prepared.predict, data, config, folder, progress, teacher=teacher)

    with stage(progress, "Export"):
        values, codes = evaluator(data.test.x)  # Every process has to take part in this.
        if not is_leader():
            return None
        scores["qat"] = score(values, data.test)
        folder.write_checkpoint("qat", qat)
        model = qat.freeze()
        shipped = export.as_shipped(model, config.export)
        inputs = export.write(folder, shipped, data, export.with_type_of(shipped.outputs[0], model.outputs[0], codes))

    with stage(progress, "Checking"):
        measured = measures.measure_layers(qat, [data.test.x])
        problems = findings.after_training(qat, model.outputs[0], measured, data, values)
        if excess := budgeting.excess(prepared.budget, folder.models[0].stat().st_size):
            problems.append(excess)
        say(progress, (f"Warning: {problem}" for problem in problems))
        metrics = {
            "task": data.task,
            **{f"{name}_accuracy": None for name in scores},  # These stay None for a task without classes.
            **{f"{name}_{metric_name(data)}": value for name, value in scores.items()},
            "test_rows": len(codes),
            "classes": list(data.classes),
            **export.check(folder, shipped, data, inputs),
            "losses": {"float": prepared.float_history["losses"], "qat": qat_history["losses"]},
            "validation": {"float": prepared.float_history["validation"], "qat": qat_history["validation"]},
            "budget": prepared.budget,
            "refining": measures.gain_metrics(gain),
            "layers": measured.layers,
            "warnings": [*early_problems, *problems],
            "seed": config.train.seed,
            "devices": f"{jax.device_count()} {jax.devices()[0].device_kind}",
            "seconds": round(time.perf_counter() - started, 1),
            "versions": summary.versions(),
        }
        html = page.render(folder.path.resolve().name, metrics, data, values, config.to_toml())
        folder.write(folder.report, html)
        folder.write_json(folder.metrics, metrics)  # This comes last, because it marks the run as finished.
    return metrics
