"""Load and save models. The subpackages read and write one format each."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO

import jax

from jqsim import targets
from jqsim.engine import hazards
from jqsim.engine.checks import check, refuse
from jqsim.engine.model import IntegerModel, contents
from jqsim.engine.structure import check_structure
from jqsim.errors import Error, cannot_write
from jqsim.formats import native, tosa
from jqsim.formats.tflite import reader as tflite_reader
from jqsim.formats.tflite import writer as tflite_writer
from jqsim.formats.tosa.fitness import under_tosa


def save(model: IntegerModel, path: str | os.PathLike[str]) -> None:
    """Write `model` as a `.tflite`, a TOSA 1.0 `.tosa` or a `.jqsim`. A failed write leaves an older file whole."""
    if not isinstance(model, IntegerModel):
        raise Error(f"jq.save takes an IntegerModel, not {type(model).__name__}. Call .freeze() on a prepared model.")
    write_atomically(Path(path), serialise(model, Path(path)))


def serialise(model: IntegerModel, path: Path) -> bytes:
    """The model's bytes in the format that the suffix of `path` names, once it has passed the checks for saving."""
    writer = {".tflite": tflite_writer, ".tosa": tosa, ".jqsim": native}.get(path.suffix.lower())
    if writer is None:
        raise Error(f"The name {str(path)!r} does not say which format to write. End it in .tflite, .tosa or .jqsim.")
    if writer is tflite_writer and (reason := tflite_writer.beyond_tflite(model)):
        raise Error(reason)
    check_before_saving(under_tosa(model) if writer is tosa else model)
    return writer.write(model)


def check_before_saving(model: IntegerModel) -> None:
    """Refuse what the target rejects and what any runtime is known to get wrong, and warn of the other hazards."""
    parts = contents(model)
    check_structure(parts.graph, parts.constants)
    _, findings = hazards.examine(parts.program, parts.quants, parts.constants)
    refuse(parts.program, findings)
    for finding in findings:
        if finding.level == "fault" and finding.code != hazards.MENDED_ON_SAVE:
            raise Error(f"jqsim does not write a model that a runtime gets wrong. {finding}")
    for finding in findings:
        if finding.level == "warning":
            warnings.warn(str(finding), stacklevel=4)


def load(path: str | os.PathLike[str], target: str | targets.Target | None = None) -> IntegerModel:
    """Read a quantized `.tflite` or a `.jqsim`. By default it has the target that it was saved for, or else `tflm`."""
    model = load_unchecked(path, target)
    parts = contents(model)
    graph, quants = parts.graph, jax.device_get(parts.quants)
    try:
        check(parts.program, quants, parts.constants)
    except Error as error:
        raise Error(f"{path}: {error}") from None
    for node in graph.all_nodes:
        for finding in hazards.faults(node, graph.site(node, quants)):
            warnings.warn(f"{path}: {finding}", stacklevel=2)
    # The full examination is slow, and only a target that stands for one of Arm's libraries can have such findings.
    if any(row.kernel and row.kernel.arithmetic.library for row in targets.all_rows(model.target)):
        for finding in hazards.examine(parts.program, quants, parts.constants)[1]:
            if finding.code in hazards.NOT_REPRODUCED:
                warnings.warn(f"{path}: {finding}", stacklevel=2)
    return model


def load_unchecked(path: str | os.PathLike[str], target: str | targets.Target | None = None) -> IntegerModel:
    """Read a model and check that it is well formed, but not that its target can run it."""
    chosen = None if target is None else targets.target(target)
    if not isinstance(path, str | os.PathLike):
        raise Error(f"jq.load takes the path of a file, not {type(path).__name__}. Write the model to a file first.")
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        return read(data, chosen)
    except Error as error:
        raise Error(f"{path}: {error}") from None


def read(data: bytes, target: targets.Target | None) -> IntegerModel:
    """The model in the bytes of a `.jqsim`, which is a zip archive, or of a `.tflite`."""
    return (native if data.startswith(b"PK\x03\x04") else tflite_reader).read(data, target)


def write_atomically(path: Path, data: bytes | Callable[[IO[bytes]], object]) -> None:
    """Write bytes, or let a function write to the open file.

    Wherever the process stops, `path` holds either the whole old file or the whole new one.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        try:
            with partial.open("wb") as file:
                if callable(data):
                    data(file)
                else:
                    file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None
