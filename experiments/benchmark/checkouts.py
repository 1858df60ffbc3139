"""Compare this checkout of jqsim with another: the wait for the first training step, and the speed after it.

    python experiments/benchmark/checkouts.py OTHER_CHECKOUT [--rounds N]

Each figure is the median over fresh processes that have no disk cache. The two checkouts take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from timing import markdown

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


def measure(checkout: Path, network: str, style: str) -> dict[str, float]:
    environment = {**os.environ, "PYTHONPATH": str(checkout.resolve()), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, str(HERE / "first_step.py"), network, style]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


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
    parser.add_argument("--rounds", type=int, default=3, help="processes for each figure")
    options = parser.parse_args()
    if not (options.other / "jqsim/__init__.py").exists():
        parser.error(f"{options.other} is not the root of a checkout of jqsim")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(f"JAX {version('jax')}, Adam at batch 64.\n\n{table(options.other, options.rounds)}")


if __name__ == "__main__":
    main()
