"""The pattern for all the norms, in the spellings of Flax, of `jax.nn.standardize` and of hand-written code.

It looks for `(x - mean(x)) * (variance(x) + epsilon) ** -0.5`, where either side may also have constant factors. The
comparison with the user's function later confirms that the layer computes what was written.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jqsim.capture.context import Context, made_by, scalar_of
from jqsim.capture.equations import TracedArray
from jqsim.ir.expressions import ONE, ZERO, Expr, apply, literal, reciprocal
from jqsim.ir.rewriter import Layer
from jqsim.ir.tensor import Shape
from jqsim.numerics.arrays import is_float
from jqsim.ops.composites import LayerNorm

_LARGEST_FLOOR = 1e-5  # A norm that is held above a larger number than this is a clipping, and not an L2 normalisation.


class _Moment(NamedTuple):
    """`factor` times the mean over `axes` of x, or of its square. If it is `centred`, x has its mean taken off."""

    x: TracedArray
    axes: tuple[int, ...]
    factor: float
    centred: bool = False


class _Factors(NamedTuple):
    """A product of one traced array and any number of constants."""

    array: Any
    constants: list[Expr]


def layer_norm(context: Context) -> Layer | None:
    name, inputs = context.equation.name, context.equation.inputs
    if name not in ("mul", "div") or not all(isinstance(x, TracedArray) for x in inputs):
        return None
    for first, second in [inputs] if name == "div" else [inputs, inputs[::-1]]:
        other = _Factors(second, []) if name == "div" else list(_factorings(second))[-1]
        found = _deviation(other.array, 1 if name == "div" else -1)
        if found is None:
            continue
        variance, epsilon = found
        if not _lines_up(other.array, variance, context.value.shape):
            continue
        numerator = next((factors for factors in _factorings(first) if _is_numerator(factors.array, variance)), None)
        if numerator is None:
            continue
        # A factor on the variance, as from a sum or from ddof=1, moves into epsilon and the gain.
        gain = literal(np.float32(variance.factor**-0.5))
        for constant in (*numerator.constants, *other.constants):
            gain = constant if gain.scalar == 1 else apply(operator.mul, gain, constant)
        op = LayerNorm(variance.axes, epsilon / variance.factor, variance.centred)
        if variance.x.shape == context.value.shape:
            return context.add(op, context.translate(variance.x), gain, ZERO)
        groups = context.add(op, context.translate(variance.x), ONE, ZERO)
        return context.affine(context.reshape(groups, context.value.shape), gain)
    return None


def _factorings(x: Any) -> Iterator[_Factors]:
    """`x` as it is, and then with one more of the constants that it was multiplied or divided by split off."""
    constants: list[Expr] = []
    while True:
        x = _uncast(x)
        yield _Factors(x, constants)
        if (equation := made_by(x, "mul", "div")) is None:
            return
        a, b = equation.inputs
        if isinstance(b, Expr):
            x, constant = a, b if equation.name == "mul" else apply(reciprocal, b)
        elif isinstance(a, Expr) and equation.name == "mul":
            x, constant = b, a
        else:
            return
        constants = [*constants, constant]


def _uncast(x: Any) -> Any:
    """What `x` was before any casts from one float type to another."""
    while (cast := made_by(x, "convert_element_type")) and is_float(x) and is_float(cast.inputs[0]):
        x = cast.inputs[0]
    return x


def _bare(x: Any) -> Any:
    """What a statistic was before it was cast or given its axes back, and before `jnp.var` checked its divisor."""
    while True:
        x = _uncast(x)
        if equation := made_by(x, "broadcast_in_dim", "reshape", "squeeze"):
            x = equation.inputs[0]
        elif (equation := made_by(x, "select_n")) and (which := scalar_of(equation.inputs[0])) is not None:
            x = equation.inputs[1 + int(which)]
        else:
            return x


def _with_number(x: Any, name: str) -> tuple[Any, float] | None:
    """If `x` is the commutative primitive `name` of an array and one known number: the array and the number."""
    if equation := made_by(x, name):
        for array, other in (equation.inputs, equation.inputs[::-1]):
            if (number := scalar_of(other)) is not None:
                return array, number
    return None


def _unscaled(x: Any) -> tuple[Any, float]:
    """A statistic without the numbers that it was multiplied or divided by, and their product."""
    x = _bare(x)
    if product := _with_number(x, "mul"):
        x, factor = _unscaled(product[0])
        return x, factor * product[1]
    if (quotient := made_by(x, "div")) and (divisor := scalar_of(quotient.inputs[1])):
        x, factor = _unscaled(quotient.inputs[0])
        return x, factor / divisor
    return x, 1.0


def _power(x: Any) -> tuple[Any, float] | None:
    """If `x` is a fixed power of an array: that array and the exponent."""
    if equation := made_by(x, "sqrt", "rsqrt", "square"):
        return equation.inputs[0], {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}[equation.name]
    if equation := made_by(x, "integer_pow"):
        return equation.inputs[0], equation.params["y"]
    if (equation := made_by(x, "pow")) and (exponent := scalar_of(equation.inputs[1])) is not None:
        return equation.inputs[0], exponent
    if (equation := made_by(x, "div")) and scalar_of(equation.inputs[0]) == 1:
        return equation.inputs[1], -1
    return None


def _squared(x: Any, same: Any = operator.is_) -> Any:
    """The array that `x` is the square of, or None. `same` says whether the two sides of a product are equal."""
    x = _uncast(x)
    if (power := _power(x)) and power[1] == 2:
        base = _uncast(power[0])
        return size.inputs[0] if (size := made_by(base, "abs")) else base
    if (product := made_by(x, "mul")) and same(*map(_uncast, product.inputs)):
        return _uncast(product.inputs[0])
    return None


def _mean(x: Any) -> _Moment | None:
    total, factor = _unscaled(x)
    if (equation := made_by(total, "reduce_sum")) is None:
        return None
    summed, axes = _uncast(equation.inputs[0]), tuple(sorted(map(int, equation.params["axes"])))
    factor *= math.prod(summed.shape[axis] for axis in axes)
    return _Moment(summed, axes, 1.0 if math.isclose(factor, 1, rel_tol=1e-6) else factor)


def _lines_up(statistic: Any, moment: _Moment, shape: Shape) -> bool:
    """Whether each element of an array of this shape meets the statistic of the values that it was among.

    The array may have been reshaped before the reduction, as GroupNorm does to split the channels into groups.
    """
    kept = tuple(1 if axis in moment.axes else n for axis, n in enumerate(moment.x.shape))
    groups = np.arange(math.prod(kept))
    moves = []
    while statistic.equation is not None and statistic.equation.name != "reduce_sum":
        moves.append(statistic.equation)
        statistic = next(x for x in statistic.equation.inputs if isinstance(x, TracedArray))
    if math.prod(shape) != math.prod(moment.x.shape) or math.prod(statistic.shape) != len(groups):
        return False
    met = groups.reshape(statistic.shape)
    for move in reversed(moves):
        result = move.outputs[0].shape
        if move.name == "broadcast_in_dim":
            sizes = dict(zip(move.params["broadcast_dimensions"], met.shape, strict=True))
            met = met.reshape([sizes.get(axis, 1) for axis in range(len(result))])
        met = met.reshape(result) if met.size == math.prod(result) else np.broadcast_to(met, result)
    expected = np.broadcast_to(groups.reshape(kept), moment.x.shape).reshape(shape)
    return bool((met == expected).all())


def _unshaped(x: Any) -> Any:
    """What `x` was before any casts and reshapes."""
    while equation := made_by(_uncast(x), "reshape"):
        x = equation.inputs[0]
    return _uncast(x)


def _centred(x: Any) -> _Moment | None:
    """If `x` is an array less its own mean: that mean."""
    if (difference := made_by(_uncast(x), "sub")) is None:
        return None
    array, subtracted = difference.inputs
    mean = _mean(subtracted)
    if mean is None or _unshaped(mean.x) is not _unshaped(array) or mean.factor != 1:
        return None
    return mean if _lines_up(subtracted, mean, array.shape) else None


def _same_centred(a: Any, b: Any) -> bool:
    return a is b or (_centred(a) is not None and _centred(a) == _centred(b))


def _same_mean(a: Any, b: Any) -> bool:
    return _mean(a) is not None and _mean(a) == _mean(b)


def _variance(x: Any) -> _Moment | None:
    """If `x` is a multiple of a variance or of a mean square: that moment."""
    x, factor = _unscaled(x)
    if (clipped := _with_number(x, "max")) and clipped[1] == 0:  # This only removes rounding errors below zero.
        inner = _variance(clipped[0])
        return inner and inner._replace(factor=inner.factor * factor)
    if difference := made_by(x, "sub"):  # This may be mean(x * x) - mean(x) ** 2.
        square = _mean(difference.inputs[0])
        mean = _mean(_squared(_bare(difference.inputs[1]), _same_mean))
        if mean is None or square is None or mean.factor != 1 or square._replace(x=_squared(square.x)) != mean:
            return None
        return mean._replace(factor=factor, centred=True)
    mean = _mean(x)
    if mean is None or (base := _squared(mean.x, _same_centred)) is None:
        return None
    if (inner := _centred(base)) and inner.axes == mean.axes:
        return _Moment(inner.x, mean.axes, mean.factor * factor, centred=True)
    return _Moment(base, mean.axes, mean.factor * factor)


def _deviation(x: Any, exponent: float) -> tuple[_Moment, float] | None:
    """If `x` is sqrt(variance + epsilon) to this power: the variance and epsilon."""
    epsilon, x = 0.0, _bare(x)
    while True:
        if (power := _power(x)) and power[1] in (-1, -0.5, 0.5) and abs(exponent) == 1:
            x, exponent = _bare(power[0]), exponent / power[1]
        elif (added := _with_number(x, "add")) and exponent in (1, 2) and added[1] >= 0:
            # An epsilon that is added to the deviation is taken as its square added to the variance. The two differ
            # only in rows whose deviation is nearly as small as epsilon.
            x, epsilon = _bare(added[0]), epsilon + added[1] ** (2 / exponent)
        elif (floor := _with_number(x, "max")) and exponent in (1, 2) and 0 < floor[1] <= _LARGEST_FLOOR:
            x, epsilon = _bare(floor[0]), epsilon + floor[1] ** (2 / exponent)  # The same holds for a floor.
        else:
            break
    variance = _variance(x) if exponent == 2 else None
    return (variance, epsilon) if variance and variance.factor > 0 else None


def _is_numerator(x: Any, variance: _Moment) -> bool:
    """Whether `x` is the array whose variance this is, less its mean if the variance is centred."""
    if (difference := made_by(x, "sub")) and scalar_of(difference.inputs[1]) == 0:  # Flax's RMSNorm subtracts zeros.
        x = _uncast(difference.inputs[0])
    if variance.centred:
        return _centred(x) == _Moment(variance.x, variance.axes, 1.0)
    return x is variance.x
