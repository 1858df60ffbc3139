"""Data in `.npz`, `.npy` and IDX files."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from jqsim.errors import Error
from jqsim.formats.arrays import read_arrays, unpack
from jqsim.training.data.rows import Stored

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_GZIP = b"\x1f\x8b"


def is_idx(start: bytes) -> bool:
    return start.startswith(_GZIP) or (start.startswith(b"\0\0") and len(start) > 3 and start[2] in _IDX_TYPES)


def first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Paths are relative to the config.") from None


def _idx(path: Path) -> np.ndarray:
    """Two zeros, a type, a rank, big-endian sizes, then the data. It may be gzipped."""
    packed = first_bytes(path).startswith(_GZIP)
    try:
        with gzip.open(path) if packed else path.open("rb") as file:
            start = file.read(4)
            dtype, shape = np.dtype(_IDX_TYPES[start[2]]), tuple(np.frombuffer(file.read(4 * start[3]), ">u4").tolist())
            if start[:2] == b"\0\0" and len(shape) == start[3] > 0:
                if packed:
                    return unpack(file, shape, dtype)  # type: ignore[arg-type]
                if path.stat().st_size == file.tell() + math.prod(shape) * dtype.itemsize:
                    return np.memmap(path, dtype, "r", file.tell(), shape)
    except Error as error:
        raise Error(f"{path}: {str(error).removesuffix('.')}.") from None
    except (OSError, EOFError, ValueError, LookupError, zlib.error):
        pass
    raise Error(f"{path} cannot be read as a whole IDX file. Download it again, or if it is another format, unpack it.")


def _named(path: Path) -> dict[str, np.ndarray]:
    if is_idx(first_bytes(path)):
        return {"": _idx(path)}
    arrays = read_arrays(path)
    folded = {name.strip().lower(): array for name, array in arrays.items()}
    return folded if len(folded) == len(arrays) else arrays


def read(path: Path, labels: Path | None, labelled: bool, key: str) -> Stored:
    """`labels` is the file that `data.{key}_labels` names."""
    arrays, idx = _named(path), is_idx(first_bytes(path))
    x, y = arrays.get("x", arrays.get("")), arrays.get("y")
    if labels:
        others = _named(labels)
        y = others.get("y", next(iter(others.values())) if len(others) == 1 else None)
        if y is None:
            raise Error(f"{labels} has the arrays {list(others)}. Name the labels y.")
    if "" in arrays and labelled and y is None:
        raise Error(f"{path} holds one array, so its labels need a file of their own. Set data.{key}_labels.")
    if x is None or (labelled and y is None):
        raise Error(f"{path} must hold arrays x and y, but has {list(arrays)}. Write it with np.savez(path, x=x, y=y).")
    if x.dtype.kind not in "biuf" or x.ndim < 2 or not x.size:
        raise Error(f"{path}: x is {x.dtype} of shape {x.shape}. It must hold numbers, as (rows, features...).")
    pixels = idx and x.dtype == np.uint8
    return Stored(str(path), x[..., None] if pixels and x.ndim == 3 else x, y, "bytes" if pixels else "none")
