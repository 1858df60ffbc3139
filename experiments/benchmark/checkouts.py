"""Compare this checkout of jqsim with another: the waits for a first result, and the speed after them.

    python experiments/benchmark/checkouts.py OTHER_CHECKOUT [--models FOLDER] [--rounds N]

Each figure is the median over fresh processes that have no disk cache. The two checkouts take turns. With the folder
of MLPerf Tiny's models, it times their first rows and `jqsim train`. Without it, it times a first training step.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from timing import markdown, seconds

HERE = Path(__file__).resolve().parent
# For each figure that first_step.py prints: its name, the factor to its unit, and its format.
FIGURES = {
    "prepare": ("`prepare`", 1, "{:.2f} s"),
    "first": ("`prepare` and the first step", 1, "{:.1f} s"),
    "second": ("the same for a second model", 1, "{:.1f} s"),
    "compilations": ("compilations for the second model", 1, "{:.0f}"),
    "step": ("a step", 1000, "{:.0f} ms"),
    "rows": ("`model(x)`, 1,024 rows", 1000, "{:.0f} ms"),
    "row": ("`model(x)`, one row", 1000, "{:.2f} ms"),
}


def python(checkout: Path, *arguments: str | Path) -> bytes:
    """What Python prints when it is run with that checkout, in an empty folder."""
    environment = {**os.environ, "PYTHONPATH": str(checkout.resolve()), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.check_output([sys.executable, *arguments], env=environment, cwd=folder)


def measure(checkout: Path, network: str, style: str) -> dict[str, float]:
    return json.loads(python(checkout, HERE / "first_step.py", network, style))


def first_row(model: Path, checkout: Path) -> float:
    return float(python(checkout, HERE / "first_row.py", model.resolve()))


def digits(checkout: Path) -> float:
    return seconds(lambda: python(checkout, "-m", "jqsim", "train", checkout.resolve() / "configs/digits.toml"))


def first_results(other: Path, models: Path, rounds: int) -> str:
    paths = sorted(models.glob("tiny_*.tflite"))
    jobs = {f"`jq.load` and the first row of {path.stem}": functools.partial(first_row, path) for path in paths}
    rows = []
    for name, job in {**jobs, "`jqsim train configs/digits.toml`": digits}.items():
        runs = [[job(checkout) for checkout in (other, HERE.parents[1])] for _ in range(rounds)]
        theirs, ours = map(statistics.median, zip(*runs, strict=True))
        rows.append([name, f"{theirs:.2f} s", f"{ours:.2f} s", f"{ours / theirs:.2f}"])
    return markdown(["work", "other checkout", "this one", "ratio"], rows)


def table(other: Path, rounds: int) -> str:
    rows = []
    for network in ("DS-CNN", "ResNet-8"):
        for style in ("jax.jit", "nnx.jit"):
            runs = [[measure(path, network, style) for path in (other, HERE.parents[1])] for _ in range(rounds)]
            for key, (name, factor, form) in FIGURES.items():
                theirs, ours = (statistics.median(run[side][key] for run in runs) for side in (0, 1))
                cells = form.format(factor * theirs), form.format(factor * ours)
                rows.append([network, f"`{style}`", name, *cells, f"{ours / theirs:.2f}" if theirs else ""])
    return markdown(["network", "step under", "work", "other checkout", "this one", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="the root of another checkout")
    parser.add_argument("--models", type=Path, help="the folder of .tflite files")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each figure")
    options = parser.parse_args()
    if not (options.other / "jqsim/__init__.py").exists():
        parser.error(f"{options.other} is not the root of a checkout of jqsim")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(f"JAX {version('jax')}\n")
    if options.models:
        print(first_results(options.other, options.models, options.rounds))
    else:
        print(table(options.other, options.rounds))


if __name__ == "__main__":
    main()
