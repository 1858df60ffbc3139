"""Find out what kind of data each path in the config holds, and call its reader."""

import os
from pathlib import Path

from jqsim.errors import Error
from jqsim.training import folders
from jqsim.training.config.schema import DataSection
from jqsim.training.data import arrays, audio, builtin, file_names, images, logs
from jqsim.training.data.rows import RawData, TextLabels

THINGS = {"csv": "CSV logs", "audio": "recordings", "image": "images", "array": "arrays"}
# These keys say how files become rows, so `jqsim run` needs them too.
READING_KEYS = ("window", "stride", "image_size", "label", "group", "delimiter", "decimal", "label_pattern")
_CSV_KEYS = ("label", "columns", "group", "window", "stride", "delimiter", "decimal")
_IMAGE_KEYS = ("image_size", "colour")
_AUDIO_KEYS = ("sample_rate", "seconds", "bands")
_FOLDER_KEYS = ("label_pattern", "group_pattern")
# The array reader explains a Git LFS pointer, which stands in place of a file that was not downloaded.
ARRAY_SIGNATURES = (b"PK\x03", b"\x93NUMPY", b"version https://git-lfs")


def read_all(keys: DataSection, notes: list[str]) -> dict[str, RawData]:
    """The data of each split that has a file, a folder or a built-in source of its own. "train" comes first."""
    parts = {}
    if keys.name:
        parts["train"], parts["test"] = builtin.read(keys, notes)
    for split in ("train", "test", "validation"):
        path = getattr(keys, split)
        if isinstance(path, str):
            parts[split] = _read(Path(path), split, keys, parts.get("train"), notes)
    _refuse_unused_keys(keys, parts["train"])
    return parts


def _refuse_unused_keys(keys: DataSection, train: RawData) -> None:
    applicable: tuple[str, ...] = ()
    if train.columns:
        applicable = _CSV_KEYS
    elif train.origins:
        applicable = _AUDIO_KEYS if train.front_end else _IMAGE_KEYS
    if train.origins and Path(train.source).is_dir():
        applicable += _FOLDER_KEYS
    for key in (*_CSV_KEYS, *_IMAGE_KEYS, *_AUDIO_KEYS, *_FOLDER_KEYS):
        if key not in applicable and getattr(keys, key) is not None:
            raise Error(f"data.{key} does not apply to {train.source}. Leave it out.")


def _holds_arrays(path: Path) -> bool:
    start, suffix = arrays.first_bytes(path), path.suffix.lower()
    if start.startswith(b"PK") and suffix in (".xlsx", ".ods", ".zip"):
        raise Error(f"{path} is a workbook or an archive. Save the sheet as CSV, or unpack the archive.")
    return suffix in (".npy", ".npz") or start.startswith(ARRAY_SIGNATURES) or arrays.is_idx(start)


def _read(path: Path, split: str, keys: DataSection, train: RawData | None, notes: list[str]) -> RawData:
    """`train` is the training data, once it has been read. The other splits get the same columns and channels."""
    labels_file = getattr(keys, f"{split}_labels")
    if not os.path.isdir(path) and _holds_arrays(path):
        return arrays.read(path, labels_file and Path(labels_file), keys.task != "autoencoder", split)
    if labels_file:
        raise Error(f"{path} holds its own labels. Leave data.{split}_labels out.")
    columns = train.columns if train else ()
    if not os.path.isdir(path):
        if folders.kind_of(path) in ("audio", "image"):
            raise Error(f"{path} is a single recording or image. Name a folder that has a folder for each class.")
        return logs.read(path, [path], None, keys, columns, notes)

    all_files = folders.walk(path)
    kind, files, labels = listed(path, all_files, keys, notes)
    if kind == "csv":
        return logs.read(path, files, labels, keys, columns, notes)
    things = THINGS[kind]
    if keys.task == "regression":
        raise Error(f"{path} holds {things}, which have no numbers to predict. For regression, use arrays or CSV.")
    if keys.task == "classification" and not labels:
        raise Error(
            f"{path} has no folders of {things}. Put each class's {things} in a folder named after it, or set "
            "data.label_pattern to find the label in a file's name."
        )
    if train and bool(train.front_end) != (kind == "audio"):
        raise Error(f"{path} holds {things}, and {train.source} does not. Give the same kind of data for both.")
    if kind == "image":
        return images.read(path, files, labels, keys, train.x.shape[-1] == 3 if train else keys.colour)
    front_end = train.front_end if train and train.front_end else audio.choose_front_end(files, keys, notes)
    return audio.read(path, files, labels, front_end)


def listed(
    root: Path, all_files: list[Path], keys: DataSection, notes: list[str]
) -> tuple[str, list[Path], TextLabels | None]:
    """The kind of data that a folder holds, the files to read, and their labels if their names give any."""
    kind = folders.commonest_kind(all_files)
    if kind == "audio":
        all_files = folders.without_background(root, all_files)
    files, labels = folders.of_kind(all_files, kind) if kind else [], None
    if not kind or not files:
        raise Error(f"{root} has no recordings, no images and no CSV files. Name a folder that has, or one file.")
    if keys.task == "classification":
        files, labels = file_names.labelled(root, files, keys)
    folders.note_skipped(root, all_files, files, notes)
    return kind, files, labels
