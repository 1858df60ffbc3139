"""Read recordings, images or CSV logs for a trained model, in the way that its run read them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jqsim import formats
from jqsim.analysis.preprocessing import FRONT_END, Preprocessing, beside
from jqsim.errors import Error
from jqsim.training import folders
from jqsim.training.config.schema import DataSection
from jqsim.training.data import arrays, audio, images, logs, sound, sources
from jqsim.training.data.front_end import FrontEnd
from jqsim.training.data.labels import positions_in
from jqsim.training.data.rows import RawData, TextLabels
from jqsim.training.messages import one_line_errors


def is_raw(path: Path) -> bool:
    """Whether a path is a folder, a recording, an image or a log, and not a file of arrays."""
    is_text = path.suffix.lower() in (".txt", ".log", ".dat")
    if os.path.isfile(path) and (is_text or folders.kind_of(path)):
        return not arrays.first_bytes(path).startswith(sources.ARRAY_SIGNATURES)
    return os.path.isdir(path)


def front_end_of(model_path: Path, recipe: Preprocessing) -> FrontEnd | None:
    """The front end that a run on recordings left beside its model."""
    if "audio" not in recipe.stored:
        return None
    model, numbers = formats.load(model_path.with_name(FRONT_END)), recipe.stored["audio"]
    try:
        found = FrontEnd(model, **numbers)
        frame, sizes = model.inputs[0].shape[-1], (found.sample_rate, found.clip_samples, found.frame_stride)
        if not all(isinstance(size, int) and 0 < size < 2**24 for size in sizes) or found.clip_samples < frame:
            raise TypeError
    except TypeError:
        raise Error(
            f"{beside(model_path)} is damaged, or is not that of {FRONT_END}. Copy both from the run."
        ) from None
    return found


def _keys(model_path: Path, recipe: Preprocessing) -> DataSection:
    """The run's keys. A regression's targets are not read, since nothing is scored against them."""
    keys: dict[str, Any] = {
        key: recipe.stored[key] for key in (*sources.READING_KEYS, "header") if key in recipe.stored
    }
    keys |= {"classes": recipe.classes} if recipe.classes else {"task": "autoencoder"}
    try:
        return DataSection(train=".", test=".", **keys)
    except ValueError:
        raise Error(f"{beside(model_path)} is damaged. Copy it from the run again.") from None


@one_line_errors()
def read(model_path: Path, recipe: Preprocessing, paths: Sequence[Path], notes: list[str]) -> RawData:
    """Read one folder, or some files. The labels of a file that has none are empty."""
    keys, front_end, shape = (
        _keys(model_path, recipe),
        front_end_of(model_path, recipe),
        recipe.stored["input"]["shape"],
    )
    if len(paths) > 1 and any(path.is_dir() for path in paths):
        raise Error("Give one folder, or some files, but not both and not several folders.")
    source, files, labels = paths[0], list(paths), None
    if source.is_dir():
        kind, files, labels = _listed(source, keys, notes)
        kinds = {kind}
    else:
        kinds = {folders.kind_of(path) or "csv" for path in paths}
    expected = _kind_of_model(recipe)
    if others := sorted(kinds - {expected}):
        given, wanted = sources.THINGS[others[0]], sources.THINGS[expected]
        raise Error(f"{model_path} was trained on {wanted}, and was given {given}. Give it {wanted}.")
    if front_end:
        return audio.read(source, files, labels, front_end, sound.clip_starts if labels else sound.event_starts)
    if expected == "csv":
        return logs.read(source, files, labels, keys, recipe.columns, notes, needs_labels=False)
    return images.read(source, files, labels, keys.model_copy(update={"image_size": shape[1:3]}), shape[3] == 3)


def _kind_of_model(recipe: Preprocessing) -> str:
    if "audio" in recipe.stored:
        return "audio"
    if recipe.columns:
        return "csv"
    shape = recipe.stored["input"]["shape"]
    return "image" if len(shape) == 4 and shape[3] in (1, 3) else "array"


def _listed(root: Path, keys: DataSection, notes: list[str]) -> tuple[str, list[Path], TextLabels | None]:
    """A flat folder has labels only if its files' names give the model's own classes."""
    all_files = folders.walk(root)
    if keys.task == "classification" and all(file.parent == root for file in all_files):
        try:
            kind, files, labels = sources.listed(root, all_files, keys, notes)
            if labels:
                positions_in(keys.classes or (), labels, "", "")
            return kind, files, labels
        except Error:
            keys = keys.model_copy(update={"task": "autoencoder"})
    return sources.listed(root, all_files, keys, notes)
