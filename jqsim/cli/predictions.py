"""`jqsim run` on raw data: read it as training did, and say what the model found in each file, and when."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jqsim.analysis.inputs import Inputs, from_raw_rows
from jqsim.analysis.preprocessing import Preprocessing
from jqsim.engine.model import IntegerModel
from jqsim.errors import Error
from jqsim.formats.arrays import blocks, spool
from jqsim.training.data import inference
from jqsim.training.data.labels import positions_in
from jqsim.training.data.rows import RawData, TextLabels


class RawInputs(NamedTuple):
    """Some `rows` of the data, as a model's inputs. `truth` has each row's class, or is None without labels."""

    inputs: Inputs
    data: RawData
    rows: np.ndarray
    truth: np.ndarray | None


def read(path: Path, model: IntegerModel, recipe: Preprocessing, files: Sequence[Path]) -> RawInputs:
    notes: list[str] = []
    data, port = inference.read(path, recipe, files, notes), model.inputs[0]
    index = data.used
    if len(model.inputs) > 1 or math.prod(data.x.shape[1:]) != math.prod(port.shape):
        raise Error(
            f"The rows have shape {data.x.shape[1:]}, and the model takes {port.shape}. Use its own run's files."
        )
    rows = spool((len(index), *port.shape), data.x.dtype)
    for block in blocks(rows.shape):
        rows[block] = data.x[index[block]].reshape(-1, *port.shape)
    truth = None
    if isinstance(data.y, TextLabels) and any(data.y.spellings):
        truth = positions_in(recipe.classes, data.y, "the model's classes", "give the files without labels")[index]
    inputs = from_raw_rows(model, rows, recipe.input)
    return RawInputs(inputs._replace(notes=[*notes, *inputs.notes]), data, index, truth)


def _timing(raw: RawInputs, recipe: Preprocessing) -> tuple[np.ndarray, np.ndarray, Callable[[Any, Any], str]]:
    """Where each row starts and ends in its file, and a function that spells such a span."""
    assert raw.data.origins
    starts = raw.data.origins.start
    if front_end := raw.data.front_end:
        rate = front_end.sample_rate
        return starts, starts + front_end.clip_samples, lambda a, b: f"{max(a, 0) / rate:.2f} to {b / rate:.2f} s"
    ends = starts[raw.rows + recipe.stored.get("window", 1) - 1]
    return starts[raw.rows], ends, lambda a, b: f"line {a}" if a == b else f"lines {a} to {b}"


def describe(raw: RawInputs, recipe: Preprocessing, found: np.ndarray) -> Iterator[str]:
    """Yield a line for each file, or for each stretch of it that has one class. `found` has each row's class."""
    origins, front_end = raw.data.origins, raw.data.front_end
    assert origins
    starts, ends, span = _timing(raw, recipe)
    are_events = bool(front_end and not front_end.continuous)  # Two words in a row are not one.
    for file, members in itertools.groupby(range(len(found)), lambda row: int(origins.file[raw.rows[row]])):
        rows, name = list(members), str(origins.files[file])
        if len(rows) == 1 and not (are_events and starts[rows[0]] > 0 and raw.truth is None):
            is_wrong = raw.truth is not None and raw.truth[rows[0]] != found[rows[0]]
            yield f"{name}: {recipe.classes[found[rows[0]]]}{' (wrong)' * bool(is_wrong)}"
            continue
        yield f"{name}:"
        for _, alike in itertools.groupby(rows, lambda row: row if are_events else found[row]):
            stretch = list(alike)
            yield f"  {span(starts[stretch[0]], ends[stretch[-1]])}: {recipe.classes[found[stretch[0]]]}"
