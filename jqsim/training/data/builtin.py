"""The data sets that a config can name. Each comes as a training part and a test part."""

from pathlib import Path

import numpy as np

from jqsim.errors import Error
from jqsim.training.config.schema import DataSection
from jqsim.training.data import arrays, logs
from jqsim.training.data.rows import RawData, TextLabels

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def read(keys: DataSection, notes: list[str]) -> list[RawData]:
    if keys.task == "regression":
        raise Error(f"The {keys.name} data has classes, and no numbers to predict. Change data.task.")
    if keys.name == "digits":
        return _digits()
    if keys.name == "vibration":
        return [_vibration(seed, count, keys, notes) for seed, count in ((0, 40), (1, 12))]
    folder = Path(keys.directory or FASHION_MNIST)
    return [
        arrays.read(
            _fashion_file(folder, f"{part}-images-idx3"), _fashion_file(folder, f"{part}-labels-idx1"), True, part
        )
        for part in ("train", "t10k")
    ]


def _digits() -> list[RawData]:
    """scikit-learn's 8x8 digits, in [0, 1]. Every fourth row is kept for the test."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise Error("The digits data comes with scikit-learn. Install it: pip install scikit-learn") from None
    digits = load_digits()
    x, y = (digits.images[..., None] / 16).astype(np.float32), digits.target.astype(np.int32)
    test = np.arange(len(x)) % 4 == 0
    return [RawData("digits", x[part], y[part]) for part in (~test, test)]


def _fashion_file(folder: Path, stem: str) -> Path:
    for path in (folder / f"{stem}-ubyte.gz", folder / f"{stem}-ubyte"):
        if path.is_file():
            return path
    raise Error(
        f"Fashion-MNIST is not in {folder}: {stem}-ubyte.gz is missing. On Debian or Ubuntu, run "
        "`sudo apt-get install dataset-fashion-mnist`. Elsewhere, download the four .gz files from "
        "https://github.com/zalandoresearch/fashion-mnist and add --set data.directory=THEIR_FOLDER."
    )


def _vibration(seed: int, count: int, keys: DataSection, notes: list[str]) -> RawData:
    """A simulated three-axis accelerometer on a motor, in g at 1 kHz: `count` recordings in each of four states."""
    random, lines = np.random.RandomState(seed), 512
    names = ["healthy", "imbalance", "misalignment", "bearing"]
    states = np.arange(4 * count)[:, None, None] % 4  # The axes are recording, line and sensor axis.
    hertz = random.uniform(20, 35, states.shape)
    phase = random.uniform(0, 1, states.shape)
    severity = random.uniform(0.15, 0.4, states.shape)
    turns = hertz * np.arange(lines)[:, None] / 1000 + phase

    # An imbalance shakes the motor once a turn, a misalignment twice, and a worn bearing knocks 3.6 times.
    once, twice = (np.sin(2 * np.pi * (n * turns + [0, 0.25, 0.1])) for n in (1, 2))
    knocks = np.exp(-8 * (3.6 * turns % 1)) * np.sin(2 * np.pi * 11 * turns)
    imbalanced, misaligned, worn = (states == state for state in (1, 2, 3))
    x = (0.1 + severity * imbalanced * [1, 1, 0.1]) * once + severity * (misaligned * twice + 2 * worn * knocks)
    gravity = np.array([0, 0, 1])
    x = (x + gravity + random.normal(0, 0.25, x.shape)).reshape(-1, 3).astype(np.float32)

    y = TextLabels(np.repeat(states, lines), names, ["vibration"] * 4)
    data = RawData("vibration", x, y, "standard", columns=("ax", "ay", "az"))
    return logs.windowed(data, np.arange(0, len(x), lines), keys, notes)
