"""`jqsim export`: write a model as a C header, as a TOSA graph, or with other types at its ends."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jqsim import formats, targets
from jqsim.analysis import memory
from jqsim.analysis.inputs import read_inputs
from jqsim.analysis.preprocessing import beside, read_preprocessing
from jqsim.cli.display import say
from jqsim.engine.execution import Feeds
from jqsim.engine.model import IntegerModel, contents
from jqsim.errors import Error
from jqsim.formats import c_header
from jqsim.formats.port_types import with_port_types
from jqsim.formats.tflite.flatbuffer import FILE_IDENTIFIER, unpack
from jqsim.formats.tflite.outline import Outline, Unrunnable
from jqsim.formats.tflite.tables import integers, names_target
from jqsim.text import printable


def export(
    path: Path,
    out: Path,
    inputs: Sequence[Path],
    target: str | None,
    signature: str | None,
    input_type: str | None,
    output_type: str | None,
) -> None:
    suffix = out.suffix.lower()
    if suffix not in (".tosa", ".h", ".tflite", ".jqsim"):
        raise Error(
            f"The name {str(out)!r} does not say which format to write. End it in .tosa, .h, .tflite or .jqsim."
        )
    if os.path.exists(out) and os.path.exists(path) and out.samefile(path):
        raise Error(f"{printable(out)} is the model itself. Choose another name.")
    if inputs and suffix != ".h":
        raise Error(f"Inputs are for the check in a C header. Leave them out for a {suffix}.")
    try:
        loaded = (
            _load_for_tosa(path, target, signature)
            if suffix == ".tosa"
            else formats.load(path, target, signature=signature)
        )
    except Unrunnable as refusal:
        if suffix != ".h" or not any(obstacle.code == "vela" for obstacle in refusal.outline.obstacles):
            raise
        _export_compiled(path, refusal.outline, out, unchanged=not (inputs or input_type or output_type))
        return
    model = with_port_types(loaded, input_type, output_type)
    if suffix == ".h":
        _export_header(path, loaded, model, out, inputs)
        return
    formats.write_atomically(out, data := formats.serialise(model, out))
    kind = "TOSA 1.0, " if suffix == ".tosa" else ""
    say(f"Wrote {out}: {kind}{len(data):,} bytes, with the integers of {model.target.name}.")


def _tflite_bytes(path: Path, model: IntegerModel) -> bytes | None:
    """The `.tflite` that the model was read from, or None if it was read from a `.jqsim`."""
    with path.open("rb") as file:
        return contents(model).source if file.read(8)[4:] == FILE_IDENTIFIER else None


def _load_for_tosa(path: Path, target: str | None, signature: str | None) -> IntegerModel:
    """If neither the user nor the file names a target, the target is `tosa`."""
    model = formats.load_unchecked(path, target, signature)
    if target is None and (data := _tflite_bytes(path, model)) and not names_target(unpack(data)):
        return dataclasses.replace(model, target=targets.target("tosa"))
    return model


def _export_header(path: Path, loaded: IntegerModel, model: IntegerModel, out: Path, inputs: Sequence[Path]) -> None:
    """`loaded` is the model in the file, and `model` is that with the ports that the header is to have."""
    if not targets.is_tflite_micro(model.target):
        raise Error(
            f"A header is for TFLite Micro, and {printable(path)} is for {model.target.name}. "
            "Add --target tflm or --target cmsis-nn, if the device is to run it so."
        )
    data = formats.serialise(model, out.with_suffix(".tflite"))  # This also makes the checks that precede a save.
    # The header holds the very file that the user has tested, unless saving had to mend its shapes.
    if (own := _tflite_bytes(path, model)) and _same_shapes(own, data):
        data = own

    feeds = _check_inputs(loaded, model, inputs) if inputs else _sample(model, c_header.random_inputs(model))
    c_header.operators(data)  # This refuses an operator that TFLite Micro lacks, in words that suit a header.
    header = c_header.write(out.stem, model, data, feeds, _preprocessing(path, loaded), memory.of_file(data).bytes)
    formats.write_atomically(out, header.encode())
    rows = len(next(iter(feeds.values())))
    say(f"Wrote {out}: a model of {len(data):,} bytes, and {rows} check(s) for {model.target.name}.")


def _same_shapes(old: bytes, new: bytes) -> bool:
    """Whether a saved file declares the shapes that its source did. It may have more tensors."""
    subgraphs = zip(unpack(old)["Subgraphs"], unpack(new)["Subgraphs"], strict=True)
    pairs = (pair for a, b in subgraphs for pair in zip(a["Tensors"] or (), b["Tensors"] or (), strict=False))
    return all(integers(a["Shape"]) == integers(b["Shape"]) for a, b in pairs)


def _export_compiled(path: Path, outline: Outline, out: Path, unchanged: bool) -> None:
    """Embed Vela's output. Any change to the file would void the plan of memory that its commands rely on."""
    if not unchanged or outline.file.data != path.read_bytes():
        raise Error(
            f"{printable(path)} is Vela's output, which jqsim can embed only as it is, and with no check. "
            "Leave out the inputs, --input-type, --output-type and --signature."
        )
    formats.write_atomically(out, c_header.write_compiled(out.stem, outline).encode())
    say(f"Wrote {out}: Vela's model of {len(outline.file.data):,} bytes. It has no check, since jqsim cannot run it.")


def _sample(model: IntegerModel, feeds: Feeds) -> Feeds:
    """As many rows as the header's check takes, evenly spread."""
    rows = len(next(iter(feeds.values())))
    chosen = np.linspace(0, rows - 1, min(rows, c_header.check_rows(model))).astype(int)
    return {index: x[chosen] for index, x in feeds.items()}


def _check_inputs(loaded: IntegerModel, model: IntegerModel, files: Sequence[Path]) -> Feeds:
    """Read inputs for the model in the file, such as a run's test set, and convert those whose type was changed."""
    given, feeds = _sample(model, read_inputs(loaded, files).feeds).values(), {}
    for index, x, old, new in zip(contents(model).graph.inputs, given, loaded.inputs, model.inputs, strict=True):
        feeds[index] = x if old.dtype == new.dtype else np.asarray(new.quantize(old.dequantize(x)))
    return feeds


def _preprocessing(path: Path, model: IntegerModel) -> dict[str, Any]:
    """The preprocessing of the run that wrote this model, if the model is still in that run's folder."""
    if path.stem != "model" or not beside(path).exists():
        return {}
    found = read_preprocessing(path, model, "Move it away, and the header will leave it out.")
    sides = {"input": found.input, "output": found.output}
    units = {f"{side}_{key}": values for side in sides for key, values in sides[side]._asdict().items()}
    return {"classes": found.classes, "columns": found.columns, **units}
