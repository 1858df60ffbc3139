"""From a user's float model to a graph of operators and the weight expressions that feed it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jqsim.capture.assembly import assemble
from jqsim.capture.source import Source
from jqsim.capture.tracing import trace
from jqsim.capture.translation import lower
from jqsim.ir.expressions import Expr
from jqsim.ir.graph import Graph
from jqsim.ir.origin import Origin
from jqsim.ir.tensor import Shape
from jqsim.lowering.folding import simplify


class Captured(NamedTuple):
    graph: Graph
    constants: dict[int, Expr]  # By tensor.
    origins: dict[int, Origin]  # Of each layer, by its output.
    output_tree: Any  # How the user's function nests its outputs.
    tolerance: float  # How far float rounding can set the graph apart from the user's function.


def capture(source: Source, row_shapes: Sequence[Shape]) -> Captured:
    program = trace(source, row_shapes)
    inputs, outputs = lower(program)
    graph, constants, origins = assemble(inputs, simplify(outputs))
    return Captured(graph, constants, origins, program.output_tree, 1e-1 if program.half_precision else 1e-3)
