"""The pass that brings each mask that depends on the input into one form: a SELECT just before its softmax.

Its fill value saturates to the bottom code, as a fixed mask's MINIMUM does, so it spends none of the scores' range.
"""

import dataclasses
from collections import Counter
from typing import Any

import jax.numpy as jnp
import numpy as np

from jqsim.ir.composite import TRUTH_VALUES
from jqsim.ir.expressions import Expr, compact, literal
from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import Layer, rewrite
from jqsim.lowering.masks import HIDDEN_SCORE, SOFTMAX_MASK, SURELY_A_MASK
from jqsim.ops.binary import Add, Minimum, Sub
from jqsim.ops.builder import Affine, Builder, untiled
from jqsim.ops.formulas import BLANK_TABLE, Formula, Function, Lookup, at_probes, step
from jqsim.ops.indexing import SelectV2
from jqsim.ops.movement import Reshape, Transpose
from jqsim.ops.softmax import Softmax

_FILL = literal(np.full(1, HIDDEN_SCORE))
_ITSELF = Formula((step("copy", 0),))


def select_masks(model: FloatModel) -> FloatModel:
    return rewrite(rewrite(model, _tame_fill), _select_before_softmax)


def _tame_fill(layer: Layer, uses: Counter[Layer]) -> Layer:
    """Give a SELECT that hides scores one finite fill value, and move a later temperature in front of it."""
    if (position := _fill_position(layer, HIDDEN_SCORE)) is not None:
        layer.inputs[position] = _FILL
    if isinstance(layer.op, Affine):
        choice, gain, offset = layer.inputs
        position = _fill_position(choice, HIDDEN_SCORE)
        if position is not None and (gain.scalar or 0) > 0 and choice.inputs[3 - position].shape == layer.shape:
            operands = list(choice.inputs)
            operands[3 - position] = Builder(layer.origin).affine(operands[3 - position], gain, offset)
            return dataclasses.replace(choice, inputs=operands)
    return layer


def _fill_position(layer: Layer, limit: Any) -> int | None:
    """If this is a SELECT between a layer and a number of at most `limit`, the position of that number."""
    if isinstance(layer.op, SelectV2):
        for position in (1, 2):
            fill, other = layer.inputs[position], layer.inputs[3 - position]
            if isinstance(other, Layer) and isinstance(fill, Expr) and (fill.scalar or 0) <= limit:
                return position
    return None


def _select_before_softmax(layer: Layer, uses: Counter[Layer]) -> Layer:
    reader = layer
    while isinstance(layer.op, Softmax) and uses[x := reader.inputs[0]] == 1:
        if (position := _fill_position(x, SOFTMAX_MASK)) is not None:
            x.inputs[position] = _FILL
        elif isinstance(x.op, Add | Sub):
            reader.inputs[0] = _without_added_masks(x)
        if not isinstance(x.op, Reshape | Transpose | Affine):
            break
        reader = x
    return layer


def _without_added_masks(total: Layer) -> Layer:
    """The sum, with each term that is a mask applied by a SELECT instead."""
    if not isinstance(total.op, Add | Sub):
        return total
    build, (a, b) = Builder(total.origin), total.inputs
    readings = [(a, b, 1), (b, a, 1)] if isinstance(total.op, Add) else [(a, b, -1)]
    for scores, term, sign in readings:
        if isinstance(scores, Layer) and scores.shape == total.shape:
            kept = _kept_by(build, term, _ITSELF.then(step("mul", 1, float(sign))))
            if isinstance(kept, Layer):
                return build.select(kept, _without_added_masks(scores), _FILL)
    return total


def _kept_by(build: Builder, term: Any, later: Formula) -> Any:
    """If `later(term)` is 0 or hides a score: truth values that broadcast to the term, for where it is 0. Else None."""
    term = untiled(term)
    if isinstance(term, Expr):
        values = None if term.known is None else later(jnp.asarray(compact(term.known), jnp.float32))
        return literal(np.float32(values == 0)) if values is not None and _is_mask(values) else None
    match term.op:
        case Reshape() | Transpose():
            inner = _kept_by(build, term.inputs[0], later)
            if inner is not None and isinstance(term.op, Transpose):
                return build.transpose(inner, term.op.order)
            return inner and build.reshape(build.broadcast(inner, term.inputs[0].shape), term.shape)
        case Affine() if term.inputs[1].scalar is not None:
            x, gain, offset = term.inputs
            if offset.scalar is not None:
                affine = Formula((step("mul", 0, gain.scalar), step("add", 1, offset.scalar)))
                return _kept_by(build, x, later.after(affine))
            return _kept_by_both(build, x, offset, later) if gain.scalar == 1 else None
        case Add():
            return _kept_by_both(build, term.inputs[0], term.inputs[1], later)
        case SelectV2() if all(isinstance(x, Expr) for x in term.inputs[1:]):
            cases = [_kept_by(build, x, later) for x in term.inputs[1:]]
            return None if None in cases else build.select(term.inputs[0].inputs[0], *cases)
        case Function() if _is_mask(list(at_probes(later.after(term.op.formula)).values())):
            return _is_zero(build, term.inputs[0], later.after(term.op.formula))
    # This is the usual (1 - mask) * -1e9. With so large a factor, any term is taken to hold only 0 and 1.
    low, high = sorted((at_probes(later)[0], at_probes(later)[1]))
    limit = SOFTMAX_MASK if term.bound == TRUTH_VALUES else SURELY_A_MASK
    return _is_zero(build, term, later) if low <= limit and high == 0 else None


def _kept_by_both(build: Builder, a: Any, b: Any, later: Formula) -> Any:
    kept = [_kept_by(build, term, later) for term in (a, b)]
    return None if None in kept else build.binary(Minimum(), *kept)


def _is_mask(values: Any) -> bool:
    return bool(((np.asarray(values) == 0) | (np.asarray(values) <= SOFTMAX_MASK)).all())


def _is_zero(build: Builder, x: Layer, term: Formula) -> Layer:
    """Truth values for where the term is nearer to 0 than to its lowest value, so that rounding x changes none."""
    lowest = max(min(at_probes(term)[0], at_probes(term)[1], SOFTMAX_MASK), float(np.finfo(np.float32).min))
    test = term.then(step("gt", len(term.steps), lowest / 2))
    return dataclasses.replace(build.add(Lookup(test), x, BLANK_TABLE), bound=TRUTH_VALUES)
