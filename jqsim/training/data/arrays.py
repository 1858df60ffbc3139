"""Data in `.npz`, `.npy` and IDX files."""

import functools
import gzip
import math
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jqsim.errors import Error, cannot_read
from jqsim.formats.arrays import array_names, read_array, unpack
from jqsim.training.data.rows import RawData
from jqsim.training.messages import IF_MISSING

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_GZIP = b"\x1f\x8b"


def is_idx(start: bytes) -> bool:
    """Whether a file with these first bytes is to be read as IDX. Every gzipped file is."""
    return start.startswith(_GZIP) or (start.startswith(b"\0\0") and len(start) > 3 and start[2] in _IDX_TYPES)


def first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise cannot_read(path, error, IF_MISSING) from None


def _read_idx(path: Path) -> np.ndarray:
    """An IDX file has two zero bytes, a type, a rank, the big-endian sizes and then the data. It may be gzipped."""
    gzipped = first_bytes(path).startswith(_GZIP)
    try:
        with gzip.open(path) if gzipped else path.open("rb") as file:
            start = file.read(4)
            dtype, rank = np.dtype(_IDX_TYPES[start[2]]), start[3]
            shape = tuple(np.frombuffer(file.read(4 * rank), ">u4").tolist())
            if start[:2] == b"\0\0" and len(shape) == rank > 0:
                if gzipped:
                    return unpack(file, shape, dtype)  # type: ignore[arg-type]
                if path.stat().st_size == file.tell() + math.prod(shape) * dtype.itemsize:
                    return np.memmap(path, dtype, "r", file.tell(), shape)
    except Error as error:
        raise Error(f"{path}: {str(error).removesuffix('.')}.") from None
    except (OSError, EOFError, ValueError, LookupError, zlib.error):
        pass
    raise Error(f"{path} cannot be read as a whole IDX file. Download it again, or if it is another format, unpack it.")


def _named_arrays(path: Path) -> dict[str, Callable[[], np.ndarray]]:
    """A function that reads each array, so that one which nothing uses is never unpacked.

    The names are in lower case, unless two would then be equal. A file's only array has the name "".
    """
    if is_idx(first_bytes(path)):
        return {"": functools.partial(_read_idx, path)}
    readers = {name: functools.partial(read_array, path, name) for name in array_names(path)}
    lowered = {name.strip().lower(): reader for name, reader in readers.items()}
    return dict(lowered if len(lowered) == len(readers) else readers)


def read(path: Path, labels: Path | None, needs_labels: bool, split: str) -> RawData:
    """Read the arrays x and y. If `labels` names a file, y comes from there."""
    arrays = _named_arrays(path)
    read_x, read_y = arrays.get("x", arrays.get("")), arrays.get("y")
    if labels:
        others = _named_arrays(labels)
        read_y = others.get("y", next(iter(others.values())) if len(others) == 1 else None)
        if read_y is None:
            raise Error(f"{labels} has the arrays {list(others)}. Name the labels y.")
    if "" in arrays and needs_labels and read_y is None:
        raise Error(f"{path} holds one array, so its labels need a file of their own. Set data.{split}_labels.")
    if read_x is None or (needs_labels and read_y is None):
        raise Error(f"{path} must hold arrays x and y, but has {list(arrays)}. Write it with np.savez(path, x=x, y=y).")
    x, y = read_x(), read_y() if read_y else None
    if x.dtype.kind not in "biuf" or x.ndim < 2 or not x.size:
        raise Error(f"{path}: x is {x.dtype} of shape {x.shape}. It must hold numbers, as (rows, features...).")
    if is_idx(first_bytes(path)) and x.dtype == np.uint8:  # These are pixels, and grey images lack a channel axis.
        return RawData(str(path), x[..., None] if x.ndim == 3 else x, y, "bytes")
    return RawData(str(path), x, y)
