"""Translators for comparisons and logic, and for choosing by their results.

A truth value is the real number 0 or 1, in an int8 whose scale is 1. So AND is a MINIMUM and OR is a MAXIMUM, every
operator that moves codes can move it, and a mask can multiply activations as it is.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jqsim.capture.context import Context, Translator, made_by, scalar_of
from jqsim.capture.equations import TracedArray
from jqsim.ir.composite import TRUTH_VALUES
from jqsim.ir.expressions import ONE, ZERO, Expr, compacted
from jqsim.ir.rewriter import Layer
from jqsim.ops.binary import Add, Maximum, Minimum, Mul, Sub
from jqsim.ops.builder import Builder, untiled
from jqsim.ops.formulas import BLANK_TABLE, Formula, Lookup, step

COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")
MOVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", "copy", "convert_element_type")


def holds_truth_values(x: Any) -> bool:
    """Whether a traced array is boolean, or holds the same values as floats, as the masks that Flax makes do."""
    if not isinstance(x, TracedArray) or jnp.issubdtype(x.dtype, jnp.integer):
        return False
    if x.dtype == bool:
        return True
    equation = made_by(x, *MOVES, "mul")
    return equation is not None and all(map(holds_truth_values, equation.inputs))


def tested(build: Builder, x: Layer, formula: Formula) -> Layer:
    """The truth values that a formula gives for real numbers."""
    return dataclasses.replace(build.add(Lookup(formula), x, BLANK_TABLE), bound=TRUTH_VALUES)


def negated(build: Builder, x: Layer) -> Layer:
    return tested(build, x, Formula((step("not", 0),)))


def _compact(context: Context, index: int) -> Any:
    """An operand, with length 1 on the axes along which it only repeats."""
    x = context.operand(index)
    return compacted(x) if isinstance(x, Expr) else untiled(x)


def _spread(context: Context, x: Layer) -> Layer:
    return context.broadcast(x, context.value.shape)


def _compare(context: Context) -> Layer:
    name, inputs = context.equation.name, context.equation.inputs
    a, b = _compact(context, 0), _compact(context, 1)
    if holds_truth_values(inputs[0]) and (name, scalar_of(b)) in (("ne", 0), ("gt", 0), ("eq", 1)):
        return context.operand()
    if all(isinstance(x, Expr) or x.dtype == "int32" for x in (a, b)):
        return _spread(context, compare_integers(context, name, a, b))
    if (limit := scalar_of(b)) is None:
        a, limit = context.binary(Sub(), context.as_real(a), context.as_real(b)), 0.0
    return _spread(context, tested(context, a, Formula((step(name, 0, limit),))))


def compare_integers(build: Builder, name: str, a: Any, b: Any) -> Layer:
    """Not every target has comparisons, but all can subtract integers and clip the difference to 0 and 1."""
    if name in ("lt", "le"):
        a, b = b, a
    difference = a if scalar_of(b) == 0 else build.binary(Sub(), a, b)
    if name in ("ge", "le"):
        difference = build.binary(Add(), difference, ONE)
    floor = build.binary(Sub(), b, a) if name in ("eq", "ne") else ZERO
    result = build.binary(Minimum(), build.binary(Maximum(), difference, floor), ONE)
    return build.cast(build.binary(Sub(), ONE, result) if name == "eq" else result, "float32", TRUTH_VALUES)


def _logic(op: Minimum | Maximum, neutral: int, context: Context) -> Layer:
    if not holds_truth_values(context.value):
        raise context.refuse(f"the target has no bitwise `{context.equation.name}`", "Compute it outside the model.")
    a, b = sorted((_compact(context, 0), _compact(context, 1)), key=lambda x: isinstance(x, Expr))
    return _spread(context, a if scalar_of(b) == neutral else context.binary(op, a, b))


both = functools.partial(_logic, Minimum(), 1)


def without_nan(context: Context) -> Layer | None:
    """The pattern for `where(isnan(x), fill, x)`, which PyTorch puts after attention's softmax. No code is a NaN."""
    if context.equation.name != "select_n":
        return None
    which, x, *_ = context.equation.inputs
    test = made_by(which, "ne")
    return context.translate(x) if test and all(operand is x for operand in test.inputs) else None


def select(context: Context) -> Layer:
    """A `where` whose condition depends on the input."""
    if len(context.equation.inputs) != 3 or context.equation.inputs[0].dtype != np.dtype(bool):
        raise context.refuse("it chooses among values by an integer", "Choose with `where` and a condition.")
    condition, if_false, if_true = (_compact(context, i) for i in range(3))
    if context.gives_integers:
        chosen = context.cast(context.as_truth(condition), "int32")
        others = context.binary(Mul(), context.binary(Sub(), ONE, chosen), if_false)
        return _spread(context, context.binary(Add(), context.binary(Mul(), chosen, if_true), others))
    cases = context.as_real(if_true), context.as_real(if_false)
    return _spread(context, context.select(condition, *cases))


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(COMPARISONS, _compare),
    "and": both,
    "or": functools.partial(_logic, Maximum(), 0),
    "not": lambda context: _spread(context, negated(context, _compact(context, 0))),
}
