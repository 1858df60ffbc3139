"""Read, check, split and normalise the data of a run. Large data stays on disk, and is read a batch at a time."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jqsim.errors import Error
from jqsim.formats.arrays import blocks
from jqsim.training.config.schema import Config, DataSection
from jqsim.training.data import audio, augment, builtin, file_names, labels, sources, splitting
from jqsim.training.data.rows import Dataset, DataSplit, RawData, Rows
from jqsim.training.messages import one_line_errors

OffsetAndScale = tuple[Any, Any]
_FEATURE_UNITS = (100.0, 50.0)  # An audio front end's bytes have about this mean and deviation.


class _Selection(NamedTuple):
    """The indices `rows` into the inputs `x`, and into their class indices or targets `y`."""

    x: np.ndarray
    y: np.ndarray
    rows: np.ndarray
    samples: np.ndarray | None


@one_line_errors()
def load_data(config: Config) -> Dataset:
    keys, notes = config.data, list[str]()
    parts = sources.read_all(keys, notes)
    train = parts["train"]
    for part in parts.values():
        _check_inputs(part, train)
    targets, classes, labels_shifted = _targets(keys, list(parts.values()))
    selections = {
        name: _Selection(part.x, y, part.used, part.samples)
        for (name, part), y in zip(parts.items(), targets, strict=True)
    }
    _hold_out(selections, keys, train, notes)
    input_units, target_units = _normalization(config, train, selections["train"])
    augment.check(config.augment, train.x.shape[1:], bool(train.front_end))
    background = None
    if train.front_end and config.augment.background:
        background = audio.background(config.augment, train.source, train.front_end, notes)
    preprocessing = keys.model_dump(include={*sources.READING_KEYS}, exclude_none=True)
    if not keys.header:
        preprocessing["header"] = False
    if train.front_end:
        preprocessing["audio"] = train.front_end.numbers

    splits = {}
    for name, (x, y, index, samples) in selections.items():
        inputs = Rows(x, index, x.shape[1:], *input_units, samples)
        if keys.task == "classification":
            splits[name] = DataSplit(inputs, y[index])
        elif keys.task == "regression":
            splits[name] = DataSplit(inputs, _rows(y, index, *target_units))
        else:
            splits[name] = DataSplit(inputs, inputs)
    return Dataset(
        keys.task,
        splits["train"],
        splits["test"],
        splits.get("validation"),
        classes=tuple(classes),
        columns=train.columns,
        place=train.place or (lambda row: f"row {row} of {train.source}"),
        labels_shifted=labels_shifted,
        notes=tuple(notes),
        preprocessing=preprocessing,
        front_end=train.front_end,
        background=background,
    )


def _rows(stored: np.ndarray, index: np.ndarray, offset: Any = 0.0, scale: Any = 1.0) -> Rows:
    return Rows(stored, index, stored.shape[1:], offset, scale)


def _targets(keys: DataSection, parts: list[RawData]) -> tuple[list[np.ndarray], list[str], bool]:
    """What the model should predict for each part; the class names; and whether 1 was subtracted from the labels."""
    train = parts[0]
    if keys.task == "autoencoder":
        return [part.x for part in parts], [], False
    if keys.task == "regression":
        return [_regression_targets(part, train) for part in parts], [], False
    given = keys.classes or (builtin.FASHION_CLASSES if keys.name == "fashion-mnist" else None)
    indices, classes, labels_shifted = labels.to_indices(parts, given)
    if len(classes) < 2 and not isinstance(train.y, np.ndarray):
        raise Error(f"{train.source} has only one class. Add another, or change data.task.")
    return indices, classes, labels_shifted


def _hold_out(selections: dict[str, _Selection], keys: DataSection, raw: RawData, notes: list[str]) -> None:
    """Move rows from "train" to each split that the config gives as a fraction of the whole training data."""
    remaining = 1.0
    for name in ("test", "validation"):
        fraction = getattr(keys, name)
        if isinstance(fraction, float):
            train = selections["train"]
            classes = train.y if keys.task == "classification" else None
            share = fraction / remaining
            if keys.split_by:
                units, names = _units(raw, keys)
                kept, held_out = splitting.hold_out_whole(train.rows, classes, units, share, name, keys.split_by)
                chosen = [names[unit] for unit in np.unique(units[held_out])]
                listed = ", ".join(chosen[:8]) + (", ..." if chosen[8:] else "")
                notes.append(f"Held out {len(chosen):,} whole {keys.split_by}(s) for data.{name}: {listed}.")
            else:
                kept, held_out = splitting.hold_out(train.rows, classes, share, keys.window or 0, name)
            selections["train"], selections[name] = train._replace(rows=kept), train._replace(rows=held_out)
            remaining -= fraction


def _units(raw: RawData, keys: DataSection) -> tuple[np.ndarray, list[str]]:
    """For each entry of the data, the index of its file or its group; and the names of those."""
    if not raw.origins:
        raise Error(f"data.split_by does not apply to {raw.source}. Leave it out.")
    files = raw.origins.files
    if keys.split_by == "file":
        return raw.origins.file, [file.name for file in files]
    groups = raw.groups
    if keys.group_pattern:
        groups = file_names.matched(Path(raw.source), files, keys.group_pattern, "group_pattern")
        groups = groups._replace(indices=groups.indices[raw.origins.file])
    assert groups
    names, same = np.unique([*map(labels.canonical, groups.spellings)], return_inverse=True)
    return same[groups.indices], names.tolist()


def _normalization(config: Config, raw: RawData, train: _Selection) -> tuple[OffsetAndScale, OffsetAndScale]:
    """The offset and the scale of the inputs, and those of regression's targets."""
    method: str = config.data.normalize
    if method == "auto":
        method = raw.default_normalization
        if method == "standard" and (config.model.file or config.model.weights):
            method = "none"  # A model that was trained elsewhere does not expect this data's statistics.
    unchanged = (0.0, 1.0)
    if method == "none":
        return unchanged, unchanged
    if method == "features":
        return _FEATURE_UNITS, unchanged
    if method == "bytes":
        return (0.0, 255.0), unchanged
    inputs = _mean_and_deviation(_rows(train.x, train.rows))
    if config.data.task == "regression":
        return inputs, _mean_and_deviation(_rows(train.y, train.rows))
    return inputs, unchanged


