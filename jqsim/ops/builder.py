"""Build the layers of a float model, within the limits that TFLite Micro puts on ranks and on numbers of operands."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array

from jqsim.errors import Error
from jqsim.ir.composite import TRUTH_VALUES, WHOLE_NUMBERS, Bound, Composite
from jqsim.ir.expressions import ONE, ZERO, Expr, apply, concatenated, literal, reshaped
from jqsim.ir.op import Op
from jqsim.ir.origin import Origin
from jqsim.ir.rewriter import Layer
from jqsim.ir.tensor import Shape
from jqsim.ops.binary import Maximum, Minimum
from jqsim.ops.conversions import Requantize
from jqsim.ops.indexing import SelectV2
from jqsim.ops.movement import Concatenate, Pad, Reshape, Slice, Transpose
from jqsim.ops.unscaled import Cast
from jqsim.ops.windows import Pair

MAX_BROADCAST_RANK = 4
_LEAST_WHOLE, _MOST_WHOLE = (
    literal(np.full(1, end, np.int32)) for end in (-32767, 32767)
)  # A CAST to int16 would wrap.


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
        """An operator on integers or conditions gives the same type. A constant takes the type of the layers."""
        types = {x.dtype for x in op.data(inputs) if isinstance(x, Layer)}
        if types <= {"float32"}:
            return "float32"
        if len(types) > 1 or not (op.selects or op.kind in ("add", "sub", "mul")):
            raise self.refuse_integers()
        return types.pop()

    def refuse_integers(self) -> Error:
        return self.origin.refuse(
            "it computes indices, or integers to compare, in a way that the target lacks",
            "Only move, add, subtract, multiply and clip such integers. Compute anything else from them outside the "
            "model, and pass it as another input.",
        )

    def cast(self, x: Layer, dtype: str, bound: Bound | None = None) -> Layer:
        """A CAST, which ignores scales. So a float32 on either side must have a bound that gives it the scale 1."""
        return Layer(Cast(), [x], x.shape, self.origin, dtype, bound=bound)

    def select(self, truth: Layer, if_true: Any, if_false: Any) -> Layer:
        """A choice between two operands by truth values. All three broadcast."""
        shape = np.broadcast_shapes(truth.shape, if_true.shape, if_false.shape)
        truth, *cases = self._within_rank(self.as_truth(truth), if_true, if_false)
        return self.reshape(self.add(SelectV2(), self.cast(truth, "bool"), *cases), shape)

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

    def broadcast(self, x: Layer, shape: Shape) -> Layer:
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape if shape else ())
        return self.tile(x, [full // size for full, size in zip(shape, x.shape, strict=True)])

    def as_real(self, x: Any) -> Any:
        """Integers as real numbers with a calibrated scale. Any other operand is returned as it is."""
        if isinstance(x, Expr) or x.dtype != "int32":
            return x
        whole = self.cast(self.add(Minimum(), self.add(Maximum(), x, _LEAST_WHOLE), _MOST_WHOLE), "float32")
        return self.add(Requantize(), dataclasses.replace(whole, bound=WHOLE_NUMBERS))

    def as_truth(self, x: Layer) -> Layer:
        """Truth values, or numbers that round to them, with the scale 1 that a cast needs."""
        if before_rearranging(x).bound == TRUTH_VALUES:
            return x
        return dataclasses.replace(self.add(Requantize(), x), bound=TRUTH_VALUES)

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
        return self.reshape(self.add(op, *self._within_rank(a, b)), np.broadcast_shapes(a.shape, b.shape))

    def _within_rank(self, *operands: Any) -> list[Any]:
        """Operands that broadcast, reshaped so that they have from one to four axes."""
        shapes = [x.shape or (1,) for x in operands]
        if max(map(len, shapes)) > MAX_BROADCAST_RANK:
            shapes = _merge_axes(shapes)
        if len(shapes[0]) > MAX_BROADCAST_RANK:
            raise self.origin.refuse(
                f"it broadcasts {' with '.join(str(x.shape) for x in operands)}",
                "Broadcast over at most four groups of axes.",
            )
        return [self.reshape(x, shape) for x, shape in zip(operands, shapes, strict=True)]


def _merge_axes(shapes: Sequence[Shape]) -> list[Shape]:
    """The shapes, with each run of axes that broadcast in the same way merged into one axis."""
    rank = max(map(len, shapes))
    axes = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    long_axes = [lengths for lengths in axes if max(lengths) > 1] or [(1,) * len(shapes)]
    runs = [list(run) for _, run in itertools.groupby(long_axes, lambda lengths: [n > 1 for n in lengths])]
    return [tuple(math.prod(lengths[i] for lengths in run) for run in runs) for i in range(len(shapes))]


def untiled(layer: Any) -> Any:
    """The layer before any `tile` that repeated an axis of length 1. It broadcasts to the same values."""
    if isinstance(layer, Layer) and isinstance(layer.op, Concatenate):
        first, *others = dict.fromkeys(untiled(part) for part in dict.fromkeys(layer.inputs))
        if not others and first.shape[layer.op.axis] == 1:
            return first
    return layer


def before_rearranging(layer: Layer) -> Layer:
    """The layer that computed these values, before any reshapes and transposes."""
    while isinstance(layer.op, Reshape | Transpose):
        layer = layer.inputs[0]
    return layer
