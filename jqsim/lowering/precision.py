"""The pass that decides which layers get 16 bits when no rule says otherwise.

Eight bits suit convolutional networks, and this pass leaves those alone. They do not suit these places:

- Attention. An int8 probability has steps of 1/256, and a score's error is exponentiated.
- The residual stream between norms, and the dense layers that read those norms. In a trained transformer, a few of
  these channels are far larger than the rest.
- A loop over time, in which the state's rounding error builds up from step to step.
- A divisor, and the input of a logarithm or a root, whose small values matter as much as their large ones.

The choice follows from the model's structure and not from its data, so a stored state fits any calibration.
"""

import dataclasses
from collections.abc import Sequence

from jqsim.ir.composite import TRUTH_VALUES
from jqsim.ir.float_model import FloatModel
from jqsim.ir.graph import Node
from jqsim.lowering.rules import Rule, layer_names, settings
from jqsim.ops.composites import LayerNorm
from jqsim.ops.division import Divide
from jqsim.ops.formulas import Function
from jqsim.ops.indexing import Gather
from jqsim.ops.loops import step_counts
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.weighted import FullyConnected, Weighted


def widen(model: FloatModel) -> FloatModel:
    """Mark the layers in those places, and the layers that lead to them, back to the nearest one with weights."""
    graph = model.graph
    producers = {node.output: node for node in graph.nodes}
    inputs_too = {i for node in graph.nodes for i in _needs_small_values(node)}
    waiting = [*model.wide, *inputs_too, *step_counts(graph)]
    for node in graph.nodes:
        if isinstance(node.op, BatchMatmul):
            waiting += [node.output, *node.inputs]
        elif _is_norm_of_stream(node, producers):
            waiting.append(node.inputs[0])
        elif isinstance(node.op, FullyConnected) and _is_norm_of_stream(
            _computed_by(node.inputs[0], producers), producers
        ):
            waiting.append(node.output)
    wide = set[int]()
    while waiting:
        index = waiting.pop()
        if index in wide or index not in producers or graph.tensors[index].dtype != "float32":
            continue
        node = producers[index]
        if model.bounds.get(index) == TRUTH_VALUES:
            continue
        wide.add(index)
        if isinstance(node.op, FullyConnected):
            source = _computed_by(node.inputs[0], producers)
            if source and not isinstance(source.op, Weighted) and source.op.activation == "none":
                waiting.append(node.inputs[0])
        elif not isinstance(node.op, Weighted | LayerNorm) and node.op.activation == "none":
            waiting += node.inputs
    return dataclasses.replace(model, wide=frozenset(wide | inputs_too.intersection(graph.inputs)))


def widen_curves_by_rules(model: FloatModel, rules: Sequence[Rule]) -> FloatModel:
    """A curve has another expansion in 16 bits, so a rule for its type must be read before it is expanded."""
    names, wide = layer_names(model), set(model.wide)
    for node in model.graph.nodes:
        asked = settings(rules, names[node.output]).get("activations") if isinstance(node.op, Function) else None
        if asked == "int16":
            wide.add(node.output)
        elif asked:
            wide.discard(node.output)
    return dataclasses.replace(model, wide=frozenset(wide))


def _needs_small_values(node: Node) -> tuple[int, ...]:
    if isinstance(node.op, Divide):
        return node.inputs
    return node.inputs if isinstance(node.op, Function) and node.op.formula.needs_positive_input else ()


def _computed_by(index: int, producers: dict[int, Node]) -> Node | None:
    """The node that computed a tensor's values, before any that only moved them."""
    node = producers.get(index)
    while node and node.op.selects and len(node.inputs) == 1:
        node = producers.get(node.inputs[0])
    return node


def _is_norm_of_stream(node: Node | None, producers: dict[int, Node]) -> bool:
    """A norm of the model's input, or of a convolution's result, is not on a residual stream."""
    source = _computed_by(node.inputs[0], producers) if node and isinstance(node.op, LayerNorm) else None
    return source is not None and not isinstance(source.op, Weighted | Gather) and source.op.activation == "none"
