"""`jqsim export`: write a model as a C header or as a TOSA graph."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jqsim import formats, targets
from jqsim.analysis.inputs import read_inputs
from jqsim.engine.execution import Request, execute
from jqsim.engine.model import IntegerModel, contents, numbers
from jqsim.errors import Error
from jqsim.formats import c_header
from jqsim.formats.tflite.flatbuffer import FILE_IDENTIFIER, unpack
from jqsim.formats.tflite.tables import names_target


def export(path: Path, out: Path, inputs: Sequence[Path], target: str | None) -> None:
    if out.suffix.lower() not in (".tosa", ".h"):
        raise Error(f"The name {str(out)!r} does not say which format to write. End it in .tosa or .h.")
    if out.exists() and path.exists() and out.samefile(path):
        raise Error(f"{out} is the model itself. Choose another name.")
    if out.suffix.lower() == ".h":
        _export_header(path, out, inputs, target)
    elif inputs:
        raise Error("Inputs are for the check in a C header. Leave them out for a .tosa.")
    else:
        _export_tosa(path, out, target)


def _is_tflite(data: bytes) -> bool:
    return data[4:8] == FILE_IDENTIFIER


def _export_tosa(path: Path, out: Path, target: str | None) -> None:
    """If neither the user nor the file names a target, the target is `tosa`."""
    model = formats.load_unchecked(path, target)
    data = path.read_bytes()
    if target is None and _is_tflite(data) and not names_target(unpack(data)):
        model = dataclasses.replace(model, target=targets.target("tosa"))
    formats.save(model, out)
    print(f"Wrote {out}: TOSA 1.0, {out.stat().st_size:,} bytes, with the integers of {model.target.name}.")


def _export_header(path: Path, out: Path, inputs: Sequence[Path], target: str | None) -> None:
    model = formats.load(path, target)
    if not model.target.name.startswith(("tflm", "cmsis-nn")):
        raise Error(
            f"A header is for TFLite Micro, and {path} is for {model.target.name}. "
            "Add --target tflm or --target cmsis-nn, if the device is to run it so."
        )
    data = formats.serialise(model, out.with_suffix(".tflite"))  # This also makes the checks that precede a save.
    original = path.read_bytes()
    if _is_tflite(original):
        data = original  # The header holds the very file that the user has tested.

    graph = contents(model).graph
    feeds = read_inputs(model, inputs).feeds if inputs else c_header.random_inputs(model)
    rows = len(feeds[graph.inputs[0]])
    sample = np.linspace(0, rows - 1, min(rows, c_header.check_rows(model))).astype(int)
    feeds = {index: x[sample] for index, x in feeds.items()}
    outputs, _ = execute(Request(graph, graph.outputs), numbers(model), feeds)
    text = c_header.write(out.stem, model, data, [*feeds.values()], outputs, _preprocessing(path, model))
    formats.write_atomically(out, text.encode())
    print(f"Wrote {out}: a model of {len(data):,} bytes, and {len(outputs[0])} check(s) for {model.target.name}.")


def _preprocessing(path: Path, model: IntegerModel) -> dict[str, Any]:
    """The preprocessing of the run that wrote this model, if the model is still in that run's folder."""
    file = path.with_name("preprocessing.json")
    if path.stem != "model" or not file.exists():
        return {}
    try:
        found = json.loads(file.read_bytes())
        units = {
            f"{side}_{key}": np.array(found[side][key], np.float32).ravel()
            for side in ("input", "output")
            for key in ("offset", "divisor")
        }
        names = {key: [*map(str, found[key])] for key in ("classes", "columns")}
        if (found["format_version"], found["input"]["scale"]) == (1, model.inputs[0].scale):
            return names | units
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        pass
    raise Error(f"{file} is damaged, or is not that of {path}. Move it away, and the header will leave it out.")
