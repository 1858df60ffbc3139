"""A float model as text, for the verifier's messages and for work on a pass."""

import dataclasses

from jqsim.ir.float_model import FloatModel
from jqsim.ir.op import Op


def listing(model: FloatModel) -> str:
    """One line for each input, constant and node, such as `%2 'head' int8[1, 10] = fully_connected(%1, %3, %4)`."""
    graph = model.graph

    def declared(index: int) -> str:
        tensor = graph.tensors[index]
        return f"%{index} {tensor.name!r} {tensor.narrow or tensor.dtype}{list(tensor.shape)}"

    lines = [f"{declared(index)} = input" for index in graph.inputs]
    for node in graph.nodes:
        for index in node.inputs:
            if index in model.weights:
                variables = ", ".join("/".join(path) for path in model.weights[index].paths)
                lines.append(f"{declared(index)} = " + (f"from {variables}" if variables else "constant"))
        arguments = [*(f"%{index}" for index in node.inputs), *_options(node.op)]
        lines.append(f"{', '.join(map(declared, node.outputs))} = {node.op.kind}({', '.join(arguments)})")
    lines.append("return " + ", ".join(f"%{index}" for index in graph.outputs))
    return "\n".join(lines)


def _options(op: Op) -> list[str]:
    """The options that differ from their defaults."""
    changed = [field.name for field in dataclasses.fields(op) if getattr(op, field.name) != field.default]
    return [f"{name}={getattr(op, name)!r}" for name in changed]
