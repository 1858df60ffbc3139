"""Time jqsim beside its peers, and write the tables of docs/speed.md.

    pip install -e ".[verify,bench]" && python experiments/benchmark --models FOLDER --write

FOLDER holds the MLPerf Tiny models and MobileNetV2, under the names in inference.py.
"""

import argparse
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import inference
import jax
import scaling
import steps

PARTS = {"training": steps.table, "inference": inference.table, "rescale": inference.rescale, "scaling": scaling.table}
PAGE = Path(__file__).parents[2] / "docs/speed.md"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = ", ".join(f"{p} {version(p)}" for p in ("flax", "qwix", "tflite-micro", "ai-edge-litert"))
    processor = name[1] if name else platform.machine()
    return f"{os.cpu_count()} cores of an {processor}; Python {platform.python_version()}, {packages}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", type=Path, required=True, help="the folder of .tflite files")
    parser.add_argument("--only", choices=PARTS, help="one table")
    parser.add_argument("--write", action="store_true", help="replace this JAX release's section of docs/speed.md")
    options = parser.parse_args()
    if options.write and options.only:
        parser.error("--write needs every table")
    title = f"## {jax.devices()[0].device_kind.upper()}, JAX {jax.__version__.rpartition('.')[0]}"
    parts = [title, f"JAX {jax.__version__} on {machine()}"]
    for name in [options.only] if options.only else PARTS:
        parts.append(PARTS[name](options.models))
        print(parts[-1], end="\n\n", flush=True)
    if options.write:
        sections = [s.strip() for s in re.split(r"\n(?=## )", PAGE.read_text()) if not s.startswith(f"{title}\n")]
        PAGE.write_text("\n\n".join([*sections, *parts]) + "\n")


main()
