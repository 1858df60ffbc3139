"""CSV files as sensors log them: columns of numbers, a label, and windows over successive lines."""

import array
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jqsim.errors import Error
from jqsim.training.config.schema import Data
from jqsim.training.data.delimited import Sheet
from jqsim.training.data.labels import is_whole, plain
from jqsim.training.data.rows import Stored, Words

SUFFIXES = (".csv", ".tsv")
_LABELS = ("label", "labels", "class", "target", "activity")
_NOT_INPUTS = re.compile(
    r"|id|index|row|unnamed: \d+|date|date.?time|millis|(time.?stamp|time)( ?[_(\[]?([mnuμ]?s|sec|seconds)[)\]]?)?"
)
_NOT_LABELS = {"", "nan", "n/a", "#n/a", "na", "null", "?", "-", "#value!", "#ref!", "total", "sum", "average"}


def windowed(stored: Stored, breaks: np.ndarray, keys: Data, notes: list[str]) -> Stored:
    """Lines as windows, which start afresh at each line in `breaks`. A window has its last line's label or target."""
    if not keys.window:
        return stored
    size, edges = keys.window, np.union1d(breaks, [0, len(stored.x)]).astype(np.int64)
    lengths = np.diff(edges)
    if lengths.max() < size:
        raise Error(
            f"{stored.source}: no recording of one label has {size} successive lines; the longest has "
            f"{lengths.max()}. Lower data.window."
        )
    if short := int((lengths < size).sum()):
        notes.append(f"{stored.source}: left out {short:,} stretch(es) of fewer than {size} lines.")
    starts = [np.arange(a, a + n - size + 1, keys.stride or size) for a, n in zip(edges, lengths, strict=False)]
    x, y = np.lib.stride_tricks.sliding_window_view(stored.x, size, 0).swapaxes(1, 2), stored.y
    y = y._replace(indices=y.indices[size - 1 :]) if isinstance(y, Words) else y if y is None else y[size - 1 :]
    return stored._replace(x=x, y=y, starts=np.concatenate(starts))


def _label_columns(sheet: Sheet, keys: Data, needed: bool) -> list[int]:
    if keys.label:
        return [sheet.column(name, "data.label") for name in keys.label]
    found = [index for index, name in enumerate(sheet.names) if plain(name) in _LABELS]
    if needed and len(found) != 1:
        raise Error(f"{sheet.path}: set data.label to the column to predict. It has: {', '.join(sheet.names[:30])}.")
    return found


def _check_labels(words: Words, keys: Data) -> None:
    """Without data.classes, what may be a slip does not become a class."""
    numbers = sum(is_whole(plain(spelling)) for spelling in words.spellings)
    for spelling, place in zip(words.spellings, words.places, strict=True):
        if keys.classes or is_whole(name := plain(spelling)):
            continue
        if re.fullmatch(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?", name):
            raise Error(
                f'{place}: the label {spelling!r} is not a class. To predict numbers, set data.task = "regression".'
            )
        if name in _NOT_LABELS or 2 * numbers > len(words.spellings):
            raise Error(
                f"{place}: the label {spelling!r} looks missing or out of place. "
                "Correct or remove the line, or list every class in data.classes."
            )


def read(
    source: Path,
    files: Sequence[Path],
    named: Sequence[str] | None,
    keys: Data,
    columns: Sequence[str],
    notes: list[str],
) -> Stored:
    """`named` gives each file's class where its folder does. `columns` are the training data's, once known."""
    classifies, predicts = keys.task == "classification", keys.task == "regression"
    if classifies and len(keys.label or ()) > 1:
        raise Error("data.label names several columns, which is for regression. Name one.")
    columns, targets, count = columns or keys.columns or (), 0, 0
    spellings: dict[str, int] = {}
    indices, breaks, places = array.array("i"), array.array("q"), list[str]()
    with tempfile.TemporaryFile() as numbers:
        for position, path in enumerate(files):
            sheet = Sheet(path, keys, keys.label or [*_LABELS, *columns], notes)
            labels = _label_columns(sheet, keys, keys.task != "autoencoder" and not named)
            group = [sheet.column(keys.group, "data.group")] if keys.group else []
            if not columns:
                others = [name for index, name in enumerate(sheet.names) if index not in labels + group]
                columns = [name for name in others if not _NOT_INPUTS.fullmatch(plain(name))]
                if left := [name for name in others if name not in columns]:
                    notes.append(
                        f"{path}: left out the column(s) {', '.join(map(repr, left))}; data.columns can name them."
                    )
            inputs, last = [sheet.column(name, "data.columns") for name in columns], None
            if not inputs or set(inputs) & set(labels):
                raise Error(f"{path}: the inputs must be some columns other than the label. Set data.columns.")
            targets, first = len(labels) * predicts, count
            for line, cells in sheet:
                if cells is None:
                    last = None
                    continue
                numbers.write(array.array("f", [sheet.number(line, cells, i) for i in inputs + labels * predicts]))
                label = (cells[labels[0]] if labels else named[position] if named else "") if classifies else ""
                if label not in spellings:
                    spellings[label] = len(spellings)
                    places.append(f"{path}: line {line}")
                indices.append(spellings[label])
                now = [label, *(cells[i] for i in group)]
                if now != last and (last is None or [*map(plain, now)] != [*map(plain, last)]):
                    breaks.append(count)
                last, count = now, count + 1
            if count == first:
                raise Error(f"{path} has no rows under its header. Fill it in or remove it.")
        numbers.flush()
        table = np.memmap(numbers, np.float32, "r", shape=(count, len(columns) + targets))
    y: np.ndarray | Words | None = table[:, len(columns) :] if predicts else None
    if classifies:
        y = Words(np.array(indices), list(spellings), places)
        if not named:
            _check_labels(y, keys)
    stored = Stored(str(source), table[:, : len(columns)], y, "standard", columns=tuple(columns))
    return windowed(stored, np.array(breaks), keys, notes)
