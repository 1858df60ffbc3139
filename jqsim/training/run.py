"""A whole run: float training, calibration, exact training, export and the check on the runtime."""

import contextlib
import time
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import numpy as np
from flax import nnx
from rich.progress import Progress

import jqsim
from jqsim import formats
from jqsim.capture import capture
from jqsim.capture.source import as_source
from jqsim.errors import Error
from jqsim.qat import module
from jqsim.qat.prepare import prepare
from jqsim.training import loop, report
from jqsim.training.config import Config
from jqsim.training.data import Dataset, load_data
from jqsim.training.folder import RunFolder
from jqsim.training.models import build_model
from jqsim.training.runtime import check_on_tflite_micro


@contextlib.contextmanager
def _stage(progress: Progress, label: str) -> Iterator[None]:
    task = progress.add_task(label, total=None, note="")
    yield
    progress.update(task, total=1, completed=1)


def _check_model(net: nnx.Module, data: Dataset) -> None:
    """Refuse now what would otherwise be refused after the float training."""
    captured = capture(as_source(net, None), [data.shape])
    shapes = [captured.graph.tensors[i].shape[1:] for i in captured.graph.outputs]
    if captured.output_tree.num_nodes != 1 or len(shapes[0]) != 1 or shapes[0][0] < data.classes:
        raise Error(
            f"The labels go up to {data.classes - 1}, so the model must return one array with {data.classes} logits "
            f"for each row, but its rows have shape {' and '.join(map(str, shapes))}. Change its last layer."
        )


def _output_codes(qat: module.TrainableModel, x: np.ndarray) -> np.ndarray:
    return loop.in_batches(lambda rows: module.run(qat, [rows], qat._plan.graph.outputs)[0].codes, x)


def train(config: Config, folder: RunFolder, progress: Progress) -> dict[str, Any]:
    """Fill `folder`, and return the metrics."""
    start, quantization = time.perf_counter(), config.quantization
    with _stage(progress, "Loading"):
        data = load_data(config.data)
        net = build_model(config.model, data, config.train.seed)
        _check_model(net, data)
        folder.create(config.to_toml())

    losses = {"float": loop.fit(net, data.train, config.train, "float", progress)}
    with _stage(progress, "Calibration"):
        folder.write_checkpoint("float", net)
        float_accuracy = loop.accuracy(loop.float_outputs(net, data.test.x), data.test.y)
        rows = np.random.default_rng(config.train.seed).permutation(len(data.train.x))[: quantization.calibration_rows]
        qat = prepare(net, data.train.x[rows], **quantization.model_dump(exclude={"calibration_rows"}))
        ptq_accuracy = loop.accuracy(_output_codes(qat, data.test.x), data.test.y)

    losses["qat"] = loop.fit(qat, data.train, config.train, "qat", progress)
    with _stage(progress, "Export"):
        folder.write_checkpoint("qat", qat)
        model, outputs = qat.freeze(), _output_codes(qat, data.test.x)
        formats.save(model, folder.model)
        folder.write_test(inputs=model.inputs[0].quantize(data.test.x), outputs=outputs, labels=data.test.y)

    with _stage(progress, "Checking"):
        # Room for every tensor at once, and for an int32 accumulator of each.
        arena = 2**20 + sum(5 * tensor.size + 1024 for tensor in model._graph.tensors)
        checked = check_on_tflite_micro(folder.model, folder.test, arena)
    metrics = {
        "float_accuracy": float_accuracy,
        "ptq_accuracy": ptq_accuracy,
        "qat_accuracy": loop.accuracy(outputs, data.test.y),
        "test_rows": len(outputs),
        "weights": sum(constant.size for constant in model._constants.values()),
        "file_bytes": folder.model.stat().st_size,
        "target": model.target.name,
        "tflite_micro": checked,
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
