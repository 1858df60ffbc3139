"""A model's layers as text."""

import io
from collections.abc import Iterable, Mapping, Sequence

import jax
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jqsim.ir.graph import Graph, walk
from jqsim.ir.tensor import Quant
from jqsim.numerics.arrays import is_traced
from jqsim.ops.weighted import Weighted
from jqsim.text import printable


def as_text(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A plain table, with the columns `left` aligned to the left and then the columns `right` to the right."""
    table = Table(*left, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in right:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=400, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def layer_table(title: str, graph: Graph, quants: Mapping[int, Quant]) -> str:
    quants = {} if is_traced(quants) else jax.device_get(dict(quants))
    rows, seen = [(index, "input", 0) for index in graph.inputs], set[int]()
    for node in graph.nodes:
        fused = "" if node.op.activation in ("none", node.op.kind) else f" + {node.op.activation}"
        new = {i for inner in walk([node]) for i in graph.weights(inner)} - seen  # A shared weight counts once.
        weights, seen = sum(graph.tensors[i].size for i in new), seen | new
        # A node with several results has a row for each, and its weights are counted in the first.
        rows += [(index, node.op.kind + fused, weights if index == node.output else 0) for index in node.results]
    kernels = {node.output: graph.tensors[node.inputs[1]] for node in graph.nodes if isinstance(node.op, Weighted)}
    widths = {index: f" {w.int_type.name}" for index, w in kernels.items() if w.int_type.bits < 8}
    cells = []
    for index, operator, weights in rows:
        tensor, quant = graph.tensors[index], quants.get(index)
        numbers = [f"{quant.scale:.4g}", str(quant.zero_point)] if quant and tensor.scaled else ["", ""]
        shape = "x".join(map(str, tensor.shape))
        counted = f"{weights:,}{widths.get(index, '')}" if weights else ""
        cells.append([tensor.name, operator, shape, tensor.narrow or tensor.dtype, *numbers, counted])
    table = as_text(["layer", "operator", "output", "type"], ["scale", "zero point", "weights"], cells)
    heading = f"{title}: {len(graph.layers)} layers, {sum(row[2] for row in rows):,} weights"
    return f"{heading}\n{table}"
