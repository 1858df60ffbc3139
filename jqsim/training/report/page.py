"""What a run found, as rows for the terminal and as one HTML page that needs no network."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jqsim.training.data.rows import Dataset, Rows
from jqsim.training.report import plots
from jqsim.training.report.measures import MOST_ROWS
from jqsim.training.run.evaluation import predictions
from jqsim.training.run.runtime_check import verdict

_MOST_CLASSES = 40  # In a matrix. With more, the commonest mistakes are listed.
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1, p { overflow-wrap: anywhere; } h2 { margin-top: 2.2rem; } .note { color: #555; font-size: 14px; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
td, th { padding: .25rem .55rem; border-bottom: 1px solid #ddd; text-align: right; white-space: nowrap; }
th { vertical-align: bottom; white-space: normal; } .text { text-align: left; } .small { font-size: 14px; }
td.text { max-width: 30rem; white-space: normal; overflow-wrap: break-word; }
.verdict { padding: .6rem 1rem; border-left: 5px solid; } .good { border-color: #2a8; background: #e9f8f2; }
.bad { border-color: #c33; background: #fdecec; } .open { border-color: #d90; background: #fff6e0; }
svg { max-width: 100%; height: auto; } pre { font-size: 13px; overflow-x: auto; background: #f6f6f6; padding: 1rem; }
"""
Cell = str | tuple[str, str]  # Text, and with it a background.


def summary(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    metric, title, form = ("accuracy", "accuracy", ".2%") if metrics["classes"] else ("rmse", "RMS error", ".4g")
    stages = {"float": "Float", "ptq": "Post-training integer", "qat": "Trained integer"}
    return [
        *((f"{label} {title}", format(metrics[f"{stage}_{metric}"], form)) for stage, label in stages.items()),
        ("Weights", f"{metrics['weights']:,}"),
        ("MACs for one row", f"{sum(layer['macs'] for layer in metrics['layers']):,}"),
        ("File size", f"{metrics['file_bytes']:,} bytes"),
        *[("Sums that overflow", f"{sum(metrics.get('overflows', {}).values()):,}")] * ("overflows" in metrics),
    ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], left: int) -> str:
    """All text passes through here, and is escaped. The first `left` columns are not numbers."""

    def line(tag: str, cells: Sequence[Cell]) -> str:
        parts = []
        for position, cell in enumerate(cells):
            text, background = (cell, "") if isinstance(cell, str) else cell
            attributes = ' class="text"' * (position < left) + f' style="background: {background}"' * bool(background)
            parts.append(f"<{tag}{attributes}>{html.escape(text)}</{tag}>")
        return f"<tr>{''.join(parts)}</tr>\n" * bool(cells)

    body = line("th", headings) + "".join(line("td", row) for row in rows)
    return f'<div class="scroll{" small" * bool(headings)}"><table>{body}</table></div>'


def _bar(text: str, share: float) -> Cell:
    end = f"{min(max(share, 0), 1):.0%}"
    return text, f"linear-gradient(to right, #cfe3f5 {end}, transparent {end})"


def _layer(layer: dict[str, Any]) -> list[Cell]:
    noise, saturated, seen = layer["sqnr_db"], layer["saturated"], layer["accumulator_bits_seen"]
    worst, limit = layer["accumulator_bits"], layer["accumulator_limit"]
    return [
        layer["name"],
        layer["operator"],
        f"{layer['type']}\xa0{'x'.join(map(str, layer['shape'][1:]))}",
        *(f"{layer[key]:,}" if layer[key] else "" for key in ("macs", "weight_bytes")),
        "" if noise is None else _bar(f"{noise:.1f} dB", noise / 60),
        "" if saturated is None else (f"{saturated:.2%}", "#fff0c8" * (saturated > 0.01)),
        f"{seen} / {worst} / {limit}" if seen and worst else "",
        (str(limit - worst), "#fdd" * (worst > limit)) if seen and worst else "",
    ]


