"""Hold out a part of the training data, for testing or validation."""

import numpy as np

from jqsim.errors import Error


def hold_out(
    index: np.ndarray, classes: np.ndarray | None, fraction: float, window: int, key: str
) -> tuple[np.ndarray, np.ndarray]:
    """Divide the rows `index` into those kept for training and those held out, which are `fraction` of each class.

    The choice is random, but the same for every seed. With a `window`, it is not random, because neighbouring windows
    are nearly alike: the last windows of each class are held out, and those that overlap them are dropped.
    """
    order = np.arange(len(index))[::-1] if window else np.random.RandomState(0).permutation(len(index))
    class_of = np.zeros(len(index), int) if classes is None else classes[index]
    order = order[np.argsort(class_of[order], kind="stable")]
    is_held = np.zeros(len(index), bool)
    for members in np.split(order, np.flatnonzero(np.diff(class_of[order])) + 1):
        count = min(max(round(fraction * len(members)), 1), len(members) - 1)
        is_held[members[:count]] = True

    kept, held_out = index[~is_held], index[is_held]
    if window and len(held_out):
        overlapping = np.searchsorted(held_out, kept + window) - np.searchsorted(held_out, kept - window, "right")
        kept = kept[overlapping == 0]
    loses_a_class = classes is not None and len(np.unique(classes[kept])) < len(np.unique(class_of))
    if not len(held_out) or not len(kept) or loses_a_class:
        raise Error(
            f"There are too few rows to hold out data.{key} and train on every class. Add data, or give a file."
        )
    return kept, held_out


def hold_out_whole(
    index: np.ndarray, classes: np.ndarray | None, units: np.ndarray, fraction: float, key: str, unit_name: str
) -> tuple[np.ndarray, np.ndarray]:
    """As `hold_out`, but the rows of one unit, such as a file or a speaker, stay together.

    The units are taken in a fixed random order. One is held out if that brings its classes nearer to `fraction` of
    their rows, or is the first of them, and leaves each of them some rows to train on.
    """
    class_of = np.zeros(len(index), int) if classes is None else classes[index]
    _, unit_of = np.unique(units[index], return_inverse=True)
    members = np.split(class_of[np.argsort(unit_of, kind="stable")], np.cumsum(np.bincount(unit_of))[:-1])
    totals = np.bincount(class_of)
    held, is_held = np.zeros_like(totals), np.zeros(len(members), bool)
    for unit in np.random.RandomState(0).permutation(len(members)):
        own, counts = np.unique(members[unit], return_counts=True)
        is_wanted = not held[own].any() or held[own].sum() + counts.sum() / 2 <= fraction * totals[own].sum()
        if is_wanted and (held[own] + counts < totals[own]).all():
            held[own] += counts
            is_held[unit] = True
    if not is_held.any():
        raise Error(
            f"No whole {unit_name} can be held out for data.{key} and leave every class to train on. Add data, or "
            "change data.split_by."
        )
    return index[~is_held[unit_of]], index[is_held[unit_of]]
