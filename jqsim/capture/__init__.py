"""From a user's float model to a graph of operators and the weight expressions that feed it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jqsim import targets
from jqsim.capture.assembly import assemble
from jqsim.capture.draft import Layer, ordered
from jqsim.capture.expressions import Expr
from jqsim.capture.fusion import simplify
from jqsim.capture.lowering import lower
from jqsim.capture.source import Source
from jqsim.capture.tracing import trace
from jqsim.graph.structure import Graph
from jqsim.ops.base import Shape


class Captured(NamedTuple):
    graph: Graph
    constants: dict[int, Expr]  # By tensor.
    output_tree: Any  # How the user's function nests its outputs.
    tolerance: float  # How far float rounding can set the graph apart from the user's function.


def capture(source: Source, row_shapes: Sequence[Shape], target: targets.Target) -> Captured:
    program = trace(source, row_shapes)
    inputs, outputs = lower(program)
    outputs = simplify(outputs)
    for layer in ordered(outputs):
        _check_runs(layer, target)
    graph, constants = assemble(inputs, outputs)
    return Captured(graph, constants, program.output_tree, 1e-1 if program.half_precision else 1e-3)


def _check_runs(layer: Layer, target: targets.Target) -> None:
    if layer.op is None or targets.arithmetic(target, layer.op.kind, "int8", ()):
        return
    kind = layer.op.kind
    others = " or ".join(name for name in targets.ALIASES if targets.arithmetic(targets.target(name), kind, "int8", ()))
    title, instead = ("3-D convolution", "use 1-D or 2-D ones") if kind == "conv_3d" else (kind, "leave it out")
    raise layer.origin.refuse(f"the target {target.name} has no {title}", f"Choose the target {others}, or {instead}.")
