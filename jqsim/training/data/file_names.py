"""Take labels and groups from the names of files and of their folders."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jqsim.errors import Error
from jqsim.training import folders
from jqsim.training.config.schema import DataSection
from jqsim.training.data.labels import canonical
from jqsim.training.data.rows import TextLabels

_LABEL_FIRST = r"^([^.]+)\.[^.].*\.[^.]+$"  # Such as wave.0.csv.


def matched(root: Path, files: Sequence[Path], pattern: str, key: str) -> TextLabels:
    """For each file, what the pattern's group finds in its name, or else in its path under `root`."""
    texts = []
    for file in files:
        found = re.search(pattern, file.name) or re.search(pattern, file.relative_to(root).as_posix())
        if not found or not found[1]:
            raise Error(f"{file}: data.{key} finds nothing in this name. Rename the file, or correct the pattern.")
        texts.append(found[1])
    return _as_labels(texts, files)


def _as_labels(texts: Sequence[str], places: Sequence[Path]) -> TextLabels:
    spellings, firsts, indices = np.unique(texts, return_index=True, return_inverse=True)
    return TextLabels(indices, spellings.tolist(), [str(places[first]) for first in firsts.tolist()])


def labelled(root: Path, files: Sequence[Path], keys: DataSection) -> tuple[list[Path], TextLabels | None]:
    """The files to read, and the label of each if their names give one. Files beside class folders are left out."""
    if keys.label_pattern:
        return list(files), matched(root, files, keys.label_pattern, "label_pattern")
    if in_folders := [file for file in files if file.parent != root]:
        names = folders.class_folders(root, in_folders)
        labels = _as_labels(names, [root / name for name in names])
        _refuse_twins(labels, keys.classes or ())
        return in_folders, labels
    if all(re.search(_LABEL_FIRST, file.name) for file in files):
        return list(files), matched(root, files, _LABEL_FIRST, "label_pattern")
    return list(files), None


def _refuse_twins(labels: TextLabels, classes: Sequence[str]) -> None:
    """Labels ignore letter case, so two folders that differ only in that would become one class."""
    first: dict[str, str] = {}
    for name, place in zip(labels.spellings, labels.places, strict=True):
        twin = first.setdefault(canonical(name), name)
        if twin != name and not {twin, name} <= {*classes}:
            raise Error(
                f"{place} has nearly the name of the folder {twin!r}. If they are two classes, list every class in "
                "data.classes, spelt as its folder is. If they are one, merge them."
            )
