"""Say when a run's model is ruined, which matching the runtime's integers does not rule out."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from jqsim.engine.ports import Port
from jqsim.formats.arrays import blocks
from jqsim.ops.softmax import Softmax
from jqsim.ptq import layerwise, teacher
from jqsim.ptq.refining import Gain
from jqsim.quantization.health import RUINED, QuantizationWarning, output_damage
from jqsim.quantization.module import TrainableModel, float_state
from jqsim.quantization.plan import Plan
from jqsim.quantization.state import float_constants
from jqsim.targets import is_custom
from jqsim.training.data.rows import Dataset, Rows
from jqsim.training.report.measures import MAX_MEASURED_ROWS, Measures

_MOST_CLIPPED = 0.02  # A range may clip this fraction of the values without a warning.
_FEWEST_CLIPPED = 3  # In a small test set, fewer values than this may be chance.
_LEAST_DB = 20  # Clipping is harmless if the layer or the model's output keeps this ratio of signal to error.
_MOST_ERROR_SHARE = 0.25  # Clipped outputs may cause this share of the squared error.
_MOST_GROWTH = 1.5  # A scale that training raises by more than this factor was calibrated too small.
# The library's advice is for scripts. These patterns turn it into the config's terms.
_CONFIG_TERMS = {
    r"jq\.Rule\(('[^']*'), ([^)]*)\)": r"{ pattern = \1, \2 } in quantization.rules",
    r"\b(scale|zero_point|activations)=": r"\1 = ",
    r"\b(method|percentile)=": r"quantization.\1=",
    r"qat\.noise\(x\)": "The report",
}
_COMMAND_TERMS = {
    r"jq\.Rule\('\.\*', activations='int16'\)": "--activations int16",
    r"\b([Cc]alibrate) with method=": r"\1 in Python, with jq.prepare's method=",
    r"qat\.noise\(x\)": "The report",
}


@contextlib.contextmanager
def caught_warnings() -> Iterator[list[str]]:
    """Yield a list, which gets the text of each `QuantizationWarning` from the enclosed code when that ends."""
    found: list[str] = []
    with warnings.catch_warnings(record=True, action="always", category=QuantizationWarning) as caught:
        yield found
    for warning in caught or ():
        if issubclass(warning.category, QuantizationWarning):
            found.append(str(warning.message))
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def in_command_terms(text: str) -> str:
    """A warning from calibration, for a user of `jqsim quantize`."""
    for pattern, replacement in _COMMAND_TERMS.items():
        text = re.sub(pattern, replacement, text)
    return text


def in_config_terms(text: str, data: Dataset, rows: np.ndarray) -> str:
    """A warning from calibration on these training `rows`, for the author of a config."""
    for pattern, replacement in _CONFIG_TERMS.items():
        text = re.sub(pattern, replacement, text)
    if np.ndim(data.train.x.scale):  # The columns are standardized already.
        way_out = "An outlier in a column inflates its deviation and so shrinks it. Correct or drop such rows"
    else:
        way_out = 'Set data.normalize = "standard"'
    text = text.replace("Standardize each before the model", way_out)
    if data.columns:  # A name says more than a position among the columns that were kept.
        names = {str(position): repr(name) for position, name in enumerate(data.columns)}

        def named(columns: re.Match[str]) -> str:
            return re.sub(r"\d+", lambda number: names.get(number[0], number[0]), columns[0])

        text = re.sub(r"\bcolumns? \d+(, \d+)*( and \d+\b(?! more))?", named, text)
    return re.sub(
        r"row (\d+) of the calibration data", lambda row: data.place(data.train.x.index[rows[int(row[1])]]), text
    )


def after_refining(problems: list[str], qat: TrainableModel, gain: Gain, inputs: Sequence[np.ndarray]) -> list[str]:
    """Those of calibration's warnings that still hold for the refined model. A fault of the data always does."""
    others = [text for text in problems if not text.startswith(RUINED)]
    if others == problems or gain.after_db <= gain.before_db:
        return problems
    plan, step = qat._plan, -(-len(inputs[0]) // MAX_MEASURED_ROWS)
    rows, wanted = teacher.as_graph_rows(plan, [x[::step] for x in inputs]), layerwise.watched(plan)
    expected = teacher.float_values(plan, float_constants(plan, float_state(qat).variables), rows, wanted)
    found = teacher.exact_values(plan, qat._state(), rows, wanted, plan.graph.outputs)
    if not output_damage(plan, teacher.outputs_of(plan, expected), teacher.outputs_of(plan, found)):
        return others
    return [text if text in others else f"{text} Refining did not mend that." for text in problems]


def after_training(
    qat: TrainableModel, port: Port, measures: Measures, data: Dataset, outputs: np.ndarray
) -> list[str]:
    """At most one warning on the trained model. `outputs` are the real values of its output `port` on the test set."""
    plan, problem = qat._plan, _short_of_targets(qat, port, data, outputs)
    # A model with narrow types or custom arithmetic is meant to differ from its float graph.
    is_narrow = any(tensor.narrow or tensor.dtype == "int4" for tensor in plan.graph.tensors)
    if not (is_narrow or is_custom(plan.target)):
        problem = problem or _clipping_layer(plan, measures) or _far_from_float(plan, measures)
    return [problem] if problem else []


def _widen(plan: Plan, name: str) -> str:
    if plan.loaded.quants:
        return "A file keeps the range of its output. Bring the targets into that range, or train the float model."
    return (
        "Raise train.float_epochs, so that calibration sees the values that training needs, or pin a wider range "
        f"with {{ pattern = {name!r}, scale = ..., zero_point = ... }} in quantization.rules."
    )


def _short_of_targets(qat: TrainableModel, port: Port, data: Dataset, outputs: np.ndarray) -> str:
    """Whether much of the error comes from targets that lie outside the output's range.

    Noisy targets do so in a healthy model too. So they count only if training pushed against the range: if their
    outputs stand at its end, or if its scale has grown much since calibration.
    """
    plan, targets = qat._plan, data.test.y
    if not isinstance(targets, Rows) or port.scale is None:
        return ""
    (index,) = plan.graph.outputs
    number, group = next((number, group) for number, group in enumerate(plan.groups) if index in group.members)
    if group.fixed_scale and not (group.pinned or plan.loaded.quants):  # This is a curve's own range, as a sigmoid's.
        return ""
    has_grown = port.scale > _MOST_GROWTH * float(qat.activation_scales[...][number])
    codes = plan.graph.tensors[index].int_type
    ends = [(code - port.zero_point) * port.scale for code in (codes.min, codes.max)]
    count, clipped_error, error, farthest = 0, 0.0, 0.0, (0.0, 0.0, 0.0)
    for block in blocks(targets.shape):
        wanted = targets[block].astype(np.float64)
        got, reachable = outputs[block].reshape(wanted.shape), wanted.clip(*ends)
        gaps = np.abs(wanted - reachable)
        gaps *= (gaps > port.scale) & (has_grown | (np.abs(got - reachable) < port.scale / 2))
        count += int(np.count_nonzero(gaps))
        clipped_error, error = clipped_error + np.square(gaps).sum(), error + np.square(wanted - got).sum()
        end, target = ((x * targets.scale + targets.offset).flat[gaps.argmax()] for x in (reachable, wanted))
        farthest = max(farthest, (gaps.max(), end, target))
    if count < max(_FEWEST_CLIPPED, _MOST_CLIPPED * outputs.size) or clipped_error < _MOST_ERROR_SHARE * error:
        return ""
    return (
        f"The range of the output {port.name!r} clips: it ends at {farthest[1]:.3g}, and the targets reach "
        f"{farthest[2]:.3g}. On the test set, {count / outputs.size:.0%} of the values stop short of their targets. "
        f"{_widen(plan, plan.graph.tensors[index].name)}"
    )


def _clipping_layer(plan: Plan, measures: Measures) -> str:
    """The first layer whose clipping costs much. Values that only a saturating curve or a maximum reads may clip."""
    if all(measures.noise[index].sqnr_db >= _LEAST_DB for index in plan.graph.outputs if index in measures.noise):
        return ""
    scores = {node.inputs[0] for node in plan.graph.nodes if isinstance(node.op, Softmax)}  # A mask clips on purpose.
    for index, noise in measures.noise.items():
        matters = any(group.observed.get(index) == np.inf and scores.isdisjoint(group.members) for group in plan.groups)
        if matters and noise.clipped > _MOST_CLIPPED and noise.sqnr_db < _LEAST_DB:
            name = plan.graph.tensors[index].name
            return (
                f"The range of layer {name!r} clips: after training, {noise.clipped:.0%} of its values on the test "
                f"set lie outside it. {_widen(plan, name)}"
            )
    return ""


def _far_from_float(plan: Plan, measures: Measures) -> str:
    clause = output_damage(plan, measures.float_outputs, measures.integer_outputs)
    return clause and (
        f"The trained model is far from its own graph run in float: on the test set, {clause}. "
        "The report shows the layer at which the error grows."
    )
