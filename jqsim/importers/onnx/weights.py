"""Decide which of an ONNX file's arrays are weights. The file does not say: it stores a mask as it does a kernel."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from jqsim.importers.steps import Step, Weight
from jqsim.lowering.masks import SOFTMAX_MASK

_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "PRelu", "GRU", "LSTM", "RNN"}
_WEIGHTED |= {f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS")}
_STATISTICS = {3: "mean", 4: "var"}  # These are a BatchNormalization's operands, by the names that Flax gives them.
# From these positions on, an operator's operands are shapes, options or a state to start from.
_FIRST_OPTION = {"Range": 0, "RotaryEmbedding": 1, "Resize": 1, "Pad": 1, "Attention": 3, "GRU": 4, "RNN": 4}
_MADE_UP_NAME = re.compile(r"(onnx::|/|val_|const).*|.*Constant.*|\d+")


def find_weights(steps: Sequence[Step], arrays: Mapping[str, np.ndarray]) -> dict[str, Weight]:
    """The weights among the arrays. Each belongs to the first layer that reads it."""
    options, weights = _options(steps), {}
    for step in steps:
        for position, name in enumerate(step.inputs):
            if name in weights or name in options or name not in arrays or arrays[name].dtype != np.float32:
                continue
            if step.operator == "BatchNormalization" and position in _STATISTICS:
                weights[name] = Weight(step.layer, _STATISTICS[position], arrays[name], trains=False)
            elif _trains(name, arrays[name], step.operator):
                weights[name] = Weight(step.layer, name.removeprefix(step.layer + "."), arrays[name])
    return weights


def _trains(name: str, values: np.ndarray, reader: str) -> bool:
    if not values.size or not np.isfinite(values).all():
        return False
    if name.endswith((".weight", ".bias")):
        return True
    if ((values == 0) | (values <= SOFTMAX_MASK)).all() and values.any():
        return False
    is_plain = bool(np.isin(values, (0, 1)).all())  # Exporters fold zeros and ones, such as a mask's, into constants.
    if reader in _WEIGHTED:
        return not is_plain or reader != "MatMul"
    return values.size > 1 and not (is_plain and _MADE_UP_NAME.fullmatch(name))


def _options(steps: Sequence[Step]) -> set[str]:
    """The values that some option is computed from."""
    found: set[str] = set()
    for step in reversed(steps):
        if step.operator not in ("Shape", "Size") and not found.isdisjoint(step.outputs):
            found.update(step.inputs)
        found.update(step.inputs[_FIRST_OPTION.get(step.operator, len(step.inputs)) :])
        found.discard("")
    return found
