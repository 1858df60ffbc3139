"""Follow the axis of time through the operators that treat each step by itself."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jqsim.ir.op import Op
from jqsim.ir.tensor import Shape
from jqsim.ops import activations, binary, conversions, curves, formulas, indexing, movement, unscaled
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.pooling import Pool
from jqsim.ops.reductions import Reduction
from jqsim.ops.softmax import Softmax
from jqsim.ops.weighted import Convolution, FullyConnected

_ELEMENTWISE = (
    binary.Binary,
    indexing.SelectV2,
    curves.Curve,
    curves.Rsqrt,
    formulas.Lookup,
    conversions.Conversion,
    unscaled.Cast,
    activations.Relu,
    activations.Relu6,
    activations.LeakyRelu,
)


class TimeAxis(NamedTuple):
    """The axis that holds time. A reshape may have merged it with others, so it is [outer, steps, `inner`]."""

    axis: int
    inner: int = 1

    def of_one_step(self, shape: Shape, length: int) -> Shape:
        return tuple(size // length if axis == self.axis else size for axis, size in enumerate(shape))

    def stride(self, shape: Shape) -> int:
        """The distance in memory from one step to the next."""
        return self.inner * math.prod(shape[self.axis + 1 :])

    def steps(self, shape: Shape, length: int) -> np.ndarray:
        """The step of each element."""
        return (np.arange(math.prod(shape)) // self.stride(shape) % length).reshape(shape)

    def by_step(self, values: np.ndarray, length: int) -> np.ndarray:
        """The values with the steps first."""
        return values.reshape(-1, length, self.stride(values.shape)).swapaxes(0, 1)


def _at_stride(stride: int, shape: Shape, length: int) -> TimeAxis | None:
    """The axis in which steps lie this far apart, or None if a reshape has cut time in pieces."""
    for axis, size in enumerate(shape):
        inner, remainder = divmod(stride, math.prod(shape[axis + 1 :]))
        if inner and not remainder and size % (inner * length) == 0:
            return TimeAxis(axis, inner)
    return None


def time_axis_of_result(
    op: Op, timed: Mapping[int, TimeAxis], operands: Sequence[Shape], result: Shape, length: int
) -> TimeAxis | None:
    """Where time lies in the result, or None if the operator mixes steps. `timed` is keyed by operands' positions."""
    found = {_from_operand(op, position, time, operands, result, length) for position, time in timed.items()}
    return found.pop() if len(found) == 1 else None


def _from_operand(
    op: Op, position: int, time: TimeAxis, operands: Sequence[Shape], result: Shape, length: int
) -> TimeAxis | None:
    shape, axis = operands[position], time.axis
    if isinstance(op, _ELEMENTWISE):
        return time._replace(axis=axis + len(result) - len(shape))
    match op:
        case movement.Reshape():
            return _at_stride(time.stride(shape), result, length)
        case movement.Transpose():
            return time._replace(axis=op.order.index(axis))
        case FullyConnected() if axis < len(shape) - 1:
            return _at_stride(time.stride(shape) // shape[-1] * result[-1], result, length)
        case indexing.Gather() if position == 1:
            return time._replace(axis=op.axis + axis)
        case Reduction() if axis not in op.axes:
            return time if op.keep_dims else time._replace(axis=axis - sum(other < axis for other in op.axes))
        case Convolution() | Pool() if axis < 3 or isinstance(op, Pool):
            window = op.window if isinstance(op, Pool) else operands[1][1:3]
            return time if axis in (0, 3) or (window[axis - 1], op.stride[axis - 1]) == (1, 1) else None
        case BatchMatmul() if axis == 0 or (position, axis) == (0, 2 if op.transposed[0] else 1):
            return time._replace(axis=min(axis, 1))
        case movement.Slice() if op.ranges[axis] == range(shape[axis]):
            return time
        case movement.Pad() if op.widths[axis] == (0, 0):
            return time
        case movement.Concatenate() if op.axis != axis:
            return time
        case Softmax() if axis < len(shape) - 1:
            return time
    return None


def aligned(op: Op, time: TimeAxis, operand: Shape, result: Shape) -> TimeAxis | None:
    """Where an operand that does not come from the input's steps has an entry for each step, if it has that."""
    runs_along_stack = isinstance(op, BatchMatmul) and time.axis == 0
    has_entries = runs_along_stack or isinstance(op, (*_ELEMENTWISE, movement.Concatenate))
    axis = time.axis - (len(result) - len(operand))
    if not has_entries or isinstance(op, formulas.Lookup) or axis < 0 or operand[axis] == 1:
        return None
    return time._replace(axis=axis)