def _layers(metrics: dict[str, Any]) -> str:
    headings = ["layer", "operator", "output", "MACs", "weight bytes", "signal to noise", "saturated"]
    headings += ["accumulator bits: seen / worst / limit", "spare bits"]
    return f"""<h2>Layers</h2>{_table(headings, map(_layer, metrics["layers"]), 3)}
<p class="note">Measured on up to {MOST_ROWS} test rows, against the same graph and weights in float. The noise is
all that has built up by that layer, so a sharp drop marks the layer that costs most. A value is saturated where its
float counterpart lies outside the codes' range. No input can need more bits than the worst case; with fewer than 0 to
spare, some input may overflow.</p>"""


def _confusion(data: Dataset, values: np.ndarray) -> str:
    truth, found = data.test.y[:], predictions(values)
    names = [*data.classes, *(f"output {n}" for n in range(len(data.classes), int(found.max()) + 1))]
    if len(names) > _MOST_CLASSES:
        pairs, counts = np.unique(np.stack([truth, found], 1)[truth != found], axis=0, return_counts=True)
        listed = ([names[pairs[i, 0]], names[pairs[i, 1]], f"{counts[i]:,}"] for i in np.argsort(-counts)[:30])
        return f"<h2>Commonest confusions</h2>{_table(['true class', 'predicted', 'rows'], listed, 2)}"
    matrix, rows = np.zeros((len(data.classes), len(names)), int), []
    np.add.at(matrix, (truth, found), 1)
    for index, line in enumerate(matrix):
        hues = ("31, 119, 180" if column == index else "214, 39, 40" for column in range(len(names)))
        cells = [
            (f"{n:,}", f"rgba({hue}, {0.1 + 0.45 * n / line.sum():.2f})") if n else ""
            for n, hue in zip(line, hues, strict=True)
        ]
        rows.append([names[index], *cells, f"{line[index] / line.sum():.1%}" if line.any() else ""])
    note = '<p class="note">Rows are true classes, and columns the trained integer model\'s answers.</p>'
    return f"<h2>Confusion matrix</h2>{_table(['', *names, 'recall'], rows, 1)}{note}"


def _errors(targets: Rows, values: np.ndarray) -> str:
    rows = np.linspace(0, len(targets) - 1, min(len(targets), 500)).astype(int)
    pair = [
        (y.reshape(-1, *targets.row) * targets.scale + targets.offset).ravel() for y in (targets[rows], values[rows])
    ]
    chosen = np.random.default_rng(0).permutation(len(pair[0]))[:1000]
    return f"<h2>Outputs against targets</h2>{plots.scatter(pair[0][chosen], pair[1][chosen])}"


def _curves(metrics: dict[str, Any]) -> str:
    loss, score = ("cross-entropy", "accuracy") if metrics["classes"] else ("squared error", "RMS error")
    panels = {f"training {loss}": metrics["losses"], f"validation {score}": metrics["validation"]}
    panels = {label: phases for label, phases in panels.items() if any(phases.values())}
    return f"<h2>Training</h2>{plots.curves(panels)}" if panels else ""


def page(name: str, metrics: dict[str, Any], data: Dataset, values: np.ndarray, config: str) -> str:
    """`values` are the trained model's outputs on the test set."""
    checked, y = metrics["runtime"], data.test.y
    status = "open" if "skipped" in checked else "good" if checked.get("differing") == 0 else "bad"
    facts = [
        ("Rows", ", ".join(f"{len(split.x):,} {part}" for part, split in data.splits.items())),
        ("Shape of a row", str(data.shape)),
        *[("Columns", ", ".join(data.columns))] * bool(data.columns),
        *(("Note", note) for note in data.notes),
        *((key.title(), str(metrics[key])) for key in ("target", "seed", "devices")),
        ("Versions", ", ".join(f"{package} {number}" for package, number in metrics["versions"].items())),
    ]
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>jqsim: {html.escape(name)}</title><style>{_STYLE}</style>
<h1>{html.escape(name)}</h1>
<p class="verdict {status}">{html.escape(verdict(checked))}</p>
<p class="note">The check compares the exported file with the training forward pass, on this computer and on no device.
It and the scores below cover all {metrics["test_rows"]:,} test rows.</p>
{_table([], summary(metrics), 1)}
{_curves(metrics)}
{_layers(metrics)}
{_errors(y, values) if isinstance(y, Rows) else _confusion(data, values)}
<h2>The run</h2>{_table([], facts, 2)}
<h2>Config</h2><pre>{html.escape(config)}</pre>
</html>
"""
