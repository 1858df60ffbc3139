"""Check this device with the self-test, time jqsim beside its peers on it, and write its section of docs/speed.md.

    pip install -e ".[verify,bench]" && python experiments/benchmark --models FOLDER --write

FOLDER holds the MLPerf Tiny models and MobileNetV2, under the names in inference.py. For a GPU, add the extra `cuda`.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The commands that are timed need the GPU too.

import inference
import jax
import scaling
import stages
import steps
from timing import ON_GPU

PAGE = Path(__file__).parents[2] / "docs/speed.md"


def selftest(_: Path) -> str:
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    run = subprocess.run(
        [sys.executable, "-m", "jqsim", "selftest"], env=environment, stdout=subprocess.PIPE, text=True
    )
    if run.returncode:
        raise SystemExit(f"{run.stdout}The self-test failed, so nothing was timed.")
    return f"`jqsim selftest`: {run.stdout.splitlines()[-1]}"


PARTS = {
    "selftest": selftest,
    "training": steps.table,
    "inference": inference.files,
    "sequences": inference.sequences,
    "stages": stages.table,
    "rescale": inference.rescale,
    "scaling": scaling.table,
}


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    processor = f"{name[1] if name else platform.machine()}{', with VNNI' if 'vnni' in info else ''}"
    device = f"Device: {jax.devices()[0].device_kind}. " if ON_GPU else ""
    packages = ", ".join(f"{p} {version(p)}" for p in ("jax", "flax", "qwix", "tflite-micro", "ai-edge-litert"))
    return f"{device}Processor: {os.cpu_count()} cores of {processor}. Python {platform.python_version()}, {packages}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", type=Path, required=True, help="the folder of .tflite files")
    parser.add_argument("--only", choices=PARTS, nargs="+", help="some of the parts")
    parser.add_argument("--write", action="store_true", help="replace this device's section of docs/speed.md")
    options = parser.parse_args()
    if options.write and options.only:
        parser.error("--write needs every part")
    if missing := [name for name in inference.MODELS if not (options.models / f"{name}.tflite").exists()]:
        parser.error(f"{options.models} has no {missing[0]}.tflite")
    title, parts, start = "## On a GPU" if ON_GPU else "## On a CPU", [], time.monotonic()
    for name in options.only or PARTS:
        parts.append(PARTS[name](options.models))
        print(f"{parts[-1]}\n\n({time.monotonic() - start:.0f} s so far)\n", flush=True)
    if options.write:
        heading = [title, f"{machine()} The whole run took {(time.monotonic() - start) / 60:.1f} minutes."]
        sections = {s.partition("\n")[0]: s.strip() for s in re.split(r"\n(?=## )", PAGE.read_text())}
        PAGE.write_text("\n\n".join((sections | {title: "\n\n".join(heading + parts)}).values()) + "\n")


main()
