"""Give the weights of a quantized model the types that rules ask for. Its activations keep their scales."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jqsim.engine.model import Contents, IntegerModel, contents
from jqsim.errors import Error
from jqsim.ir.expressions import Path
from jqsim.ir.graph import Graph, Node
from jqsim.ir.tensor import Quant, Tensor
from jqsim.lowering.rules import Rule, check_widths, settings
from jqsim.lowering.widths import weights_form
from jqsim.numerics.wide import wide
from jqsim.ops.weighted import Weighted
from jqsim.quantization.plan import along
from jqsim.quantization.scales import starting_scale
from jqsim.targets import Target


def has_own_weights(graph: Graph, node: Node) -> bool:
    """Whether the node is a layer with constant, signed weights that have no zero point."""
    if not isinstance(node.op, Weighted) or node.inputs[1] not in graph.weights(node):
        return False
    site = graph.site(node, dict.fromkeys((*node.inputs, node.output)))  # type: ignore[arg-type]
    return graph.tensors[node.inputs[1]].scaled and not node.op.has_weight_offset(site)


def with_weight_types(
    model: IntegerModel, rules: Sequence[Rule], target: Target
) -> tuple[IntegerModel, dict[Path, Any]]:
    """The model with those weights rounded anew, and the real values that they and their biases had before."""
    own = contents(model)
    graph, tensors, reals = own.graph, list(own.graph.tensors), dict[Path, Any]()
    names = {node.output: [graph.name(node)] for node in graph.all_nodes}
    readers = defaultdict[int, list[Node]](list)
    for node in graph.all_nodes:
        if has_own_weights(graph, node):
            readers[node.inputs[1]].append(node)
    if not readers and any(rule.weights for rule in rules):
        raise Error("No layer of this model has int8 or int4 weights to narrow. Quantize its float model instead.")
    check_widths(rules, names, [node.output for nodes in readers.values() for node in nodes], ())
    quants, constants = jax.device_get((dict(own.quants), dict(own.constants)))
    own = own._replace(quants=quants, constants=constants)
    for index, nodes in readers.items():
        first, asked = nodes[0], settings(rules, [name for node in nodes for name in names[node.output]])
        if asked.keys().isdisjoint({"weights", "per_channel"}):
            continue
        operands, asked = [tensors[i] for i in first.inputs], {"weights": tensors[index].int_type.name} | asked
        if asked["weights"] == tensors[index].int_type.name:
            asked.setdefault("per_channel", tensors[index].per_channel)
        weights, _ = weights_form(first.op, operands, tensors[first.output], asked, target)
        if weights != tensors[index]:
            reals |= _round_anew(own, tensors, nodes, weights)
    if not reals:
        return model, {}
    return IntegerModel(
        dataclasses.replace(graph, tensors=tuple(tensors)), own.target, quants, constants, own.source
    ), reals


def _round_anew(model: Contents, tensors: list[Tensor], nodes: Sequence[Node], weights: Tensor) -> dict[Path, Any]:
    """Change these layers' weights and biases in `model` and `tensors`, and return their old values."""
    (_, index, _), axis, rank = nodes[0].inputs, nodes[0].op.channel_axis, len(weights.shape)
    old = model.quants[index].scale
    real = model.constants[index] * along(old, rank, axis)
    scale: Any = starting_scale(real, weights.int_type, axis if weights.per_channel else None)
    scale = np.where(scale > 0, scale, old if weights.per_channel else old.max())
    codes = weights.int_type.nearest(real / along(np.where(scale > 0, scale, 1), rank, axis))
    tensors[index], model.constants[index] = weights, codes.astype(np.int8)
    model.quants[index] = Quant(scale, model.quants[index].zero_point)
    reals: dict[Path, Any] = {(weights.name,): real}
    for bias, x in {node.inputs[2]: node.inputs[0] for node in nodes}.items():
        if bias not in model.constants or any(
            bias in node.inputs for node in model.graph.all_nodes if node not in nodes
        ):
            raise Error(f"The bias {tensors[bias].name!r} is not its layer's own. Leave that layer out of the rules.")
        before = np.asarray(model.constants[bias]).astype(np.float64) * old
        codes = np.rint(np.divide(before, scale, out=np.zeros_like(before), where=scale > 0))
        is_wide = tensors[bias].dtype == "int64"
        model.constants[bias] = (
            wide(codes.astype(np.int64)) if is_wide else codes.clip(1 - 2**31, 2**31 - 1).astype("i4")
        )
        if tensors[bias].scaled:
            tensors[bias] = dataclasses.replace(tensors[bias], per_channel=weights.per_channel)
            model.quants[bias] = Quant(model.quants[x].scale * scale, model.quants[bias].zero_point)
        reals[tensors[bias].name,] = np.float32(before * model.quants[x].scale)
    return reals
