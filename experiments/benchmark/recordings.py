"""The time and memory to read a folder of recordings, and one with ten times as many. Linux only.

python experiments/benchmark/recordings.py
"""

import tempfile
from pathlib import Path

import numpy as np
import soundfile
from scaling import python
from timing import markdown

CONFIG = '[model]\nname = "ds_cnn"\n[data]\ntrain = "sounds"\ntest = 0.2\n'
READ = """
from pathlib import Path
from jqsim.training.config.reading import read_config
from jqsim.training.data import load_data
load_data(read_config(Path("c.toml")))
"""


def table() -> str:
    random, rows = np.random.default_rng(0), []
    for count in (1_500, 15_000):
        with tempfile.TemporaryDirectory() as name:
            for number in range(count):
                folder = Path(name, "sounds", str(number % 10))
                folder.mkdir(parents=True, exist_ok=True)
                soundfile.write(folder / f"{number}.wav", random.normal(0, 0.1, random.integers(4000, 8000)), 8000)
            Path(name, "c.toml").write_text(CONFIG)
            took, held = python(Path(name), "-c", READ)
        rows.append([f"{count:,}", f"{took:.1f} s", f"{held:.0f} MiB"])
    return markdown(["recordings", "time", "peak memory beyond mapped files"], rows)


if __name__ == "__main__":
    print(table())
