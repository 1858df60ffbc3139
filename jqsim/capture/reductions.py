"""Translators for sums, maxima, pooling and softmax."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jqsim.capture.context import Context, Translator, made_by, scalar_of
from jqsim.capture.equations import TracedArray
from jqsim.capture.products import is_same_padding
from jqsim.capture.truth import negated
from jqsim.ir.expressions import MINUS_ONE, Expr, literal
from jqsim.ir.rewriter import Layer
from jqsim.ops.binary import Sub
from jqsim.ops.formulas import Formula, Function, step
from jqsim.ops.pooling import AveragePool, MaxPool, Pool, window_counts
from jqsim.ops.reductions import Mean
from jqsim.ops.softmax import Softmax
from jqsim.ops.windows import Pair, same_pads

_LOWEST = literal(np.full(1, -np.inf, np.float32))


class _Axis(NamedTuple):
    """How one axis is pooled. The defaults leave it as it is."""

    window: int = 1
    stride: int = 1
    pads: Pair = (0, 0)


def _pool(context: Context, kind: type[Pool], x: Layer, axes: Sequence[_Axis], count_padding: bool) -> Layer:
    """Pool any axes, one or two neighbours at a time, by viewing them as an image's height and width."""
    shape, todo = list(x.shape), [i for i, axis in enumerate(axes) if axis != _Axis()]
    while todo:
        first = todo.pop(0)
        last = todo.pop(0) if todo[:1] == [first + 1] else first
        sizes = [1, *shape[first : last + 1]][-2:]
        window, stride, pads = zip(*[_Axis(), *axes[first : last + 1]][-2:], strict=True)
        x = context.reshape(x, (math.prod(shape[:first]), *sizes, math.prod(shape[last + 1 :])))
        same = not count_padding and is_same_padding(sizes, window, stride, pads)
        if not same:
            fill = [_LOWEST] if kind is MaxPool else []
            x = context.pad(x, [(0, 0), *pads, (0, 0)], *fill)
        x = context.add(kind(window, stride, "same" if same else "valid"), x)
        shape[first : last + 1] = x.shape[2 + first - last : 3]
    return context.reshape(x, shape)


def _window_axes(context: Context) -> list[_Axis]:
    if set(context.param("base_dilation") + context.param("window_dilation")) != {1}:
        raise context.refuse("its pooling window is dilated", "Pool without dilation.")
    columns = (np.asarray(context.param(name)).tolist() for name in ("window_dimensions", "window_strides", "padding"))
    return [_Axis(window, stride, tuple(pads)) for window, stride, pads in zip(*columns, strict=True)]


def _window_sum(context: Context) -> Layer:
    """A sum is an average times a count. The model's own division then cancels the count."""
    x, axes = context.operand(), _window_axes(context)
    counts = functools.reduce(
        np.multiply, np.ix_(*(window_counts(n, *axis) for n, axis in zip(x.shape, axes, strict=True)))
    )
    is_same = all(a.pads == same_pads(n, a.window, a.stride) for n, a in zip(x.shape, axes, strict=True))
    divisors = [equation.inputs[1] for equation in context.readers[context.value] if equation.name == "div"]
    # The target's average leaves padding out, which suits a model that divides by the same counts.
    if is_same and any(isinstance(d, Expr) and d.known is not None and (d.known == counts).all() for d in divisors):
        return context.affine(_pool(context, AveragePool, x, axes, False), literal(counts.astype(np.float32)))
    count = math.prod(axis.window for axis in axes)
    return context.affine(_pool(context, AveragePool, x, axes, True), literal(np.float32(count)))


def _maximum(context: Context) -> Layer:
    """A maximum over windows or whole axes. A minimum is the negated maximum of the negated input."""
    x, smallest = context.operand(), context.equation.name.endswith("min")
    if "axes" in context.equation.params:
        axes = [_Axis(n, n) if i in context.param("axes") else _Axis() for i, n in enumerate(x.shape)]
    else:
        axes = _window_axes(context)
    y = _pool(context, MaxPool, context.affine(x, MINUS_ONE) if smallest else x, axes, False)
    return context.reshape(context.affine(y, MINUS_ONE) if smallest else y, context.value.shape)


def _sum(context: Context) -> Layer:
    """A sum is a mean times a count. If the model wanted the mean, its own division cancels the count."""
    x = context.operand()
    axes = tuple(sorted(int(axis) for axis in context.param("axes") if x.shape[axis] > 1))
    if not axes:
        return context.reshape(x, context.value.shape)
    count = math.prod(x.shape[axis] for axis in axes)
    mean = context.add(Mean(axes, keep_dims=len(axes) == len(x.shape)), x)
    return context.affine(context.reshape(mean, context.value.shape), literal(np.float32(count)))


def _before_moves(x: Any, *also: str) -> Any:
    """What a reduction's result was before it got its axes back, and before any maximum with -inf."""
    while equation := made_by(x, "broadcast_in_dim", "reshape", "stop_gradient", "convert_element_type", "max", *also):
        rest = [v for v in equation.inputs if scalar_of(v) != -math.inf]
        if len(rest) != 1:
            break
        x = rest[0]
    return x


