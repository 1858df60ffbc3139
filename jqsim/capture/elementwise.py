"""Lowering rules for elementwise primitives."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jqsim.capture import chains
from jqsim.capture.context import Rule, Site, made_by
from jqsim.capture.layout import unexpanded
from jqsim.ir.draft import MINUS_ONE, Layer
from jqsim.ir.expressions import Expr, apply, literal
from jqsim.ir.op import Op
from jqsim.numerics.arrays import is_float
from jqsim.ops.activations import Relu
from jqsim.ops.binary import Add, Maximum, Minimum, Mul, Sub
from jqsim.ops.movement import Reshape


def named_chain(site: Site) -> Layer | None:
    found = chains.match(site.value)
    if found is None:
        return None
    x = site.lower(found.root)
    return site.binary(found.op, x, *found.constants) if found.constants else site.add(found.op, x)


def _operands(site: Site) -> list[Any]:
    """Both operands. An explicit broadcast is left to the operator where the result's shape allows."""
    compact = [unexpanded(site, x) if made_by(x, "broadcast_in_dim") else site.lower(x) for x in site.step.inputs]
    if np.broadcast_shapes(*(x.shape for x in compact)) == site.value.shape:
        return compact
    return [*map(site.lower, site.step.inputs)]


def _is_affine(site: Site, x: Any, constant: Any) -> bool:
    return isinstance(x, Layer) and isinstance(constant, Expr) and x.shape == site.value.shape


def _add(site: Site) -> Layer:
    a, b = sorted(_operands(site), key=lambda x: isinstance(x, Expr))
    return site.affine(a, offset=b) if _is_affine(site, a, b) else site.binary(Add(), a, b)


def _subtract(site: Site) -> Layer:
    a, b = _operands(site)
    if _is_affine(site, a, b):
        return site.affine(a, offset=apply(jnp.negative, b))
    return site.affine(b, MINUS_ONE, a) if _is_affine(site, b, a) else site.binary(Sub(), a, b)


def _product(site: Site, a: Any, b: Any) -> Layer:
    return site.affine(a, gain=b) if _is_affine(site, a, b) else site.binary(Mul(), a, b)


def _multiply(site: Site) -> Layer:
    return _product(site, *sorted(_operands(site), key=lambda x: isinstance(x, Expr)))


def _divide(site: Site) -> Layer:
    if not isinstance(site.step.inputs[1], Expr):
        raise site.refuse(
            "it divides by a value that depends on the input",
            "Divide by constants only. To normalise, use softmax or BatchNorm, or do it outside the model.",
        )
    return _product(site, site.operand(), apply(jnp.reciprocal, site.operand(1)))


def _power(site: Site) -> Layer:
    exponent = site.step.params.get("y", 2)
    if site.step.name == "pow":
        exponent = getattr(site.step.inputs[1], "scalar", None)
    if exponent not in (1, 2):
        raise site.refuse(
            f"the target has no operator for the power {exponent or 'of a tensor'}",
            "Only a square is supported. In place of gelu, use hard_swish or silu, which are close to it.",
        )
    x = site.operand()
    return x if exponent == 1 else site.binary(Mul(), x, x)


def _bound(site: Site, op: Op, x: Any, limit: Any) -> Layer:
    x, limit = sorted((x, limit), key=lambda operand: isinstance(operand, Expr))
    if _is_affine(site, x, limit) and limit.scalar is not None:
        if limit.scalar == (-math.inf if isinstance(op, Maximum) else math.inf):
            return x
        if limit.scalar == 0 and isinstance(op, Maximum):
            return site.add(Relu(), x)
        limit = literal(np.float32(limit.scalar))
    return site.binary(op, x, limit)


def _clamp(site: Site) -> Layer:
    return _bound(site, Minimum(), _bound(site, Maximum(), site.operand(1), site.operand(0)), site.operand(2))


def _same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, Expr) and isinstance(b, Expr) and a.scalar is not None and a.scalar == b.scalar)


def _select(site: Site) -> Any:
    which, *cases = site.step.inputs
    if isinstance(which, Expr) and which.scalar is not None:
        return site.lower(cases[int(which.scalar)])
    if isinstance(which, Expr) and len(cases) == 2 and (masked := _masked(site, which, *cases)) is not None:
        return masked
    if (test := made_by(which, "gt", "ge", "lt", "le")) is not None:
        # where(a > b, a, b) is a maximum, and its mirror images.
        larger, smaller = test.inputs if test.name in ("gt", "ge") else test.inputs[::-1]
        for op, (if_false, if_true) in ((Maximum(), (smaller, larger)), (Minimum(), (larger, smaller))):
            for limit, other, wanted, rest in (
                (cases[1], cases[0], if_true, if_false),
                (cases[0], cases[1], if_false, if_true),
            ):
                if _same(limit, wanted) and (_same(other, rest) or _keeps_order(other, rest, limit)):
                    return _bound(site, op, site.lower(other), site.lower(limit))
    raise site.refuse(
        "the target has no operator for this `where`",
        "Use relu, leaky_relu, clip, maximum or minimum, or multiply by a fixed mask. Turn dropout off.",
    )


def _masked(site: Site, mask: Expr, if_false: Any, if_true: Any) -> Layer | None:
    """A choice, by a mask that the input does not decide, between an activation and a finite constant."""
    for x, other, keep in ((if_true, if_false, mask), (if_false, if_true, apply(lambda m: 1 - m, mask))):
        if isinstance(other, Expr) and (other.known is None or np.isfinite(other.known).all()):
            return site.affine(site.lower(x), keep, apply(lambda k, fill: (1 - k) * fill, keep, other))
    return None


def _keeps_order(clamped: Any, x: Any, limit: Any) -> bool:
    """Whether `clamped` is x held at a bound on the far side of `limit`, as the inner half of hard_tanh is."""
    step = made_by(clamped, "select_n")
    test = made_by(step.inputs[0], "gt", "ge", "lt", "le") if step else None
    if (
        step is None
        or test is None
        or not (step.inputs[1] is test.inputs[0] is x and _same(step.inputs[2], test.inputs[1]))
    ):
        return False
    inner, outer = getattr(test.inputs[1], "scalar", None), getattr(limit, "scalar", None)
    return inner is not None and outer is not None and (inner < outer if test.name in ("lt", "le") else inner > outer)


def _convert(site: Site) -> Layer:
    if not (is_float(site.value) and is_float(site.step.inputs[0])):
        raise site.refuse(
            f"it casts {site.step.inputs[0].dtype} to {site.value.dtype}",
            "Keep the model in floats: jqsim does the rounding.",
        )
    return site.operand()


RULES: dict[str, Rule] = {
    "add": _add,
    "add_any": _add,
    "sub": _subtract,
    "mul": _multiply,
    "div": _divide,
    "neg": lambda site: site.affine(site.operand(), MINUS_ONE),
    "square": _power,
    "pow": _power,
    "integer_pow": _power,
    "max": lambda site: _bound(site, Maximum(), *_operands(site)),
    "min": lambda site: _bound(site, Minimum(), *_operands(site)),
    "clamp": _clamp,
    "select_n": _select,
    "convert_element_type": _convert,
    "stop_gradient": lambda site: site.add(Reshape(site.value.shape, detach=True), site.operand()),
    **dict.fromkeys(("copy", "name", "sharding_constraint", "reshard", "device_put"), Site.operand),
}
