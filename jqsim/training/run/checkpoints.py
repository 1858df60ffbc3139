"""The resume file of a phase, which holds everything that a stopped run needs to go on."""

import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

from jqsim.errors import Error, cannot_read
from jqsim.formats.arrays import read_arrays
from jqsim.quantization.module import TrainableModel

FORMAT_VERSION = 1
_STATE = "state/"  # The prefix of the variables' names in a resume file.


def scale_tensors(model: object) -> dict[str, np.ndarray]:
    """The record of which tensor each stored scale belongs to, as an entry to add to a checkpoint.

    A `TrainableModel` holds its scales in two vectors, by position. The record is JSON in UTF-8. Its "activations" has
    the names of the tensors that share each activation scale, and its "weights" has the name of each weight tensor
    and the count of its scales. A float model has no scales, and gets no entry.
    """
    if not isinstance(model, TrainableModel):
        return {}
    plan = model._plan
    names = [tensor.name for tensor in plan.graph.tensors]
    record = {
        "activations": [sorted(names[index] for index in group.members) for group in plan.groups],
        "weights": [[names[index], plan.channels(index)] for index in plan.channel_axes],
    }
    return {"scale_tensors": np.frombuffer(json.dumps(record).encode(), np.uint8)}


def _check_scale_tensors(stored_json: np.ndarray, current_json: np.ndarray, path: Path, way_out: str) -> None:
    """Refuse a checkpoint whose scales would be restored to other tensors than those that they were learned for."""
    stored, current = json.loads(stored_json.tobytes()), json.loads(current_json.tobytes())
    for kind in ("activations", "weights"):
        for old, new in itertools.zip_longest(stored[kind], current[kind], fillvalue=["no tensor"]):
            if old != new:
                old_names, new_names = (", ".join(map(repr, x if kind == "activations" else x[:1])) for x in (old, new))
                raise Error(
                    f"The model has changed since {path} was written: the scale that it holds for {old_names} "
                    f"would go to {new_names}. {way_out}"
                )


@dataclasses.dataclass(frozen=True)
class PhaseSnapshot:
    """A phase after `step` steps.

    It needs no state of a data iterator, because each batch follows from the seed and the step.
    """

    state: dict[str, Any]  # The variables, the random streams and the optimiser's moments, by name.
    scale_tensors: dict[str, np.ndarray]  # What the function of that name returns.
    digest: int  # A checksum of the training data.
    steps: int  # The length of the whole phase.
    step: int = 0
    loss_sum: float = 0.0  # The sum of this epoch's losses so far.
    losses: tuple[float, ...] = ()  # The mean loss of each finished epoch.
    validation: tuple[float, ...] = ()  # The validation score after each finished epoch.

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The contents of the resume file."""
        position = {key: getattr(self, key) for key in ("digest", "steps", "step", "loss_sum", "losses", "validation")}
        arrays = {"format_version": np.array(FORMAT_VERSION), "position": np.array(json.dumps(position))}
        for name, value in self.state.items():
            array = np.asarray(value)
            if array.dtype.kind == "V":  # An .npz cannot name a type such as bfloat16, so its bits are stored.
                array = array.view(f"u{array.itemsize}")
            arrays[_STATE + name] = array
        return arrays | self.scale_tensors

    def restored_from(self, arrays: dict[str, np.ndarray], path: Path, way_out: str) -> "PhaseSnapshot":
        """The snapshot in a resume file's `arrays`, which must be of the same data and model as this one."""
        position = json.loads(str(arrays["position"]))
        if position["digest"] != self.digest:
            raise Error(f"The training data has changed since {path} was written. {way_out}")
        stored = {key.removeprefix(_STATE): array for key, array in arrays.items() if key.startswith(_STATE)}
        for name in sorted({*self.state, *stored}):
            old, new = stored.get(name), self.state.get(name)
            if old is None or new is None or (old.shape, old.itemsize) != (new.shape, new.itemsize):
                raise Error(f"The model has changed at {name} since {path} was written. {way_out}")
        if "scale_tensors" in arrays and self.scale_tensors:  # The first release did not write this record.
            _check_scale_tensors(arrays["scale_tensors"], self.scale_tensors["scale_tensors"], path, way_out)
        return dataclasses.replace(
            self,
            state={name: np.array(stored[name]).view(new.dtype) for name, new in self.state.items()},
            steps=position["steps"],
            step=position["step"],
            loss_sum=position["loss_sum"],
            losses=tuple(position["losses"]),
            validation=tuple(position["validation"]),
        )


def read_stored(path: Path, if_damaged: str) -> dict[str, np.ndarray]:
    """The arrays of a file that a run wrote. One that only lacks permissions is not called damaged."""
    try:
        return read_arrays(path)
    except Error as error:
        if isinstance(error.__context__, PermissionError):
            raise cannot_read(path, error.__context__) from None
        raise Error(f"The checkpoint {path} is damaged. {if_damaged}") from None


def read_snapshot(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a resume file. There are none if the file does not exist."""
    if not path.exists():
        return {}
    way_out = "Delete it, and --resume will repeat that phase."
    arrays = read_stored(path, way_out)
    if not {"format_version", "position"} <= arrays.keys():
        raise Error(f"{path} is not a checkpoint of jqsim's. {way_out}")
    if arrays["format_version"] > FORMAT_VERSION:
        raise Error(f"{path} has format_version {arrays['format_version']}, which needs a newer jqsim. Upgrade jqsim.")
    return arrays


def is_complete(path: Path) -> bool:
    """Whether there is a resume file at `path`, and its phase has taken all its steps."""
    arrays = read_snapshot(path)
    if not arrays:
        return False
    position = json.loads(str(arrays["position"]))
    return position["step"] == position["steps"]
