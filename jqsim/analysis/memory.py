"""The tensor arena that TFLite Micro needs for a model, worked out with no runtime.

The runtime fills the arena from both ends. The tail holds what it keeps for good. The head holds activations and
scratch buffers, which share memory if they are not in use at the same time. While the interpreter starts, the head
holds its working notes instead, and for a small model those can be the larger.
"""

import itertools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jqsim.analysis import kernel_memory
from jqsim.analysis.kernel_memory import ALIGNMENT, aligned
from jqsim.errors import Error
from jqsim.formats.tflite import tables, variables
from jqsim.formats.tflite.building import build
from jqsim.formats.tflite.builtins import BUILTINS
from jqsim.formats.tflite.builtins.record import StoredOperator
from jqsim.formats.tflite.flatbuffer import pack, unpack
from jqsim.formats.tflite.registered import REGISTERED
from jqsim.formats.tflite.revising import MEMORY_PLAN, revise
from jqsim.formats.tflite.subgraphs import StoredSubgraph
from jqsim.formats.tflite.tables import FileTensors
from jqsim.ir.graph import Graph
from jqsim.ir.tensor import Quant
from jqsim.ops.weighted import Weighted

# The sizes of the runtime's own records on a 64-bit machine. These are in the tail.
_ALLOCATORS = 464
_SUBGRAPH = 24
_TENSOR = 24
_OPERATOR = 64
_RESOURCE_VARIABLE = 40
_POINTER = 8
# These are in the head while the interpreter starts.
_SCRATCH_REQUEST = 16
_SPARE_REQUESTS = 12
_LIFETIME = 32
_PLANNER_ENTRY = 40

_PADDING = 4 * ALIGNMENT  # This covers the gaps where records of different alignments meet.
_NEVER = -1  # The time of a buffer that no running operator uses. It also marks an offset that is not fixed.


class _Buffer(NamedTuple):
    size: int
    first: int  # The first and the last step at which it is in use.
    last: int
    offset: int = _NEVER  # Where the file's own memory plan puts it.


class InUse(NamedTuple):
    """What is in the head while an operator of the main subgraph runs. It is named after its first output."""

    name: str
    activation_bytes: int
    scratch_bytes: int


class Arena(NamedTuple):
    bytes: int
    persistent_bytes: int  # This is the size of the tail.
    layers: list[InUse]


def of_file(data: bytes) -> Arena:
    """The arena for a `.tflite` that jqsim has read or written."""
    return _File(data).arena()


def arena(graph: Graph, source: bytes | None = None) -> Arena:
    """The arena for the `.tflite` that a model is saved as, on a 64-bit machine with the reference kernels.

    `source` is the file that the model was loaded from, if any. Such a file can have more than its graph shows, such
    as other signatures. An Error is raised if TFLite Micro lacks one of the operators.
    """
    quants, constants = _stand_ins(graph)
    if source is None:
        return of_file(pack(build(graph, quants, constants)))
    try:
        with warnings.catch_warnings(action="ignore"):  # Nothing is saved, so nothing of the source is lost.
            root = revise(source, graph, quants, constants)
        return of_file(pack(root))
    except Error:
        raise
    except (LookupError, ValueError, TypeError, ArithmeticError):  # Loading checks only the subgraphs that run.
        raise Error("The file is damaged. Copy or export it again.") from None


def _stand_ins(graph: Graph) -> tuple[dict[int, Any], dict[int, Any]]:
    """Scales and constants to write the file with. Only the number of scales and the presence of values matter."""
    axes = {node.inputs[1]: node.op.channel_axis for node in graph.all_nodes if isinstance(node.op, Weighted)}
    quants = {}
    for index, tensor in enumerate(graph.tensors):
        channels = tensor.shape[axes.get(index) or 0] if tensor.per_channel and tensor.shape else ()
        quants[index] = Quant(np.ones(channels, np.float32), np.int32(0))  # type: ignore[arg-type]
    operands = {index for node in graph.all_nodes for index in node.inputs}
    results = {index for node in graph.all_nodes for body in node.bodies for index in body.outputs}
    fixed = {*operands, *results, *graph.outputs} - graph.changing
    return quants, dict.fromkeys([*fixed, *(initial for initial, _ in graph.states)], np.zeros(1))


