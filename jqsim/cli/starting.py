"""`jqsim init`: start a project from the templates in `starter/`."""

import os
import shlex
from importlib import resources
from pathlib import Path

from jqsim.errors import Error, cannot_write
from jqsim.text import printable

_FILES = {"config.toml": "config.toml", "model.py": "model.py.txt"}


def init(directory: Path) -> None:
    if taken := [name for name in _FILES if os.path.lexists(directory / name)]:
        raise Error(
            f"{printable(directory)} already has {' and '.join(taken)}. Choose another folder, or move that away."
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, template in _FILES.items():
            with (directory / name).open("xb") as file:
                file.write(resources.files("jqsim.cli").joinpath("starter", template).read_bytes())
    except OSError as error:
        raise cannot_write(error.filename or directory, error) from None
    config = shlex.quote(printable(directory / "config.toml"))
    print(f"Wrote config.toml and model.py. Next: jqsim train {config}")
