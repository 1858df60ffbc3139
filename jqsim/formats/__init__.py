"""Models in and out of files."""

import os
from pathlib import Path

from jqsim import targets
from jqsim.errors import Error
from jqsim.formats import tflite_reader, tflite_writer
from jqsim.graph.checks import check
from jqsim.graph.model import IntegerModel


def save(model: IntegerModel, path: str | os.PathLike[str]) -> None:
    """Write `model` as a `.tflite` with integer input and output. A failed write leaves an older file whole."""
    if not isinstance(model, IntegerModel):
        raise Error(f"jq.save takes an IntegerModel, not {type(model).__name__}. Call .freeze() on a prepared model.")
    path = Path(path)
    if path.suffix.lower() != ".tflite":
        raise Error(f"The name {str(path)!r} does not say which format to write. End it in .tflite.")
    check(model._graph, model._quants, model._constants)
    write_atomically(path, tflite_writer.write(model))


def load(path: str | os.PathLike[str], target: str | targets.Target | None = None) -> IntegerModel:
    """Read an int8 `.tflite`. With no `target`, it has the one that it was saved for, or else `tflm`."""
    chosen = None if target is None else targets.target(target)
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        return tflite_reader.read(data, chosen)
    except Error as error:
        raise Error(f"{path}: {error}") from None


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Choose a folder that exists and has room.") from None
