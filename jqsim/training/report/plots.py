"""The report's plots, as SVG. Matplotlib is slow to import, so that waits until a plot is drawn."""

import io
from collections import defaultdict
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


def size_against_error(budget: dict[str, Any], gain: dict[str, Any] | None) -> str:
    """The measured choices of widths, with a line for each choice of activations. The arguments are the metrics'."""
    figure, families = _figure(9, 3.6), defaultdict[str, list[dict[str, Any]]](list)
    axes, choices = figure.subplots(), sorted(budget["choices"], key=lambda choice: choice["file_bytes"])

    def draw(points: Sequence[dict[str, Any]], style: str, label: str, **keywords: Any) -> None:
        if finite := [(point["file_bytes"], point["sqnr_db"]) for point in points if point["sqnr_db"] is not None]:
            axes.plot(*zip(*finite, strict=True), style, label=label, **keywords)

    for choice in choices:
        families[choice["label"].partition(",")[0]].append(choice)
    for label, members in families.items():
        draw(members, "o-", label, linewidth=1)
    too_large = [choice for choice in choices if budget["ram"] and choice["arena_bytes"] > budget["ram"]]
    draw(too_large, "xk", "over the budget of RAM", markersize=10)
    (chosen,) = (choice for choice in choices if choice["chosen"])
    draw([chosen], "ok", "chosen", markersize=13, fillstyle="none")
    if gain:
        ends = [chosen | {"sqnr_db": gain[key]} for key in ("before_db", "after_db")]
        draw(ends, "*-C3", "refined, on held-out rows", markersize=13, markevery=[-1], linewidth=1)
    # A budget far above every choice would squeeze them all into one corner.
    if budget["flash"] and budget["flash"] < 3 * choices[-1]["file_bytes"]:
        axes.axvline(budget["flash"], color="0.4", linestyle="--", linewidth=1, label="budget of flash")
    axes.set(xlabel="file size in bytes", ylabel="signal to error in dB (higher is better)")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params("x", nbins=6)
    axes.margins(0.08)
    figure.legend(loc="outside right upper", frameon=False)
    return _svg(figure)


def memory_by_layer(arena: dict[str, Any], size: int) -> str:
    """What is in the arena while each layer runs. Layers go by their numbers, since a plot must hold no user's text."""
    from matplotlib.ticker import MaxNLocator

    figure, layers = _figure(9, 3.2), arena["layers"]
    axes, edges, top = figure.subplots(), np.arange(len(layers) + 1) + 0.5, np.zeros(len(layers))
    parts = {
        "persistent data": [arena["persistent_bytes"]] * len(layers),
        "activations": [layer["activation_bytes"] for layer in layers],
        "scratch buffers": [layer["scratch_bytes"] for layer in layers],
    }
    for colour, (label, sizes) in zip(("0.75", "C0", "C1"), parts.items(), strict=True):
        axes.stairs(top + sizes, edges, baseline=top, fill=True, color=colour, label=label)
        top = top + sizes
    axes.axhline(size, color="0.3", linestyle="--", linewidth=1, label="the arena")
    axes.plot(top.argmax() + 1, top.max(), "vC3", markersize=9, label=f"the peak, at layer {top.argmax() + 1}")
    axes.set(xlabel="layer, in running order", ylabel="bytes in use", xlim=edges[[0, -1]], ylim=(0, 1.1 * size))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    figure.legend(loc="outside right upper", frameon=False, reverse=True)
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
