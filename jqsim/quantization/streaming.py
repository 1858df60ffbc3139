"""Turn a model of whole sequences into one that takes a step in each call, and gives the same integers.

Time is axis 1 of the inputs. Each tensor that runs along time shrinks to one step. A loop's carries become state, and
so do attention's keys and values. A constant that varies along time is looked up by a count of the calls.
"""

import dataclasses
import functools
import math
import warnings
from typing import NamedTuple

import numpy as np

from jqsim import targets
from jqsim.engine.model import Contents
from jqsim.errors import Error
from jqsim.ir.graph import Node
from jqsim.kernels.base import lanes_of
from jqsim.numerics.arrays import is_traced
from jqsim.ops.binary import Add, Minimum, Mul, Sub
from jqsim.ops.conversions import Requantize
from jqsim.ops.indexing import Gather, SelectV2
from jqsim.ops.loops import Loop, Stack, in_running_order
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.movement import ReadVariable, Reshape, Slice, Transpose
from jqsim.ops.softmax import Softmax
from jqsim.ops.unscaled import Cast
from jqsim.quantization.editing import Editor
from jqsim.quantization.time_axes import TimeAxis, aligned, time_axis_of_result

_UNMASKED, _MASKED = "values that depend on them", "values that do not"
_PROBABILITIES, _ZEROS = "probabilities that do not depend on them", "zeros"


class _Keys(NamedTuple):
    """Where the keys lie in a tensor of attention, and what it holds for the keys that have not come yet."""

    axis: TimeAxis
    holds: str


def one_step_a_call(model: Contents) -> Contents:
    if is_traced(model.quants):
        raise Error("A model that streams is checked against its actual numbers. Freeze it outside jit.")
    if not targets.look_up(model.target, ReadVariable.kind, "int8", ()):
        raise Error(f"The target {model.target.name} has no variables to keep state in. Freeze it without streaming.")
    if any(lanes_of(model.program.kernel(node)) for node in model.graph.nodes):
        warnings.warn(
            f"{model.target.name} rounds some elements by their position in a tensor, so a step's integers can differ "
            "slightly from those of the whole sequence. For equal ones, choose the target litert-ref or tflm.",
            stacklevel=4,
        )
    stream = _Stream(model)
    for entry in in_running_order(model.graph):
        if isinstance(entry, Loop):
            stream.add_loop(entry)
        else:
            stream.add_node(entry)
    for index in model.graph.outputs:
        if index in stream.future:
            raise stream.refusal(index, "it has an entry for each step that is still to come")
    return stream.finish()


