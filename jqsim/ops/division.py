"""Division by a tensor, which not every runtime has for integers."""

import dataclasses
import functools

import numpy as np
from jax import Array

from jqsim.ir.composite import Bound, Composite
from jqsim.ir.expressions import Expr, literal
from jqsim.ir.rewriter import Layer
from jqsim.ir.tensor import Shape
from jqsim.ops.binary import Maximum, Mul, broadcast
from jqsim.ops.curves import RSQRT_RANGE, Rsqrt
from jqsim.ops.expansion import PartBuilder, expands
from jqsim.ops.movement import Reshape

_ROUGH_LIMIT = 1.5  # After the first pass the divisor is 1 or -1, and the rest is room for that pass's error.
_MOST_CORRECTION = 16.0  # The second pass can make a quotient this many times as large.


@dataclasses.dataclass(frozen=True)
class Divide(Composite):
    kind = "divide"

    def shape(self, *inputs: Shape) -> Shape:
        return broadcast(*inputs)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0] / inputs[1]


@expands(Divide)
def _divide(build: PartBuilder, op: Divide, x: Layer | Expr, y: Layer) -> Layer:
    """Divide in two passes, as LayerNorm normalises, since a reciprocal has more dynamic range than an int16 holds.

    The first pass multiplies x and y twice by a rough 1 / sqrt(|y|), which brings y to about 1 or -1. That factor
    cancels, so it needs no gradient. The second pass inverts such a number s accurately, as s * rsqrt(s * s) ** 2.
    """
    part, near_one = functools.partial(build.part, at_least="int16"), Bound(_ROUGH_LIMIT)
    negated = part("negated", Mul(), y, literal(np.float32(-1)), bound=Bound(1, y))
    copied = part("copied", Mul(), y, literal(np.float32(1)))
    factor = part("rough_factor", Rsqrt(), part("size", Maximum(), negated, copied), bound=Bound(RSQRT_RANGE, y, -0.5))
    factor = build.add(Reshape(factor.shape, detach=True), factor)
    root = part("root", Mul(), y, factor, bound=Bound(_ROUGH_LIMIT, y, 0.5))
    rough = part("rough", Mul(), root, factor, bound=near_one)

    square = part("square", Mul(), rough, rough, bound=Bound(_ROUGH_LIMIT**2))
    correction = part("fine_factor", Rsqrt(), square, bound=Bound(_MOST_CORRECTION))
    sign = part("sign", Mul(), rough, correction, bound=near_one)
    inverse = part("inverse", Mul(), sign, correction, bound=Bound(_MOST_CORRECTION))
    return part("quotient", Mul(), part("scaled", Mul(), x, factor), part("second_factor", Mul(), factor, inverse))
