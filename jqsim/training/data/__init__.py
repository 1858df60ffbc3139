"""The data of a run: read, checked, split and normalised. However large, it is read a batch at a time."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jqsim.errors import Error
from jqsim.formats.arrays import blocks
from jqsim.training.config.schema import Config, Data
from jqsim.training.data import arrays, augment, builtin, folders, images, labels, logs, splitting
from jqsim.training.data.rows import Dataset, Rows, Split, Stored

_KEYS_FOR = {
    "CSV": ("label", "columns", "group", "window", "stride", "delimiter", "decimal"),
    "images": ("image_size", "colour"),
}


def load_data(config: Config) -> Dataset:
    keys, notes = config.data, list[str]()
    parts = _read_all(keys, notes)
    first, names, from_one = parts["train"], list[str](), False
    for part in parts.values():
        _check_inputs(part, first)
    targets: list[Any] = [part.x for part in parts.values()]
    if keys.task == "classification":
        given = keys.classes or (builtin.CLOTHES if keys.name == "fashion-mnist" else None)
        targets, names, from_one = labels.to_indices(list(parts.values()), given)
        if len(names) < 2 and not isinstance(first.y, np.ndarray):
            raise Error(f"{first.source} has only one class. Add another, or change data.task.")
    elif keys.task == "regression":
        targets = [_numbers(part, first) for part in parts.values()]
    sources = {
        name: (part.x, y, np.arange(len(part.x)) if part.starts is None else part.starts)
        for (name, part), y in zip(parts.items(), targets, strict=True)
    }
    left = 1.0
    for name in ("test", "validation"):
        if isinstance(share := getattr(keys, name), float):
            x, y, index = sources["train"]
            kept, out = splitting.hold_out(index, y if names else None, share / left, keys.window or 0, name)
            sources["train"], sources[name], left = (x, y, kept), (x, y, out), left - share

    # A model that was trained elsewhere expects the data in its own units, not in this data's statistics.
    trained = first.usual == "standard" and (config.model.file or config.model.weights)
    method = keys.normalize if keys.normalize != "auto" else "none" if trained else first.usual
    x, y, index = sources["train"]
    units = _statistics(_rows(x, index)) if method == "standard" else (0.0, 255.0 if method == "bytes" else 1.0)
    target_units = _statistics(_rows(y, index)) if (method, keys.task) == ("standard", "regression") else (0.0, 1.0)

    def split(x: np.ndarray, y: np.ndarray, index: np.ndarray) -> Split:
        rows = _rows(x, index, *units)
        return Split(rows, y[index] if names else rows if y is x else _rows(y, index, *target_units))

    augment.check(config.augment, x.shape[1:])
    splits = {name: split(*source) for name, source in sources.items()}
    data = Dataset(keys.task, splits["train"], splits["test"], splits.get("validation"), tuple(names), first.columns)
    reading = keys.model_dump(include={"window", "stride", "image_size"}, exclude_none=True)
    return dataclasses.replace(data, from_one=from_one, notes=tuple(notes), reading=reading)


def _rows(stored: np.ndarray, index: np.ndarray, *units: Any) -> Rows:
    return Rows(stored, index, stored.shape[1:], *units)


def _read_all(keys: Data, notes: list[str]) -> dict[str, Stored]:
    parts = dict(zip(("train", "test"), builtin.read(keys, notes), strict=True)) if keys.name else {}
    for name in ("train", "test", "validation"):
        if isinstance(path := getattr(keys, name), str):
            parts[name] = _read(Path(path), name, keys, parts.get("train"), notes)
    first = parts["train"]
    kind = "CSV" if first.columns else "images" if Path(first.source).is_dir() else ""
    for key in (key for other, own in _KEYS_FOR.items() if other != kind for key in own):
        if getattr(keys, key) is not None:
            raise Error(f"data.{key} does not apply to {first.source}. Leave it out.")
    return parts


def _read(path: Path, name: str, keys: Data, train: Stored | None, notes: list[str]) -> Stored:
    """By the contents, where the name is not that of an array."""
    separate, columns = getattr(keys, f"{name}_labels"), train.columns if train else ()
    if not path.is_dir():
        start = arrays.first_bytes(path)
        if start.startswith(b"PK") and path.suffix.lower() in (".xlsx", ".ods", ".zip"):
            raise Error(f"{path} is a workbook or an archive. Save the sheet as CSV, or unpack the archive.")
        binary = start.startswith((b"PK\x03", b"\x93NUMPY", b"version https://git-lfs")) or arrays.is_idx(start)
        if binary or path.suffix.lower() in (".npy", ".npz"):
            return arrays.read(path, separate and Path(separate), keys.task != "autoencoder", name)
    if separate:
        raise Error(f"{path} holds its own labels. Leave data.{name}_labels out.")
    if not path.is_dir():
        return logs.read(path, [path], None, keys, columns, notes)
    files = folders.walk(path)
    sheets = folders.with_suffix(files, logs.SUFFIXES)
    if len(folders.with_suffix(files, images.SUFFIXES)) > len(sheets):
        return images.read(path, files, keys, train.x.shape[-1] == 3 if train else keys.colour, notes)
    if not sheets:
        raise Error(f"{path} has no images and no CSV files. Name a folder that has, or one file.")
    nested = [file for file in sheets if file.parent != path] if keys.task == "classification" else []
    folders.note_skipped(path, files, nested or sheets, notes)
    return logs.read(
        path, nested or sheets, folders.class_folders(path, nested) if nested else None, keys, columns, notes
    )


def _refuse_nan(values: np.ndarray, source: str, name: str) -> None:
    for part in blocks(values.shape) if values.dtype.kind == "f" else ():
        with np.errstate(over="ignore"):
            block = values[part].astype(np.float32)
        if (bad := ~np.isfinite(block).reshape(len(block), -1).all(1)).any():
            row = part.start + bad.argmax()
            raise Error(f"{source}: row {row} of {name} has NaN or infinity. Replace it or drop the row.")


def _check_inputs(part: Stored, train: Stored) -> None:
    if part.x.shape[1:] != train.x.shape[1:]:
        raise Error(
            f"{train.source} has rows of shape {train.x.shape[1:]}, and {part.source} of shape {part.x.shape[1:]}. "
            "Make them the same."
        )
    if not part.columns:  # Those were checked line by line.
        _refuse_nan(part.x, part.source, "x")


def _numbers(part: Stored, train: Stored) -> np.ndarray:
    y, first = np.asarray(part.y), np.asarray(train.y)
    if y.dtype.kind not in "biuf" or y.shape[:1] != part.x.shape[:1] or not y.size or y[0].size != first[0].size:
        raise Error(
            f"{part.source}: y is {y.dtype} of shape {y.shape}. "
            f"It must hold numbers, as many as in the training data, for each of {len(part.x)} rows."
        )
    _refuse_nan(y := y.reshape(len(y), *first.shape[1:] or (1,)), part.source, "y")
    return y


def _statistics(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation along the last axis. A constant channel gets a deviation of 1."""
    channels, count = rows.shape[-1], np.prod(rows.shape[:-1])
    parts = list(blocks(rows.shape))
    mean = sum(rows[part].reshape(-1, channels).sum(0, np.float64) for part in parts) / count
    spread = np.sqrt(sum(np.square(rows[part].reshape(-1, channels) - mean).sum(0) for part in parts) / count)
    return np.asarray(mean, np.float32), np.where(spread > 1e-7 * np.abs(mean), spread, 1).astype(np.float32)
