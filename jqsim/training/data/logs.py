"""CSV files as sensors log them: columns of numbers, a label, and windows over successive lines."""

import array
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jqsim.errors import Error
from jqsim.training.config.schema import DataSection
from jqsim.training.data.delimited import CsvFile
from jqsim.training.data.labels import canonical, is_integer
from jqsim.training.data.rows import RawData, TextLabels

SUFFIXES = (".csv", ".tsv")
_LABEL_COLUMNS = ("label", "labels", "class", "target", "activity")
# The names of columns that hold row numbers or time stamps. They are not inputs unless data.columns lists them.
_BOOKKEEPING_COLUMN = re.compile(
    r"|id|index|row|unnamed: \d+|date|date.?time|millis|(time.?stamp|time)( ?[_(\[]?([mnuμ]?s|sec|seconds)[)\]]?)?"
)
# What a spreadsheet has in place of a missing label, or on a line of totals.
_NOT_LABELS = {"", "nan", "n/a", "#n/a", "na", "null", "?", "-", "#value!", "#ref!", "total", "sum", "average"}


def windowed(data: RawData, breaks: np.ndarray, keys: DataSection, notes: list[str]) -> RawData:
    """Join successive lines into windows, if the config asks for that. A window has its last line's label or target.

    A new recording starts at each line in `breaks`, and no window spans two recordings.
    """
    if not keys.window:
        return data
    size = keys.window
    edges = np.union1d(breaks, [0, len(data.x)]).astype(np.int64)
    lengths = np.diff(edges)
    if lengths.max() < size:
        raise Error(
            f"{data.source}: no recording of one label has {size} successive lines; the longest has "
            f"{lengths.max()}. Lower data.window."
        )
    if too_short := int((lengths < size).sum()):
        notes.append(f"{data.source}: left out {too_short:,} stretch(es) of fewer than {size} lines.")
    starts = [
        np.arange(first, first + length - size + 1, keys.stride or size)
        for first, length in zip(edges[:-1], lengths, strict=True)
    ]
    x = np.lib.stride_tricks.sliding_window_view(data.x, size, 0).swapaxes(1, 2)
    y = data.y
    if isinstance(y, TextLabels):
        y = y._replace(indices=y.indices[size - 1 :])
    elif y is not None:
        y = y[size - 1 :]
    line = data.place
    place = line and (lambda row: f"the window from {line(row)}")
    return data._replace(x=x, y=y, window_starts=np.concatenate(starts), place=place)


def _label_columns(file: CsvFile, keys: DataSection, required: bool) -> list[int]:
    if keys.label:
        return [file.column(name, "data.label") for name in keys.label]
    found = [index for index, name in enumerate(file.names) if canonical(name) in _LABEL_COLUMNS]
    if required and len(found) != 1:
        raise Error(f"{file.path}: set data.label to the column to predict. It has: {', '.join(file.names[:30])}.")
    return found


def _default_inputs(file: CsvFile, other_columns: Sequence[int], notes: list[str]) -> list[str]:
    """The names of all columns but those given, the row numbers and the time stamps."""
    names = [name for index, name in enumerate(file.names) if index not in other_columns]
    left_out = [name for name in names if _BOOKKEEPING_COLUMN.fullmatch(canonical(name))]
    if left_out:
        listed = ", ".join(map(repr, left_out))
        notes.append(f"{file.path}: left out the column(s) {listed}; data.columns can name them.")
    return [name for name in names if name not in left_out]


