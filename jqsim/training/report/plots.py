"""The report's pictures, as SVG."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

_PHASES = {"float": "float", "qat": "exact"}


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _svg(figure: Any) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def curves(panels: dict[str, dict[str, Sequence[float]]]) -> str:
    """Side by side: for each label, the values of each phase by epoch. The first is a loss."""
    from matplotlib.ticker import MaxNLocator

    figure = _figure(10, 3)
    for axes, (label, phases) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        start, values = 1, [*phases["float"], *phases["qat"]]
        for colour, (phase, name) in enumerate(_PHASES.items()):
            if len(part := phases[phase]):
                axes.plot(range(start, start + len(part)), part, f".-C{colour}", label=name)
                start += len(part)
        wide = 0 < 10 * min(values) < max(values) and "accuracy" not in label
        axes.set(xlabel="epoch", ylabel=label, yscale="log" if wide else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend(frameon=False)
    return _svg(figure)


def scatter(truth: np.ndarray, found: np.ndarray) -> str:
    figure = _figure(4.5, 4)
    axes, ends = figure.subplots(), [truth.min(), truth.max()]
    axes.plot(ends, ends, color="0.7", linewidth=1)
    axes.plot(truth, found, ".", markersize=3, alpha=0.6)
    axes.set(xlabel="target", ylabel="the trained integer model's output")
    return _svg(figure)
