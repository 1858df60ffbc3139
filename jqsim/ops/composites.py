"""Layers that no runtime has an integer operator for. Each has a float function and an expansion to stock operators."""

import dataclasses
import functools
import math

import numpy as np
from jax import Array, lax

from jqsim.ir.composite import Bound, Composite
from jqsim.ir.expressions import Expr, is_constant, literal
from jqsim.ir.op import Op
from jqsim.ir.rewriter import Layer
from jqsim.ir.tensor import Shape
from jqsim.ops.binary import Add, Mul, Sub
from jqsim.ops.builder import MAX_BROADCAST_RANK, Builder
from jqsim.ops.curves import RSQRT_RANGE, Rsqrt
from jqsim.ops.expansion import PartBuilder, expands
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.reductions import Mean

_MOST_FEATURES = 2**16  # The sum of more int16 codes than this could overflow the int32 accumulator of MEAN.
# A row's variance after the first pass is 1 at most, and the rest is room for that pass's error.
_VARIANCE_LIMIT = 1.5
# One square can be as large as the whole row's sum of squares. In a wider row than this, an int16 tensor with room for
# that would round ordinary squares away, so BATCH_MATMUL sums them unrounded. Narrower rows keep to MUL and MEAN, which
# more accelerators run.
_MOST_ROUNDED_SQUARES = 512
# An epsilon this small, such as BERT's, only keeps a row of zeros from NaN. The expansion needs no operators for that.
_NEGLIGIBLE_EPSILON = 1.1e-12


@dataclasses.dataclass(frozen=True)
class LayerNorm(Composite):
    """(x - mean) / sqrt(variance + epsilon) * gain + offset, with the mean and the variance taken over `axes`.

    If it is not `centred`, the mean counts as 0, which makes it an RMSNorm.
    """

    kind = "layer_norm"
    ends_in_affine = fuses_activation = True
    axes: tuple[int, ...]
    epsilon: float
    centred: bool = True

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def reference(self, *inputs: Array) -> Array:
        x, gain, offset = inputs
        if self.centred:
            x = x - x.mean(self.axes, keepdims=True)
        return x * lax.rsqrt((x * x).mean(self.axes, keepdims=True) + self.epsilon) * gain + offset


@dataclasses.dataclass(frozen=True)
class _BothPasses(Op):
    """What the two passes of `_normalise` make of x and the rough factor. Training takes the gradient from this."""

    norm: LayerNorm

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def reference(self, *inputs: Array) -> Array:
        (x, factor), axes = inputs, self.norm.axes
        rough = (x - x.mean(axes, keepdims=True) if self.norm.centred else x) * factor
        variance = (rough * rough).mean(axes, keepdims=True) + self.norm.epsilon * factor * factor
        return rough * lax.rsqrt(lax.max(variance, _VARIANCE_LIMIT / RSQRT_RANGE**2))


@expands(LayerNorm)
def _layer_norm(build: PartBuilder, op: LayerNorm, x: Layer, gain: Expr, offset: Expr) -> Layer:
    features = math.prod(x.shape[axis] for axis in op.axes)
    if features > _MOST_FEATURES:
        raise build.origin.refuse(
            f"it normalises {features} values together, and their sum could overflow",
            f"Normalise over at most {_MOST_FEATURES} values.",
        )
    if op.epsilon <= _NEGLIGIBLE_EPSILON:
        op = dataclasses.replace(op, epsilon=0.0)
    if len(x.shape) <= MAX_BROADCAST_RANK and features <= _MOST_ROUNDED_SQUARES:
        y = _normalise(build, op, x, features)
    else:  # Make each group of values that are normalised together a matrix of one row.
        order = [*(axis for axis in range(len(x.shape)) if axis not in op.axes), *op.axes]
        moved = build.transpose(x, order)
        rows = build.reshape(moved, (math.prod(x.shape) // features, 1, features))
        y = _normalise(build, dataclasses.replace(op, axes=(2,)), rows, features)
        y = build.transpose(build.reshape(y, moved.shape), np.argsort(order).tolist())
    if not is_constant(gain, 1):
        y = build.part("scaled", Mul(), y, gain, at_least="int16")
    if not is_constant(offset, 0):
        y = build.part("shifted", Add(), y, offset, at_least="int16")
    return y


def _normalise(build: PartBuilder, op: LayerNorm, x: Layer, features: int) -> Layer:
    """Normalise twice, since a variance has twice the dynamic range of its input and int16 cannot hold that.

    The first pass multiplies each row by a rough factor, which brings loud and quiet rows to about the same size. The
    second pass normalises those rows accurately. It multiplies epsilon by the square of the rough factor, so that
    factor cancels, whatever its error is, and needs no gradient.

    Every range is a bound that holds for any input, so rows that calibration never saw do not saturate. No RSQRT can
    get a negative number, because its input is a sum of squares and of epsilon.
    """
    part, average = functools.partial(build.part, at_least="int16"), Mean(op.axes, keep_dims=True)
    normal_value, normal_variance = Bound(math.sqrt(_VARIANCE_LIMIT * features)), Bound(_VARIANCE_LIMIT)

    def follows_input(factor: float, power: int) -> Bound:
        return Bound(factor, x, power, least=4 * math.sqrt(op.epsilon))  # There must be room for epsilon as well.

    def mean_square(name: str, values: Layer, bound: Bound, largest_square: Bound) -> Layer:
        if features <= _MOST_ROUNDED_SQUARES:
            squares = part(f"{name}_squares", Mul(), values, values, bound=largest_square)
            return part(f"{name}_variance", average, squares, bound=bound)
        largest_total = dataclasses.replace(bound, factor=bound.factor * features)
        total = part(f"{name}_squares", BatchMatmul(transposed=(False, True)), values, values, bound=largest_total)
        return part(f"{name}_variance", Mul(), total, literal(np.float32(1 / features)), bound=bound)

    centred, spread = x, 1  # The centred values are at most `spread` times as large as x can be.
    if op.centred:
        mean, spread = part("mean", average, x, bound=Bound(1, x)), 2
        centred = part("centred", Sub(), x, mean, bound=Bound(spread, x))

    variance = mean_square("rough", centred, follows_input(1, 2), follows_input(spread**2, 2))
    if op.epsilon:
        variance = part("rough_sum", Add(), variance, literal(np.float32(op.epsilon)), bound=follows_input(1, 2))
    factor = part("rough_factor", Rsqrt(), variance, bound=follows_input(RSQRT_RANGE, -1))
    rough = part("rough", Mul(), centred, factor, bound=normal_value)

    variance = mean_square("fine", rough, normal_variance, Bound(_VARIANCE_LIMIT * features))
    if op.epsilon:
        root_epsilon = literal(np.float32(math.sqrt(op.epsilon)))
        root = part("root_epsilon", Mul(), factor, root_epsilon, bound=Bound(math.sqrt(_VARIANCE_LIMIT)))
        epsilon = part("epsilon", Mul(), root, root, bound=normal_variance)
        variance = part("fine_sum", Add(), variance, epsilon, bound=normal_variance)
    fine_factor = part("fine_factor", Rsqrt(), variance, bound=Bound(RSQRT_RANGE / math.sqrt(_VARIANCE_LIMIT)))
    normalised = part("normalised", Mul(), rough, fine_factor, bound=normal_value)
    normalised.shortcut = Builder(build.origin).add(_BothPasses(op), x, factor)
    return normalised
