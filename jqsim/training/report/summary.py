"""The main results of a run in words, for both the terminal and the HTML page."""

import platform
from importlib.metadata import version
from typing import Any

import jqsim
from jqsim.text import printable

_STAGES = {"float": "Float", "ptq": "Post-training integer", "qat": "Trained integer"}


def summary_rows(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    """The scores and the model's size, each as a label and a value."""
    if metrics["classes"]:
        rows = [(f"{label} accuracy", f"{metrics[f'{stage}_accuracy']:.2%}") for stage, label in _STAGES.items()]
    else:
        rows = [(f"{label} RMS error", f"{metrics[f'{stage}_rmse']:.4g}") for stage, label in _STAGES.items()]
    return rows + _size_rows(metrics)


def quantizing_rows(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    """The same for `jqsim quantize`, whose scores say how near each output is to float."""
    rows = []
    for output in metrics["outputs"]:
        rows.append((f"Signal to error of {output['name']!r}", f"{output['sqnr_db']:.1f} dB"))
        if output["same_largest"] is not None:
            rows.append((f"Rows of {output['name']!r} with float's largest value", f"{output['same_largest']:.1%}"))
    return [*rows, *_size_rows(metrics), ("Weights in float32", f"{metrics['float_bytes']:,} bytes")]


def _size_rows(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("Weights", f"{metrics['weights']:,}")]
    rows.append(("MACs for one row", f"{sum(layer['macs'] for layer in metrics['layers']):,}"))
    rows.append(("File size", f"{metrics['file_bytes']:,} bytes"))
    if "overflows" in metrics:
        rows.append(("Sums that overflow", f"{sum(metrics['overflows'].values()):,}"))
    return rows


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("jax", "flax", "optax", "numpy")}
    return {"jqsim": jqsim.__version__, **packages, "python": platform.python_version()}


def check_failed(check: dict[str, Any]) -> bool:
    """Whether the runtime gave other integers, or could not run the file. `check` is the metrics' "runtime"."""
    return "skipped" not in check and check.get("differing") != 0


def verdict(check: dict[str, Any]) -> str:
    """The result of the check on the runtime, as a sentence."""
    name = check["name"]
    if "skipped" in check:
        return f"The file was not run on {name}: {check['skipped']}."
    runtime = f"{name[0].upper()}{name[1:]} {check['version']}"
    if "failure" in check:
        return f"{runtime} could not run the file: {printable(check['failure'])}"
    return f"{runtime}: {check['differing']:,} of {check['outputs']:,} outputs differ."
