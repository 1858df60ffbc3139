"""The data as a reader returns it, and as training uses it."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jqsim.formats.arrays import blocks
from jqsim.training.data.front_end import FrontEnd


class TextLabels(NamedTuple):
    """Labels as the user wrote them."""

    indices: np.ndarray  # For each row, the index of its label in `spellings`.
    spellings: list[str]
    places: list[str]  # For each spelling, where it first occurs, such as "log.csv: line 7".


class Origins(NamedTuple):
    """Where each entry of the data comes from."""

    files: Sequence[Path]
    file: np.ndarray  # For each entry, the index of its file.
    start: np.ndarray  # For each entry, the line or the sample at which it starts.


class RawData(NamedTuple):
    """The contents of one file or folder."""

    source: str  # Its name, for messages.
    x: np.ndarray
    y: np.ndarray | TextLabels | None  # A label or a target for each entry of `x`.
    default_normalization: str = "none"  # What `normalize = "auto"` means for this kind of data.
    window_starts: np.ndarray | None = None  # If `x` has a window at every line of a log, only these are used.
    columns: tuple[str, ...] = ()  # The names of a CSV file's input columns.
    place: Callable[[int], str] | None = None  # Where an entry of `x` comes from, if not simply from that row.
    origins: Origins | None = None  # Arrays have none.
    groups: TextLabels | None = None  # For each entry of `x`, the value in a CSV file's group column.
    samples: np.ndarray | None = None  # For each entry of `x`, the clip of sound that `front_end` made it from.
    front_end: FrontEnd | None = None

    @property
    def used(self) -> np.ndarray:
        """The indices of the entries of `x` that are rows of data."""
        return np.arange(len(self.x)) if self.window_starts is None else self.window_starts


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows `index` of an array that may be on disk. Indexing reads them as float32 `(stored - offset) / scale`."""

    stored: np.ndarray
    index: np.ndarray
    row_shape: tuple[int, ...]
    offset: Any = 0.0
    scale: Any = 1.0
    samples: np.ndarray | None = None  # For each stored row, the clip of sound that it was made from.

    def __len__(self) -> int:
        return len(self.index)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.normalized(self.stored[self.index[rows]])

    def normalized(self, stored: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            x = np.asarray(stored, np.float32)
        return ((x - np.float32(self.offset)) / np.float32(self.scale)).reshape(len(x), *self.row_shape)


class DataSplit(NamedTuple):
    """The training, the validation or the test data."""

    x: Rows
    y: Rows | np.ndarray  # Targets are `Rows`, and class indices are an array.


@dataclasses.dataclass(frozen=True)
class Dataset:
    task: str
    train: DataSplit
    test: DataSplit
    validation: DataSplit | None
    classes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    place: Callable[[int], str] = "row {}".format  # Where a row of the stored training data comes from, for messages.
    labels_shifted: bool = False  # True if an array's labels started from 1, so that 1 was subtracted from each.
    notes: tuple[str, ...] = ()  # What the user should know about how the data was read.
    # The config keys that shaped the rows, such as `window`. The device has to do the same.
    preprocessing: dict[str, Any] = dataclasses.field(default_factory=dict)
    front_end: FrontEnd | None = None
    background: np.ndarray | None = None  # The samples of noise for augmenting recordings.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row of input."""
        return self.train.x.row_shape

    @property
    def outputs(self) -> int:
        """How many numbers a model must return for each row."""
        return len(self.classes) or math.prod(self.train.y.shape[1:])

    @property
    def splits(self) -> dict[str, DataSplit]:
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in named.items() if split}

    def with_inputs(self, names: Collection[str] | None = None, **changes: Any) -> "Dataset":
        """A copy in which the input `Rows` of the named splits, or of all, have these fields changed."""
        splits: dict[str, Any] = {}
        for name in self.splits if names is None else names:
            x = dataclasses.replace(self.splits[name].x, **changes)
            splits[name] = DataSplit(x, x if self.task == "autoencoder" else self.splits[name].y)
        return dataclasses.replace(self, **splits)

    def for_outputs(self, count: int) -> "Dataset":
        """The data for a model with `count` outputs.

        Labels that start from 1 may only lack examples of class 0. If the model has an output for that class too,
        the labels get their original values back.
        """
        if not self.labels_shifted or count <= len(self.classes):
            return self
        splits: dict[str, Any] = {name: DataSplit(split.x, split.y[:] + 1) for name, split in self.splits.items()}
        return dataclasses.replace(self, **splits, classes=("0", *self.classes), labels_shifted=False)

    @functools.cached_property
    def digest(self) -> int:
        """A checksum of the training data. It is taken before normalisation, which may round differently elsewhere."""
        checksum = 0
        for rows in self.train:
            for block in blocks(rows.shape):
                values = rows.stored[rows.index[block]] if isinstance(rows, Rows) else rows[block]
                checksum = zlib.crc32(np.ascontiguousarray(values).tobytes(), checksum)
        return checksum
