"""A whole run: float training, calibration, exact training, export and the check on the runtime."""

import contextlib
import operator
import platform
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from rich.progress import Progress

import jqsim
from jqsim.capture import capture
from jqsim.capture.source import as_source
from jqsim.errors import Error
from jqsim.lowering.passes import lower
from jqsim.pipeline import prepare
from jqsim.quantization import module
from jqsim.training.cluster import leads
from jqsim.training.config.schema import Config
from jqsim.training.data import load_data
from jqsim.training.data.rows import Dataset
from jqsim.training.models.building import blaming, build_model, for_capture
from jqsim.training.report import measures
from jqsim.training.report import page as report
from jqsim.training.run import export as shipping
from jqsim.training.run import fine_tuning, loop
from jqsim.training.run import float_cache as sharing
from jqsim.training.run.evaluation import Evaluator, metric, score
from jqsim.training.run.folder import RunFolder


@contextlib.contextmanager
def _stage(progress: Progress, label: str) -> Iterator[None]:
    task = progress.add_task(label, total=None, note="")
    yield
    progress.update(task, total=1, completed=1)


class _Start(NamedTuple):
    """Where exact training starts from."""

    config: Config
    data: Dataset
    qat: module.TrainableModel
    predict: Callable[..., Any]  # predict(qat, x) is what the loss sees.
    float_score: float
    float_history: dict[str, list[float]]


def _checked(net: nnx.Module, data: Dataset, config: Config) -> Dataset:
    """Refuse now what would otherwise be refused after the float training. Gives the data for this model."""
    with blaming(config.model.source, data.shape):
        captured, _ = capture(as_source(*for_capture(net)), [jax.ShapeDtypeStruct(data.shape, np.float32)])
    lower(captured, config.quantization.arguments()["rules"], config.quantization.chosen_target())
    shapes = [captured.graph.tensors[i].shape[1:] for i in captured.graph.outputs]
    count = int(np.prod(shapes[0]))
    fits = len(shapes[0]) == 1 and count >= data.outputs if data.classes else count == data.outputs
    if captured.output_tree.num_nodes != 1 or not fits:
        raise Error(
            f"For this data, the model must return one array with {data.outputs} "
            f"{'logits' if data.classes else 'values'} for each row, but its rows have shape "
            f"{' and '.join(map(str, shapes))}. Change its last layer."
        )
    return data.for_outputs(count)


def _announce(data: Dataset, progress: Progress) -> None:
    counts = ", ".join(f"{len(split.x):,} {name}" for name, split in data.splits.items())
    lines = [*data.notes, f"Rows of shape {data.shape}: {counts}."]
    if data.columns:
        lines.append(f"Columns: {', '.join(data.columns)}.")
    if data.classes:
        sizes = zip(data.classes[:20], np.bincount(data.train.y[:], minlength=data.outputs), strict=False)
        listed = ", ".join(f"{name} ({size:,})" for name, size in sizes) + ", ..." * (data.outputs > 20)
        lines.append(f"Classes, from output 0 on: {listed}.")
    for line in lines if leads() else ():
        progress.console.print(line, markup=False, emoji=False, soft_wrap=True)


def _from_float(config: Config, data: Dataset, folder: RunFolder, progress: Progress, shared: Path | None) -> _Start:
    with _stage(progress, "Building"):
        net, quantization = build_model(config.model, data.shape, data.outputs, config.train.seed), config.quantization
        _announce(data := _checked(net, data, config), progress)
        folder.create(config.to_toml())
    evaluator = Evaluator(net, lambda net, x: [net(x).astype(jnp.float32)])
    stored = shared and sharing.file_for(shared, config, data)
    if stored and stored.exists():
        history = sharing.restore(stored, net)
    else:
        with blaming(config.model.source, data.shape, certain=False):
            history = loop.fit("float", evaluator, operator.call, data, config, folder, progress)
        if stored:
            sharing.store(stored, net, history)
    with _stage(progress, "Calibration"):
        folder.write_checkpoint("float", net)
        rows = np.random.default_rng(config.train.seed).permutation(len(data.train.x))[: quantization.calibration_rows]
        function, variables = for_capture(net)
        qat = prepare(function, data.train.x[rows], variables=variables, **quantization.arguments())
        return _Start(config, data, qat, operator.call, score(evaluator(data.test.x)[0], data.test), history)


def _from_file(config: Config, data: Dataset, folder: RunFolder, progress: Progress) -> _Start:
    with _stage(progress, "Opening"):
        model, config, data = fine_tuning.open_file(config, data)
        qat = prepare(model, **config.quantization.arguments())
        shipping.input_codes(model, data)  # An unscaled input can refuse.
        _announce(data, progress)
        folder.create(config.to_toml())
        (outputs,) = Evaluator(qat, lambda qat, x: measures.in_float(qat, x, qat._plan.graph.outputs))(data.test.x)
    predict = fine_tuning.logits if data.classes else operator.call
    return _Start(config, data, qat, predict, score(outputs, data.test), {"losses": [], "validation": []})


def _values_and_codes(qat: module.TrainableModel, x: jax.Array) -> list[Any]:
    (value,) = module.run(qat, [x], qat._plan.graph.outputs)
    return [value.real, value.codes]


def train(config: Config, folder: RunFolder, progress: Progress, shared: Path | None = None) -> dict[str, Any] | None:
    """Fill `folder`, and give the metrics in the leading process.

    Float training is kept in the folder `shared`, or taken from there.
    """
    started = time.perf_counter()
    with _stage(progress, "Loading"):
        data = load_data(config)
    if config.model.file:
        start = _from_file(config, data, folder, progress)
    else:
        start = _from_float(config, data, folder, progress, shared)
    config, data, qat = start[:3]
    evaluator = Evaluator(qat, _values_and_codes)
    scores = {"float": start.float_score, "ptq": score(evaluator(data.test.x)[0], data.test)}
    history = {"float": start.float_history}
    history["qat"] = loop.fit("qat", evaluator, start.predict, data, config, folder, progress)
    with _stage(progress, "Export"):
        values, codes = evaluator(data.test.x)
        if not leads():
            return None
        folder.write_checkpoint("qat", qat)
        model, scores["qat"] = qat.freeze(), score(values, data.test)
        inputs = shipping.write(folder, model, data, codes)
    with _stage(progress, "Checking"):
        metrics = {
            "task": data.task,
            **{f"{stage}_accuracy": None for stage in scores},
            **{f"{stage}_{metric(data)}": value for stage, value in scores.items()},
            "test_rows": len(codes),
            "classes": list(data.classes),
            **shipping.check(folder, model, inputs),
            **{key: {phase: found[key] for phase, found in history.items()} for key in ("losses", "validation")},
            "layers": measures.layers(qat, model, data.test.x),
            "seed": config.train.seed,
            "devices": f"{jax.device_count()} {jax.devices()[0].device_kind}",
            "seconds": round(time.perf_counter() - started, 1),
            "versions": versions(),
        }
        page = report.page(folder.path.resolve().name, metrics, data, values, config.to_toml())
        folder.write(folder.report, page.encode(errors="replace"))
        folder.write_json(folder.metrics, metrics)  # Last: it marks the run as finished.
    return metrics


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("jax", "flax", "optax", "numpy")}
    return {"jqsim": jqsim.__version__, **packages, "python": platform.python_version()}
