"""Run one operator on jqsim's own kernels, under the target's rounding rule and under wrong ones."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim.engine.checks import refusals
from jqsim.engine.execution import Request, execute
from jqsim.engine.model import IntegerModel, contents, numbers
from jqsim.engine.program import bind
from jqsim.engine.setup import Setup, set_up
from jqsim.errors import Error, require
from jqsim.formats.tflite import writer as tflite_writer
from jqsim.ir.graph import Graph, Node
from jqsim.ir.op import Op
from jqsim.ir.tensor import Quant, Shape, Tensor
from jqsim.kernels.base import Kernel, lanes_of
from jqsim.kernels.binary import DirectAdd
from jqsim.kernels.recurrent import StandardLstm
from jqsim.kernels.softmax import FloatTableSoftmax
from jqsim.numerics.wide import wide
from jqsim.targets import Target
from jqsim.targets.rows import Row
from jqsim.vectors.case import Bounds, Case, bounds, check_size

_BY_MULTIPLIER = ("single", "double", "double_up", "reduced")


class Operand(NamedTuple):
    """An operand of the operator: a constant if it has `values`, and otherwise an input."""

    name: str
    shape: Shape
    dtype: str
    scale: Any
    zero_point: int = 0
    values: np.ndarray | None = None


class Bench:
    """A model of one operator. The last `states` operands are its state, and the output's shape is inferred."""

    def __init__(
        self, op: Op, operands: Sequence[Operand], dtype: str, quant: tuple[Any, int], target: Target, states: int = 0
    ) -> None:
        count = len(operands)
        shape = check_size(op.shapes(*(check_size(operand.shape) for operand in operands))[0])
        parts = [*operands, Operand("output", shape, dtype, *quant)]
        parts += [state._replace(name=f"next_{state.name}", values=None) for state in operands[count - states :]]
        self.node = Node(op, tuple(range(count)), tuple(range(count, len(parts))))
        graph = Graph(
            tuple(Tensor(part.name, part.shape, part.dtype, per_channel=np.ndim(part.scale) > 0) for part in parts),
            (self.node,),
            tuple(i for i, operand in enumerate(operands) if operand.values is None),
            (count,),
            tuple(zip(range(count - states, count), self.node.outputs[1:], strict=True)),
        )
        pairs: list[Any] = [(np.asarray(part.scale, np.float32), np.int32(part.zero_point)) for part in parts]
        quants = {i: Quant(*pair) for i, pair in enumerate(pairs)}
        constants: dict[int, Any] = {
            i: wide(part.values) if part.dtype == "int64" else part.values.astype(graph.tensors[i].storage)
            for i, part in enumerate(parts)
            if part.values is not None
        }
        self.model, self.shape = IntegerModel(graph, target, quants, constants), shape
        self._models = {"": self.model}
        program = bind(graph, target)
        if program.unsupported:
            raise Error(f"the target {target.name} has no {program.describe(self.node)}")
        self.setup: Setup = jax.device_get(set_up(program, quants, tables=False)[count][0])
        kernel, arithmetic, self.site = self.setup.kernel, self.setup.arithmetic, graph.site(self.node, quants)
        stated = (
            arithmetic.rounding in _BY_MULTIPLIER
            and not (lanes_of(kernel) or arithmetic.multiplier_bits or arithmetic.overflow)
            and not isinstance(kernel, DirectAdd | FloatTableSoftmax)
        )
        require(stated, f"{target.name} does not compute it with the multipliers and shifts that the headers hold")

    def check(self) -> None:
        """Raise an error if the target rejects these scales, zero points or constants."""
        model = contents(self.model)
        output = model.quants[self.node.output]
        # CMSIS-NN's plan has an output offset of 128, which both its kernels and TFLite Micro accept.
        quants = {**model.quants, self.node.output: Quant(output.scale, output.zero_point.clip(max=127))}
        if findings := refusals(model.program, quants, model.constants)[0]:
            raise Error(findings[0].message.partition("cannot run: ")[2])

    def run(self, inputs: Sequence[np.ndarray], rule: Kernel | None = None, sums: bool = False) -> list[np.ndarray]:
        """Return the output for each row of `inputs`, and with `sums` also the accumulators.

        If `rule` is given, that kernel replaces the target's.
        """
        graph, key = contents(self.model).graph, repr(rule or "")
        if rule and key not in self._models:
            row = Row(self.node.op.kind, self.site.types, (), rule)
            self._models[key] = dataclasses.replace(self.model, target=Target("wrong", (row,)))
        feeds: Any = {i: x.astype(graph.tensors[i].storage) for i, x in zip(graph.inputs, inputs, strict=True)}
        request = Request(graph, graph.outputs, graph.outputs if sums else ())
        return [y.astype(np.int64) for y in execute(request, numbers(self._models[key if rule else ""]), feeds)[0]]

    def other_roundings(self) -> dict[str, Kernel]:
        """Return, by name, copies of the kernel that round its 32-bit products in each of the other ways."""
        kernel, rounding, found = self.setup.kernel, self.setup.arithmetic.rounding, {}
        own = kernel.cell_rounding if isinstance(kernel, StandardLstm) and rounding == "reduced" else rounding
        for name in ("single", "double", "double_up"):
            if name != own:
                other = kernel if rounding == "reduced" else kernel.but(rounding=name)
                found[name] = other.but(cell_rounding=name) if isinstance(kernel, StandardLstm) else other
        return found

    def finish(self, case: Case, clamp: Bounds | None = None) -> Case:
        """Check the numbers, and give the case a `.tflite` file if a fused activation can express `clamp`."""
        self.check()
        whole = bounds(self.model.outputs[0].dtype)
        fused = [
            limit if b is None else int(np.clip(b, *whole)) for b, limit in zip(self.setup.bounds, whole, strict=True)
        ]
        if clamp is None or list(clamp) == fused:
            case.tflite = tflite_writer.write(self.model)
        else:
            case.note = f"it has no .tflite, since no fused activation clamps to {list(clamp)}"
        return case


def fusing(
    clamp: Bounds, dtype: str, zero_point: int | None, scale: float | None
) -> tuple[str, int | None, float | None]:
    """Find a fused activation that clamps to `clamp`, or "none" if there is no such activation.

    Also return the output's zero point and scale, filled in where the activation needs particular values.
    """
    require(dtype != "int16" or not zero_point, "output_zp must be 0 for int16")
    low, high = clamp
    whole = bounds(dtype)
    if dtype == "int16":
        zero_point = 0
    if clamp != whole and low < high:
        if zero_point in (None, low) and high == whole[1]:
            return "relu", low, scale
        if scale is None and (low + high) % 2 == 0 and zero_point in (None, (low + high) // 2):
            return "relu_n1_to_1", (low + high) // 2, 2 / (high - low)
        if scale is None and zero_point in (None, low):
            return "relu6", low, 6 / (high - low)
    return "none", zero_point, scale
