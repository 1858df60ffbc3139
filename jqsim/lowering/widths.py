"""Give a captured graph the types that the rules ask for, in forms that the target runs."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jqsim import targets
from jqsim.capture import Captured
from jqsim.engine.program import find_row
from jqsim.ir.graph import Graph, Node
from jqsim.ir.op import Op
from jqsim.ir.tensor import Tensor
from jqsim.lowering.rules import Rule, check_all_match, settings
from jqsim.numerics.dtypes import NARROW_TYPES
from jqsim.ops.conversions import Requantize
from jqsim.ops.weighted import Weighted
from jqsim.quantization.plan import Group, Widths, distinct, join
from jqsim.targets import Target


def assign(captured: Captured, rules: Sequence[Rule], target: Target) -> Widths:
    """A layer computes in its output's type, int8 or int16, and gets a QUANTIZE for each operand of the other.

    A narrower type is kept in an int8. Weights of up to 4 bits are kept in an int4, if the target runs that.
    """
    graph = captured.graph
    scaled = [*graph.inputs, *(node.output for node in graph.nodes if not node.op.shares_quant)]
    weighted = [node.output for node in graph.nodes if isinstance(node.op, Weighted)]
    check_all_match(rules, *([graph.tensors[i].name for i in part] for part in (graph.activations, weighted, scaled)))
    wanted = {index: settings(rules, graph.tensors[index].name) for index in graph.activations}
    tensors, nodes, per_tensor, converted = list(graph.tensors), list[Node](), set[int](), dict[tuple[int, str], int]()
    powers = {index for index in scaled if wanted[index].get("power_of_two")}

    def as_type(index: int, dtype: str, reader: Node) -> int:
        if tensors[index].dtype != dtype and (index, dtype) not in converted:
            converted[index, dtype] = len(tensors)
            nodes.append(Node(Requantize(), (index,), (len(tensors),)))
            powers.update([len(tensors)] * (index in powers or reader.output in powers))
            tensors.append(Tensor(f"{tensors[index].name}:{dtype}", tensors[index].shape, dtype))
        return converted.get((index, dtype), index)

    for index in graph.inputs:
        default = "int16" if set(_reader_types(graph, index, wanted)) == {"int16"} else "int8"
        tensors[index] = _holding(tensors[index], wanted[index].get("activations", default))
    for node in graph.nodes:
        op, asked, operands = node.op, wanted[node.output], [i for i in node.inputs if i not in captured.constants]
        name = asked.get("activations", "int8")
        if op.shares_quant or (op.fixed_output and name != "int16"):
            name = "int16" if op.shares_quant and "int16" in (tensors[i].dtype for i in operands) else "int8"
        result = tensors[node.output] = _holding(tensors[node.output], name)
        inputs = tuple(as_type(i, result.dtype, node) if i in operands else i for i in node.inputs)
        for position, index in enumerate(inputs):
            if index in captured.constants and op.kind != "prelu":
                dtype = {"int8": "int32", "int16": "int64"}[result.dtype] if position in op.biases else result.dtype
                tensors[index] = dataclasses.replace(tensors[index], dtype=dtype)
            powers.update([index] * (index in captured.constants and bool(asked.get("power_of_two"))))
        per_channel = False
        if isinstance(op, Weighted):
            tensors[inputs[1]], per_channel = _weights(op, [tensors[i] for i in inputs], result, asked, target)
            for index in inputs[1:]:
                tensors[index] = dataclasses.replace(tensors[index], per_channel=per_channel)
            per_tensor.update([inputs[1]] * (not per_channel))
        if not _runs(op, [tensors[i] for i in inputs], result, per_channel, target):
            raise captured.origins[node.output].refuse(*_lacking(op, [tensors[i] for i in inputs], result, target))
        nodes.append(dataclasses.replace(node, inputs=inputs))
    _share_widths(tensors, nodes, {*scaled, *converted.values()})
    return Widths(
        dataclasses.replace(graph, tensors=tuple(tensors), nodes=tuple(nodes)), frozenset(per_tensor), frozenset(powers)
    )


def _reader_types(graph: Graph, index: int, wanted: Mapping[int, Mapping[str, Any]]) -> list[str]:
    """The types of the layers that compute with a tensor, past those that only move it."""
    reached, found = {index}, []
    for node in (node for node in graph.nodes if reached.intersection(node.inputs)):
        if node.op.shares_quant:
            reached.add(node.output)
        else:
            found.append(wanted[node.output].get("activations", "int8"))
    return found


def _holding(tensor: Tensor, name: str) -> Tensor:
    dtype = "int16" if name == "int16" else "int8"
    return dataclasses.replace(tensor, dtype=dtype, narrow="" if name == dtype else name)


def _weights(
    op: Op, operands: list[Tensor], result: Tensor, asked: Mapping[str, Any], target: Target
) -> tuple[Tensor, bool]:
    """The smallest form that the target runs, and then the one with the most scales."""
    name = {"int1": "binary"}.get(asked.get("weights", ""), asked.get("weights", "int8"))
    small = name != "int8" and NARROW_TYPES[name].bits <= 4 and (op.kind, result.dtype) != ("depthwise_conv", "int16")
    grains = [asked["per_channel"]] if "per_channel" in asked else [True, False]
    forms = [
        (dataclasses.replace(operands[1], dtype=dtype, narrow="" if name == dtype else name), per_channel)
        for dtype, per_channel in itertools.product(["int4", "int8"][not small :], grains)
    ]
    return next(
        (form for form in forms if _runs(op, [operands[0], form[0], operands[2]], result, form[1], target)), forms[-1]
    )


def _runs(op: Op, operands: list[Tensor], result: Tensor, per_channel: bool, target: Target) -> bool:
    operands = [dataclasses.replace(x, per_channel=per_channel and i == 1) for i, x in enumerate(operands)]
    row = find_row(op, operands, result, target)
    return row is not None and row.kernel is not None


def _lacking(op: Op, operands: list[Tensor], result: Tensor, target: Target) -> tuple[str, str]:
    others = [name for name in targets.ALIASES if _runs(op, operands, result, False, targets.target(name))]
    title, instead = (
        ("3-D convolution", "use 1-D or 2-D ones") if op.kind == "conv_3d" else (f"such {op.kind}", "change it")
    )
    if result.dtype == "int16" and op.kind != "conv_3d":
        title, instead = f"int16 {op.kind}", f"add jq.Rule({result.name!r}, activations='int8')"
    way_out = f"Choose the target {' or '.join(others)}, or {instead}" if others else instead[0].upper() + instead[1:]
    return f"the target {target.name} has no {title}", f"{way_out}."


def _share_widths(tensors: list[Tensor], nodes: Sequence[Node], sources: Collection[int]) -> None:
    """Tensors that share a scale take the widest type of those `sources` that are among them."""
    group_of: dict[int, Group] = {}
    for node in (node for node in nodes if node.op.shares_quant):
        join(group_of, (*node.inputs, node.output))
    for group in distinct(group_of):
        widest = max((tensors[i] for i in group.members if i in sources), key=lambda tensor: tensor.int_type.bits)
        for index in group.members:
            tensors[index] = dataclasses.replace(tensors[index], narrow=widest.narrow)
