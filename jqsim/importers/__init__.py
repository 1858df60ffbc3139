"""Read a float model from a file, as an NNX module that `jq.prepare` takes like any other."""

import importlib.util
import os
from pathlib import Path

from jqsim.errors import Error, cannot_read
from jqsim.importers.network import Network
from jqsim.text import printable


def load_float(path: str | os.PathLike[str]) -> Network:
    """Read a float or dynamic-range `.tflite`, or an ONNX file, as an NNX module on floats.

    The module has the file's weights as `Param`s, the file's names, and the file's layout at its inputs and outputs.
    ONNX files need the extra `onnx`.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"jq.load_float takes the path of a file, not {type(path).__name__}. Write the model to one first.")
    file = Path(os.path.expanduser(path))
    try:
        data = file.read_bytes()
        if data[4:8] == b"TFL3" or file.suffix.lower() == ".tflite":
            return Network(*importlib.import_module("jqsim.importers.tflite").read(data))
        if importlib.util.find_spec("onnx") is None:
            raise Error("Reading an ONNX file needs the package onnx. Install it with: pip install 'jqsim[onnx]'")
        return Network(*importlib.import_module("jqsim.importers.onnx").read(data, file.parent))
    except OSError as error:
        raise cannot_read(path, error) from None
    except Error as error:
        raise Error(f"{printable(path)}: {error}") from None
