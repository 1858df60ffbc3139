"""What a run found, as rows for the terminal and as one HTML page that needs no network."""

import html
import io
from typing import Any

from jqsim.training.runtime import verdict

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 56rem; margin: 2rem auto; padding: 0 1rem; }
td { padding: .25rem 2rem .25rem 0; border-bottom: 1px solid #ddd; } td + td { text-align: right; padding-right: 0; }
table { border-collapse: collapse; } svg { max-width: 100%; height: auto; }
pre { font-size: 13px; line-height: 1.3; overflow-x: auto; background: #f6f6f6; padding: 1rem; }
"""


def summary(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        ("Float accuracy", f"{metrics['float_accuracy']:.2%}"),
        ("Post-training integer accuracy", f"{metrics['ptq_accuracy']:.2%}"),
        ("Trained integer accuracy", f"{metrics['qat_accuracy']:.2%}"),
        ("Weights", f"{metrics['weights']:,}"),
        ("File size", f"{metrics['file_bytes']:,} bytes"),
        *[("Sums that overflow", f"{sum(metrics.get('overflows', {}).values()):,}")] * ("overflows" in metrics),
    ]


def _loss_curves(losses: dict[str, list[float]]) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 3), layout="constrained")
    axes, start = figure.subplots(), 1
    for phase, label in (("float", "float"), ("qat", "exact")):
        if values := losses[phase]:
            axes.plot(range(start, start + len(values)), values, marker=".", label=label)
            start += len(values)
    axes.set(
        xlabel="epoch",
        ylabel="mean cross-entropy",
        yscale="log" if min(losses["float"] + losses["qat"]) > 0 else "linear",
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def page(name: str, metrics: dict[str, Any], layers: str, config: str) -> str:
    rows = "".join(f"<tr><td>{label}</td><td>{value}</td></tr>" for label, value in summary(metrics))
    losses = metrics["losses"]
    curves = f"<h2>Training loss</h2>{_loss_curves(losses)}" if any(losses.values()) else ""
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>jqsim: {html.escape(name)}</title><style>{_STYLE}</style>
<h1>{html.escape(name)}</h1>
<p>Accuracy is on {metrics["test_rows"]:,} test rows. {html.escape(verdict(metrics["runtime"]))}</p>
<table>{rows}</table>
{curves}
<h2>Layers</h2><pre>{html.escape(layers)}</pre>
<h2>Config</h2><pre>{html.escape(config)}</pre>
</html>
"""
