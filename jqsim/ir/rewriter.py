"""A mutable view of a float model, in which sources build it and passes rewrite it.

In the view, a layer points straight at the layers and expressions that it reads. Tensors get their indices and names
only when the view is turned back into a FloatModel. Checkpoints hold scales in the order of those indices, and users'
rules match the names, so neither may change for a model that works today.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jqsim.ir.composite import Bound, Part
from jqsim.ir.expressions import Expr
from jqsim.ir.float_model import FloatModel
from jqsim.ir.graph import Graph, Node
from jqsim.ir.keys import unused_name
from jqsim.ir.op import Op, Role
from jqsim.ir.origin import Origin
from jqsim.ir.tensor import Shape, Tensor

_CONSTANT_NAMES = {Role.WEIGHT: "weights", Role.BIAS: "bias"}


@dataclasses.dataclass(eq=False)
class Layer:
    """An operator and its one output. A layer with no operator is an input of the model.

    Attributes:
        inputs: Layers and Exprs.
        dtype: "float32", "int32" for indices, or "bool" for a condition.
        name: The name that it had before this pass, if it existed then. Only an input keeps a name that is set.
        wide: Whether it has 16 bits unless a rule says otherwise.
        shortcut: As a node's. Only the expansion of composites sets it, and no rewrite comes after that.
    """

    op: Op | None
    inputs: list[Any]
    shape: Shape
    origin: Origin
    dtype: str = "float32"
    part: Part | None = None
    bound: Bound | None = None
    name: str = ""
    wide: bool = False
    shortcut: "Layer | None" = None


class Draft(NamedTuple):
    """A whole model in the mutable view. The other layers are those that the outputs lead back to."""

    inputs: list[Layer]
    outputs: list[Layer]


# It is given a layer and the number of readers of every layer. It returns the layer, or one to take its place.
Rewrite = Callable[[Layer, Counter[Layer]], Layer]


def rewrite(model: FloatModel, replace: Rewrite) -> FloatModel:
    """Call `replace` on each layer in running order, with the layer's inputs already replaced."""
    draft = to_draft(model)
    layers = _in_running_order(draft.outputs)
    uses = Counter([*draft.outputs, *(x for layer in layers for x in layer.inputs)])
    replaced: dict[Layer, Layer] = {}
    for layer in layers:
        layer.inputs = [replaced.get(x, x) for x in layer.inputs]
        if layer.bound and layer.bound.source in replaced:
            layer.bound = dataclasses.replace(layer.bound, source=replaced[layer.bound.source])
        new = replace(layer, uses)
        if new is not layer:
            replaced[layer] = new
            uses[new] += uses[layer]
            if new in layer.inputs:
                uses[new] -= 1  # The layer that is gone was one of its readers.
    return with_draft(model, Draft(draft.inputs, [replaced.get(y, y) for y in draft.outputs]))


def to_draft(model: FloatModel) -> Draft:
    """New layers for the model's graph. Changing them leaves the model as it is."""
    graph = model.graph
    found: dict[int, Any] = dict(model.weights)

    def add(index: int, op: Op | None, inputs: Sequence[int]) -> None:
        tensor, bound = graph.tensors[index], model.bounds.get(index)
        if bound and bound.source is not None:
            bound = dataclasses.replace(bound, source=found[bound.source])
        operands, part = [found[i] for i in inputs], model.parts.get(index)
        found[index] = Layer(op, operands, tensor.shape, model.origins[index], tensor.dtype, part, bound, tensor.name)
        found[index].wide = index in model.wide

    for index in graph.inputs:
        add(index, None, ())
    for node in graph.nodes:
        (output,) = node.outputs
        add(output, node.op, node.inputs)
    return Draft([found[i] for i in graph.inputs], [found[i] for i in graph.outputs])


def with_draft(model: FloatModel, draft: Draft) -> FloatModel:
    """The model with the draft's layers in place of its own."""
    return dataclasses.replace(model, **assemble(draft))


def assemble(draft: Draft) -> dict[str, Any]:
    """Number and name the draft's tensors. The result holds the fields of a FloatModel that follow from the layers."""
    tensors: list[Tensor] = []
    names: set[str] = set()

    def add_tensor(name: str, shape: Shape, dtype: str) -> int:
        unique = unused_name(name, names)
        names.add(unique)
        tensors.append(Tensor(unique, tuple(map(int, shape)), dtype, scaled=False))
        return len(tensors) - 1

    indices = {x: add_tensor(x.name or f"input{i}", x.shape, x.dtype) for i, x in enumerate(draft.inputs)}
    nodes, weights = [], {}
    for layer in _in_running_order(draft.outputs):
        if layer.op is None:
            continue
        output = indices[layer] = add_tensor(_name(layer, layer.op), layer.shape, layer.dtype)
        operands = []
        for position, x in enumerate(layer.inputs):
            if isinstance(x, Layer):
                operands.append(indices[x])
            else:
                purpose = _CONSTANT_NAMES.get(layer.op.role(position), "constant")
                dtype = "int32" if layer.op.role(position) is Role.INDEX or layer.dtype == "int32" else "float32"
                operands.append(add_tensor(f"{tensors[output].name}:{purpose}", x.shape, dtype))
                weights[operands[-1]] = x
        shortcut = None
        if layer.shortcut and layer.shortcut.op:
            shortcut = Node(layer.shortcut.op, tuple(indices[x] for x in layer.shortcut.inputs), (output,))
        nodes.append(Node(layer.op, tuple(operands), (output,), shortcut=shortcut))

    def numbered(bound: Bound) -> Bound:
        return bound if bound.source is None else dataclasses.replace(bound, source=indices[bound.source])

    inputs, outputs = (tuple(indices[x] for x in layers) for layers in draft)
    return {
        "graph": Graph(tuple(tensors), tuple(nodes), inputs, outputs),
        "weights": weights,
        "origins": {index: layer.origin for layer, index in indices.items()},
        "parts": {index: layer.part for layer, index in indices.items() if layer.part},
        "bounds": {index: numbered(layer.bound) for layer, index in indices.items() if layer.bound},
        "wide": frozenset(index for layer, index in indices.items() if layer.wide),
    }


def _in_running_order(outputs: Sequence[Layer]) -> list[Layer]:
    """Every layer that the outputs need, each after its inputs."""
    done: dict[Layer, None] = {}
    stack = list(reversed(outputs))
    while stack:
        waiting = [x for x in stack[-1].inputs if isinstance(x, Layer) and x not in done]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def _name(layer: Layer, op: Op) -> str:
    """A layer with weights is named after the module that holds them. Any other gets its module's path and its kind."""
    if layer.part:
        return f"{layer.part.layer}:{layer.part.name}" if layer.part.name else layer.part.layer
    paths = [path for x in layer.inputs if isinstance(x, Expr) for path in x.paths]
    if not paths:
        return f"{layer.origin.layer}/{op.kind}" if layer.origin.layer else op.kind
    path = paths[0][1:] if paths[0][0] in ("params", "batch_stats") else paths[0]
    return "/".join(path[:-1] or path or paths[0])
