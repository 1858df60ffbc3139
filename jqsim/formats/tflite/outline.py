"""The layers and sizes of a sound file that jqsim cannot run, so that a refusal is no dead end."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jqsim.engine.ports import Port
from jqsim.errors import Error
from jqsim.formats.tflite.builtins import BUILTINS
from jqsim.formats.tflite.builtins.control import VARIABLE_BUILTINS
from jqsim.formats.tflite.builtins.record import StoredOperator
from jqsim.formats.tflite.obstacles import Obstacle
from jqsim.formats.tflite.signatures import Signature
from jqsim.formats.tflite.subgraphs import StoredSubgraph
from jqsim.formats.tflite.tables import ABSENT, CUSTOM, NO_SCALE, FileTensors, packed_bytes
from jqsim.ir.op import Site
from jqsim.ir.tensor import Quant, Tensor
from jqsim.targets import Target

# Further outputs of an operator list only so many inputs, or a small file could ask for a report of billions.
_REPEATED_INPUTS = 8


class OutlinedLayer(NamedTuple):
    """One output of an operator. Tensors are given by their ids, and `inside` names the loops and branches around."""

    operator: str  # It is jqsim's name for it, if it has one, and otherwise the file's.
    activation: str
    inputs: list[int]
    output: int
    macs: int
    inside: list[str]


@dataclasses.dataclass(frozen=True)
class Outline:
    target: Target
    file: FileTensors
    main: StoredSubgraph
    obstacles: Sequence[Obstacle]

    def layers(self) -> list[OutlinedLayer]:
        return list(self._layers(self.main, []))

    def _layers(self, subgraph: StoredSubgraph, inside: list[str]) -> Iterator[OutlinedLayer]:
        for position, stored in enumerate(subgraph.operators(self.file)):
            if BUILTINS.get(stored.name) in VARIABLE_BUILTINS and stored.name != "READ_VARIABLE":
                continue
            operator, activation, macs = _facts(stored)
            inputs = [index for index in stored.inputs if index != ABSENT]
            for output in stored.outputs:
                yield OutlinedLayer(operator, activation, inputs, output, macs, inside)
                inputs = inputs[:_REPEATED_INPUTS]
            for body in subgraph.bodies.get(position, ()):
                yield from self._layers(body, [*inside, layer_name(stored)])

    def stored_bytes(self, index: int) -> int:
        """The size of a constant, wherever it is kept, and 0 for any other tensor."""
        if size := self.file.raw(index).size:
            return size
        return packed_bytes(self.file.tensors[index]) if self.file.stored[index]["ExternalBuffer"] else 0

    def port(self, index: int) -> Port:
        tensor, (scale, zero_point) = self.tensor(index)
        if not tensor.scaled or tensor.per_channel:
            return Port(tensor.name, tensor.shape, tensor.dtype, None, None)
        return Port(tensor.name, tensor.shape, tensor.dtype, float(scale), int(zero_point))

    def tensor(self, index: int) -> tuple[Tensor, Quant]:
        """A tensor with its scale. One whose scale jqsim cannot hold is given as having none."""
        try:
            return self.file.tensors[index], self.file.quant(index)
        except Error:
            return dataclasses.replace(self.file.tensors[index], scaled=False), NO_SCALE


class Unrunnable(Error):
    """The refusal of a file that is not damaged."""

    outline: Outline
    signatures: Sequence[Signature] = ()


def layer_name(stored: StoredOperator) -> str:
    """An operator is known by its first output, or failing that by its own name."""
    return stored.file.tensors[stored.outputs[0]].name if stored.outputs else stored.name


def _facts(stored: StoredOperator) -> tuple[str, str, int]:
    """An operator's name, fused activation and multiply-accumulates, as far as jqsim can read it."""
    builtin, tensors = BUILTINS.get(stored.name), stored.file.tensors
    if builtin is None or not builtin.ops:
        return stored.name.removeprefix(CUSTOM), "none", 0
    try:
        op, indices = builtin.read(stored)
        bias = Tensor("", stored.output_shape[-1:])  # Nothing else can be absent.
        operands = [bias if index == ABSENT else tensors[index] for index in indices]
        site = Site(op, operands, tensors[stored.outputs[0]], [NO_SCALE] * len(operands), NO_SCALE)
        return op.kind, op.activation, op.macs(site)
    except (LookupError, ValueError, TypeError, ArithmeticError):  # Nothing has checked its operands and options.
        return builtin.ops[0].kind, "none", 0
