"""The stages of `jqsim quantize`: calibrate a float file, measure the result, and check it on the runtime."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from rich.progress import Progress

from jqsim import formats
from jqsim.analysis.inputs import read_calibration
from jqsim.analysis.inspection import inspect
from jqsim.engine.model import IntegerModel
from jqsim.formats.arrays import blocks, to_npz
from jqsim.formats.tosa.fitness import is_tosa
from jqsim.importers import load_float
from jqsim.importers.network import Network
from jqsim.lowering.rules import Rule
from jqsim.pipeline import prepare
from jqsim.quantization.damage import decibels
from jqsim.quantization.health import output_damage
from jqsim.targets import Target
from jqsim.training.models.float_file import WithNamedPorts
from jqsim.training.report import findings, page, summary
from jqsim.training.report.measures import MAX_MEASURED_ROWS, Measures, measure_layers
from jqsim.training.run.export import check_file
from jqsim.training.run.progress import say, stage

# A runtime's reference kernels are slow, so a large model is measured and checked on fewer rows.
_MOST_MACS = 2**33
_FEWEST_ROWS = 4
_BATCH_ELEMENTS = 2**22
_PROGRESS_STEPS = 20


class Quantized(NamedTuple):
    file: bytes
    report: bytes
    metrics: dict[str, Any]


def quantize(
    path: Path, files: Sequence[Path], name: str, target: Target, rules: Sequence[Rule], progress: Progress
) -> Quantized:
    """Quantize the model at `path` on the rows in `files`. `name` is the title of the report."""
    with stage(progress, "Reading"):
        net = load_float(path)
        inputs, notes = read_calibration(net.inputs, files)
    described = (f"{port.name!r} {x.dtype} {x.shape[1:]}" for port, x in zip(net.inputs, inputs, strict=True))
    say(progress, [*notes, f"Calibrating for {target.name} on {len(inputs[0]):,} row(s) of {', '.join(described)}."])

    with findings.caught_warnings() as caught:
        qat = prepare(WithNamedPorts(net), _batches(net, inputs, progress), target, rules=rules)
    problems = [findings.in_command_terms(text) for text in caught]
    say(progress, (f"Warning: {problem}" for problem in problems))

    with stage(progress, "Export"):
        model = qat.freeze()
        file = formats.serialise(model, Path("model.tflite"))

    macs = sum(layer["macs"] for layer in inspect(model)["layers"])
    rows = min(max(_MOST_MACS // max(macs, 1), _FEWEST_ROWS), MAX_MEASURED_ROWS, len(inputs[0]))
    say(progress, ["Measuring each layer against float, and then checking the file."])
    with stage(progress, "Measuring"):
        measured = measure_layers(qat, inputs, rows)
    # Calibration's check leaves out narrow types, and the rounding inside kernels.
    if not problems and (clause := output_damage(qat._plan, measured.float_outputs, measured.integer_outputs)):
        problems.append(f"The model is far from float: {clause}. The report shows the layer at which the error grows.")
        say(progress, [f"Warning: {problems[0]}"])

    with stage(progress, "Checking"):
        metrics = {
            **_check(model, file, measured),
            "float_bytes": sum(weight.nbytes for weight in jax.tree.leaves(nnx.state(net))),
            "measured_rows": len(measured.output_codes[0]),
            "outputs": list(_nearness(model, measured)),
            "layers": measured.layers,
            "warnings": problems,
            "versions": summary.versions(),
        }
    facts = [
        ("Float model", str(path)),
        ("Calibration", f"{len(inputs[0]):,} row(s) of {', '.join(map(str, files))}"),
        *(("Note", note) for note in notes),
        *(
            (key.title(), value)
            for rule in rules
            for key in ("weights", "activations")
            if (value := getattr(rule, key))
        ),
    ]
    return Quantized(file, page.render_quantized(name, metrics, model, facts), metrics)


def _batches(net: Network, inputs: Sequence[np.ndarray], progress: Progress) -> Iterator[tuple[dict[str, Any], ...]]:
    """The rows in batches that fit in memory. The bar moves as each is used."""
    rows, row_size = len(inputs[0]), sum(x[0].size for x in inputs)
    task = progress.add_task("Calibration", total=rows, note="")
    for part in blocks((rows, row_size), min(_BATCH_ELEMENTS, max(rows // _PROGRESS_STEPS, 32) * row_size)):
        yield tuple({port.name: x[part]} for port, x in zip(net.inputs, inputs, strict=True))
        progress.advance(task, len(inputs[0][part]))


def _nearness(model: IntegerModel, measured: Measures) -> Iterator[dict[str, Any]]:
    """For each output, its ratio of signal to error. For a vector, also how often its largest value keeps its place."""
    for port, expected, found in zip(model.outputs, measured.float_outputs, measured.integer_outputs, strict=True):
        expected = expected.astype(np.float64)
        is_vector = len(port.shape) == 2 and port.shape[1] > 1
        yield {
            "name": port.name,
            "sqnr_db": float(decibels(np.square(expected).sum(), np.square(found - expected).sum())),
            "same_largest": float((expected.argmax(-1) == found.argmax(-1)).mean()) if is_vector else None,
        }


def _check(model: IntegerModel, file: bytes, measured: Measures) -> dict[str, Any]:
    """Run the file on the measured rows. TOSA's reference model takes the same layers as a `.tosa`."""
    arrays = {f"input{i}": x[:, 0] for i, x in enumerate(measured.input_codes)}
    arrays |= {f"output{i}": y[:, 0] for i, y in enumerate(measured.output_codes)}
    with tempfile.TemporaryDirectory() as folder:
        path, test = Path(folder, "model.tosa" if is_tosa(model.target) else "model.tflite"), Path(folder, "test.npz")
        path.write_bytes(formats.serialise(model, path) if is_tosa(model.target) else file)
        test.write_bytes(to_npz(arrays))
        return check_file(model, path, test) | {"file_bytes": len(file)}
