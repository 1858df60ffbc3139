"""From labels as people write them to class indices."""

import collections
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from jqsim.errors import Error, suggestion
from jqsim.training.data.rows import Stored, Words

MOST_CLASSES = 2**16
_WHOLE = re.compile(r"([-+]?\d{1,15})(?:[.,]0*)?", re.ASCII)
_MARKS = re.compile(r"\x1b\[[\d;]*m|</?\w+>|&nbsp;|^[*`'\"]+|[*`'\".,;:]+$")  # Colour codes, markup and punctuation.


def plain(name: str) -> str:
    """What two spellings of one name share: letter case, spacing and the form of a whole number do not count."""
    name = " ".join(unicodedata.normalize("NFKC", name).casefold().replace("\u200b", "").replace("\ufeff", "").split())
    return str(int(whole[1])) if (whole := _WHOLE.fullmatch(name)) else name


def is_whole(name: str) -> bool:
    return bool(_WHOLE.fullmatch(name))


def to_indices(parts: Sequence[Stored], given: Sequence[str] | None) -> tuple[list[np.ndarray], list[str], bool]:
    """Each part's indices; the names of the classes; and whether an array's labels were moved down by one.

    The first part is the training data.
    """
    if given and len({*map(plain, given)}) < len(given):
        raise Error("data.classes names a class twice. Remove one.")
    labels = [_checked(part) for part in parts]
    arrays = [y for y in labels if isinstance(y, np.ndarray)]
    if len(arrays) < len(labels):
        return *_from_words(
            [y if isinstance(y, Words) else _as_words(y, p) for y, p in zip(labels, parts, strict=True)], given
        ), False
    seen = np.unique(np.concatenate(arrays))
    count = int(seen[-1]) + 1
    down = bool(seen[0] == 1 and len(seen) == count - 1 == len(given or seen) and count > 2)
    if given and len(given) < count - down:
        raise Error(f"The labels go up to {count - 1}, and data.classes has {len(given)} names. Name every class.")
    return [y - down for y in arrays], [*(given or map(str, range(down, count)))], down


def _as_words(y: np.ndarray, part: Stored) -> Words:
    spellings, first, indices = np.unique(y, return_index=True, return_inverse=True)
    names = [s.decode(errors="replace") if isinstance(s, bytes) else str(s) for s in spellings.tolist()]
    return Words(indices, names, [f"{part.source}: row {row}" for row in first])


def _checked(part: Stored) -> np.ndarray | Words:
    if isinstance(part.y, Words):
        return part.y
    y = np.asarray(part.y)
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.ndim == 2 and y.dtype.kind in "biuf" and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)  # One-hot.
    if y.dtype.kind not in "biufUS" or y.shape != part.x.shape[:1]:
        raise Error(
            f"{part.source}: y is {y.dtype} of shape {y.shape}. "
            f"It must hold one class index or name for each of {len(part.x)} rows."
        )
    if y.dtype.kind in "US":
        return _as_words(y, part)
    values = y.astype(np.float64)
    if (bad := ~((values == np.floor(values)) & (values >= 0) & (values < MOST_CLASSES))).any():
        raise Error(
            f"{part.source}: row {bad.argmax()} of y is {y[bad.argmax()]}. Labels must be class indices from 0 to "
            '65535. To predict numbers, set data.task = "regression".'
        )
    return values.astype(np.int32)


def _from_words(parts: Sequence[Words], given: Sequence[str] | None) -> tuple[list[np.ndarray], list[str]]:
    """Without `given`, numbers come in their order and words alphabetically, each in its commonest spelling."""
    counts = collections.Counter[str]()
    for spelling, count in zip(parts[0].spellings, np.bincount(parts[0].indices), strict=False):
        counts[" ".join(spelling.split())] += int(count)
    spelt = {plain(name): name for name, _ in sorted(counts.items(), key=lambda pair: pair[::-1])}
    order = sorted(spelt, key=lambda key: (0, int(key), "") if is_whole(key) else (1, 0, key))
    names = list(given or (key if is_whole(key) else spelt[key] for key in order))
    if len(names) > MOST_CLASSES:
        raise Error(
            f"{parts[0].places[-1]}: there are more than 65,536 different labels. Check data.label and data.task."
        )
    if not given:
        _refuse_twins(parts[0], counts)
    known = {plain(name): index for index, name in enumerate(names)}
    for part in parts:
        for spelling, place in zip(part.spellings, part.places, strict=True):
            if not plain(spelling):
                raise Error(f"{place}: the label is empty. Fill it in, or drop the row.")
            if plain(spelling) not in known:
                raise Error(
                    f"{place}: the label {spelling!r} is not in {'data.classes' if given else 'the training data'}."
                    f"{suggestion(spelling, known)} Correct it, or list every class in data.classes."
                )
    return [np.array([known[plain(s)] for s in part.spellings], np.int32)[part.indices] for part in parts], names


def _refuse_twins(words: Words, counts: collections.Counter[str]) -> None:
    """Labels that differ only in stray marks may be one class or two. The rarer one is blamed."""
    usual: dict[str, str] = {}
    labels = zip(words.spellings, words.places, strict=True)
    for spelling, place in sorted(labels, key=lambda pair: -counts[" ".join(pair[0].split())]):
        twin = usual.setdefault(plain(_MARKS.sub("", spelling.strip())), spelling)
        if plain(twin) != plain(spelling):
            raise Error(
                f"{place}: the label {spelling!r} looks like {twin!r}. Correct it, or list both in data.classes."
            )
