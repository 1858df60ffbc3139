"""Turn labels, as people write them, into class indices."""

import collections
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from jqsim.errors import Error, suggestion
from jqsim.training.data.rows import RawData, TextLabels

MAX_CLASSES = 2**16
_INTEGER = re.compile(r"([-+]?\d{1,15})(?:[.,]0*)?", re.ASCII)
# A terminal's colour codes, markup, and punctuation at either end.
_STRAY_MARKS = re.compile(r"\x1b\[[\d;]*m|</?\w+>|&nbsp;|^[*`'\"]+|[*`'\".,;:]+$")


def canonical(name: str) -> str:
    """The form in which names are compared. It ignores letter case, spacing, and how an integer is written."""
    name = unicodedata.normalize("NFKC", name).casefold().replace("\u200b", "").replace("\ufeff", "")
    name = _single_spaced(name)
    integer = _INTEGER.fullmatch(name)
    return str(int(integer[1])) if integer else name


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def is_integer(name: str) -> bool:
    return bool(_INTEGER.fullmatch(name))


def to_indices(parts: Sequence[RawData], given: Sequence[str] | None) -> tuple[list[np.ndarray], list[str], bool]:
    """Each part's class indices; the names of the classes; and whether 1 was subtracted from the labels.

    The first part is the training data. `given` is the config's list of classes, if it has one.
    """
    if given and len({*map(_single_spaced, given)}) < len(given):
        raise Error("data.classes names a class twice. Remove one.")
    labels = [_checked_labels(part) for part in parts]
    arrays = [y for y in labels if isinstance(y, np.ndarray)]
    if len(arrays) == len(labels):
        return _from_integers(arrays, given)
    texts = [y if isinstance(y, TextLabels) else _as_text(y, part) for y, part in zip(labels, parts, strict=True)]
    indices, names = _from_text(texts, given)
    return indices, names, False


def _checked_labels(part: RawData) -> np.ndarray | TextLabels:
    """One label for each row, as an int32 class index or as text."""
    if isinstance(part.y, TextLabels):
        return part.y
    y = np.asarray(part.y)
    if y.shape[1:] == (1,):
        y = y[:, 0]
    is_one_hot = y.ndim == 2 and y.dtype.kind in "biuf" and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all()
    if is_one_hot:
        y = y.argmax(1)
    if y.dtype.kind not in "biufUS" or y.shape != part.x.shape[:1]:
        raise Error(
            f"{part.source}: y is {y.dtype} of shape {y.shape}. "
            f"It must hold one class index or name for each of {len(part.x)} rows."
        )
    if y.dtype.kind in "US":
        return _as_text(y, part)
    values = y.astype(np.float64)
    is_index = (values == np.floor(values)) & (values >= 0) & (values < MAX_CLASSES)
    if not is_index.all():
        row = is_index.argmin()
        raise Error(
            f"{part.source}: row {row} of y is {y[row]}. Labels must be class indices from 0 to "
            '65535. To predict numbers, set data.task = "regression".'
        )
    return values.astype(np.int32)


def _as_text(y: np.ndarray, part: RawData) -> TextLabels:
    values, first_rows, indices = np.unique(y, return_index=True, return_inverse=True)
    spellings = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in values.tolist()]
    return TextLabels(indices, spellings, [f"{part.source}: row {row}" for row in first_rows])


def _from_integers(
    parts: Sequence[np.ndarray], given: Sequence[str] | None
) -> tuple[list[np.ndarray], list[str], bool]:
    """Integer labels are class indices already. But if they are exactly 1 to n, they become 0 to n - 1."""
    seen = np.unique(np.concatenate(parts))
    highest = int(seen[-1])
    counts_from_one = bool(seen[0] == 1 and highest > 1 and len(seen) == highest and len(given or seen) == highest)
    lowest = 1 if counts_from_one else 0
    if given and len(given) < highest + 1 - lowest:
        raise Error(f"The labels go up to {highest}, and data.classes has {len(given)} names. Name every class.")
    names = list(given or map(str, range(lowest, highest + 1)))
    return [y - lowest for y in parts], names, counts_from_one


def _class_names(counts: collections.Counter[str]) -> list[str]:
    """The integers in their order, and then the words alphabetically, each in its commonest spelling."""
    rarest_first = sorted(counts, key=lambda spelling: (counts[spelling], spelling))
    commonest = {canonical(spelling): spelling for spelling in rarest_first}
    integers = sorted(filter(is_integer, commonest), key=int)
    return integers + [commonest[name] for name in sorted(commonest) if not is_integer(name)]


def _from_text(parts: Sequence[TextLabels], given: Sequence[str] | None) -> tuple[list[np.ndarray], list[str]]:
    train = parts[0]
    counts = collections.Counter[str]()
    for spelling, count in zip(train.spellings, np.bincount(train.indices), strict=False):
        counts[_single_spaced(spelling)] += int(count)
    names = list(given or _class_names(counts))
    if len(names) > MAX_CLASSES:
        raise Error(f"{train.places[-1]}: there are more than 65,536 different labels. Check data.label and data.task.")
    if not given:
        _refuse_lookalikes(train, counts)

    where = "data.classes" if given else "the training data"
    return [positions_in(names, part, where, "list every class in data.classes") for part in parts], names


def positions_in(names: Sequence[str], labels: TextLabels, where: str, way_out: str) -> np.ndarray:
    """Each label's index in `names`, which are those of `where`. Case counts only if it tells two apart."""
    key = canonical if len({*map(canonical, names)}) == len(names) else _single_spaced
    index_of = {key(name): index for index, name in enumerate(names)}
    for spelling, place in zip(labels.spellings, labels.places, strict=True):
        if not canonical(spelling):
            raise Error(f"{place}: the label is empty. Fill it in, or drop the row.")
        if key(spelling) not in index_of:
            hint = suggestion(spelling, index_of)
            raise Error(f"{place}: the label {spelling!r} is not in {where}.{hint} Correct it, or {way_out}.")
    return np.array([index_of[key(spelling)] for spelling in labels.spellings], np.int32)[labels.indices]


def _refuse_lookalikes(labels: TextLabels, counts: collections.Counter[str]) -> None:
    """Two labels that differ only in stray marks may be one class or two. The error points at the rarer one."""
    occurrences = zip(labels.spellings, labels.places, strict=True)
    commonest: dict[str, str] = {}
    for spelling, place in sorted(occurrences, key=lambda occurrence: -counts[_single_spaced(occurrence[0])]):
        lookalike = commonest.setdefault(canonical(_STRAY_MARKS.sub("", spelling.strip())), spelling)
        if canonical(lookalike) != canonical(spelling):
            raise Error(
                f"{place}: the label {spelling!r} looks like {lookalike!r}. Correct it, or list both in data.classes."
            )