def _refuse_doubtful_labels(labels: TextLabels) -> None:
    """A label that may be a mistake does not become a class of its own."""
    mostly_integers = 2 * sum(is_integer(canonical(spelling)) for spelling in labels.spellings) > len(labels.spellings)
    for spelling, place in zip(labels.spellings, labels.places, strict=True):
        name = canonical(spelling)
        if is_integer(name):
            continue
        if re.fullmatch(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?", name):
            raise Error(
                f'{place}: the label {spelling!r} is not a class. To predict numbers, set data.task = "regression".'
            )
        if name in _NOT_LABELS or mostly_integers:
            raise Error(
                f"{place}: the label {spelling!r} looks missing or out of place. "
                "Correct or remove the line, or list every class in data.classes."
            )


class _LineLabels:
    """Collects the label and the place of each line that is read, and the lines at which a new recording starts."""

    def __init__(self) -> None:
        self.indices = array.array("i")
        self.breaks = array.array("q")
        self._line_numbers = array.array("q")
        self._files: dict[Path, int] = {}  # The first row of each file.
        self._spellings: dict[str, int] = {}
        self._places: list[str] = []
        self._recording: list[str] | None = None  # The last line's label and group.

    def end_recording(self) -> None:
        self._recording = None

    def add(self, label: str, group: list[str], path: Path, line: int) -> None:
        """A recording also ends where the label or the group changes in more than its spelling."""
        last, current = self._recording, [label, *group]
        if last is None or (current != last and [*map(canonical, current)] != [*map(canonical, last)]):
            self.breaks.append(len(self.indices))
        self._recording = current
        if label not in self._spellings:
            self._spellings[label] = len(self._spellings)
            self._places.append(f"{path}: line {line}")
        self._files.setdefault(path, len(self.indices))
        self._line_numbers.append(line)
        self.indices.append(self._spellings[label])

    def place(self, row: int) -> str:
        path = next(path for path, first in reversed(self._files.items()) if first <= row)
        return f"line {self._line_numbers[row]} of {path}"

    def as_labels(self) -> TextLabels:
        return TextLabels(np.array(self.indices), list(self._spellings), self._places)


def read(
    source: Path,
    paths: Sequence[Path],
    classes: Sequence[str] | None,
    keys: DataSection,
    columns: Sequence[str],
    notes: list[str],
) -> RawData:
    """Read the CSV files `paths`, which make up `source`, as one table.

    `classes` has the class of each file, if their folders name the classes. `columns` are the input columns of the
    training data, if that has been read.
    """
    classifies, regresses = keys.task == "classification", keys.task == "regression"
    if classifies and len(keys.label or ()) > 1:
        raise Error("data.label names several columns, which is for regression. Name one.")
    columns, lines = columns or keys.columns or (), _LineLabels()
    with tempfile.TemporaryFile() as numbers:  # The table may be too large for memory.
        for position, path in enumerate(paths):
            file = CsvFile(path, keys, keys.label or [*_LABEL_COLUMNS, *columns], notes)
            label_columns = _label_columns(file, keys, required=keys.task != "autoencoder" and not classes)
            group_columns = [file.column(keys.group, "data.group")] if keys.group else []
            columns = columns or _default_inputs(file, label_columns + group_columns, notes)
            input_columns = [file.column(name, "data.columns") for name in columns]
            if not input_columns or set(input_columns) & set(label_columns):
                raise Error(f"{path}: the inputs must be some columns other than the label. Set data.columns.")
            numeric_columns = input_columns + label_columns if regresses else input_columns

            lines_before, file_label = len(lines.indices), classes[position] if classes else ""
            lines.end_recording()
            for line, cells in file:
                if cells is None:  # The header came again, so another log was appended here.
                    lines.end_recording()
                    continue
                values = [file.number(line, cells, column, column in label_columns) for column in numeric_columns]
                numbers.write(array.array("f", values))
                label = cells[label_columns[0]] if classifies and label_columns else file_label
                lines.add(label, [cells[column] for column in group_columns], path, line)
            if len(lines.indices) == lines_before:
                raise Error(f"{path} has no rows under its header. Fill it in or remove it.")
        numbers.flush()
        table = np.memmap(numbers, np.float32, "r", shape=(len(lines.indices), len(numeric_columns)))

    y: np.ndarray | TextLabels | None = None
    if regresses:
        y = table[:, len(columns) :]
    elif classifies:
        y = lines.as_labels()
        if not classes and not keys.classes:
            _refuse_doubtful_labels(y)
    data = RawData(str(source), table[:, : len(columns)], y, "standard", columns=tuple(columns), place=lines.place)
    return windowed(data, np.array(lines.breaks), keys, notes)
