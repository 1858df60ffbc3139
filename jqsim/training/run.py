"""A whole run: float training, calibration, exact training, export and the check on the runtime."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from rich.progress import Progress

import jqsim
from jqsim import formats
from jqsim.capture import capture
from jqsim.capture.source import as_source
from jqsim.errors import Error
from jqsim.formats.tflite_writer import beyond_tflite
from jqsim.formats.tosa.fitness import is_tosa
from jqsim.qat import module
from jqsim.qat.prepare import prepare
from jqsim.qat.widths import assign
from jqsim.targets import is_custom
from jqsim.training import fine_tuning, loop, report, sharing
from jqsim.training.config import Config, Quantization
from jqsim.training.data import Dataset, load_data
from jqsim.training.folder import RunFolder
from jqsim.training.models import build_model
from jqsim.training.runtime import check_on_runtime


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
    logits: Callable[..., Any]  # logits(qat, x)
    float_outputs: np.ndarray  # On the test set.
    float_losses: list[float]


def _check_model(net: nnx.Module, data: Dataset, quantization: Quantization) -> None:
    """Refuse now what would otherwise be refused after the float training."""
    captured = capture(as_source(net, None), [data.shape])
    assign(captured, quantization.arguments()["rules"], quantization.chosen_target())
    shapes = [captured.graph.tensors[i].shape[1:] for i in captured.graph.outputs]
    if captured.output_tree.num_nodes != 1 or len(shapes[0]) != 1 or shapes[0][0] < data.classes:
        raise Error(
            f"The labels go up to {data.classes - 1}, so the model must return one array with {data.classes} logits "
            f"for each row, but its rows have shape {' and '.join(map(str, shapes))}. Change its last layer."
        )


def _output_codes(qat: module.TrainableModel, x: np.ndarray) -> np.ndarray:
    return loop.in_batches(lambda rows: module.run(qat, [rows], qat._plan.graph.outputs)[0].codes, x)


def _from_float(config: Config, data: Dataset, folder: RunFolder, progress: Progress, shared: Path | None) -> _Start:
    with _stage(progress, "Building"):
        net, quantization = build_model(config.model, data, config.train.seed), config.quantization
        _check_model(net, data, quantization)
        folder.create(config.to_toml())
    stored = shared and sharing.file_for(shared, config, data)
    if stored and stored.exists():
        losses = sharing.restore(stored, net)
    else:
        losses = loop.fit(net, data.train, config.train, "float", progress)
        if stored:
            sharing.store(stored, net, losses)
    with _stage(progress, "Calibration"):
        folder.write_checkpoint("float", net)
        rows = np.random.default_rng(config.train.seed).permutation(len(data.train.x))[: quantization.calibration_rows]
        qat = prepare(net, data.train.x[rows], **quantization.arguments())
        return _Start(config, data, qat, operator.call, loop.float_outputs(net, data.test.x), losses)


def _from_file(config: Config, data: Dataset, folder: RunFolder, progress: Progress) -> _Start:
    with _stage(progress, "Opening"):
        model, config, data = fine_tuning.open_file(config, data)
        qat = prepare(model, **config.quantization.arguments())
        model.inputs[0].quantize(np.concatenate([data.train.x[:1], data.test.x]))  # An unscaled input can refuse.
        folder.create(config.to_toml())
        return _Start(config, data, qat, fine_tuning.logits, fine_tuning.float_outputs(qat, data.test.x), [])


def train(config: Config, folder: RunFolder, progress: Progress, shared: Path | None = None) -> dict[str, Any]:
    """Fill `folder`, and return the metrics. Float training is kept in the folder `shared`, or taken from there."""
    start = time.perf_counter()
    begin: Any = _from_file if config.model.file else functools.partial(_from_float, shared=shared)
    with _stage(progress, "Loading"):
        data = load_data(config.data)
    config, data, qat, logits, float_outputs, float_losses = begin(config, data, folder, progress)
    ptq_accuracy = loop.accuracy(_output_codes(qat, data.test.x), data.test.y)
    losses = {"float": float_losses, "qat": loop.fit(qat, data.train, config.train, "qat", progress, logits)}
    with _stage(progress, "Export"):
        folder.write_checkpoint("qat", qat)
        model, outputs = qat.freeze(), _output_codes(qat, data.test.x)
        codes = model.inputs[0].quantize(data.test.x)
        folder.write_test(inputs=codes, outputs=outputs, labels=data.test.y)
        formats.save(model, folder.native if beyond_tflite(model) else folder.model)
        if is_tosa(model.target):
            formats.save(model, folder.tosa)

    with _stage(progress, "Checking"):
        # Room for every tensor at once, and for an int32 accumulator of each.
        arena = 2**20 + sum(5 * tensor.size + 1024 for tensor in model._graph.tensors)
        checked = check_on_runtime(model.target.name, folder.models[-1], folder.test, arena)
    metrics = {
        "float_accuracy": loop.accuracy(float_outputs, data.test.y),
        "ptq_accuracy": ptq_accuracy,
        "qat_accuracy": loop.accuracy(outputs, data.test.y),
        "test_rows": len(outputs),
        "weights": sum(model._graph.tensors[index].size for index in model._constants),
        "file_bytes": folder.models[-1].stat().st_size,
        "target": model.target.name,
        "runtime": checked,
        **({"overflows": model.out_of_range(codes)} if is_custom(model.target) else {}),
        "tflite_micro": (
            {key: value for key, value in checked.items() if key != "name"}
            if model.target.name.startswith("tflm") and "skipped" not in checked
            else None
        ),
        "losses": losses,
        "seconds": round(time.perf_counter() - start, 1),
        "versions": {
            "jqsim": jqsim.__version__,
            **{name: version(name) for name in ("jax", "flax", "optax")},
        },
    }
    folder.write_metrics(metrics)
    page = report.page(folder.path.resolve().name, metrics, repr(model), config.to_toml())
    formats.write_atomically(folder.report, page.encode())
    return metrics
