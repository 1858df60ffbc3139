"""Give a loaded graph the stand-ins that gradients need: a table for each curve, and a loop for each counted WHILE."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.engine.model import Contents
from jqsim.errors import Error
from jqsim.ir.graph import Graph, Node, Subgraph
from jqsim.ops.binary import Add
from jqsim.ops.control import MAX_ITERATIONS, While
from jqsim.ops.formulas import Lookup
from jqsim.ops.indexing import Gather
from jqsim.ops.loops import Carry, Final, Next
from jqsim.ops.unscaled import Cast
from jqsim.quantization.editing import Editor

_SPACING = 8  # Neighbouring entries differ by whole codes, so a slope is taken over this many.


@dataclasses.dataclass(frozen=True)
class _Interpolated:
    """The curve through some points."""

    inputs: tuple[float, ...]
    outputs: tuple[float, ...]

    def __call__(self, x: Array) -> Array:
        inputs, outputs = jnp.asarray(self.inputs), jnp.asarray(self.outputs)
        offset = (
            self.inputs[-1] - self.inputs[0]
        ) / 512  # At a point, this gives the mean of the slopes on both sides.
        left, right = (jnp.interp(x + s, inputs, outputs, "extrapolate", "extrapolate") for s in (-offset, offset))
        return (left + right) / 2


def with_stand_ins(model: Contents) -> Graph:
    """The model's tensors keep their indices, so the numbers that training gives fit its own graph too."""
    editor = Editor(model)
    for node in model.graph.nodes:
        if node.bodies:
            _add_loop(editor, node)
        else:
            editor.nodes.append(_as_lookup(model, node))
    return editor.finish().graph


def _as_lookup(model: Contents, node: Node) -> Node:
    """A GATHER by an int8's codes plus 128 is a curve of that int8. Any other node is returned as it is."""
    graph = model.graph
    adding = (
        graph.producer(node.inputs[1]) if isinstance(node.op, Gather) and node.inputs[0] in model.constants else None
    )
    casting = graph.producer(adding.inputs[0]) if adding and isinstance(adding.op, Add) else None
    if adding is None or casting is None or not isinstance(casting.op, Cast):
        return node
    x, table = casting.inputs[0], node.inputs[0]
    forms = [(graph.tensors[index].dtype, graph.tensors[index].scaled) for index in (x, table)]
    offset = np.ravel(model.constants.get(adding.inputs[1], 0)).tolist()
    if forms != [("int8", True)] * 2 or graph.tensors[table].shape != (256,) or offset != [128]:
        return node
    through_zero = range((int(model.quants[x].zero_point) + 128) % _SPACING, 256, _SPACING)  # A curve may bend there.
    kept = np.unique([0, *through_zero, 255])
    points = (
        (codes.astype(np.int32)[kept] - model.quants[index].zero_point) * model.quants[index].scale
        for index, codes in ((x, np.arange(-128, 128)), (table, model.constants[table]))
    )
    return Node(Lookup(_Interpolated(*(tuple(values.tolist()) for values in points))), (x, table), node.outputs)


def _add_loop(editor: Editor, node: Node) -> None:
    """Every operand of the WHILE becomes a carry."""
    model = editor.model
    length = _trip_count(model, node) if isinstance(node.op, While) else 0
    body = node.bodies[1]
    if not length or any(inner.bodies for inner in body.nodes):
        raise Error(
            f"Layer {model.graph.name(node)!r} is a branch, a nested loop or a loop whose number of steps is not "
            "fixed, and such a layer cannot be fine-tuned. Train its source model."
        )
    fields = node.output, length, False
    for first, carry in zip(node.inputs, body.inputs, strict=True):
        editor.node(Carry(*fields), [first], carry)
    editor.nodes += [_as_lookup(model, inner) for inner in body.nodes]
    pairs = zip(body.inputs, body.outputs, strict=True)
    ends = [editor.node(Next(*fields), pair, editor.plain(pair[0], "next", (1,))) for pair in pairs]
    for carry, result in zip(body.inputs, node.outputs, strict=True):
        editor.node(Final(*fields), [carry, *ends], result)


def _trip_count(model: Contents, loop: Node) -> int:
    """How many steps a WHILE takes if that follows from constant integers alone, and otherwise 0."""
    test, body = loop.bodies
    integers = {i: x for i, x in model.constants.items() if model.graph.tensors[i].dtype in ("int32", "bool")}

    def run(subgraph: Subgraph, operands: list[Array | None]) -> list[Array | None]:
        values = integers | {i: x for i, x in zip(subgraph.inputs, operands, strict=True) if x is not None}
        for node in subgraph.nodes:
            result = model.graph.tensors[node.output]
            if not (node.bodies or result.scaled) and result.size == 1 and values.keys() >= set(node.inputs):
                values[node.output] = node.op.references(*(values[i] for i in node.inputs))[0].astype(result.storage)
        return [values.get(index) for index in subgraph.outputs]

    counters = [None if index in model.graph.changing else integers.get(index) for index in loop.inputs]
    for count in range(MAX_ITERATIONS):
        (goes_on,) = run(test, counters)
        if goes_on is None or not goes_on.any():
            return 0 if goes_on is None else count
        counters = run(body, counters)
    return 0
