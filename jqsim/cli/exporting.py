"""`jqsim export`: write a model as a C header, as a TOSA graph, or with other types at its ends."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jqsim import formats, targets
from jqsim.analysis import memory
from jqsim.analysis.inputs import from_raw_rows, read_inputs
from jqsim.analysis.preprocessing import FRONT_END, Preprocessing, beside, read_preprocessing
from jqsim.cli.display import say
from jqsim.engine.execution import Feeds
from jqsim.engine.model import IntegerModel, contents
from jqsim.engine.ports import Port
from jqsim.errors import Error, require
from jqsim.formats import c_header
from jqsim.formats.c_inputs import RawInput, Sound
from jqsim.formats.port_types import with_port_types
from jqsim.formats.tflite.flatbuffer import FILE_IDENTIFIER, unpack
from jqsim.formats.tflite.outline import Outline, Unrunnable
from jqsim.formats.tflite.tables import integers, names_target
from jqsim.text import printable
from jqsim.training.data.inference import front_end_of
from jqsim.training.data.sound import as_samples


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

    recipe = _preprocessing(path, loaded)
    raw_type = np.dtype(np.uint8 if recipe and recipe.stored.get("bytes") else np.float32)
    count = c_header.check_rows(model, raw_type.itemsize * math.prod(model.inputs[0].shape) if recipe else 0)
    feeds = _check_inputs(loaded, model, inputs, count) if inputs else _sample(c_header.random_inputs(model), count)
    raw = None
    if recipe:
        raw = _raw_input(path, model.inputs[0], recipe, next(iter(feeds.values())), raw_type)
        feeds = from_raw_rows(model, raw.rows, recipe.input).feeds
    c_header.operators(data)  # This refuses an operator that TFLite Micro lacks, in words that suit a header.
    header = c_header.write(out.stem, model, data, feeds, raw, memory.of_file(data).bytes)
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


def _sample(feeds: Feeds, count: int) -> Feeds:
    """At most `count` of the rows, evenly spread."""
    rows = len(next(iter(feeds.values())))
    chosen = np.linspace(0, rows - 1, min(rows, count)).astype(int)
    return {index: x[chosen] for index, x in feeds.items()}


def _check_inputs(loaded: IntegerModel, model: IntegerModel, files: Sequence[Path], count: int) -> Feeds:
    """Read inputs for the model in the file, such as a run's test set, and convert those whose type was changed."""
    given, feeds = _sample(read_inputs(loaded, files).feeds, count).values(), {}
    for index, x, old, new in zip(contents(model).graph.inputs, given, loaded.inputs, model.inputs, strict=True):
        feeds[index] = x if old.dtype == new.dtype else np.asarray(new.quantize(old.dequantize(x)))
    return feeds


def _preprocessing(path: Path, model: IntegerModel) -> Preprocessing | None:
    """The preprocessing of the run that wrote this model, if the model is still in that run's folder."""
    if path.stem != "model" or not beside(path).exists():
        return None
    return read_preprocessing(path, model, "Move it away, and the header will leave it out.")


def _raw_input(path: Path, port: Port, recipe: Preprocessing, codes: Any, dtype: np.dtype) -> RawInput:
    """The check's raw rows are those that its `codes` stand for. With a front end, a clip's features come first."""
    sides = {"input": recipe.input, "output": recipe.output}
    units = {f"{side}_{key}": values for side in sides for key, values in sides[side]._asdict().items()}
    arrays = {"classes": recipe.classes, "columns": recipe.columns, **units}
    rows = recipe.input.to_raw(np.asarray(port.dequantize(codes)))
    rows = (np.rint(rows).clip(0, 255) if dtype == np.uint8 else rows).astype(dtype)
    window = recipe.stored.get("window")
    sizes = {"WINDOW": int(window), "STRIDE": int(recipe.stored.get("stride", window))} if window else {}
    front_end = front_end_of(path, recipe)
    if front_end is None:
        return RawInput(arrays, sizes, rows)
    # This is a tone that sweeps through all the bands, and grows from faint until it is clipped.
    time = np.linspace(0, 1, front_end.clip_samples)
    clip = as_samples(2 ** (3 + 13 * time) * np.sin(np.pi / 2 * len(time) * time**2))
    features, data = front_end.rows(clip[None]), path.with_name(FRONT_END).read_bytes()
    require(features.size == rows[0].size, f"{printable(path.with_name(FRONT_END))} is another run's. Copy this one's.")
    rows[0] = features.reshape(rows[0].shape)
    sound_sizes = {
        "SAMPLE_RATE": front_end.sample_rate,
        "CLIP_SAMPLES": front_end.clip_samples,
        "FRAME_SAMPLES": front_end.model.inputs[0].shape[-1],
        "FRAME_STRIDE": front_end.frame_stride,
        "FRAMES": features.shape[1],
        "BANDS": features.shape[2],
    }
    return RawInput(arrays, sizes, rows, Sound(data, memory.of_file(data).bytes, sound_sizes, clip))
