"""Number and name the draft's layers, to make a Graph."""

import itertools
from collections.abc import Sequence

from jqsim.ir.draft import Builder, Layer, ordered
from jqsim.ir.expressions import Expr
from jqsim.ir.graph import Graph, Node
from jqsim.ir.origin import Origin
from jqsim.ir.tensor import Shape, Tensor
from jqsim.ops.movement import Reshape
from jqsim.ops.weighted import Weighted


def _name(layer: Layer) -> str:
    """A layer with weights has their module's path. Any other has the path where it ran, and its kind."""
    assert layer.op is not None
    paths = [path for x in layer.inputs if isinstance(x, Expr) for path in x.paths]
    if not paths:
        return "/".join(filter(None, [layer.origin.layer, layer.op.kind]))
    path = paths[0][1:] if paths[0][0] in ("params", "batch_stats") else paths[0]
    return "/".join(path[:-1] or path or paths[0])


def assemble(inputs: Sequence[Layer], outputs: Sequence[Layer]) -> tuple[Graph, dict[int, Expr], dict[int, Origin]]:
    """The graph, the expression for each of its constants, and where each layer comes from."""
    # A runtime needs each output in a tensor of its own.
    outputs = [
        Builder(y.origin).add(Reshape(y.shape), y) if y in (*inputs, *outputs[:i]) else y for i, y in enumerate(outputs)
    ]
    tensors: dict[str, Tensor] = {}
    constants: dict[int, Expr] = {}

    def tensor(name: str, shape: Shape, dtype: str = "int8") -> int:
        numbered = (f"{name}_{i}" for i in itertools.count(1))
        name = next(n for n in itertools.chain([name], numbered) if n not in tensors)
        tensors[name] = Tensor(name, tuple(map(int, shape)), dtype)
        return len(tensors) - 1

    indices = {x: tensor(f"input{i}", x.shape) for i, x in enumerate(inputs)}
    nodes = []
    for layer in ordered(outputs):
        if layer.op is None:
            continue
        indices[layer] = tensor(_name(layer), layer.shape)
        name, operands = next(reversed(tensors)), []
        roles = ("input", "weights", "bias") if isinstance(layer.op, Weighted) else itertools.repeat("constant")
        for x, role in zip(layer.inputs, roles, strict=False):
            if isinstance(x, Layer):
                operands.append(indices[x])
            else:
                operands.append(tensor(f"{name}:{role}", x.shape, "int32" if role == "bias" else "int8"))
                constants[operands[-1]] = x
        nodes.append(Node(layer.op, tuple(operands), (indices[layer],)))
    first, last = (tuple(indices[x] for x in layers) for layers in (inputs, outputs))
    return (
        Graph(tuple(tensors.values()), tuple(nodes), first, last),
        constants,
        {i: x.origin for x, i in indices.items()},
    )
