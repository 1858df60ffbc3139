"""NumPy's `.npy` and `.npz` files, never unpickled. Large arrays stay on disk, mapped into memory."""

import contextlib
import io
import math
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from jqsim.errors import Error, cannot_read
from jqsim.text import printable

# NumPy raises any of these when it parses a damaged file.
DAMAGE = (ValueError, EOFError, SyntaxError, TypeError, OverflowError, RuntimeError, tokenize.TokenError)
IN_MEMORY = 2**22  # An array of more bytes than this is mapped from disk, not read into memory.
MOST_UNPACKED = 2**36  # One compressed array may unpack to this many bytes.
MOST_HEADER_BYTES = 2**14  # NumPy refuses an array whose header is longer.


def spool(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialised array, like that of `np.empty`. A large one is kept in a temporary file."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= IN_MEMORY:
        return np.empty(shape, dtype)
    if size > shutil.disk_usage(folder := tempfile.gettempdir()).free:
        raise Error(f"{printable(folder)} has no room for {size:,} bytes of working data. Free some, or set TMPDIR.")
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def blocks(shape: tuple[int, ...], elements: int = 2**20) -> Iterator[slice]:
    """Slices of the first axis that hold about `elements` elements each."""
    step = max(elements // max(math.prod(shape[1:]), 1), 1)
    return (slice(start, start + step) for start in range(0, shape[0], step))


def unpack(stream: IO[bytes], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Read the rest of a stream into an array, a block at a time."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > MOST_UNPACKED:
        raise Error("it unpacks to more than 64 GiB, the limit; save it without compression")
    data = spool((size,), np.uint8)
    for part in blocks(data.shape):
        data[part] = np.frombuffer(stream.read(len(data[part])), np.uint8).reshape(data[part].shape)
    if stream.read(1):
        raise ValueError("it has more data than its header says")
    return data.view(dtype).reshape(shape)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """An array's shape, whether it is in Fortran's order, its type, and where its data starts."""
    start = io.BytesIO(stream.read(MOST_HEADER_BYTES))  # NumPy would unpack as long a header as the file claims.
    if np.lib.format.read_magic(start) == (1, 0):
        return *np.lib.format.read_array_header_1_0(start), start.tell()
    return *np.lib.format.read_array_header_2_0(start), start.tell()


def _member(path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> np.ndarray:
    """One array of an `.npz`. If it is large and not compressed, it is mapped from its place inside the archive."""
    with archive.open(info) as stream:
        shape, fortran, dtype, start = _header(stream)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject:
        raise ValueError(f"{info.filename} would have to be unpickled")
    if start + size != info.file_size:
        raise ValueError(f"{info.filename} does not have the size that its header gives")
    shape = shape[::-1] if fortran else shape
    with archive.open(info) as stream:
        stream.read(start)
        if info.compress_type != zipfile.ZIP_STORED or size <= IN_MEMORY:
            array = unpack(stream, shape, dtype)
        else:
            while stream.read(2**20):  # Reading to the end makes zipfile verify the checksum.
                pass
            array = np.memmap(path, dtype, "r", _member_offset(path, info) + start, shape)
    return array.T if fortran else array


def _member_offset(path: Path, info: zipfile.ZipInfo) -> int:
    """Where a member's data starts: after a header of 30 bytes, whose last 4 give the lengths of two more fields."""
    lengths = struct.unpack("<2H", np.fromfile(path, np.uint8, 4, offset=info.header_offset + 26).tobytes())
    return info.header_offset + 30 + sum(lengths)


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    stored = [info for info in archive.infolist() if info.filename.endswith(".npy")]
    return {info.filename.removesuffix(".npy"): info for info in stored if "__MACOSX/" not in info.filename}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile | None]:
    """The archive of an `.npz`, or None for a `.npy`. A failure to read it becomes an Error that names the file."""
    shown = printable(path)
    try:
        with path.open("rb") as file:
            start = file.read(32)
        if start.startswith((b"PK", b"\x93NUMPY")):
            with zipfile.ZipFile(path) if start.startswith(b"PK") else contextlib.nullcontext() as archive:
                yield archive
            return
    except OSError as error:
        raise cannot_read(path, error) from None
    except Error as error:
        raise Error(f"{shown}: {str(error).removesuffix('.')}.") from None
    except (*DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        raise Error(
            f"{shown} is cut short, damaged or holds Python objects ({printable(error)}). Save plain arrays again."
        ) from None
    if start.startswith(b"version https://git-lfs"):
        raise Error(f"{shown} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    raise Error(f"{shown} is {'not a .npy or .npz file' if start else 'empty'}. Write it with np.save or np.savez.")


def array_names(path: Path) -> list[str]:
    """The names of a file's arrays, none of which is read. The one array of a `.npy` has the name ""."""
    with _opened(path) as archive:
        return [""] if archive is None else list(_members(archive))


def read_arrays(path: Path, names: Collection[str] | None = None) -> dict[str, np.ndarray]:
    """The arrays by name. With `names`, the other members of an `.npz` are not read."""
    with _opened(path) as archive:
        if archive is None:
            return {"": np.load(path, mmap_mode="r", allow_pickle=False)}
        members = _members(archive).items()
        return {name: _member(path, archive, info) for name, info in members if names is None or name in names}


def read_array(path: Path, name: str) -> np.ndarray:
    """One of the arrays that `array_names` lists."""
    return read_arrays(path, [name])[name]


def write_npz(file: IO[bytes], arrays: Mapping[str, np.ndarray], compress: bool = False) -> None:
    """Write what `np.savez` would, but under any names, and without holding a copy of a large array in memory."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED) as archive:
        for name, given in arrays.items():
            array = np.asarray(given)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if array.nbytes <= IN_MEMORY:
                    np.lib.format.write_array(member, array, allow_pickle=False)
                    continue
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(member, header)
                for part in blocks(array.shape):
                    member.write(array[part].tobytes())


def to_npz(arrays: Mapping[str, np.ndarray]) -> bytes:
    write_npz(data := io.BytesIO(), arrays)
    return data.getvalue()
