"""A sweep's results: the mean and the spread over seeds, as JSON, as CSV and as a plot."""

import csv
import io
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jqsim.formats import write_atomically
from jqsim.text import printable
from jqsim.training.report.summary import check_failed
from jqsim.training.run.folder import FORMAT_VERSION
from jqsim.training.sweep.grid import GridCell

STAGES = {"float": "float", "ptq": "post-training", "qat": "trained"}


def summarise(cell: GridCell, runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One row of the table, from each seed's metrics. The spread is the sample standard deviation, or 0 for one."""
    row: dict[str, Any] = {"settings": cell.labels, "folder": cell.folder, "seeds": len(runs)}
    metric = "rmse" if runs[0]["qat_accuracy"] is None else "accuracy"
    for stage in STAGES:
        scores = [metrics[f"{stage}_{metric}"] for metrics in runs]
        row[f"{stage}_mean"] = statistics.fmean(scores)
        row[f"{stage}_spread"] = statistics.stdev(scores) if len(scores) > 1 else 0.0
    exact = not any(check_failed(metrics["runtime"]) for metrics in runs)
    warned = sum(bool(metrics.get("warnings")) for metrics in runs)  # Runs of the first release lack that key.
    return row | {"exact": exact, "metric": metric, "runs_with_warnings": warned}


def write(out: Path, rows: Sequence[dict[str, Any]]) -> None:
    write_atomically(out / "results.csv", _csv(rows).encode(errors="backslashreplace"))
    content = {"format_version": FORMAT_VERSION, "rows": rows}
    write_atomically(out / "results.json", json.dumps(content, indent=2).encode())
    write_atomically(out / "results.png", _plot(rows))


def _escape_formula(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def _csv(rows: Sequence[dict[str, Any]]) -> str:
    """Each of a row's settings gets a column of its own."""
    flat = [row["settings"] | {key: value for key, value in row.items() if key != "settings"} for row in rows]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, flat[0].keys()))
    writer.writerows(map(_escape_formula, row.values()) for row in flat)
    return text.getvalue()


def _plot(rows: Sequence[dict[str, Any]]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, min(1.6 + 0.4 * len(rows), 60)), layout="constrained")
    axes = figure.subplots()
    factor, title = (100, "accuracy (%)") if rows[0]["metric"] == "accuracy" else (1, "RMS error")
    for offset, (stage, label) in zip((-0.2, 0, 0.2), STAGES.items(), strict=True):
        means = [factor * row[f"{stage}_mean"] for row in rows]
        spreads = [factor * row[f"{stage}_spread"] for row in rows]
        axes.errorbar(means, [i + offset for i in range(len(rows))], xerr=spreads, fmt="o", markersize=4, label=label)
    labels = [printable(", ".join(row["settings"].values())) or "base" for row in rows]
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.set_ylabel(", ".join(key.rpartition(".")[2] for key in rows[0]["settings"]), parse_math=False)
    axes.set(xlabel=f"test {title}, mean and standard deviation over seeds", ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return image.getvalue()
