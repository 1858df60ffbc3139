"""The commands on ten times the rows: their time, and their memory beyond the mapped files. Linux only."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import markdown

CONFIG = """[model]\nname = "mlp"\nwidth = 32\n[data]\ntrain = "x.npy"\ntrain_labels = "y.npy"\ntest = 0.142857
normalize = "bytes"\n[train]\nfloat_epochs = 1\nqat_epochs = 1\nbatch_size = 256\n"""


def python(folder: Path, *arguments: str) -> tuple[float, float]:
    """Run Python. Return its seconds, compiling included, and the most MiB of its own that it held."""
    environment, start, peak = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}, time.perf_counter(), 0
    child = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    while child.poll() is None:
        held = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
        peak = max(peak, int(held[1]) if held else 0)
        time.sleep(0.02)
    if child.returncode:
        raise SystemExit(f"This failed: python {' '.join(arguments)}")
    return time.perf_counter() - start, peak / 1024


def table(models: Path) -> str:
    random, rows = np.random.default_rng(0), []
    for what, least, shape, dtype, arguments in [
        (
            "`run`, tiny_resnet8",
            5_000,
            (32, 32, 3),
            np.int8,
            ["run", str(models.absolute() / "tiny_resnet8.tflite"), "x.npy", "--output", "y.npz"],
        ),
        ("`train`, an MLP on 28 x 28 bytes", 70_000, (28, 28), np.uint8, ["train", "c.toml"]),
    ]:
        for count in (least, 10 * least):
            with tempfile.TemporaryDirectory() as name:
                np.save(Path(name, "x.npy"), x := random.integers(0, 256, (count, *shape), np.uint8).view(dtype))
                np.save(Path(name, "y.npy"), random.integers(0, 10, count))
                Path(name, "c.toml").write_text(CONFIG)
                took, held = python(Path(name), "-m", "jqsim", *arguments)
            rows.append([what, f"{count:,}", f"{x.nbytes / 2**20:.0f} MiB", f"{took:.1f} s", f"{held:.0f} MiB"])
    return markdown(["command", "rows", "data", "time", "peak memory beyond mapped files"], rows)
