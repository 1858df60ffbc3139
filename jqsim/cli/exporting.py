"""`jqsim export`."""

import dataclasses
from pathlib import Path

from jqsim import formats, targets
from jqsim.errors import Error
from jqsim.formats.flatbuffer import FILE_IDENTIFIER, unpack
from jqsim.formats.tflite_tables import names_target


def export(path: Path, out: Path, target: str | None) -> None:
    if out.suffix.lower() != ".tosa":
        raise Error(f"The name {str(out)!r} does not say which format to write. End it in .tosa.")
    if out.exists() and path.exists() and out.samefile(path):
        raise Error(f"{out} is the model itself. Choose another name.")
    model = formats.load_unchecked(path, target)
    if target is None and path.read_bytes()[4:8] == FILE_IDENTIFIER and not names_target(unpack(path.read_bytes())):
        model = dataclasses.replace(model, target=targets.target("tosa"))
    formats.save(model, out)
    print(f"Wrote {out}: TOSA 1.0, {out.stat().st_size:,} bytes, with the integers of {model.target.name}.")
