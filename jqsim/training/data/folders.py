"""List the files in a folder of data, without those that operating systems and editors leave there."""

import os
from collections.abc import Collection
from pathlib import Path

from jqsim.errors import Error, cannot_read
from jqsim.training.messages import IF_MISSING

MAX_DEPTH = 8
_SYSTEM_FILES = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir")
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}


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


def with_suffix(files: list[Path], suffixes: Collection[str]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def class_folders(root: Path, files: list[Path]) -> list[str]:
    """For each file, the name of the folder under `root` that holds it."""
    names = [file.relative_to(root).parts[0] for file in files]
    if {name.casefold() for name in names} <= _SPLIT_NAMES:
        raise Error(f"{root} holds splits, not classes. Name {root / names[-1]} and its neighbours in the config.")
    return names


def note_skipped(root: Path, files: list[Path], used: list[Path], notes: list[str]) -> None:
    if skipped := sorted(set(files) - set(used)):
        listed = ", ".join(str(file.relative_to(root)) for file in skipped[:3])
        if len(skipped) > 3:
            listed += ", ..."
        notes.append(f"{root}: left out {len(skipped):,} other file(s): {listed}.")
