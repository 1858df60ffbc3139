"""Bind a graph to a target. This is the only step that looks in a target's table; all later ones read its result."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from jqsim import targets
from jqsim.ir.composite import StandIn
from jqsim.ir.graph import Graph, Node
from jqsim.ir.op import Op
from jqsim.ir.tensor import Tensor
from jqsim.kernels.base import Kernel
from jqsim.kernels.conversions import ReciprocalQuantize
from jqsim.kernels.plain import Plain
from jqsim.kernels.tables import GivenTable
from jqsim.ops.control import ControlFlow
from jqsim.ops.conversions import Quantize
from jqsim.ops.formulas import Lookup
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.weighted import Weighted
from jqsim.targets import Target
from jqsim.targets.rows import Row


@dataclasses.dataclass(frozen=True)
class Program:
    """A graph with the target's row for each node. It holds no array, and equal programs share compiled code.

    A kernel that the runtime takes only for some scales comes with its fallback, since training moves the scales.
    """

    graph: Graph
    target: Target
    rows: dict[int, Row | None] = dataclasses.field(compare=False, repr=False)  # The key is a node's first output.

    def kernel(self, node: Node) -> Kernel:
        """Return the kernel of a node, which must not be one of the `unsupported` nodes."""
        row = self.rows[node.output]
        assert row is not None and row.kernel is not None
        return row.kernel

    @functools.cached_property
    def unsupported(self) -> tuple[Node, ...]:
        """The nodes for which the target has no kernel."""
        return tuple(node for node in self.graph.all_nodes if not ((row := self.rows[node.output]) and row.kernel))

    def describe(self, node: Node) -> str:
        """Name an operator with its types and the traits that chose its row, such as "int8 conv (no bias)"."""
        tensors, row = self.graph.tensors, self.rows[node.output]
        text = f"{node.op.types([tensors[i] for i in node.inputs], tensors[node.output])} {node.op.kind}"
        text = text.removeprefix("any ")  # A loop or a branch takes operands of any type.
        return f"{text} ({', '.join(row.traits)})" if row and row.traits else text


@functools.lru_cache(maxsize=256)
def bind(graph: Graph, target: Target) -> Program:
    rows = {}
    for node in graph.all_nodes:
        operands, result = [graph.tensors[i] for i in node.inputs], graph.tensors[node.output]
        body_traits = node.op.body_traits(node) if isinstance(node.op, ControlFlow) else {}
        rows[node.output] = find_row(node.op, operands, result, target, body_traits)
    return Program(graph, target, rows)


def find_row(
    op: Op, operands: Sequence[Tensor], result: Tensor, target: Target, body_traits: Mapping[str, bool] | None = None
) -> Row | None:
    """Return the target's row for one use of an operator. `result` is the operator's first output."""
    if isinstance(op, StandIn):
        return Row(op.kind, "any", (), GivenTable() if isinstance(op, Lookup) else Plain())
    data = op.data(operands)
    if isinstance(op, Weighted | BatchMatmul) and data[1].dtype != "uint8":
        data = data[:1]  # XNNPACK lets such weights name any axis.
    traits = {**op.traits(operands, result), "stray axis": any(tensor.stray_axis for tensor in (*data, result))}
    traits |= body_traits or {}
    return targets.look_up(target, op.kind, op.types(operands, result), [name for name in traits if traits[name]])


def quantizes_by_reciprocal(target: Target, dtype: str) -> bool:
    """Return whether the target's QUANTIZE to this type multiplies by the scale's reciprocal instead of dividing."""
    row = find_row(Quantize(), [Tensor("", (), "float32", scaled=False)], Tensor("", (), dtype), target)
    return row is not None and isinstance(row.kernel, ReciprocalQuantize)
