"""Build the layers of a float model, within the limits that TFLite Micro puts on ranks and on numbers of operands."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array

from jqsim.errors import Error
from jqsim.ir.composite import Composite
from jqsim.ir.expressions import ONE, ZERO, Expr, apply, concatenated, reshaped
from jqsim.ir.op import Op, Role
from jqsim.ir.origin import Origin
from jqsim.ir.rewriter import Layer
from jqsim.ir.tensor import Shape
from jqsim.ops.movement import Concatenate, Pad, Reshape, Slice, Transpose
from jqsim.ops.windows import Pair

MAX_BROADCAST_RANK = 4


@dataclasses.dataclass(frozen=True)
class Affine(Composite):
    """x * gain + offset, with a constant gain and offset. Folding merges it into the layer before it where it can."""

    kind = "affine"
    ends_in_affine = True

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def reference(self, *inputs: Array) -> Array:
        x, gain, offset = inputs
        return x * gain + offset


@dataclasses.dataclass(frozen=True)
class Builder:
    """Makes the layers for one place in the user's model. A method adds no layer where the result is its operand."""

    origin: Origin

    def add(self, op: Op, *inputs: Layer | Expr) -> Layer:
        """One layer, exactly as given."""
        try:
            shape = op.shape(*(x.shape for x in inputs))
        except Error as error:
            raise self.origin.refuse(str(error), "Change the layer's shapes or options.") from None
        if not math.prod(shape):
            raise self.origin.refuse(f"its result, of shape {shape}, is empty", "Remove the layer.")
        return Layer(op, list(inputs), shape, self.origin, self._result_type(op, inputs))

    def _result_type(self, op: Op, inputs: Sequence[Layer | Expr]) -> str:
        """Integers may be rearranged and used as indices. Nothing else computes with them."""
        data = [x for position, x in enumerate(inputs) if op.role(position) is not Role.INDEX]
        types = {x.dtype if isinstance(x, Layer) else "float32" for x in data}
        if types == {"int32"} and isinstance(op, Reshape | Slice | Transpose | Concatenate):
            return "int32"
        if "int32" in types:
            raise self.refuse_integers()
        return "float32"

    def refuse_integers(self) -> Error:
        return self.origin.refuse(
            "it computes with an integer input that the model also uses as indices",
            "Only reshape, slice and look up indices. Compute anything else from them outside the model, "
            "and pass it as another input.",
        )

    def affine(self, x: Layer, gain: Expr = ONE, offset: Expr = ZERO) -> Layer:
        return self.add(Affine(), x, gain, offset)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        """Reshape a layer or an expression. Reshapes that follow each other become one."""
        shape = tuple(map(int, shape))
        if isinstance(x, Expr):
            return x if x.shape == shape else apply(reshaped, x, shape=shape)
        while isinstance(x.op, Reshape) and not x.op.detach and x.shape != shape:
            x = x.inputs[0]
        return x if x.shape == shape else self.add(Reshape(shape), x)

    def transpose(self, x: Layer, order: Sequence[int]) -> Layer:
        """Transposes that follow each other become one, and one that moves only axes of length 1 is a reshape."""
        order = tuple(map(int, order))
        if isinstance(x.op, Transpose):
            x, order = x.inputs[0], tuple(x.op.order[axis] for axis in order)
        shape = [x.shape[axis] for axis in order]
        long_axes = [axis for axis in order if x.shape[axis] > 1]
        if long_axes == sorted(long_axes):
            return self.reshape(x, shape)
        if len(order) <= Transpose.max_rank:
            return self.add(Transpose(order), x)
        # The rank is too high, so move one axis at a time to the back. Each move needs only three axes.
        places = list(range(len(order)))
        sizes = list(x.shape)
        for axis in order:
            at = places.index(axis)
            x = self.transpose(self._around(x, sizes, at), (0, 2, 1))
            places.append(places.pop(at))
            sizes.append(sizes.pop(at))
        return self.reshape(x, shape)

    def _around(self, x: Any, shape: Sequence[int], axis: int) -> Any:
        """A view with three axes: all those before `axis`, that axis, and all those after it."""
        return self.reshape(x, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))

    def _each_axis(self, x: Layer, change: Callable[[Layer, int], Layer]) -> Layer:
        """Apply `change` to a three-axis view around each axis in turn."""
        shape = list(x.shape)
        for axis in range(len(shape)):
            x = change(self._around(x, shape, axis), axis)
            shape[axis] = x.shape[1]
        return self.reshape(x, shape)

    def slice(self, x: Layer, kept: dict[int, range]) -> Layer:
        """Keep the given indices along some axes, and all indices along the others."""
        ranges = tuple(kept.get(axis, range(size)) for axis, size in enumerate(x.shape))
        if ranges == tuple(map(range, x.shape)):
            return x
        if len(ranges) > Slice.max_rank:
            return self._each_axis(x, lambda view, axis: self.slice(view, {1: ranges[axis]}))
        return self.add(Slice(ranges), x)

    def pad(self, x: Layer, widths: Sequence[Pair], *fill: Expr) -> Layer:
        """Pad with zeros, or with `fill`. A negative width crops."""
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
            return apply(concatenated, *parts, axis=int(axis))
        if len(parts) > most:
            groups = [self.concatenate(parts[i : i + most], axis) for i in range(0, len(parts), most)]
            return self.concatenate(groups, axis)
        if len(shape) > Concatenate.max_rank:
            joined = self.concatenate([self._around(part, part.shape, axis) for part in parts], 1)
            return self.reshape(joined, [*shape[:axis], joined.shape[1], *shape[axis + 1 :]])
        return self.add(Concatenate(int(axis)), *parts)

    def tile(self, x: Layer, counts: Sequence[int]) -> Layer:
        for axis, count in enumerate(counts):
            x = self.concatenate([x] * count, axis)
        return x

    def take(self, x: Layer, indices: np.ndarray, axis: int) -> Layer:
        """The elements at fixed `indices` along `axis`, put together from as few slices as possible."""
        size, copies = x.shape[axis], len(indices) // x.shape[axis]
        if copies > 1 and np.array_equal(indices, np.arange(size).repeat(copies)):  # Each element is repeated.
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
        """An operator on two operands that broadcast. If the rank is too high, neighbouring axes are merged."""
        shape = np.broadcast_shapes(a.shape, b.shape)
        if len(shape) <= MAX_BROADCAST_RANK:
            a_shape, b_shape = a.shape or (1,), b.shape or (1,)
        else:
            a_shape, b_shape = _merge_axes(a.shape, b.shape)
        if len(a_shape) > MAX_BROADCAST_RANK:
            raise self.origin.refuse(
                f"it broadcasts {a.shape} with {b.shape}", "Broadcast over at most four groups of axes."
            )
        return self.reshape(self.add(op, self.reshape(a, a_shape), self.reshape(b, b_shape)), shape)


def _merge_axes(a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """The two shapes, with each run of axes that broadcast in the same way merged into one axis."""
    rank = max(len(a), len(b))
    a, b = (1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b
    pairs = [pair for pair in zip(a, b, strict=True) if pair != (1, 1)] or [(1, 1)]
    runs = [list(run) for _, run in itertools.groupby(pairs, lambda pair: (pair[0] > 1, pair[1] > 1))]
    return tuple(math.prod(m for m, _ in run) for run in runs), tuple(math.prod(n for _, n in run) for run in runs)


def before_rearranging(layer: Layer) -> Layer:
    """The layer that computed these values, before any reshapes and transposes."""
    while isinstance(layer.op, Reshape | Transpose):
        layer = layer.inputs[0]
    return layer
