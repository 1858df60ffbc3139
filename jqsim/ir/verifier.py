"""Check that a float model is well formed. A failure here is a fault in a source or a pass, not in the user's model."""

from collections.abc import Iterator

from jqsim.errors import Error
from jqsim.ir.float_model import FloatModel
from jqsim.ir.graph import Node
from jqsim.ir.op import Role
from jqsim.ir.printer import listing


def verify(model: FloatModel, stage: str) -> FloatModel:
    """Return the model, or raise an AssertionError that names `stage`, says what is wrong and lists the model."""
    if faults := list(_faults(model)):
        raise AssertionError(f"{stage} made a malformed model: {'; '.join(faults)}.\n{listing(model)}")
    return model


def _faults(model: FloatModel) -> Iterator[str]:
    graph = model.graph
    if len({tensor.name for tensor in graph.tensors}) < len(graph.tensors):
        yield "two tensors have the same name"
    for index, expression in model.weights.items():
        if expression.shape != graph.tensors[index].shape:
            yield f"the expression for %{index} has shape {expression.shape}"
        if not all(path in model.variables for path in expression.paths):
            yield f"the expression for %{index} reads a variable that the model lacks"
    defined = {*graph.inputs, *model.weights}
    for node in graph.nodes:
        if not defined.issuperset(node.inputs):
            yield f"%{node.output} reads a tensor before it is written"
        if not defined.isdisjoint(node.outputs):
            yield f"%{node.output} is written twice"
        defined.update(node.outputs)
        yield from _node_faults(model, node)
    if len(defined) < len(graph.tensors):
        yield "a tensor is never written"
    for index, bound in model.bounds.items():
        if bound.source in model.bounds:
            yield f"the bound of %{index} follows a tensor that has a bound itself"


def _node_faults(model: FloatModel, node: Node) -> Iterator[str]:
    operands = [model.graph.tensors[index] for index in node.inputs]
    try:
        shapes = node.op.shapes(*(tensor.shape for tensor in operands))
    except Error as error:
        yield f"%{node.output} cannot take its operands: {error}"
    else:
        if shapes != tuple(model.graph.tensors[index].shape for index in node.outputs):
            yield f"%{node.output} should have shape {shapes[0]}"
    for position, tensor in enumerate(operands):
        if node.op.role(position) is Role.INDEX and (tensor.scaled or tensor.dtype == "float32"):
            yield f"%{node.output} takes real numbers for indices"
    if node.output not in model.origins:
        yield f"%{node.output} has no origin"
