"""The float network while it is being built and simplified."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jqsim.errors import Error
from jqsim.ir.expressions import Expr, apply, literal
from jqsim.ir.op import Op
from jqsim.ir.origin import Origin
from jqsim.ir.tensor import Shape
from jqsim.ops.movement import Concatenate, Pad, Reshape, Slice, Transpose
from jqsim.ops.windows import Pair

ONE, ZERO, MINUS_ONE = (literal(np.float32(value)) for value in (1, 0, -1))


@dataclasses.dataclass(frozen=True)
class Affine(Op):
    """x * gain + offset, with constant gain and offset. `fusion` folds it away or turns it into real operators."""

    kind = "affine"

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]


@dataclasses.dataclass(eq=False)
class Layer:
    """An operator and its output. With no operator, an input of the model."""

    op: Op | None
    inputs: list[Any]  # Layers and Exprs.
    shape: Shape
    origin: Origin


def ordered(outputs: Sequence[Layer]) -> list[Layer]:
    """Every layer that the outputs need, each after its inputs."""
    done: dict[Layer, None] = {}
    stack = list(reversed(outputs))
    while stack:
        waiting = [x for x in stack[-1].inputs if isinstance(x, Layer) and x not in done]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def count_uses(outputs: Sequence[Layer]) -> Counter[Layer]:
    return Counter([*outputs, *(x for layer in ordered(outputs) for x in layer.inputs)])


@dataclasses.dataclass(frozen=True)
class Builder:
    """Makes the layers for one place in the source. It keeps each within TFLite Micro's limits on rank."""

    origin: Origin

    def add(self, op: Op, *inputs: Layer | Expr) -> Layer:
        try:
            shape = op.shape(*(x.shape for x in inputs))
        except Error as error:
            raise self.origin.refuse(str(error), "Change the layer's shapes or options.") from None
        if not math.prod(shape):
            raise self.origin.refuse(f"its result, of shape {shape}, is empty", "Remove the layer.")
        return Layer(op, list(inputs), shape, self.origin)

    def affine(self, x: Layer, gain: Expr = ONE, offset: Expr = ZERO) -> Layer:
        return self.add(Affine(), x, gain, offset)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        shape = tuple(map(int, shape))
        if isinstance(x, Expr):
            return x if x.shape == shape else apply(lambda v: v.reshape(shape), x)
        while isinstance(x.op, Reshape) and not x.op.detach and x.shape != shape:
            x = x.inputs[0]
        return x if x.shape == shape else self.add(Reshape(shape), x)

    def transpose(self, x: Layer, order: Sequence[int]) -> Layer:
        order = tuple(map(int, order))
        if isinstance(x.op, Transpose):
            x, order = x.inputs[0], tuple(x.op.order[axis] for axis in order)
        shape = [x.shape[axis] for axis in order]
        long = [axis for axis in order if x.shape[axis] > 1]
        if long == sorted(long):
            return self.reshape(x, shape)
        if len(order) <= Transpose.max_rank:
            return self.add(Transpose(order), x)
        # Move one axis at a time to the back, which needs only three.
        places = list(range(len(order)))
        sizes = list(x.shape)
        for axis in order:
            at = places.index(axis)
            x = self.transpose(self._around(x, sizes, at), (0, 2, 1))
            places.append(places.pop(at))
            sizes.append(sizes.pop(at))
        return self.reshape(x, shape)

    def _around(self, x: Any, shape: Sequence[int], axis: int) -> Any:
        return self.reshape(x, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))

    def _each_axis(self, x: Layer, change: Callable[[Layer, int], Layer]) -> Layer:
        """Apply `change` to a three-axis view around each axis in turn."""
        shape = list(x.shape)
        for axis in range(len(shape)):
            x = change(self._around(x, shape, axis), axis)
            shape[axis] = x.shape[1]
        return self.reshape(x, shape)

    def slice(self, x: Layer, kept: dict[int, range]) -> Layer:
        ranges = tuple(kept.get(axis, range(size)) for axis, size in enumerate(x.shape))
        if ranges == tuple(map(range, x.shape)):
            return x
        if len(ranges) > Slice.max_rank:
            return self._each_axis(x, lambda view, axis: self.slice(view, {1: ranges[axis]}))
        return self.add(Slice(ranges), x)

    def pad(self, x: Layer, widths: Sequence[Pair], *fill: Expr) -> Layer:
        """A negative width crops."""
        x = self.slice(x, {i: range(max(-a, 0), x.shape[i] - max(-b, 0)) for i, (a, b) in enumerate(widths)})
        grow = tuple((max(int(a), 0), max(int(b), 0)) for a, b in widths)
        if not any(map(any, grow)):
            return x
        if len(grow) > Pad.max_rank:
            return self._each_axis(x, lambda view, axis: self.pad(view, [(0, 0), grow[axis], (0, 0)], *fill))
        return self.add(Pad(grow), x, *fill)

    def concatenate(self, parts: Sequence[Any], axis: int) -> Any:
        shape, most = list(parts[0].shape), Concatenate.max_inputs
        if len(parts) == 1:
            return parts[0]
        if all(isinstance(part, Expr) for part in parts):
            return apply(lambda *values: Concatenate(axis).reference(*values), *parts)
        if len(parts) > most:
            return self.concatenate(
                [self.concatenate(parts[i : i + most], axis) for i in range(0, len(parts), most)], axis
            )
        if len(shape) > Concatenate.max_rank:
            joined = self.concatenate([self._around(part, part.shape, axis) for part in parts], 1)
            return self.reshape(joined, [*shape[:axis], joined.shape[1], *shape[axis + 1 :]])
        return self.add(Concatenate(int(axis)), *parts)

    def tile(self, x: Layer, counts: Sequence[int]) -> Layer:
        for axis, count in enumerate(counts):
            x = self.concatenate([x] * count, axis)
        return x

    def take(self, x: Layer, indices: np.ndarray, axis: int) -> Layer:
        """The elements at fixed `indices` along `axis`, as few slices as make them up."""
        size, copies = x.shape[axis], len(indices) // x.shape[axis]
        if copies > 1 and np.array_equal(indices, np.arange(size).repeat(copies)):
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            rows = self.reshape(x, (math.prod(before) * size, math.prod(after)))
            return self.reshape(self.tile(rows, (1, copies)), (*before, len(indices), *after))
        runs: list[range] = []
        for index in map(int, indices):
            last = runs[-1] if runs else range(0)
            if len(last) == 1 and index != last[0]:
                runs[-1] = range(last[0], 2 * index - last[0], index - last[0])
            elif len(last) > 1 and index == last[-1] + last.step:
                runs[-1] = range(last.start, index + last.step, last.step)
            else:
                runs.append(range(index, index + 1))
        return self.concatenate([self.slice(x, {axis: run}) for run in runs], axis)

    def binary(self, op: Op, a: Any, b: Any) -> Layer:
        """Operands that broadcast. Above four axes, neighbours that broadcast alike are merged."""
        shape = np.broadcast_shapes(a.shape, b.shape)
        if len(shape) <= 4:
            return self.reshape(self.add(op, *(self.reshape(x, x.shape or (1,)) for x in (a, b))), shape)
        sizes = [(1,) * (len(shape) - len(x.shape)) + x.shape for x in (a, b)]
        pairs = [pair for pair in zip(*sizes, strict=True) if pair != (1, 1)] or [(1, 1)]
        merged = [np.prod(list(run), 0) for _, run in itertools.groupby(pairs, lambda p: (p[0] > 1, p[1] > 1))]
        if len(merged) > 4:
            raise self.origin.refuse(
                f"it broadcasts {a.shape} with {b.shape}", "Broadcast over at most four groups of axes."
            )
        return self.reshape(
            self.add(op, *(self.reshape(x, [m[i] for m in merged]) for i, x in enumerate((a, b)))), shape
        )
