"""A report, as one HTML page that needs no network. The layouts are in the `.jinja` files."""

from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from jqsim.engine.model import IntegerModel
from jqsim.lowering.rules import Rule
from jqsim.text import printable
from jqsim.training.data.rows import Dataset, Rows
from jqsim.training.data.scores import predictions
from jqsim.training.report import plots, summary
from jqsim.training.report.measures import MAX_MEASURED_ROWS

_MAX_MATRIX_CLASSES = 40  # With more classes, the page lists the commonest mistakes in place of a matrix.
_MAX_LISTED_MISTAKES = 30


def _confusions(data: Dataset, outputs: np.ndarray) -> dict[str, Any]:
    """The template's "matrix" and the "class_names" of its columns, or else its list of "mistakes"."""
    truth, predicted = data.test.y[:], predictions(outputs)
    # A model may have more outputs than the data has classes.
    names = [*data.classes, *(f"output {n}" for n in range(len(data.classes), int(predicted.max()) + 1))]
    if len(names) > _MAX_MATRIX_CLASSES:
        wrong = np.stack([truth, predicted], axis=1)[truth != predicted]
        pairs, counts = np.unique(wrong, axis=0, return_counts=True)
        commonest = np.argsort(-counts)[:_MAX_LISTED_MISTAKES]
        return {"mistakes": [(names[pairs[i, 0]], names[pairs[i, 1]], counts[i]) for i in commonest]}
    matrix = np.zeros((len(data.classes), len(names)), int)
    np.add.at(matrix, (truth, predicted), 1)
    return {"matrix": matrix.tolist(), "class_names": names}


def _scatter_plot(targets: Rows, outputs: np.ndarray) -> str:
    """Up to 1,000 outputs against their targets, in the targets' own units."""
    rows = np.linspace(0, len(targets) - 1, min(len(targets), 500)).astype(int)
    truth, predicted = (
        (values.reshape(-1, *targets.row_shape) * targets.scale + targets.offset).ravel()
        for values in (targets[rows], outputs[rows])
    )
    chosen = np.random.default_rng(0).permutation(len(truth))[:1000]
    return plots.scatter(truth[chosen], predicted[chosen])


def _training_curves(metrics: dict[str, Any]) -> str | None:
    loss, score = ("cross-entropy", "accuracy") if metrics["classes"] else ("squared error", "RMS error")
    panels = {f"training {loss}": metrics["losses"], f"validation {score}": metrics["validation"]}
    panels = {label: phases for label, phases in panels.items() if any(phases.values())}
    return plots.curves(panels) if panels else None


def _page(template: str, name: str, metrics: dict[str, Any], **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jqsim.training.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"format_as": format, "printable": printable, "in_decibels": summary.in_decibels}
    check = {"verdict": summary.verdict(metrics["runtime"]), "check_failed": summary.check_failed(metrics["runtime"])}
    if metrics["budget"]:
        values["sizes_svg"] = plots.size_against_error(metrics["budget"], metrics["refining"])
    if metrics["arena"] and metrics["arena"]["peak"]:
        values["memory_svg"] = plots.memory_by_layer(metrics["arena"], metrics["arena_bytes"])
    html = environment.get_template(template).render(name=name, metrics=metrics, **check, **values)
    return html.encode(errors="replace")


def render(name: str, metrics: dict[str, Any], data: Dataset, outputs: np.ndarray, config: str) -> bytes:
    """The page of the run `name`. `outputs` are those of the trained model on the test set."""
    if isinstance(data.test.y, Rows):
        errors = {"scatter_svg": _scatter_plot(data.test.y, outputs)}
    else:
        errors = _confusions(data, outputs)
    return _page(
        "page.html.jinja",
        name,
        metrics,
        data=data,
        config=config,
        summary=summary.summary_rows(metrics),
        rules=summary.rules_in_toml(metrics["budget"]["rules"]) if metrics["budget"] else [],
        curves_svg=_training_curves(metrics),
        measured_rows=f"up to {MAX_MEASURED_ROWS} test rows",
        **errors,
    )


def render_quantized(
    name: str, metrics: dict[str, Any], model: IntegerModel, facts: list[tuple[str, str]], rules: Sequence[Rule]
) -> bytes:
    """The page for a file that `jqsim quantize` wrote. `facts` say how it was made, each as a label and a text."""
    return _page(
        "quantized.html.jinja",
        name,
        metrics,
        facts=facts,
        summary=summary.quantizing_rows(metrics),
        rules=summary.rules_in_python(rules),
        ports=[*(("input", port) for port in model.inputs), *(("output", port) for port in model.outputs)],
        measured_rows=f"{metrics['measured_rows']:,} of the calibration rows",
    )
