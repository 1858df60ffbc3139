"""Translators for elementwise primitives."""

import math
import operator
from typing import Any

import numpy as np

from jqsim.capture import chains, truth
from jqsim.capture.context import Context, Translator, made_by, scalar_of
from jqsim.capture.equations import Equation
from jqsim.capture.layout import unexpanded
from jqsim.ir.expressions import MINUS_ONE, ONE, ZERO, Expr, apply, compacted, literal, reciprocal
from jqsim.ir.op import Op
from jqsim.ir.rewriter import Layer
from jqsim.numerics.arrays import is_float
from jqsim.ops.activations import Relu
from jqsim.ops.binary import Add, Maximum, Minimum, Mul, Sub
from jqsim.ops.division import Divide
from jqsim.ops.formulas import Formula, step
from jqsim.ops.movement import Reshape

_COMPARISONS = ("gt", "ge", "lt", "le")


def named_chain(context: Context) -> Layer | None:
    """The pattern for a run of elementwise equations that amounts to one activation."""
    found = chains.match(context.value)
    if found is None:
        return None
    x = context.translate(found.root)
    return context.binary(found.op, x, *found.constants) if found.constants else context.add(found.op, x)


def _operands(context: Context) -> list[Any]:
    """Both operands. An explicit broadcast is dropped if the operator's own broadcasting gives the same shape."""
    inputs = context.equation.inputs
    compact = [unexpanded(context, x) if made_by(x, "broadcast_in_dim") else context.translate(x) for x in inputs]
    if np.broadcast_shapes(*(x.shape for x in compact)) == context.value.shape:
        return compact
    return [context.translate(x) for x in inputs]


def _is_affine(context: Context, x: Any, constant: Any) -> bool:
    """Whether `constant` can be a gain or an offset on `x`, which requires that it does not enlarge `x`."""
    if context.gives_integers:
        return False
    return isinstance(x, Layer) and isinstance(constant, Expr) and x.shape == context.value.shape


def _add(context: Context) -> Layer:
    a, b = sorted(_operands(context), key=lambda x: isinstance(x, Expr))
    return context.affine(a, offset=b) if _is_affine(context, a, b) else context.binary(Add(), a, b)


def _subtract(context: Context) -> Layer:
    a, b = _operands(context)
    if _is_affine(context, a, b):
        return context.affine(a, offset=apply(operator.neg, b))
    return context.affine(b, MINUS_ONE, a) if _is_affine(context, b, a) else context.binary(Sub(), a, b)


def _product(context: Context, a: Any, b: Any) -> Layer:
    return context.affine(a, gain=b) if _is_affine(context, a, b) else context.binary(Mul(), a, b)


def _multiply(context: Context) -> Layer:
    if truth.holds_truth_values(context.value):
        return truth.both(context)
    return _product(context, *sorted(_operands(context), key=lambda x: isinstance(x, Expr)))


def _divide(context: Context) -> Layer:
    if not is_float(context.value):
        raise context.refuse("the target has no division of integers", "Compute it outside the model.")
    if isinstance(context.equation.inputs[1], Expr):
        return _product(context, context.operand(), apply(reciprocal, context.operand(1)))
    return context.add(Divide(), *_operands(context))


def exponent_of(equation: Equation) -> float | None:
    """The exponent of a `pow`, an `integer_pow` or a `square`, if it is one known number."""
    return scalar_of(equation.inputs[1]) if equation.name == "pow" else equation.params.get("y", 2)


def _power(context: Context) -> Layer:
    """Other fixed powers than these are curves."""
    exponent, x = exponent_of(context.equation), context.operand()
    if exponent not in (1, 2, -1, -2):
        raise context.refuse(
            f"the target has no operator for the power {exponent or 'of a tensor'}",
            "Write it as exp(exponent * log(x)).",
        )
    x = x if exponent > 0 else context.add(Divide(), ONE, x)
    return x if abs(exponent) == 1 else context.binary(Mul(), x, x)


def _bound(context: Context, op: Op, x: Any, limit: Any) -> Layer:
    """A maximum or a minimum. An infinite limit is dropped, and a maximum with 0 is a ReLU."""
    x, limit = sorted((x, limit), key=lambda operand: isinstance(operand, Expr))
    if _is_affine(context, x, limit) and limit.scalar is not None:
        if limit.scalar == (-math.inf if isinstance(op, Maximum) else math.inf):
            return x
        if limit.scalar == 0 and isinstance(op, Maximum):
            return context.add(Relu(), x)
        limit = literal(np.float32(limit.scalar))
    return context.binary(op, x, limit)


def _clamp(context: Context) -> Layer:
    return _bound(
        context, Minimum(), _bound(context, Maximum(), context.operand(1), context.operand(0)), context.operand(2)
    )