class _Stream(Editor):
    """The model, while its nodes are rewritten in running order.

    Attributes:
        axes: Where time lies in each tensor that runs along it.
        late: The tensors that follow from the last step. Each call gives their value as if it were the last.
        future: The tensors that also run over attention's keys.
    """

    def __init__(self, model: Contents) -> None:
        super().__init__(model)
        self.whole = model.graph.tensors
        sequences = [index for index in model.graph.inputs if math.prod(self.whole[index].shape[1:2]) > 1]
        if not sequences:
            raise Error("To stream, a model needs an input of shape (rows, steps, ...). Freeze it without streaming.")
        self.length = self.whole[max(sequences, key=lambda index: len(self.whole[index].shape))].shape[1]
        self.axes, self.late, self.future = dict[int, TimeAxis](), set[int](), dict[int, _Keys]()
        for index in sequences:
            if self.whole[index].shape[1] == self.length:
                self._shrink(index, TimeAxis(1))

    def refusal(self, index: int, problem: str) -> Error:
        return Error(
            f"Layer {self.whole[index].name!r} cannot run one step at a time: {problem}. Along axis 1, a model that "
            "streams may have only forward loops and causal attention, and may end by taking the last step. Change "
            "that layer, or freeze the model without streaming."
        )

    def _shrink(self, index: int, axis: TimeAxis) -> None:
        self.axes[index] = axis
        shape = axis.of_one_step(self.whole[index].shape, self.length)
        self.tensors[index] = dataclasses.replace(self.tensors[index], shape=shape)

    def add_node(self, node: Node) -> None:
        op, output = node.op, node.output
        timed = {position: self.axes[index] for position, index in enumerate(node.inputs) if index in self.axes}
        if not self.late.isdisjoint(node.inputs):
            if timed:
                raise self.refusal(output, "it needs the last step while the earlier ones run")
            self.late.add(output)
        if not timed:
            self.nodes.append(node)
        elif isinstance(op, Slice) and self._takes_last_step(node, op):
            ranges = tuple(range(1) if axis == timed[0].axis else kept for axis, kept in enumerate(op.ranges))
            self.node(dataclasses.replace(op, ranges=ranges), node.inputs, output)
            self.late.add(output)
        elif isinstance(op, BatchMatmul) and len(timed) == 2 and timed[1].axis > 0:
            self._add_attention(node, op)
        else:
            self._add_stepwise(node, timed)

    def _takes_last_step(self, node: Node, op: Slice) -> bool:
        axis = self.axes[node.inputs[0]].axis
        is_whole_axis = self.whole[node.inputs[0]].shape[axis] == self.length
        return is_whole_axis and list(op.ranges[axis]) == [self.length - 1] and node.inputs[0] not in self.future

    def _add_stepwise(self, node: Node, timed: dict[int, TimeAxis]) -> None:
        op, output, shapes = node.op, node.output, [self.whole[index].shape for index in node.inputs]
        axis = time_axis_of_result(op, timed, shapes, self.whole[output].shape, self.length)
        if axis is None:
            raise self.refusal(output, f"its {op.kind} mixes different steps")
        self._follow_keys(node, axis)
        self._shrink(output, axis)
        inputs = list(node.inputs)
        for position, index in enumerate(node.inputs):
            own = aligned(op, axis, shapes[position], self.whole[output].shape) if position not in timed else None
            if own is not None:
                inputs[position] = self._current_part(index, own, output)
        if isinstance(op, Reshape):
            op = Reshape(self.tensors[output].shape)
        elif isinstance(op, Slice):
            kept = range(self.tensors[inputs[0]].shape[timed[0].axis])
            op = dataclasses.replace(
                op, ranges=tuple(kept if i == timed[0].axis else r for i, r in enumerate(op.ranges))
            )
        self.node(op, inputs, output)

    def _follow_keys(self, node: Node, time: TimeAxis) -> None:
        """Only a causal mask may stand between attention's scores and the softmax that mixes the keys."""
        found = {position: self.future[index] for position, index in enumerate(node.inputs) if index in self.future}
        if not found:
            return
        op, shape, states = node.op, self.whole[node.output].shape, {keys.holds for keys in found.values()}
        axes, shapes = {i: keys.axis for i, keys in found.items()}, [self.whole[i].shape for i in node.inputs]
        axis = time_axis_of_result(op, axes, shapes, shape, self.length)
        if isinstance(op, Softmax) and _UNMASKED not in states:
            axis, holds = axes[0], _PROBABILITIES
        elif isinstance(op, Reshape | Transpose | Requantize):
            holds = found[0].holds
        else:
            holds = _UNMASKED if _UNMASKED in states else _MASKED
        if axis is None:
            raise self.refusal(node.output, "it attends to later steps, which no causal mask hides")
        if isinstance(op, Minimum) and node.inputs[1] in self.constants:
            later = axis.steps(shape, self.length) > time.steps(shape, self.length)
            ceiling = np.broadcast_to(self.constants[node.inputs[1]], shape)[later]
            if states == {_PROBABILITIES} and (ceiling == self.quants[node.output].zero_point).all():
                holds = _ZEROS
            elif (ceiling == self.whole[node.output].int_type.min).all():
                holds = _MASKED
        self.future[node.output] = _Keys(axis, holds)

    def _add_attention(self, node: Node, op: BatchMatmul) -> None:
        """The right operand is the keys or the values. It stays whole, as a cache that each call writes one step of."""
        (left, right), output = node.inputs, node.output
        sums_over_time = self.axes[right].axis == (2 if op.transposed[1] else 1)
        fits = self.axes[left].axis == (2 if op.transposed[0] else 1) and right not in self.future
        fits &= self.whole[right].shape[self.axes[right].axis] == self.length
        if not fits or self.future.get(left) != (_Keys(TimeAxis(2), _ZEROS) if sums_over_time else None):
            raise self.refusal(output, "it attends to later steps, which no causal mask hides")
        shape = self.whole[right].shape
        places = np.arange(self.length).reshape([-1 if i == self.axes[right].axis else 1 for i in range(len(shape))])
        distance = self.move(Sub(), "distance", self.integers(output, "places", places), self._count)
        elsewhere = self.node(Cast(), [distance], self.plain(output, "elsewhere", places.shape, "bool"))
        empty = self.zeros(right, "empty", shape)
        before = self.move(ReadVariable(shape), "read", empty)
        cache = self.node(SelectV2(), [elsewhere, before, right], self.like(right, "cache", shape))
        self.states.append((empty, cache))
        self._shrink(output, TimeAxis(1, self.axes[left].inner))
        self.node(op, [left, cache], output)
        if not sums_over_time:
            self.future[output] = _Keys(TimeAxis(2), _UNMASKED)

    def add_loop(self, loop: Loop) -> None:
        first = loop.exits[0].output
        if loop.op.reverse or loop.op.length != self.length:
            raise self.refusal(first, "its loop does not run forward over the input's steps")
        if not {*self.axes, *self.late}.isdisjoint([*loop.outer, *(node.inputs[0] for node in loop.carries)]):
            raise self.refusal(first, "each step of its loop reads the whole sequence")
        for node in loop.steps:
            sequence = node.inputs[0]
            if sequence not in self.axes:
                sequence = self._current_part(sequence, TimeAxis(0), node.output)
            elif self.axes[sequence] != TimeAxis(0) or sequence in self.future:
                raise self.refusal(node.output, "its loop runs along another axis than time")
            self.node(Reshape(self.whole[node.output].shape), [sequence], node.output)
        for node, value in zip(loop.carries, loop.next_values, strict=True):
            if node.inputs[0] not in self.constants:
                raise self.refusal(node.output, "its first value depends on the input")
            self.node(ReadVariable(self.whole[node.output].shape), node.inputs, node.output)
            self.states.append((node.inputs[0], value))
        self.nodes += loop.body
        newest = {node.output: value for node, value in zip(loop.carries, loop.next_values, strict=True)}
        for node in loop.exits:
            if isinstance(node.op, Stack):
                self._shrink(node.output, TimeAxis(0))
            else:
                self.late.add(node.output)
            source = node.inputs[0] if isinstance(node.op, Stack) else newest[node.inputs[0]]
            self.node(Reshape(self.tensors[node.output].shape), [source], node.output)

    @functools.cached_property
    def _count(self) -> int:
        """The number of calls since the reset."""
        owner = self.model.graph.inputs[0]
        start = self.integers(owner, "first_position", [0])
        count = self.node(ReadVariable((1,)), [start], self.plain(owner, "position", (1,)))
        self.states.append((start, self.move(Add(), "next", count, self.integers(owner, "one", [1]))))
        return count

    def _current_part(self, index: int, axis: TimeAxis, reader: int) -> int:
        """This call's part of a constant that varies along time. It goes by bytes, as TFLite Micro gathers int8."""
        if index not in self.constants:
            raise self.refusal(reader, "it reads something for each step that does not come from that step's input")
        tensor = self.whole[index]
        by_step = axis.by_step(np.asarray(self.constants[index]), self.length).reshape(self.length, -1).astype(np.int64)
        shape, row = axis.of_one_step(tensor.shape, self.length), (1, by_step.shape[1])
        if tensor.dtype == "int8":
            table = self.holding(self.like(index, "by_step", by_step.shape), by_step)
            return self.reshaped(self.move(Gather(), "now", table, self._count), "shaped", shape)
        digits = []
        for _ in range(np.dtype(tensor.dtype).itemsize):
            lowest = by_step.astype(np.int8)  # It is signed, so the higher bytes make up for a negative one.
            table = self.holding(self.plain(index, "bytes", by_step.shape, "int8"), lowest)
            byte = self.move(Gather(), "now", table, self._count)
            digits.append(self.node(Cast(), [byte], self.plain(index, "digit", row)))
            by_step = (by_step - lowest) >> 8
        total = digits.pop()
        for digit in reversed(digits):
            total = self.move(Add(), "sum", self.move(Mul(), "up", total, self.integers(index, "base", [256])), digit)
        return self.reshaped(self.node(Cast(), [total], self.like(index, "now", row)), "shaped", shape)
