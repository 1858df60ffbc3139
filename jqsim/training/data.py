"""The data of a run."""

import gzip
import math
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jqsim.errors import Error
from jqsim.training import config

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"


class Split(NamedTuple):
    x: np.ndarray  # float32, rows first.
    y: np.ndarray  # Class indices.
    stored_as: str = "float32"  # The type that x had in its file.


class Dataset(NamedTuple):
    train: Split
    test: Split

    @property
    def shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]

    @property
    def classes(self) -> int:
        return int(max(self.train.y.max(), self.test.y.max())) + 1


def load_data(data: config.Data) -> Dataset:
    if data.name == "digits":
        return _digits()
    if data.name == "fashion-mnist":
        loaded = Dataset(*(_idx_split(Path(data.directory or FASHION_MNIST), part) for part in ("train", "t10k")))
    else:
        loaded = Dataset(*(_npz_split(Path(str(file))) for file in (data.train, data.test)))
    if loaded.test.x.shape[1:] != loaded.shape:
        raise Error(
            f"Training rows have shape {loaded.shape} and test rows {loaded.test.x.shape[1:]}. Make them the same."
        )
    return loaded


def _split(x: np.ndarray, y: np.ndarray, source: Path) -> Split:
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if x.dtype.kind not in "biuf" or x.ndim < 2 or not x.size:
        raise Error(f"{source}: x is {x.dtype} of shape {x.shape}. It must hold numbers, as (rows, features...).")
    if y.dtype.kind not in "biuf" or y.shape != x.shape[:1]:
        raise Error(
            f"{source}: y is {y.dtype} of shape {y.shape}. It must hold one class index for each of {len(x)} rows."
        )
    stored_as = x.dtype.name
    with np.errstate(over="ignore"):
        x, labels = x.astype(np.float32), y.astype(np.float64)
    if (bad := ~np.isfinite(x).reshape(len(x), -1).all(1)).any():
        raise Error(f"{source}: row {bad.argmax()} of x has NaN or infinity. Replace it or drop the row.")
    if (bad := ~((labels == np.floor(labels)) & (labels >= 0) & (labels < 2**16))).any():
        raise Error(
            f"{source}: row {bad.argmax()} of y is {y[bad.argmax()]}. Labels must be class indices from 0 to 65535."
        )
    return Split(x, labels.astype(np.int32), stored_as)


def _npz_split(path: Path) -> Split:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            names, arrays = archive.files, [archive[name] for name in ("x", "y") if name in archive]
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Paths are relative to the config.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(
            f"{path} is not an .npz of plain arrays ({error}). Write it with np.savez(path, x=x, y=y)."
        ) from None
    if len(arrays) != 2:
        raise Error(f"{path} must hold arrays x and y, but has {names}. Write it with np.savez(path, x=x, y=y).")
    return _split(arrays[0], arrays[1], path)


def _digits() -> Dataset:
    """scikit-learn's 8x8 digits, in [0, 1]. Every fourth row is kept for the test."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise Error("The digits data comes with scikit-learn. Install it: pip install scikit-learn") from None
    digits = load_digits()
    x, y = (digits.images[..., None] / 16).astype(np.float32), digits.target.astype(np.int32)
    test = np.arange(len(x)) % 4 == 0
    return Dataset(Split(x[~test], y[~test]), Split(x[test], y[test]))


def _idx_split(folder: Path, part: str) -> Split:
    images, labels = _idx(folder / f"{part}-images-idx3-ubyte"), _idx(folder / f"{part}-labels-idx1-ubyte")
    return _split(images[..., None] / np.float32(255), labels, folder)


def _idx(stem: Path) -> np.ndarray:
    """An IDX file of bytes: a type, a rank, big-endian sizes, then the data. It may be gzipped."""
    path = next((p for p in (stem.with_suffix(".gz"), stem) if p.is_file()), None)
    if path is None:
        raise Error(
            f"Fashion-MNIST is not in {stem.parent}: {stem.name}.gz is missing. On Debian or Ubuntu, run "
            "`sudo apt-get install dataset-fashion-mnist`. Elsewhere, download the four .gz files from "
            "https://github.com/zalandoresearch/fashion-mnist and add --set data.directory=THEIR_FOLDER."
        )
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        shape = np.frombuffer(data, ">u4", data[3], 4).tolist()
        if data[:3] == b"\0\0\x08" and len(data) == 4 + 4 * len(shape) + math.prod(shape):
            return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error):
        pass
    raise Error(f"{path} cannot be read as a whole IDX file of bytes. Download it again.")