def _same(a: Any, b: Any) -> bool:
    return a is b or (scalar_of(a) is not None and scalar_of(a) == scalar_of(b))


def _select(context: Context) -> Any:
    which, *cases = context.equation.inputs
    if (choice := scalar_of(which)) is not None:
        return context.translate(cases[int(choice)])
    if isinstance(which, Expr) and len(cases) == 2 and (masked := _masked(context, which, *cases)) is not None:
        return masked
    if is_float(context.value) and (bound := as_bound(context.equation)):
        return _bound(context, bound[0], *map(context.translate, bound[1:]))
    if isinstance(which, Expr):  # A fixed mask chooses between two activations.
        keep, if_false, if_true = compacted(which), context.operand(1), context.operand(2)
        return context.binary(Add(), context.affine(if_true, keep), context.affine(if_false, apply(_complement, keep)))
    return truth.select(context)


def _masked(context: Context, mask: Expr, if_false: Any, if_true: Any) -> Layer | None:
    """A choice between an activation and a constant, by a mask that does not depend on the input."""
    for x, fill, keep in ((if_true, if_false, mask), (if_false, if_true, apply(_complement, mask))):
        if isinstance(fill, Expr):
            return context.affine(context.translate(x), keep, apply(_filled, keep, fill))
    return None


def _filled(keep: Any, fill: Any) -> Any:
    return keep.__array_namespace__().where(keep == 0, fill, 0)


def _complement(mask: Any) -> Any:
    return 1 - mask


def as_bound(choice: Equation) -> tuple[Op, Any, Any] | None:
    """`where(a > b, a, b)` as a maximum, or any of its mirror images as a maximum or a minimum, with its operands."""
    if (test := made_by(choice.inputs[0], *_COMPARISONS)) is None:
        return None
    _, if_false, if_true = choice.inputs
    larger, smaller = test.inputs if test.name in ("gt", "ge") else test.inputs[::-1]
    # Each form gives the operator, and the sides of the test that it takes when the test holds and when it does not.
    for op, when_true, when_false in ((Maximum(), larger, smaller), (Minimum(), smaller, larger)):
        readings = (if_true, when_true, if_false, when_false), (if_false, when_false, if_true, when_true)
        for limit, tested_limit, x, tested_x in readings:
            if _same(limit, tested_limit) and (_same(x, tested_x) or _is_clamped_beyond(x, tested_x, limit)):
                return op, x, limit
    return None


def _is_clamped_beyond(clamped: Any, x: Any, limit: Any) -> bool:
    """Whether `clamped` is `x` with a bound on the other side from `limit`, as in the inner half of hard_tanh.

    Testing `x` against the limit then gives the same answer as testing `clamped`.
    """
    choice = made_by(clamped, "select_n")
    test = made_by(choice.inputs[0], *_COMPARISONS) if choice else None
    if choice is None or test is None:
        return False
    if not (choice.inputs[1] is x and test.inputs[0] is x and _same(choice.inputs[2], test.inputs[1])):
        return False
    inner, outer = scalar_of(test.inputs[1]), scalar_of(limit)
    if inner is None or outer is None:
        return False
    return inner < outer if test.name in ("lt", "le") else inner > outer


def _convert(context: Context) -> Layer:
    source, x = context.equation.inputs[0], context.operand()
    if truth.holds_truth_values(source):
        return context.cast(context.as_truth(x), "int32") if context.gives_integers else x
    if context.value.dtype == bool:
        if x.dtype == "int32":
            return truth.compare_integers(context, "ne", x, ZERO)
        return truth.tested(context, x, Formula((step("ne", 0, 0.0),)))
    if is_float(source) and not is_float(context.value):
        raise context.refuse(
            f"it casts {source.dtype} to {context.value.dtype}",
            "Keep the model in floats: jqsim does the rounding. Indices must be an input of their own, so give their "
            "calibration data an integer type.",
        )
    return x


TRANSLATORS: dict[str, Translator] = {
    "add": _add,
    "add_any": _add,
    "sub": _subtract,
    "mul": _multiply,
    "div": _divide,
    "neg": lambda context: context.affine(context.operand(), MINUS_ONE),
    "square": _power,
    "pow": _power,
    "integer_pow": _power,
    "max": lambda context: _bound(context, Maximum(), *_operands(context)),
    "min": lambda context: _bound(context, Minimum(), *_operands(context)),
    "clamp": _clamp,
    "select_n": _select,
    "convert_element_type": _convert,
    "stop_gradient": lambda context: context.add(Reshape(context.value.shape, detach=True), context.operand()),
    **dict.fromkeys(("copy", "name", "sharding_constraint", "reshard", "device_put"), Context.operand),
}
