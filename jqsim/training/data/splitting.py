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
