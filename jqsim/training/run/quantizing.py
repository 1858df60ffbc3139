"""The stages of `jqsim quantize`: choose widths, calibrate, refine, measure the result, and check it on the runtime."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.progress import Progress

from jqsim import formats
from jqsim.analysis.inspection import inspect
from jqsim.engine.model import IntegerModel
from jqsim.errors import Error
from jqsim.formats.arrays import to_npz
from jqsim.formats.tosa.fitness import is_tosa
from jqsim.lowering.rules import Rule
from jqsim.ptq.refining import FEWEST_ROWS, refine_and_measure
from jqsim.ptq.teacher import file_grids, products_in_row
from jqsim.quantization.damage import decibels
from jqsim.quantization.health import output_damage
from jqsim.quantization.module import TrainableModel
from jqsim.training.report import findings, page, summary
from jqsim.training.report.measures import MAX_MEASURED_ROWS, Measures, gain_metrics, measure_layers
from jqsim.training.run import budgeting
from jqsim.training.run.export import check_file
from jqsim.training.run.progress import say, stage
from jqsim.training.run.sources import open_source

# A runtime's reference kernels are slow, so a large model is measured and checked on fewer rows.
_MOST_MACS = 2**33
_LARGE_MACS = 2**25
_FEWEST_ROWS = 4


class Options(NamedTuple):
    """What the command's options ask for. Without `refine`, the count of rows and the model's size decide."""

    target: str | None
    rules: Sequence[Rule]
    flash: int | None
    ram: int | None
    refine: bool | None


class Quantized(NamedTuple):
    file: bytes
    report: bytes
    metrics: dict[str, Any]
    rules: list[Rule]  # These are the chosen ones, and then the user's.


def quantize(path: Path, files: Sequence[Path], name: str, options: Options, progress: Progress) -> Quantized:
    """Quantize the model at `path` on the rows in `files`. `name` is the title of the report."""
    has_budget = bool(options.flash or options.ram)
    with stage(progress, "Reading"):
        source = open_source(path, files, options.target, options.rules, has_budget)
    count, notes = len(source.inputs[0]), list(source.notes)
    if count < FEWEST_ROWS and options.refine:
        raise Error(f"--refine needs at least {FEWEST_ROWS} rows, and got {count}. Give it a few hundred.")
    if count < FEWEST_ROWS and options.refine is None:
        notes.append(f"The model is not refined, since that needs at least {FEWEST_ROWS} rows.")
    say(progress, [*notes, source.description])

    budget, gain = None, None
    if has_budget:
        budget = budgeting.choose(source.subject(options.rules), options.flash, options.ram, progress)
    rules = [*budgeting.chosen_rules(budget), *options.rules]
    with findings.caught_warnings() as caught:
        qat = source.prepared(rules, progress)
    refines = count >= FEWEST_ROWS and options.refine is not False
    if refines and not options.refine and _is_large_and_wide(qat):
        say(progress, ["A large model with 8-bit weights is not refined, unless you add --refine."])
    elif refines:
        with warnings.catch_warnings(action="ignore"):  # What cannot be saved is refused before the long step.
            formats.serialise(qat.freeze(), Path("model.tflite"))
        qat, gain = refine_and_measure(qat, [tuple(source.sample)], progress)
        caught = findings.after_refining(caught, qat, gain, source.sample)
    problems = [findings.in_command_terms(text) for text in caught]
    say(progress, (f"Warning: {problem}" for problem in problems))

    with stage(progress, "Export"):
        model = qat.freeze()
        file = formats.serialise(model, Path("model.tflite"))
        if excess := budgeting.excess(budget, len(file)):
            raise Error(excess)

    measured = _measure(qat, model, source.inputs, progress)
    # Calibration's check leaves out narrow types, and the rounding inside kernels.
    if not problems and (clause := output_damage(qat._plan, measured.float_outputs, measured.integer_outputs)):
        problems.append(f"The model is far from float: {clause}. The report shows the layer at which the error grows.")
        say(progress, [f"Warning: {problems[0]}"])

    with stage(progress, "Checking"):
        metrics = {
            **_check(model, file, measured),
            **source.sizes,
            "measured_rows": len(measured.output_codes[0]),
            "outputs": list(_nearness(model, measured)),
            "budget": budget,
            "refining": gain_metrics(gain),
            "layers": measured.layers,
            "warnings": problems,
            "versions": summary.versions(),
        }
    facts = [
        ("Source", str(path)),
        ("Rows", f"{count:,} of {', '.join(map(str, files))}"),
        *(("Note", note) for note in notes),
        *(
            (key.title(), value)
            for rule in options.rules
            for key in ("weights", "activations")
            if (value := getattr(rule, key))
        ),
    ]
    return Quantized(file, page.render_quantized(name, metrics, model, facts, rules), metrics, rules)


def _is_large_and_wide(qat: TrainableModel) -> bool:
    """Whether refining would take minutes, and gain little."""
    plan = qat._plan
    return products_in_row(plan) > _LARGE_MACS and all(plan.int_type(index).bits >= 8 for index in plan.channel_axes)


def _measure(qat: TrainableModel, model: IntegerModel, inputs: Sequence[np.ndarray], progress: Progress) -> Measures:
    macs = sum(layer["macs"] for layer in inspect(model)["layers"])
    rows = min(max(_MOST_MACS // max(macs, 1), _FEWEST_ROWS), MAX_MEASURED_ROWS, len(inputs[0]))
    say(progress, ["Measuring each layer against float, and then checking the file."])
    with stage(progress, "Measuring"):
        return measure_layers(qat, inputs, rows, file_grids(qat._plan))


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