def _mean_and_deviation(rows: Rows) -> OffsetAndScale:
    """For each channel of the last axis. A constant channel gets a standard deviation of 1."""
    channels, count = rows.shape[-1], np.prod(rows.shape[:-1])
    slices = list(blocks(rows.shape))
    mean = sum(rows[block].reshape(-1, channels).sum(0, np.float64) for block in slices) / count
    deviation = np.sqrt(sum(np.square(rows[block].reshape(-1, channels) - mean).sum(0) for block in slices) / count)
    return np.asarray(mean, np.float32), np.where(deviation > 1e-7 * np.abs(mean), deviation, 1).astype(np.float32)


def _check_finite(values: np.ndarray, source: str, name: str) -> None:
    """The values must be finite as float32."""
    if values.dtype.kind != "f":
        return
    for block in blocks(values.shape):
        with np.errstate(over="ignore"):
            rows = values[block].astype(np.float32)
        is_bad = ~np.isfinite(rows).reshape(len(rows), -1).all(1)
        if is_bad.any():
            row = block.start + is_bad.argmax()
            raise Error(f"{source}: row {row} of {name} has NaN or infinity. Replace it or drop the row.")


def _check_inputs(part: RawData, train: RawData) -> None:
    if part.x.shape[1:] != train.x.shape[1:]:
        raise Error(
            f"{train.source} has rows of shape {train.x.shape[1:]}, and {part.source} of shape {part.x.shape[1:]}. "
            "Make them the same."
        )
    if not part.columns:  # The CSV reader has already checked each number.
        _check_finite(part.x, part.source, "x")


def _regression_targets(part: RawData, train: RawData) -> np.ndarray:
    """The part's `y`, checked, and with rows of the same shape as the training data's."""
    y, train_y = np.asarray(part.y), np.asarray(train.y)
    if y.dtype.kind not in "biuf" or y.shape[:1] != part.x.shape[:1] or not y.size or y[0].size != train_y[0].size:
        raise Error(
            f"{part.source}: y is {y.dtype} of shape {y.shape}. "
            f"It must hold numbers, as many as in the training data, for each of {len(part.x)} rows."
        )
    y = y.reshape(len(y), *train_y.shape[1:] or (1,))
    _check_finite(y, part.source, "y")
    return y
