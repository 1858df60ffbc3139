"""Passes that add a copy where two tensors cannot be one, or cannot have one scale."""

from collections import Counter

import numpy as np

from jqsim.ir.composite import TRUTH_VALUES
from jqsim.ir.expressions import Expr
from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import Draft, Layer, rewrite, to_draft, with_draft
from jqsim.ops.builder import Builder
from jqsim.ops.conversions import Requantize
from jqsim.ops.loops import Carry, Next
from jqsim.ops.movement import Reshape


def separate_scales(model: FloatModel) -> FloatModel:
    """Requantize each operand of a concatenation, a maximum or the like that cannot take on the result's scale.

    That is an operand whose scale the runtime fixes, or one that other layers also read, since a shared scale would be
    coarser for those layers too.
    """
    return rewrite(model, _separate_scales)


def separate_outputs(model: FloatModel) -> FloatModel:
    """Copy each output that is also an input or an earlier output. A runtime needs each in a tensor of its own."""
    inputs, outputs = to_draft(model)
    copies = [
        Builder(y.origin).add(Reshape(y.shape), y) if y in (*inputs, *outputs[:i]) else y for i, y in enumerate(outputs)
    ]
    return with_draft(model, Draft(inputs, copies))


def _separate_scales(layer: Layer, uses: Counter[Layer]) -> Layer:
    if isinstance(layer.op, Next):  # A carry shares its scale with its first value and with each later one.
        value = layer.inputs[1]
        if isinstance(value, Layer) and any(map(_has_fixed_scale, _on_same_scale(value))):
            layer.inputs[1] = Builder(layer.origin).add(Requantize(), value)
        return layer
    operands, data = _operands_on_its_scale(layer), layer.op.data(layer.inputs) if layer.op else []
    before = _on_same_scale(operands[0]) if operands and len(data) == 1 else []
    averages_truth_values = layer.op is not None and not layer.op.selects and any(x.bound for x in before)
    if averages_truth_values or (isinstance(layer.op, Carry) and any(map(_has_fixed_scale, before))):
        layer.inputs[0] = Builder(layer.origin).add(Requantize(), operands[0])
    if not operands or len(data) < 2 or layer.part:  # A mask's constant is meant to saturate.
        return layer
    setters = {_on_same_scale(x)[-1] for x in operands}
    has_constant = len(operands) < len(data)
    if all(x.bound == TRUTH_VALUES for x in setters) and all(map(_is_truth_or_layer, data)):
        return layer
    if len(setters) == 1 and not (has_constant and any(map(_has_fixed_scale, setters))):
        return layer
    for position, x in enumerate(layer.inputs):
        if x in operands and any(uses[y] > 1 or _has_fixed_scale(y) for y in _on_same_scale(x)):
            layer.inputs[position] = Builder(layer.origin).add(Requantize(), x)
    return layer


def _operands_on_its_scale(layer: Layer) -> list[Layer]:
    """The layers whose codes this one passes on unchanged."""
    if layer.op is None or not layer.op.shares_quant:
        return []
    return [x for x in layer.inputs if isinstance(x, Layer) and x.dtype == "float32"]


def _has_fixed_scale(layer: Layer) -> bool:
    return layer.bound is not None or (layer.op is not None and layer.op.fixed_output is not None)


def _is_truth_or_layer(x: Layer | Expr) -> bool:
    return isinstance(x, Layer) or (x.known is not None and bool(np.isin(x.known, (0, 1)).all()))


def _on_same_scale(layer: Layer) -> list[Layer]:
    """This layer and those before it that have its scale. The last in the list is one that sets the scale."""
    found = [layer]
    for x in found:
        found.extend(y for y in dict.fromkeys(_operands_on_its_scale(x)) if y not in found)
    return sorted(found, key=lambda x: not _operands_on_its_scale(x))
