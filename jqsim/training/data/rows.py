"""Data as a reader gives it, and as training takes it."""

import dataclasses
import functools
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from jqsim.formats.arrays import blocks


class Words(NamedTuple):
    """Labels as text: each row's index into `spellings`, and where each spelling first stands."""

    indices: np.ndarray
    spellings: list[str]
    places: list[str]


class Stored(NamedTuple):
    """The contents of one file or folder."""

    source: str
    x: np.ndarray
    y: np.ndarray | Words | None  # One for each entry of `x`.
    usual: str = "none"  # The normalisation that "auto" stands for.
    starts: np.ndarray | None = None  # Where `x` has a window at every line: those that are rows.
    columns: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Rows:
    """Chosen rows of an array that may be on disk. Indexing reads them as float32 `(stored - offset) / scale`."""

    stored: np.ndarray
    index: np.ndarray
    row: tuple[int, ...]
    offset: Any = 0.0
    scale: Any = 1.0

    def __len__(self) -> int:
        return len(self.index)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            x = np.asarray(self.stored[self.index[rows]], np.float32)
        return ((x - np.float32(self.offset)) / np.float32(self.scale)).reshape(len(x), *self.row)


class Split(NamedTuple):
    x: Rows
    y: Rows | np.ndarray  # Targets, or class indices.


@dataclasses.dataclass(frozen=True)
class Dataset:
    task: str
    train: Split
    test: Split
    validation: Split | None
    classes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    from_one: bool = False  # An array's labels started from 1, and were moved down.
    notes: tuple[str, ...] = ()
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)  # What else a device must do as training did.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.train.x.row

    @property
    def outputs(self) -> int:
        return len(self.classes) or int(np.prod(self.train.y.shape[1:]))

    @property
    def splits(self) -> dict[str, Split]:
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in named.items() if split}

    def with_inputs(self, names: Collection[str] | None = None, **changes: Any) -> "Dataset":
        """The same data, with the inputs of these splits, or of all, read another way."""
        inputs = {
            name: dataclasses.replace(self.splits[name].x, **changes)
            for name in (self.splits if names is None else names)
        }
        splits: dict[str, Any] = {
            name: Split(x, x if self.task == "autoencoder" else self.splits[name].y) for name, x in inputs.items()
        }
        return dataclasses.replace(self, **splits)

    def for_outputs(self, count: int) -> "Dataset":
        """A model with room for an array's labels as they are gets them so: class 0 may just be absent."""
        if not self.from_one or count <= len(self.classes):
            return self
        splits: dict[str, Any] = {name: Split(split.x, split.y[:] + 1) for name, split in self.splits.items()}
        return dataclasses.replace(self, **splits, classes=("0", *self.classes), from_one=False)

    @functools.cached_property
    def digest(self) -> int:
        """A checksum of what training reads."""
        total = 0
        for rows in self.train:  # As stored: statistics may round differently on another machine.
            for part in blocks(rows.shape):
                block = rows.stored[rows.index[part]] if isinstance(rows, Rows) else rows[part]
                total = zlib.crc32(np.ascontiguousarray(block).tobytes(), total)
        return total
