"""List the files in a folder of data, without those that operating systems and editors leave there."""

import collections
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jqsim.errors import Error, cannot_read
from jqsim.training.messages import IF_MISSING

MAX_DEPTH = 8
BACKGROUND = "_background_noise_"  # In Speech Commands, this folder beside the classes holds noise.
_SYSTEM_FILES = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir")
_SPLIT_NAME = re.compile(
    r"(.*[-_ ])?(train|training|test|testing|val|valid|validation|dev|eval)([-_ ].*|set|data|\d+)?", re.I
)
_KINDS = dict.fromkeys((".csv", ".tsv"), "csv")
_KINDS |= dict.fromkeys((".wav", ".wave", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"), "audio")


def walk(folder: Path, depth: int = 0) -> list[Path]:
    """All files under `folder`, sorted by name without regard to letter case."""
    if depth > MAX_DEPTH:
        raise Error(
            f"{folder} is more than {MAX_DEPTH} folders deep, the limit. Move its files up, or remove the link."
        )
    try:
        names = sorted(os.listdir(folder), key=lambda name: (name.casefold(), name))
    except OSError as error:
        raise cannot_read(folder, error, IF_MISSING) from None
    files = []
    for name in names:
        if name.startswith((".", "~$")) or name.casefold() in _SYSTEM_FILES:
            continue
        path = folder / name
        files += walk(path, depth + 1) if os.path.isdir(path) else [path]
    return files


@functools.cache
def image_formats() -> dict[str, str]:
    """Pillow's name for each suffix that it reads, but for formats that it only recognises or hands on."""
    from PIL import Image, ImageFile

    suffixes = Image.registered_extensions()
    stubs = {
        name for name, (reader, _) in Image.OPEN.items() if ImageFile.StubImageFile in getattr(reader, "__mro__", ())
    }
    return {suffix: name for suffix, name in suffixes.items() if name in Image.OPEN.keys() - stubs - {"EPS", "MPEG"}}


def kind_of(file: Path) -> str | None:
    """Return "csv", "audio" or "image", by the file's suffix."""
    suffix = file.suffix.lower()
    return _KINDS.get(suffix, "image" if suffix in image_formats() else None)


def of_kind(files: Sequence[Path], kind: str) -> list[Path]:
    return [file for file in files if kind_of(file) == kind]


def commonest_kind(files: Sequence[Path]) -> str | None:
    """What a folder holds. If two kinds are equally common, the first of CSV, audio and images wins."""
    counts = collections.Counter(map(kind_of, files))
    return max((kind for kind in ("csv", "audio", "image") if counts[kind]), key=counts.__getitem__, default=None)


def without_background(root: Path, files: Sequence[Path]) -> list[Path]:
    return [file for file in files if file.relative_to(root).parts[0] != BACKGROUND]


def class_folders(root: Path, files: Sequence[Path]) -> list[str]:
    """For each file, the name of the folder under `root` that holds it."""
    names = [file.relative_to(root).parts[0] for file in files]
    if all(_SPLIT_NAME.fullmatch(name) for name in set(names)):
        raise Error(
            f"{root} holds splits, not classes. Name {root / names[-1]} and its neighbours in the config, "
            "as data.train and data.test."
        )
    return names


def note_skipped(root: Path, files: list[Path], used: list[Path], notes: list[str]) -> None:
    if skipped := sorted(set(files) - set(used)):
        listed = ", ".join(str(file.relative_to(root)) for file in skipped[:3])
        if len(skipped) > 3:
            listed += ", ..."
        notes.append(f"{root}: left out {len(skipped):,} other file(s): {listed}.")
