"""The `preprocessing.json` that `jqsim train` leaves beside a model."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jqsim.engine.model import IntegerModel
from jqsim.engine.ports import Port
from jqsim.errors import Error, cannot_read
from jqsim.text import printable

FORMAT_VERSION = 1
FRONT_END = "front_end.tflite"  # A run on recordings leaves this beside its model too.


class Units(NamedTuple):
    """The model works on (raw - offset) / divisor. Each holds one value, or one for each channel of the last axis."""

    offset: np.ndarray
    divisor: np.ndarray

    def from_raw(self, x: np.ndarray) -> np.ndarray:
        """The same float32 steps that training took."""
        with np.errstate(over="ignore"):
            return ((self._by_channel(x) - self.offset) / self.divisor).reshape(x.shape)

    def to_raw(self, y: np.ndarray) -> np.ndarray:
        return (self._by_channel(y) * self.divisor + self.offset).reshape(y.shape)

    def _by_channel(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(x, np.float32).reshape(-1, max(self.offset.size, self.divisor.size))


class Preprocessing(NamedTuple):
    classes: list[str]  # A regression and an autoencoder have none.
    columns: list[str]
    input: Units
    output: Units
    stored: dict[str, Any]  # This is all that the file has, with the keys that say how data files become rows.


def beside(model_path: Path) -> Path:
    return model_path.with_name("preprocessing.json")


def read_preprocessing(model_path: Path, model: IntegerModel, way_out: str) -> Preprocessing:
    """Read the file beside a model, and refuse it if it is another model's."""
    path = beside(model_path)
    try:
        found = json.loads(path.read_bytes())
        if found["format_version"] > FORMAT_VERSION:
            raise Error(f"A newer jqsim wrote {printable(path)}. Upgrade jqsim.")
        # A port that was saved as float32 has no scale.
        scales = {found["input"]["scale"], model.inputs[0].scale} - {None}
        if len(scales) > 1:
            raise ValueError("the input has another scale")
        classes, columns = ([str(name) for name in found[key]] for key in ("classes", "columns"))
        units = _units(found["input"], model.inputs[0]), _units(found["output"], model.outputs[0])
        return Preprocessing(classes, columns, *units, found)
    except Error:
        raise
    except OSError as error:
        raise cannot_read(path, error, way_out) from None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise Error(f"{printable(path)} is damaged, or is not that of {printable(model_path)}. {way_out}") from None


def _units(stored: dict[str, Any], port: Port) -> Units:
    offset, divisor = (np.array(stored[key], np.float32).ravel() for key in ("offset", "divisor"))
    numbers = np.stack(np.broadcast_arrays(offset, divisor))
    if not numbers.size or np.prod(port.shape) % numbers.shape[1] or not np.isfinite(numbers).all() or 0 in divisor:
        raise ValueError("the offsets and divisors do not fit the port")
    return Units(offset, divisor)
