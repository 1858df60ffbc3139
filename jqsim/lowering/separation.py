"""Passes that add a copy where two tensors cannot be one, or cannot have one scale."""

from collections import Counter

from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import Draft, Layer, rewrite, to_draft, with_draft
from jqsim.ops.builder import Builder
from jqsim.ops.conversions import Requantize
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
    operands = _operands_on_its_scale(layer)
    if not operands or len(layer.inputs) < 2:
        return layer
    setters = {_on_same_scale(x)[-1] for x in operands}
    has_constant = len(operands) < len(layer.inputs)
    if len(setters) == 1 and not (has_constant and any(map(_has_fixed_scale, setters))):
        return layer
    for position, x in enumerate(layer.inputs):
        if isinstance(x, Layer) and any(uses[y] > 1 or _has_fixed_scale(y) for y in _on_same_scale(x)):
            layer.inputs[position] = Builder(layer.origin).add(Requantize(), x)
    return layer


def _operands_on_its_scale(layer: Layer) -> list[Layer]:
    """The layers whose codes this one passes on unchanged."""
    if layer.op is None or not layer.op.shares_quant:
        return []
    return [x for x in layer.inputs if isinstance(x, Layer) and x.dtype == "float32"]


def _has_fixed_scale(layer: Layer) -> bool:
    return layer.op is not None and layer.op.fixed_output is not None


def _on_same_scale(layer: Layer) -> list[Layer]:
    """This layer and those before it that have its scale. The last in the list is one that sets the scale."""
    found = [layer]
    for x in found:
        found.extend(y for y in dict.fromkeys(_operands_on_its_scale(x)) if y not in found)
    return sorted(found, key=lambda x: not _operands_on_its_scale(x))
