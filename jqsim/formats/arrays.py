"""NumPy's `.npy` and `.npz` files, never unpickled."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jqsim.errors import Error

DAMAGE = (ValueError, EOFError, SyntaxError, TypeError, OverflowError, RuntimeError, tokenize.TokenError)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays by name. The one array of a `.npy` has the name "", and stays on disk until it is read."""
    try:
        with path.open("rb") as file:
            start = file.read(32)
            if start.startswith(b"PK"):
                with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                    return {name: a for name in archive.files if isinstance(a := archive[name], np.ndarray)}
        if start.startswith(b"\x93NUMPY"):
            return {"": np.load(path, mmap_mode="r", allow_pickle=False)}
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except MemoryError:
        raise Error(f"{path} claims more data than fits in memory. Save it as a .npy, or in parts.") from None
    except (*DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        raise Error(
            f"{path} is cut short, damaged or holds Python objects ({error}). Save plain arrays again."
        ) from None
    if start.startswith(b"version https://git-lfs"):
        raise Error(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    raise Error(f"{path} is {'not a .npy or .npz file' if start else 'empty'}. Write it with np.save or np.savez.")


def to_npz(arrays: Mapping[str, np.ndarray]) -> bytes:
    """As `np.savez`, which cannot take every name."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, np.asarray(array), allow_pickle=False)
    return data.getvalue()