class _File:
    """A file as the runtime sees it: it allocates for every subgraph, whether or not that is ever called."""

    def __init__(self, data: bytes) -> None:
        root = unpack(data)
        self.subgraphs: list[StoredSubgraph] = []
        count = 0
        for index, table in enumerate(root["Subgraphs"]):
            self.subgraphs.append(StoredSubgraph(index, table, count))
            count += len(self.subgraphs[-1].tensors)
        self.file = FileTensors(root, data, (table for subgraph in self.subgraphs for table in subgraph.tensors))
        self.by_subgraph = [list(subgraph.operators(self.file)) for subgraph in self.subgraphs]
        self.operators = [operator for operators in self.by_subgraph for operator in operators]
        if lacking := sorted({operator.name for operator in self.operators} - REGISTERED["TFLite Micro"]):
            raise Error(f"TFLite Micro lacks {tables.spoken(lacking[0])}, so the model has no arena. Replace it.")

    def arena(self) -> Arena:
        """The most that the runtime holds at any stage: preparing each kernel, planning, and running."""
        tensors, main = self.file.tensors, self.subgraphs[0]
        scratch = sum(len(kernel_memory.scratch_buffers(operator)) for operator in self.operators)
        requests = _SCRATCH_REQUEST * (scratch + _SPARE_REQUESTS)
        tail = _ALLOCATORS + _SUBGRAPH * len(self.subgraphs) + _TENSOR * len(tensors) + self.resource_bytes()
        tail += sum(_OPERATOR + kernel_memory.record_bytes(operator) for operator in self.operators)

        preparing = 0
        for operator in self.operators:
            tail += _total(kernel_memory.kept_buffers(operator))
            preparing = max(preparing, tail + requests + kernel_memory.borrowed_bytes(operator))

        tail += _POINTER * scratch
        tail += _total(tables.packed_bytes(tensors[i]) for i in range(len(tensors)) if self.is_variable(i))
        activations, scratch_buffers = self.buffers()
        buffers = activations + scratch_buffers
        notes = _POINTER * len(self.subgraphs) + _LIFETIME * (len(tensors) + scratch) + _PLANNER_ENTRY * len(buffers)
        planning = tail + requests + notes

        for ports in (main.inputs, main.outputs):
            tail += aligned(_POINTER * len(ports))
            tail += sum(kernel_memory.description_bytes(self.file, index) for index in ports)
        size = aligned(max(preparing, planning, tail + _laid_out(buffers)) + _PADDING)
        return Arena(size, tail, self.in_use(activations, scratch_buffers))

    def in_use(self, activations: list[_Buffer], scratch: list[_Buffer]) -> list[InUse]:
        """The bytes of each kind for each operator of the main subgraph. A loop or a branch has its fullest step's."""
        starts = self.lifetimes()[2]
        totals = np.zeros((2, starts[-1]), np.int64)
        for kind, buffers in enumerate((activations, scratch)):
            for buffer in buffers:
                totals[kind, max(buffer.first, 0) : buffer.last + 1] += buffer.size
        found = []
        for operator, (start, end) in zip(self.by_subgraph[0], itertools.pairwise(starts), strict=True):
            name = self.file.tensors[operator.outputs[0]].name if operator.outputs else operator.name
            found.append(InUse(name, *totals[:, start + totals[:, start:end].sum(0).argmax()].tolist()))
        return found

    def is_variable(self, index: int) -> bool:
        return self.file.stored[index]["IsVariable"]

    def resource_bytes(self) -> int:
        """The resource variables, and the table of them."""
        names, sizes = {}, {}
        for operator in self.operators:
            if operator.name == "VAR_HANDLE":
                names[operator.outputs[0]] = variables.name_of(operator)
            elif operator.name == "ASSIGN_VARIABLE":
                sizes[names.get(operator.inputs[0])] = operator.tensor(1).bytes
        return _total([2 * _POINTER, _RESOURCE_VARIABLE * len(set(names.values())), *sizes.values()]) if names else 0

    def buffers(self) -> tuple[list[_Buffer], list[_Buffer]]:
        """The activations and the scratch buffers."""
        first, last, _ = self.lifetimes()
        fixed, found, scratch = self.fixed_offsets(), [], []
        for index, tensor in enumerate(self.file.tensors):
            size, offset = tables.packed_bytes(tensor), fixed.get(index, _NEVER)
            if size and not self.file.raw(index).size and (offset != _NEVER or not self.is_variable(index)):
                found.append(_Buffer(aligned(size), first.get(index, _NEVER), last.get(index, _NEVER), offset))
        for operator in self.operators:
            for size in kernel_memory.scratch_buffers(operator):
                step = first.get(operator.outputs[0], _NEVER)
                scratch.append(_Buffer(aligned(size), step, step))
        return found, scratch

    def lifetimes(self) -> tuple[dict[int, int], dict[int, int], list[int]]:
        """The first and the last step of each tensor. An operator's tensors stay in use while its bodies run.

        The list has the first step of each operator of the main subgraph, and then the count of all steps.
        """
        starts = []
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        clock = itertools.count()

        def use(indices: Iterable[int], step: int) -> None:
            for index in indices:
                first.setdefault(index, step)
                last[index] = step

        def run(subgraph: StoredSubgraph) -> int:
            step = next(clock)
            use(subgraph.inputs, step)
            for operator in self.by_subgraph[subgraph.index]:
                step = next(clock)
                if subgraph.index == 0:
                    starts.append(step)
                use(operator.outputs, step)
                for body in _bodies(operator):
                    step = run(self.subgraphs[body])
                use([*operator.inputs, *operator.outputs], step)
            use(subgraph.outputs, step)
            return step

        run(self.subgraphs[0])
        return first, last, [*starts, next(clock)]

    def fixed_offsets(self) -> dict[int, int]:
        """A file can hold a plan of its own: a heading of three numbers, and then an offset for each tensor."""
        for entry in self.file.root["Metadata"] or ():
            if entry["Name"] == MEMORY_PLAN:
                plan = tables.buffer_data(self.file.root["Buffers"][entry["Buffer"]], self.file.data)
                return dict(enumerate(plan.view("<i4")[3:].tolist()))
        return {}


