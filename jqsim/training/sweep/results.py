"""A sweep's results: the mean and the spread over seeds, as JSON, CSV and a plot."""

import csv
import io
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jqsim.formats import write_atomically
from jqsim.training.run.folder import FORMAT_VERSION

STAGES = {"float": "float", "ptq": "post-training", "qat": "trained"}


def summarise(labels: dict[str, str], folder: str, runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The spread is the sample's standard deviation, and 0 for one seed."""
    row: dict[str, Any] = {"settings": labels, "folder": folder, "seeds": len(runs)}
    metric = "rmse" if runs[0]["qat_accuracy"] is None else "accuracy"
    for stage in STAGES:
        values = [metrics[f"{stage}_{metric}"] for metrics in runs]
        row |= {
            f"{stage}_mean": statistics.fmean(values),
            f"{stage}_spread": statistics.stdev(values) if values[1:] else 0.0,
        }
    checks = [metrics["runtime"] for metrics in runs]
    return row | {"exact": all("skipped" in check or check.get("differing") == 0 for check in checks), "metric": metric}


def _as_text(cell: Any) -> Any:
    """A spreadsheet would take some names for formulas."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


def write(out: Path, rows: Sequence[dict[str, Any]]) -> None:
    text = io.StringIO()
    flat = [{**row["settings"], **{key: value for key, value in row.items() if key != "settings"}} for row in rows]
    csv.writer(text).writerows(map(_as_text, line) for line in [flat[0], *(row.values() for row in flat)])
    write_atomically(out / "results.csv", text.getvalue().encode())
    write_atomically(
        out / "results.json", json.dumps({"format_version": FORMAT_VERSION, "rows": rows}, indent=2).encode()
    )
    write_atomically(out / "results.png", _plot(rows))


def _plot(rows: Sequence[dict[str, Any]]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, min(1.6 + 0.4 * len(rows), 60)), layout="constrained")
    axes = figure.subplots()
    factor, title = (100, "accuracy (%)") if rows[0]["metric"] == "accuracy" else (1, "RMS error")
    for offset, (stage, label) in zip((-0.2, 0, 0.2), STAGES.items(), strict=True):
        means, spreads = ([factor * row[f"{stage}_{part}"] for row in rows] for part in ("mean", "spread"))
        axes.errorbar(means, [i + offset for i in range(len(rows))], xerr=spreads, fmt="o", markersize=4, label=label)
    axes.set_yticks(range(len(rows)), [", ".join(row["settings"].values()) or "base" for row in rows], parse_math=False)
    axes.set_ylabel(", ".join(key.rpartition(".")[2] for key in rows[0]["settings"]), parse_math=False)
    axes.set(xlabel=f"test {title}, mean and standard deviation over seeds", ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=130)
    return data.getvalue()
