"""Turn the nodes of an ONNX graph into steps."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, helper

from jqsim.errors import Error
from jqsim.importers.onnx import elementwise, movement, products, recurrent, reductions, resize, windows
from jqsim.importers.onnx.tensors import TensorReader, narrowed, numbers
from jqsim.importers.steps import Step, run_step
from jqsim.text import printable

OPERATORS = {
    name: function
    for family in (elementwise, movement, products, recurrent, reductions, resize, windows)
    for name, function in family.OPERATORS.items()
}


class GraphReader:
    """It collects the arrays of a graph and of its branches in `arrays`."""

    def __init__(self, opset: int, read_tensor: TensorReader) -> None:
        self._opset, self._read_tensor = opset, read_tensor
        self.arrays: dict[str, np.ndarray] = {}

    def steps(self, graph: GraphProto) -> list[Step]:
        if graph.sparse_initializer:
            raise Error("The model has sparse weights, which jqsim does not read. Export it with dense ones.")
        self.arrays.update({tensor.name: self._read_tensor(tensor) for tensor in graph.initializer})
        steps = [step for node in graph.node if (step := self._step(node))]
        return _with_group_norms(steps, self.arrays, graph)

    def _step(self, node: NodeProto) -> Step | None:
        """The node's step, or None if it only gives a name to an array."""
        operator = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        layer, inputs, outputs = _layer_name(node), tuple(node.input), tuple(node.output)
        if operator == "Upsample" or (operator == "Resize" and self._opset < 11):
            raise Error(f"Layer {layer!r} is an early form of Resize. Export the model with opset 11 or later.")
        if operator not in (*OPERATORS, "Constant", "If"):
            raise _unknown_operator(layer, operator)
        attributes = {attribute.name: self._value(attribute) for attribute in node.attribute}
        if operator == "Constant":
            (value,) = map(np.asarray, attributes.values())
            self.arrays[outputs[0]] = (
                narrowed(value, np.dtype(f"{value.dtype.kind}4")) if value.itemsize == 8 else value
            )
            return None
        # PyTorch stores equal weights once. Equal vectors are such things as fresh biases, which should train apart.
        if operator == "Identity" and inputs[0] in self.arrays and self.arrays[inputs[0]].ndim < 2:
            self.arrays[outputs[0]] = self.arrays[inputs[0]]
            return None
        if operator == "If":
            return self._choice(layer, inputs[0], outputs, attributes["then_branch"], attributes["else_branch"])
        if operator == "Split":
            attributes["num_outputs"] = len(outputs)
        if operator.endswith("Softmax") and self._opset < 13:
            attributes = {"axis": 1, "with_later_axes": True} | attributes
        run = functools.partial(OPERATORS[operator], **attributes)
        return Step(layer, operator, run, inputs, outputs, reshapes=operator == "Reshape")

    def _value(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.TENSOR:
            return self._read_tensor(value)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if attribute.type == AttributeProto.STRING else value

    def _choice(self, layer: str, condition: str, outputs: tuple[str, ...], *graphs: GraphProto) -> Step:
        """An If. Exporters write one where the model's code tests a shape, so its branch is chosen while tracing."""
        branches = [(self.steps(graph), [y.name for y in graph.output]) for graph in graphs]
        inside = [step for steps, _ in branches for step in steps]
        read = [*(name for step in inside for name in step.inputs), *(name for _, ys in branches for name in ys)]
        outer = sorted(set(read).difference(*(step.outputs for step in inside)) | {""})

        def run(holds: Any, *operands: Any) -> tuple[Any, ...]:
            steps, results = branches[0 if numbers(holds.reshape(()), "condition") else 1]
            values = dict(zip(outer, operands, strict=True))
            for step in steps:
                values.update(run_step(step, [values[name] for name in step.inputs]))
            return tuple(values[name] for name in results)

        return Step(layer, "If", run, (condition, *outer), outputs)


def _layer_name(node: NodeProto) -> str:
    """The TorchScript exporter names a node by its module's path. The dynamo exporter names only the weights so."""
    modules = [name.rpartition(".")[0] for name in node.input if name.endswith((".weight", ".bias"))]
    if modules and (not node.name or node.name.startswith("node_")):
        return modules[0]
    return node.name.strip("/") or next(filter(None, node.output), node.op_type)


def _unknown_operator(layer: str, operator: str) -> Error:
    advice = "Export the model without it, and compute that part outside the model."
    if any(word in operator for word in ("Quantize", "QLinear", "Integer", "NBits")):
        advice = "The file is quantized already, so give jqsim the float file that it was made from."
    elif "." in operator:
        advice = "It is not a standard operator, so export the model without a runtime's own optimisations."
    return Error(f"Layer {layer!r} is a {printable(operator)}, which jqsim does not read from ONNX. {advice}")


def _with_group_norms(steps: list[Step], arrays: dict[str, np.ndarray], graph: GraphProto) -> list[Step]:
    """PyTorch writes GroupNorm as an InstanceNormalization between two reshapes. As one step it needs no transposes."""
    writers = {name: step for step in steps for name in step.outputs}

    def before(step: Step | None, operator: str) -> Step | None:
        found = writers.get(step.inputs[0]) if step and step.inputs else None
        return found if found and found.operator == operator else None

    def joined(last: Step) -> Step:
        norm = before(last, "InstanceNormalization") if last.operator == "Reshape" else None
        first = before(norm, "Reshape")
        shape = arrays.get(first.inputs[-1]) if first else None
        if norm is None or first is None or shape is None or shape.shape != (3,) or shape[0] or shape[2] != -1:
            return last

        def run(x: Any, new_shape: Any, scale: Any, bias: Any) -> Any:
            fits = len(x.shape) > 2 and x.shape[1] % len(scale) == 0
            return last.run(norm.run(x if fits else first.run(x, shape), scale, bias), new_shape)

        return Step(norm.layer, "GroupNorm", run, (first.inputs[0], last.inputs[1], *norm.inputs[1:]), last.outputs)

    return _needed([joined(step) for step in steps], {y.name for y in graph.output})


def _needed(steps: Sequence[Step], outputs: set[str]) -> list[Step]:
    kept = []
    for step in reversed(steps):
        if not outputs.isdisjoint(step.outputs):
            kept.append(step)
            outputs.update(filter(None, step.inputs))
    return kept[::-1]
