"""Hold out a part of the training data."""

import numpy as np

from jqsim.errors import Error


def hold_out(index: np.ndarray, classes: np.ndarray | None, share: float, window: int, key: str) -> list[np.ndarray]:
    """What is left of `index`, and that share of each of its `classes`. The choice is the same for every seed.

    Neighbouring windows are nearly alike, so there it is each class's last ones, and none that overlaps them is kept.
    """
    order = np.arange(len(index))[::-1] if window else np.random.RandomState(0).permutation(len(index))
    groups = np.zeros(len(index), int) if classes is None else classes[index]
    order, held = order[np.argsort(groups[order], kind="stable")], np.zeros(len(index), bool)
    for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
    kept, out = index[~held], index[held]
    if window and len(out):
        kept = kept[np.searchsorted(out, kept - window, "right") == np.searchsorted(out, kept + window)]
    if (
        not len(out)
        or not len(kept)
        or (classes is not None and len(np.unique(classes[kept])) < len(np.unique(groups)))
    ):
        raise Error(
            f"There are too few rows to hold out data.{key} and train on every class. Add data, or give a file."
        )
    return [kept, out]
