"""Load and save models. The subpackages read and write one format each."""

import errno
import os
import re
import tempfile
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
from jqsim.errors import Error, cannot_read, cannot_write
from jqsim.formats import native, tosa
from jqsim.formats.port_types import with_port_types
from jqsim.formats.tflite import editing
from jqsim.formats.tflite import reader as tflite_reader
from jqsim.formats.tflite import signatures as tflite_signatures
from jqsim.formats.tflite import writer as tflite_writer
from jqsim.formats.tflite.flatbuffer import FILE_IDENTIFIER
from jqsim.formats.tflite.obstacles import in_words, missing_kernel
from jqsim.formats.tflite.outline import Unrunnable
from jqsim.formats.tflite.screening import QUANTIZE_IT
from jqsim.formats.tflite.signatures import Signature
from jqsim.formats.tosa.fitness import under_tosa
from jqsim.ops.circular_buffer import calls_for_a_result
from jqsim.text import printable

_ZIP = b"PK\x03\x04"  # A `.jqsim` is a zip archive, and starts with these bytes.
# An ONNX file starts with the version of its format, and then the tag of another of a model's fields.
_ONNX = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")


def save(
    model: IntegerModel,
    path: str | os.PathLike[str],
    *,
    input_type: str | None = None,
    output_type: str | None = None,
) -> None:
    """Write `model` as a `.tflite`, a TOSA 1.0 `.tosa` or a `.jqsim`. A failed write leaves an older file whole.

    With an `input_type` or an `output_type`, such as "uint8" or "float32", the file converts at that end.
    """
    if not isinstance(model, IntegerModel):
        raise Error(f"jq.save takes an IntegerModel, not {type(model).__name__}. Call .freeze() on a prepared model.")
    if not isinstance(path, str | os.PathLike):
        raise Error(f"jq.save takes the path of a file, not {type(path).__name__}. Give one, such as 'net.tflite'.")
    file = Path(os.path.expanduser(path))
    write_atomically(file, serialise(with_port_types(model, input_type, output_type), file))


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
        if finding.level == "fault" and finding.code not in hazards.MENDED_ON_SAVE:
            raise Error(f"jqsim does not write a model that a runtime gets wrong. {finding}")
    for finding in findings:
        if finding.level == "warning":
            warnings.warn(str(finding), stacklevel=4)


def load(
    path: str | os.PathLike[str], target: str | targets.Target | None = None, *, signature: str | None = None
) -> IntegerModel:
    """Read a quantized `.tflite` or a `.jqsim`. By default it has the target that it was saved for, or else `tflm`.

    `signature` names one of the file's entry points. By default it is the one that a runtime runs unasked.
    """
    model, signatures = load_with_signatures(path, target, signature)
    others = tflite_signatures.mention_of_others(signatures) if signature is None else ""
    parts, shown = contents(model), printable(path)
    graph, quants = parts.graph, jax.device_get(parts.quants)
    try:
        check(parts.program, quants, parts.constants)
    except Error as error:
        causes = in_words(missing_kernel(parts.program, node) for node in parts.program.unsupported)
        raise Error(" ".join(filter(None, [f"{shown}: {error}", causes, others]))) from None
    if others:
        warnings.warn(f"{shown}: {others}", stacklevel=2)
    if (calls := calls_for_a_result(graph)) > 1:
        warnings.warn(
            f"{shown}: Its circular buffers have strides, so TFLite Micro gives a result only in the last of every "
            f"{calls} calls. Run it as a sequence, and keep the rows [{calls - 1}::{calls}].",
            stacklevel=2,
        )
    for node in graph.all_nodes:
        for finding in hazards.faults(node, graph.site(node, quants)):
            warnings.warn(f"{shown}: {finding}", stacklevel=2)
    # The full examination is slow, and only a target that stands for a kernel library can have such findings.
    if targets.library(model.target):
        for finding in hazards.examine(parts.program, quants, parts.constants)[1]:
            if finding.code in hazards.NOT_REPRODUCED:
                warnings.warn(f"{shown}: {finding}", stacklevel=2)
    return model


def load_unchecked(
    path: str | os.PathLike[str], target: str | targets.Target | None = None, signature: str | None = None
) -> IntegerModel:
    """Read a model and check that it is well formed, but not that its target can run it."""
    model, signatures = load_with_signatures(path, target, signature)
    if signature is None and (others := tflite_signatures.mention_of_others(signatures)):
        warnings.warn(f"{printable(path)}: {others}", stacklevel=2)
    return model


def load_with_signatures(
    path: str | os.PathLike[str], target: str | targets.Target | None, signature: str | None
) -> tuple[IntegerModel, list[Signature]]:
    """A well-formed model, and all the signatures that its file offers. The model's own has subgraph 0."""
    chosen = None if target is None else targets.target(target)
    if not isinstance(path, str | os.PathLike):
        raise Error(f"jq.load takes the path of a file, not {type(path).__name__}. Write the model to a file first.")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            if file.peek().startswith(_ZIP):
                return _read_native(file, chosen, signature)
            return _read_tflite(file.read(), chosen, signature)
    except OSError as error:
        raise cannot_read(path, error) from None
    except Error as error:
        raise _reworded(error, f"{printable(path)}: {error}") from None


def _reworded(error: Error, message: str) -> Error:
    """The same error, so that an `Unrunnable` keeps its outline."""
    error.args = (message.rstrip(),)
    return error


def _read_native(
    file: IO[bytes], target: targets.Target | None, signature: str | None
) -> tuple[IntegerModel, list[Signature]]:
    """A `.jqsim` holds the graph of only one signature, whatever the file that it came from had."""
    model = native.read(file, target)
    signatures = tflite_signatures.of_model(model)
    if signature is not None:
        tflite_signatures.find(signatures, signature)
    return model, signatures


def _read_tflite(
    data: bytes, target: targets.Target | None, signature: str | None
) -> tuple[IntegerModel, list[Signature]]:
    if _ONNX.match(data) and data[4:8] != FILE_IDENTIFIER:
        raise Error(f"This is an ONNX file, which jqsim reads as a float model. {QUANTIZE_IT}")
    signatures = tflite_signatures.of_file(data)
    if signature is not None and (index := tflite_signatures.find(signatures, signature).subgraph):
        data = editing.with_main_subgraph(data, index)
        signatures = tflite_signatures.of_file(data)
    try:
        return tflite_reader.read(data, target), signatures
    except Error as error:
        if isinstance(error, Unrunnable):
            error.signatures = signatures
        others = tflite_signatures.mention_of_others(signatures) if signature is None else ""
        raise _reworded(error, f"{error} {others}") from None


def read(data: bytes, target: targets.Target | None) -> IntegerModel:
    """The model in the bytes of a `.jqsim` or of a `.tflite`."""
    return (native if data.startswith(_ZIP) else tflite_reader).read(data, target)


def check_writable(path: Path) -> None:
    """Refuse a path that `write_atomically` would, before any work is spent on what goes there."""
    try:
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise cannot_write(path, error) from None


def write_atomically(path: Path, data: bytes | Callable[[IO[bytes]], object]) -> None:
    """Write bytes, or let a function write to the open file.

    Wherever the process stops, `path` holds either the whole old file or the whole new one.
    """
    partial = path.with_name(f".{path.name[:50]}.{os.getpid()}.partial")  # A name may already be as long as is allowed.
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