def _bodies(operator: StoredOperator) -> list[int]:
    options = ("InitSubgraphIndex",) if operator.name == "CALL_ONCE" else BUILTINS[operator.name].bodies
    return [operator.options[option] for option in options]


def _total(sizes: Iterable[int]) -> int:
    return sum(map(aligned, sizes))


def _laid_out(buffers: Sequence[_Buffer]) -> int:
    """The size of the greedy planner's layout.

    It places the largest buffer first, and the later of two equal ones. Each goes into the lowest gap between the
    buffers that are in use at the same time.
    """
    if not buffers:
        return 0
    in_order = sorted(reversed(buffers), key=lambda buffer: (buffer.offset == _NEVER, -buffer.size))
    sizes, firsts, lasts, offsets = np.array(in_order, np.int64).T
    for i in np.flatnonzero(offsets == _NEVER):
        others = np.flatnonzero((firsts[:i] <= lasts[i]) & (lasts[:i] >= firsts[i]))
        others = others[np.argsort(offsets[others])]
        gap_starts = np.maximum.accumulate(np.append(0, offsets[others] + sizes[others]))
        fits = np.append(offsets[others] - gap_starts[:-1] >= sizes[i], True)
        offsets[i] = gap_starts[fits.argmax()]
    return int((offsets + sizes).max())
