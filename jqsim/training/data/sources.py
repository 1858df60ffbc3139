"""Find out what kind of data each path in the config holds, and call its reader."""

import os
from pathlib import Path

from jqsim.errors import Error
from jqsim.training.config.schema import DataSection
from jqsim.training.data import arrays, builtin, folders, images, logs
from jqsim.training.data.rows import RawData

_CSV_KEYS = ("label", "columns", "group", "window", "stride", "delimiter", "decimal")
_IMAGE_KEYS = ("image_size", "colour")
# The array reader explains a Git LFS pointer, which stands in place of a file that was not downloaded.
_ARRAY_SIGNATURES = (b"PK\x03", b"\x93NUMPY", b"version https://git-lfs")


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
    elif Path(train.source).is_dir():
        applicable = _IMAGE_KEYS
    for key in (*_CSV_KEYS, *_IMAGE_KEYS):
        if key not in applicable and getattr(keys, key) is not None:
            raise Error(f"data.{key} does not apply to {train.source}. Leave it out.")


def _holds_arrays(path: Path) -> bool:
    start, suffix = arrays.first_bytes(path), path.suffix.lower()
    if start.startswith(b"PK") and suffix in (".xlsx", ".ods", ".zip"):
        raise Error(f"{path} is a workbook or an archive. Save the sheet as CSV, or unpack the archive.")
    return suffix in (".npy", ".npz") or start.startswith(_ARRAY_SIGNATURES) or arrays.is_idx(start)


def _read(path: Path, split: str, keys: DataSection, train: RawData | None, notes: list[str]) -> RawData:
    """`train` is the training data, once it has been read. The other splits get the same columns and channels."""
    labels_file = getattr(keys, f"{split}_labels")
    if not os.path.isdir(path) and _holds_arrays(path):
        return arrays.read(path, labels_file and Path(labels_file), keys.task != "autoencoder", split)
    if labels_file:
        raise Error(f"{path} holds its own labels. Leave data.{split}_labels out.")
    columns = train.columns if train else ()
    if not os.path.isdir(path):
        return logs.read(path, [path], None, keys, columns, notes)

    files = folders.walk(path)
    csv_files = folders.with_suffix(files, logs.SUFFIXES)
    if len(folders.with_suffix(files, images.SUFFIXES)) > len(csv_files):
        colour = train.x.shape[-1] == 3 if train else keys.colour
        return images.read(path, files, keys, colour, notes)
    if not csv_files:
        raise Error(f"{path} has no images and no CSV files. Name a folder that has, or one file.")
    classes = None
    in_subfolders = [file for file in csv_files if file.parent != path]
    if in_subfolders and keys.task == "classification":
        csv_files, classes = in_subfolders, folders.class_folders(path, in_subfolders)
    folders.note_skipped(path, files, csv_files, notes)
    return logs.read(path, csv_files, classes, keys, columns, notes)
