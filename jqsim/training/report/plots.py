"""The report's plots, as SVG. Matplotlib is slow to import, so that waits until a plot is drawn."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

_PHASE_LABELS = {"float": "float", "qat": "exact"}


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _svg(figure: Any) -> str:
    """The figure as an <svg> element, without the XML header of a file."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    text = buffer.getvalue()
    return text[text.index("<svg") :]


def curves(panels: dict[str, dict[str, Sequence[float]]]) -> str:
    """One panel for each label, side by side. A panel has each phase's values by epoch, one phase after the other."""
    from matplotlib.ticker import MaxNLocator

    figure = _figure(10, 3)
    for axes, (label, phases) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        first_epoch = 1
        for colour, (phase, phase_label) in enumerate(_PHASE_LABELS.items()):
            values = phases[phase]
            if values:
                axes.plot(range(first_epoch, first_epoch + len(values)), values, f".-C{colour}", label=phase_label)
                first_epoch += len(values)
        all_values = [*phases["float"], *phases["qat"]]
        logarithmic = 0 < 10 * min(all_values) < max(all_values) and "accuracy" not in label
        axes.set(xlabel="epoch", ylabel=label, yscale="log" if logarithmic else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend(frameon=False)
    return _svg(figure)


def scatter(targets: np.ndarray, outputs: np.ndarray) -> str:
    """Outputs against their targets, with the diagonal on which a perfect model's would lie."""
    figure = _figure(4.5, 4)
    axes = figure.subplots()
    diagonal = [targets.min(), targets.max()]
    axes.plot(diagonal, diagonal, color="0.7", linewidth=1)
    axes.plot(targets, outputs, ".", markersize=3, alpha=0.6)
    axes.set(xlabel="target", ylabel="the trained integer model's output")
    return _svg(figure)
