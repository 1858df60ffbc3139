"""Vela's own estimate of a model's time and memory on an Ethos-U. jqsim only passes it on."""

import csv
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from jqsim.engine.model import IntegerModel
from jqsim.formats.tflite import writer

# The figures depend on the NPU's size, and these are common ones. The key is the name of a target.
_ACCELERATORS = {"ethos-u55": "ethos-u55-128", "ethos-u65": "ethos-u65-256", "ethos-u85": "ethos-u85-256"}


def estimate(model: IntegerModel, target: str | None = None) -> dict[str, Any] | None:
    """Return the figures, or Vela's last words under "failure". It is None for other targets, or without Vela.

    `target` is the name that the user typed, since the U55 and the U65 are one target.
    """
    accelerator = _ACCELERATORS.get((target or model.target.name).partition("@")[0])
    if accelerator is None or importlib.util.find_spec("ethosu") is None or writer.beyond_tflite(model):
        return None
    with tempfile.TemporaryDirectory() as name:
        (file := Path(name, "model.tflite")).write_bytes(writer.write(model))
        options = ["--accelerator-config", accelerator, "--output-dir", name]
        command = [sys.executable, "-P", "-m", "ethosu.vela", str(file), *options]
        child = subprocess.run(command, capture_output=True, text=True, errors="replace")
        summaries = list(Path(name).glob("*.csv"))
        if child.returncode or not summaries:
            lines = (child.stdout + child.stderr).strip().splitlines()
            return {"accelerator": accelerator, "failure": lines[-1] if lines else f"status {child.returncode}"}
        (row,) = csv.DictReader(summaries[0].read_text().splitlines())
    return {
        "accelerator": accelerator,
        "system": row["system_config"],
        "clock_hz": float(row["core_clock"]),
        "seconds": float(row["inference_time"]),
        "sram_bytes": round(float(row["sram_memory_used"]) * 1024),
    }


def in_words(found: dict[str, Any]) -> str:
    if "failure" in found:
        return f"none, as Vela failed for the {found['accelerator']}: {found['failure']}"
    return (
        f"{found['seconds'] * 1000:.3g} ms and {found['sram_bytes']:,} bytes of SRAM on an {found['accelerator']} at "
        f"{found['clock_hz'] / 1e6:g} MHz ({found['system']}), without any layers that it leaves to the CPU"
    )
