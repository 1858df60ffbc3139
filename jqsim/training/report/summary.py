"""The main results of a run in words, for both the terminal and the HTML page."""

import json
import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import jqsim
from jqsim.analysis import vela_estimate
from jqsim.lowering.rules import Rule
from jqsim.text import printable

_STAGES = {"float": "Float", "ptq": "Post-training integer", "qat": "Trained integer"}
_SOURCE_SIZES = {"float_bytes": "Weights in float32", "source_bytes": "Size of the original file"}


def summary_rows(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    """The scores and the model's size, each as a label and a value."""
    if metrics["classes"]:
        rows = [(f"{label} accuracy", f"{metrics[f'{stage}_accuracy']:.2%}") for stage, label in _STAGES.items()]
    else:
        rows = [(f"{label} RMS error", f"{metrics[f'{stage}_rmse']:.4g}") for stage, label in _STAGES.items()]
    return rows + _refining_rows(metrics) + _size_rows(metrics)


def quantizing_rows(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    """The same for `jqsim quantize`, whose scores say how near each output is to float."""
    rows = []
    for output in metrics["outputs"]:
        rows.append((f"Signal to error of {output['name']!r}", f"{output['sqnr_db']:.1f} dB"))
        if output["same_largest"] is not None:
            rows.append((f"Rows of {output['name']!r} with float's largest value", f"{output['same_largest']:.1%}"))
    sources = [(label, f"{metrics[key]:,} bytes") for key, label in _SOURCE_SIZES.items() if key in metrics]
    return rows + _refining_rows(metrics) + _size_rows(metrics) + sources


def in_decibels(ratio: float | None) -> str:
    return "no error" if ratio is None else f"{ratio:.1f} dB"


def _refining_rows(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    if not (gain := metrics["refining"]):
        return []
    return [
        (f"{when.title()} refining, on {gain['rows']:,} held-out row(s)", in_decibels(gain[f"{when}_db"]))
        for when in ("before", "after")
    ]


def _size_rows(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("Weights", f"{metrics['weights']:,}")]
    rows.append(("MACs for one row", f"{sum(layer['macs'] for layer in metrics['layers']):,}"))
    for label, key, limit in ("File size", "file_bytes", "flash"), ("Arena on TFLite Micro", "arena_bytes", "ram"):
        allowed = (metrics["budget"] or {}).get(limit)
        if metrics[key] is not None:
            rows.append((label, f"{metrics[key]:,} of {allowed:,} bytes" if allowed else f"{metrics[key]:,} bytes"))
    if front_end := metrics.get("front_end"):
        rows.append(("The front end's file and arena", "{file_bytes:,} and {arena_bytes:,} bytes".format(**front_end)))
    if metrics["vela"]:
        rows.append(("Vela's estimate", printable(vela_estimate.in_words(metrics["vela"]))))
    if "overflows" in metrics:
        rows.append(("Sums that overflow", f"{sum(metrics['overflows'].values()):,}"))
    return rows


def rules_in_python(rules: Sequence[Rule]) -> list[str]:
    return _as_list([repr(rule) for rule in rules])


def rules_in_toml(rules: Sequence[dict[str, Any]]) -> list[str]:
    pairs = ((f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in rule.items()) for rule in rules)
    return _as_list([f"{{ {', '.join(fields)} }}" for fields in pairs])


def _as_list(rules: Sequence[str]) -> list[str]:
    """The lines of a list, which Python and TOML write alike."""
    return ["rules = [", *(f"    {rule}," for rule in rules), "]"] if rules else ["rules = []"]


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("jax", "flax", "optax", "numpy")}
    return {"jqsim": jqsim.__version__, **packages, "python": platform.python_version()}


def check_failed(check: dict[str, Any]) -> bool:
    """Whether the runtime gave other integers, or could not run the file. `check` is the metrics' "runtime"."""
    return any("skipped" not in part and part.get("differing") != 0 for part in (check, check.get("front_end", check)))


def verdict(check: dict[str, Any]) -> str:
    """The result of the check on the runtime, in a sentence or two."""
    if front_end := check.get("front_end"):
        of_model = verdict({key: value for key, value in check.items() if key != "front_end"})
        if "differing" not in front_end:
            return f"{of_model} As for the front end: {verdict(front_end)}"
        counts = f"{front_end['differing']:,} of {front_end['outputs']:,} features differ"
        return f"{of_model} Before them, {counts} when TFLite Micro runs the front end on the samples."
    name = check["name"]
    if "skipped" in check:
        return f"The file was not run on {name}: {check['skipped']}."
    runtime = f"{name[0].upper()}{name[1:]} {check['version']}"
    if "failure" in check:
        return f"{runtime} could not run the file: {printable(check['failure'])}"
    counts = f"{runtime}: {check['differing']:,} of {check['outputs']:,} outputs differ."
    if "under" in check:
        return f"{counts} That is under {check['under']}, which fits this machine. The model's own target was not run."
    return counts
