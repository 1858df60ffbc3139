"""Run a WHILE as a `lax.scan`, which needs a fixed number of steps.

A Keras RNN becomes a WHILE with four kinds of operand: counters, sequences from which each step gathers one entry,
buffers into which each step writes one, and carries.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jqsim.errors import require
from jqsim.importers.steps import Step, check_shape, run_step, static
from jqsim.importers.tflite.graph import Graph, Operator, operator_constants

MAX_STEPS = 2**16
_NOT_FIXED = "its number of steps must be fixed, by a counter that it compares with a constant"

Values = dict[str, Any]


class _Write(NamedTuple):
    """How a step writes into a buffer: the entry, and the tensor whose first number says where it goes."""

    entry: str
    position: str


class Loop:
    """Call it with the WHILE's operands, followed by the constants that its subgraphs read."""

    def __init__(self, operator: Operator, as_step: Callable[[Operator], Step]) -> None:
        self._condition, self._body = operator.bodies
        self._constants = operator_constants(operator)
        self._steps = {inner: as_step(inner) for graph in operator.bodies for inner in graph.operators}

    def __call__(self, *operands: Any) -> tuple[Any, ...]:
        body, count = self._body, len(operands) - len(self._constants)
        following = dict(zip(body.inputs, body.outputs, strict=True))
        start = dict(zip(body.inputs, operands[:count], strict=True))
        fixed: Values = {"": None, **dict(zip(self._constants, operands[count:], strict=True))}
        fixed |= {name: x for name, x in start.items() if following[name] == name}
        counters = {name: static(x, "counter") for name, x in start.items() if self._counts(following, name, fixed)}
        length = self._length(counters, fixed)

        writes = {name: write for name in start if (write := self._write(following, name))}
        for name, write in writes.items():
            for step in {0, length // 2, length - 1}:
                now = fixed | {counter: np.int32(first + step)[...] for counter, first in counters.items()}
                (position,) = self._run(body.giving([write.position]), now)
                in_order = static(position, "position")[0] == step and len(start[name]) == length
                require(in_order, "it must fill each of its sequences from the start, one entry in each step")

        sequences: Values = {name: np.arange(first, first + length, dtype=np.int32) for name, first in counters.items()}
        reads = [operator for operator in body.operators if _is_read(operator, counters, fixed)]
        for read in reads:
            sequence, counter = read.inputs
            sequences[read.outputs[0]] = lax.slice_in_dim(
                fixed[sequence], counters[counter], counters[counter] + length
            )
        carries = [name for name in start if name not in {*fixed, *counters, *writes}]
        results = [*(following[name] for name in carries), *(write.entry for write in writes.values())]
        needed = Graph((operator for operator in body.operators if operator not in reads), (), ()).giving(results)
        scanned = [name for name in sequences if name in needed.read]

        def one_step(carried: list[Any], entries: list[Any]) -> tuple[list[Any], list[Any]]:
            found = self._run(needed, fixed | dict(zip([*carries, *scanned], [*carried, *entries], strict=True)))
            return found[: len(carries)], [jnp.squeeze(entry, 0) for entry in found[len(carries) :]]

        carried, filled = lax.scan(one_step, [start[x] for x in carries], [sequences[x] for x in scanned], length)
        final = fixed | {name: np.int32(first + length)[...] for name, first in counters.items()}
        final |= dict(zip([*carries, *writes], [*carried, *filled], strict=True))
        return tuple(final[name] for name in body.inputs)

    def _run(self, graph: Graph, given: Values) -> list[Any]:
        values = dict(given)
        for step in (self._steps[operator] for operator in graph.operators):
            require(values.keys() >= set(step.inputs), f"its layer {step.layer!r} reads a tensor that has no value")
            for name, y in run_step(step, [values[name] for name in step.inputs]).items():
                check_shape(f"The output of layer {step.layer!r}", y.shape)
                values[name] = y
        return [values[name] for name in graph.outputs]

    def _counts(self, following: Mapping[str, str], name: str, fixed: Values) -> bool:
        """Whether each step adds the integer 1 to this operand."""
        add = self._body.made_by(following[name], "ADD")
        others = [fixed.get(x) for x in add.inputs if x != name] if add else []
        return len(others) == 1 and _is_number(others[0]) and others[0] == 1

    def _length(self, counters: Mapping[str, int], fixed: Values) -> int:
        """The condition must be `counter < limit`, or several of those joined by `and`."""
        condition = self._condition
        in_body = dict(zip(condition.inputs, self._body.inputs, strict=True))
        lengths, wanted = [], set(condition.outputs)
        for operator in reversed(condition.operators):
            if wanted.isdisjoint(operator.outputs):
                continue
            wanted.difference_update(operator.outputs)
            if operator.kind == "LOGICAL_AND":
                wanted.update(operator.inputs)
                continue
            require(operator.kind == "LESS", _NOT_FIXED)
            counter, limit = (in_body.get(name, name) for name in operator.inputs)
            require(counter in counters and _is_number(fixed.get(limit)), _NOT_FIXED)
            lengths.append(int(fixed[limit]) - counters[counter])
        require(lengths and not wanted, _NOT_FIXED)
        require(0 < min(lengths) <= MAX_STEPS, f"it has {min(lengths):,} steps, and must have from 1 to {MAX_STEPS:,}")
        return min(lengths)

    def _write(self, following: Mapping[str, str], buffer: str) -> _Write | None:
        """The converter writes an entry either with one operator, or by joining it with the slices on its two sides."""
        body = self._body
        readers = [operator for operator in body.operators if buffer in operator.inputs]
        update = body.made_by(following[buffer], "DYNAMIC_UPDATE_SLICE")
        if update and readers == [update] and update.inputs[0] == buffer:
            return _Write(*update.inputs[1:])
        joined = body.made_by(following[buffer], "CONCATENATION")
        if not joined or joined.options["Axis"] != 0 or len(joined.inputs) != 3:
            return None
        before, after = (body.made_by(name, "SLICE") for name in joined.inputs[::2])
        if before and after and set(readers) == {before, after}:
            return _Write(joined.inputs[1], before.inputs[2])
        return None


def _is_number(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.shape == () and x.dtype.kind == "i"


def _is_read(operator: Operator, counters: Mapping[str, int], fixed: Values) -> bool:
    """Whether it takes the current step's entry from a sequence."""
    if operator.kind != "GATHER" or operator.options["Axis"] != 0:
        return False
    return operator.inputs[0] in fixed and operator.inputs[1] in counters
