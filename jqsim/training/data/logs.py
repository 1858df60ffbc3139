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
from jqsim.training.data.rows import Origins, RawData, TextLabels

_LABEL_COLUMNS = ("label", "labels", "class", "target", "activity")
# The names of columns that hold row numbers or time stamps. They are not inputs unless data.columns lists them.
_BOOKKEEPING_COLUMN = re.compile(
    r"|id|index|row|unnamed: \d+|date|date.?time|millis|(time.?stamp|time)( ?[_(\[]?([mnuμ]?s|sec|seconds)[)\]]?)?"
)
# A column with one of these words in its name is left out too, if it only counts up.
_CLOCK_WORD = re.compile(
    r"(^|[^a-z])(t|ts|time\w*|[mnuμ]s|sec|seconds?|millis|micros|elapsed|epoch|uptime|ticks?)($|[^a-z])"
)
_FEWEST_FOR_A_COUNTER = 20  # A column that rises by equal steps over so many lines is a counter, whatever its name.
_SUMMARIES = {"total", "totals", "grand total", "sum", "average", "avg", "mean", "median", "min", "max", "count", "std"}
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
        return [file.column(name, "data.label") for name in keys.label if required or file.has_column(name)]
    found = [index for index, name in enumerate(file.names) if canonical(name) in _LABEL_COLUMNS]
    if required and len(found) != 1:
        raise Error(f"{file.path}: set data.label to the column to predict. It has: {', '.join(file.names[:30])}.")
    return found


def _counts_up(file: CsvFile, column: int, classifies: bool) -> bool:
    """Whether a column's first values are those of a clock or a counter. As an input, it would give the labels away."""
    try:
        steps = np.diff([float(cells[column].replace(",", ".")) for cells in file.sample[:_FEWEST_FOR_A_COUNTER]])
    except ValueError:
        return False
    if _CLOCK_WORD.search(canonical(file.names[column])):
        return bool(len(steps) > 1 and steps.min() >= 0 and 2 * np.count_nonzero(steps) > len(steps))
    return classifies and len(file.sample) >= _FEWEST_FOR_A_COUNTER and bool((steps == 1).all())


def _default_inputs(file: CsvFile, other_columns: Sequence[int], classifies: bool, notes: list[str]) -> list[str]:
    """The names of all columns but those given, the row numbers and the time stamps."""
    names = {name: index for index, name in enumerate(file.names) if index not in other_columns}
    inputs = [name for name in names if not _BOOKKEEPING_COLUMN.fullmatch(canonical(name))]
    inputs = [name for name in inputs if not _counts_up(file, names[name], classifies)] or inputs
    if left_out := [name for name in names if name not in inputs]:
        listed = ", ".join(map(repr, left_out))
        notes.append(f"{file.path}: left out the column(s) {listed}; data.columns can name them.")
    return inputs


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


class _Texts:
    """Collects a text for each line, and stores each distinct one once."""

    def __init__(self) -> None:
        self.indices = array.array("i")
        self.spellings: dict[str, int] = {}
        self._places: list[str] = []

    def add(self, text: str, path: Path, line: int) -> None:
        if text not in self.spellings:
            self.spellings[text] = len(self.spellings)
            self._places.append(f"{path}: line {line}")
        self.indices.append(self.spellings[text])

    def as_labels(self) -> TextLabels:
        return TextLabels(np.array(self.indices), list(self.spellings), self._places)


class _Lines:
    """Collects the label, the group and the place of each line that is read, and those at which a recording starts."""

    def __init__(self) -> None:
        self.labels, self.groups = _Texts(), _Texts()
        self.breaks, self.numbers, self.files = array.array("q"), array.array("q"), array.array("i")
        self._recording: tuple[str, str] | None = None  # The last line's label and group.

    def end_recording(self) -> None:
        self._recording = None

    def add(self, label: str, group: str, file: int, path: Path, line: int) -> None:
        """A recording also ends where the label or the group changes in more than its spelling."""
        last, current = self._recording, (label, group)
        if last is None or (current != last and [*map(canonical, current)] != [*map(canonical, last)]):
            self.breaks.append(len(self.numbers))
        self._recording = current
        self.labels.add(label, path, line)
        self.groups.add(group, path, line)
        self.numbers.append(line)
        self.files.append(file)

    def is_cut_off(self, label: str) -> bool:
        """Whether a label is new, and is only the start of an earlier one."""
        known = self.labels.spellings
        return bool(label) and label not in known and any(other.startswith(label) for other in known)


