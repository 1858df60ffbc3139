"""The data sets that a config can name. Each gives its training part, and its test part."""

from pathlib import Path

import numpy as np

from jqsim.errors import Error
from jqsim.training.config.schema import Data
from jqsim.training.data import arrays, logs
from jqsim.training.data.rows import Stored, Words

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


def read(keys: Data, notes: list[str]) -> list[Stored]:
    if keys.task == "regression":
        raise Error(f"The {keys.name} data has classes, and no numbers to predict. Change data.task.")
    if keys.name == "digits":
        return _digits()
    if keys.name == "vibration":
        return [_vibration(seed, count, keys, notes) for seed, count in ((0, 40), (1, 12))]
    folder = Path(keys.directory or FASHION_MNIST)
    return [
        arrays.read(_fashion(folder, f"{part}-images-idx3"), _fashion(folder, f"{part}-labels-idx1"), True, part)
        for part in ("train", "t10k")
    ]


def _digits() -> list[Stored]:
    """scikit-learn's 8x8 digits, in [0, 1]. Every fourth row is kept for the test."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise Error("The digits data comes with scikit-learn. Install it: pip install scikit-learn") from None
    digits = load_digits()
    x, y = (digits.images[..., None] / 16).astype(np.float32), digits.target.astype(np.int32)
    test = np.arange(len(x)) % 4 == 0
    return [Stored("digits", x[part], y[part]) for part in (~test, test)]


def _fashion(folder: Path, stem: str) -> Path:
    for path in (folder / f"{stem}-ubyte.gz", folder / f"{stem}-ubyte"):
        if path.is_file():
            return path
    raise Error(
        f"Fashion-MNIST is not in {folder}: {stem}-ubyte.gz is missing. On Debian or Ubuntu, run "
        "`sudo apt-get install dataset-fashion-mnist`. Elsewhere, download the four .gz files from "
        "https://github.com/zalandoresearch/fashion-mnist and add --set data.directory=THEIR_FOLDER."
    )


def _vibration(seed: int, count: int, keys: Data, notes: list[str]) -> Stored:
    """A simulated three-axis accelerometer on a motor, in g at 1 kHz: `count` recordings in each of four states."""
    random, names, lines = np.random.RandomState(seed), ["healthy", "imbalance", "misalignment", "bearing"], 512
    states = np.arange(4 * count)[:, None, None] % 4
    hertz, start, fault = (random.uniform(a, b, states.shape) for a, b in ((20, 35), (0, 1), (0.15, 0.4)))
    turns = hertz * np.arange(lines)[:, None] / 1000 + start
    once, twice = (np.sin(2 * np.pi * (n * turns + [0, 0.25, 0.1])) for n in (1, 2))
    knocks = np.exp(-8 * (3.6 * turns % 1)) * np.sin(2 * np.pi * 11 * turns)
    x = (0.1 + fault * (states == 1) * [1, 1, 0.1]) * once + fault * (
        (states == 2) * twice + 2 * (states == 3) * knocks
    )
    x = (x + np.array([0, 0, 1]) + random.normal(0, 0.25, x.shape)).reshape(-1, 3).astype(np.float32)
    y = Words(np.repeat(states, lines), names, ["vibration"] * 4)
    stored = Stored("vibration", x, y, "standard", columns=("ax", "ay", "az"))
    return logs.windowed(stored, np.arange(0, len(x), lines), keys, notes)