def _reduction(x: Any, name: str, shape: Sequence[int]) -> tuple[TracedArray, tuple[int, ...]] | None:
    """If `x` is reduction `name` of a tensor of `shape`, with its axes kept: that tensor and those axes."""
    kept = x.shape
    if (equation := made_by(_before_moves(x), name)) is None:
        return None
    axes, source = tuple(sorted(equation.params["axes"])), equation.inputs[0]
    while cast := made_by(source, "convert_element_type"):
        source = cast.inputs[0]
    return (source, axes) if kept == tuple(1 if i in axes else n for i, n in enumerate(shape)) else None


def _without_mask(terms: TracedArray) -> TracedArray:
    """The terms of `sum(exp(...), where=mask)`, if the same mask has set their logits to -inf, which makes them 0."""
    choice = made_by(terms, "select_n")
    exp = made_by(choice.inputs[2], "exp") if choice and scalar_of(choice.inputs[1]) == 0 else None
    shift = made_by(exp.inputs[0], "sub") if exp else None
    hiding = made_by(shift.inputs[0], "select_n") if shift else None
    if choice is None or hiding is None or scalar_of(hiding.inputs[1]) != -math.inf:
        return terms
    if isinstance(choice.inputs[0], TracedArray):
        return choice.inputs[2]  # If two such masks differ, the comparison with the user's function finds that.
    first, second = (x.known if isinstance(x, Expr) else None for x in (choice.inputs[0], hiding.inputs[0]))
    return choice.inputs[2] if first is not None and second is not None and (first == second).all() else terms


def _is_peak(x: Any, axes: Sequence[int]) -> bool:
    """Whether `x` is a maximum that does not vary along these axes. Subtracting it leaves a softmax as it is."""
    is_maximum = made_by(_before_moves(x, "transpose"), "reduce_max") is not None
    return is_maximum and all(x.shape[axis : axis + 1] == (1,) for axis in axes)


def softmax(context: Context) -> Layer | None:
    """The pattern for exp(x) over its sum, with or without the maximum taken off x first."""
    if context.equation.name != "div" or (exp := made_by(context.equation.inputs[0], "exp")) is None:
        return None
    total = _reduction(context.equation.inputs[1], "reduce_sum", context.value.shape)
    summed = made_by(_without_mask(total[0]), "exp") if total else None
    if total is None or summed is None or summed.inputs[0] is not exp.inputs[0]:
        return None
    logits, axes = exp.inputs[0], total[1]
    if (shift := made_by(logits, "sub")) and shift.inputs[0].shape == logits.shape and _is_peak(shift.inputs[1], axes):
        logits = shift.inputs[0]
    return _softmax(context, context.translate(logits), axes)


def _softmax(context: Context, logits: Layer, axes: Sequence[int]) -> Layer:
    order = [*(axis for axis in range(len(logits.shape)) if axis not in axes), *axes]
    x = context.transpose(logits, order)
    others = x.shape[: len(order) - len(axes)]
    rows = others if 0 < len(others) < 4 else (math.prod(others),)
    y = context.add(Softmax(), context.reshape(x, (*rows, math.prod(x.shape[len(others) :]))))
    return context.transpose(context.reshape(y, x.shape), np.argsort(order).tolist())


def log_sum_exp(context: Context) -> Layer | None:
    """The pattern for log(sum(exp(x))), as in log_softmax. It equals max(x) - log(max(softmax(x))).

    That takes the exponentials from the int16 SOFTMAX, which is far finer than a table of 256 codes.
    """
    if context.equation.name != "log":
        return None
    total = context.equation.inputs[0]
    while equation := made_by(total, "abs", "reshape", "broadcast_in_dim", "convert_element_type"):
        total = equation.inputs[0]
    summing = made_by(total, "reduce_sum")
    exp = made_by(summing.inputs[0], "exp") if summing else None
    if summing is None or exp is None or math.prod(total.shape) != math.prod(context.value.shape):
        return None
    x, axes = context.translate(exp.inputs[0]), sorted(summing.params["axes"])
    windows = [_Axis(n, n) if i in axes else _Axis() for i, n in enumerate(x.shape)]
    probabilities = _softmax(context, x, axes)
    probabilities.wide = True
    peak, largest = (_pool(context, MaxPool, y, windows, False) for y in (x, probabilities))
    logarithm = context.add(Function(Formula((step("log", 0),))), largest)
    return context.reshape(context.binary(Sub(), peak, logarithm), context.value.shape)


def _any_or_all(context: Context) -> Layer:
    """All hold if the negation of none does."""
    x, is_all = context.operand(), context.equation.name == "reduce_and"
    windows = [_Axis(n, n) if i in context.param("axes") else _Axis() for i, n in enumerate(x.shape)]
    found = _pool(context, MaxPool, negated(context, x) if is_all else x, windows, False)
    return context.reshape(negated(context, found) if is_all else found, context.value.shape)


TRANSLATORS: dict[str, Translator] = {
    "reduce_sum": _sum,
    "reduce_or": _any_or_all,
    "reduce_and": _any_or_all,
    "reduce_window_sum": _window_sum,
    **dict.fromkeys(("reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"), _maximum),
}