def read(
    source: Path,
    paths: Sequence[Path],
    classes: TextLabels | None,
    keys: DataSection,
    columns: Sequence[str],
    notes: list[str],
    needs_labels: bool = True,
) -> RawData:
    """Read the CSV files `paths`, which make up `source`, as one table.

    `classes` has the class of each file, if their names or folders give those. `columns` are the input columns of the
    training data, if that has been read. Without `needs_labels`, a file may lack them, and its labels are then empty.
    """
    classifies, regresses = keys.task == "classification", keys.task == "regression"
    if classifies and len(keys.label or ()) > 1:
        raise Error("data.label names several columns, which is for regression. Name one.")
    columns, lines, has_label_column = columns or keys.columns or (), _Lines(), False
    with tempfile.TemporaryFile() as numbers:  # The table may be too large for memory.
        for position, path in enumerate(paths):
            expected = keys.label if keys.label and needs_labels else [*_LABEL_COLUMNS, *columns]
            file = CsvFile(path, keys, expected, notes)
            required = needs_labels and (bool(keys.label) or (keys.task != "autoencoder" and not classes))
            label_columns = _label_columns(file, keys, required)
            has_label_column |= bool(label_columns)
            has_group = keys.group and (needs_labels or file.has_column(keys.group))
            group_columns = [file.column(keys.group, "data.group")] if keys.group and has_group else []
            columns = columns or _default_inputs(file, label_columns + group_columns, classifies, notes)
            input_columns = [file.column(name, "data.columns") for name in columns]
            if not input_columns or set(input_columns) & set(label_columns):
                raise Error(f"{path}: the inputs must be some columns other than the label. Set data.columns.")
            numeric_columns = input_columns + label_columns if regresses else input_columns
            may_have_totals = 0 not in (*label_columns, *group_columns)

            lines_before = len(lines.numbers)
            file_label = classes.spellings[classes.indices[position]] if classes else ""
            lines.end_recording()
            for line, cells, _, is_ended in file:
                if not cells:  # The header came again, so another log was appended here.
                    lines.end_recording()
                    continue
                if may_have_totals and cells[0].casefold().rstrip(":") in _SUMMARIES:
                    raise file.error(line, f"it starts with {cells[0]!r}, so it looks like a summary. Remove it")
                values = [file.number(line, cells, column, column in label_columns) for column in numeric_columns]
                numbers.write(array.array("f", values))
                label = cells[label_columns[0]] if classifies and label_columns else file_label
                if classifies and label_columns and not keys.classes and not is_ended and lines.is_cut_off(label):
                    raise file.error(line, f"the file seems to be cut off inside the label {label!r}. Remove that line")
                lines.add(label, cells[group_columns[0]] if group_columns else "", position, path, line)
            if len(lines.numbers) == lines_before:
                raise Error(f"{path} has no rows under its header. Fill it in or remove it.")
        numbers.flush()
        table = np.memmap(numbers, np.float32, "r", shape=(len(lines.numbers), len(numeric_columns)))

    y: np.ndarray | TextLabels | None = None
    if regresses:
        y = table[:, len(columns) :]
    elif classifies:
        y = lines.labels.as_labels()
        in_class_folders = classes and paths[0].parent != source
        if has_label_column and not in_class_folders and not keys.classes:
            _refuse_doubtful_labels(y)
    origins = Origins(paths, np.array(lines.files), np.array(lines.numbers))

    def place(row: int) -> str:
        return f"line {origins.start[row]} of {paths[origins.file[row]]}"

    data = RawData(str(source), table[:, : len(columns)], y, "standard", columns=tuple(columns), place=place)
    data = data._replace(origins=origins, groups=lines.groups.as_labels() if keys.group else None)
    return windowed(data, np.array(lines.breaks), keys, notes)
