"""The pattern for a complex product with a constant, which is one way to write rotary positions."""

import numpy as np

from jqsim.capture.context import Context, made_by
from jqsim.ir.expressions import Expr, literal
from jqsim.ir.rewriter import Layer
from jqsim.ops.binary import Add


def rotated_part(context: Context) -> Layer | None:
    """The real or the imaginary part of `complex(a, b) * constant`."""
    product = made_by(context.equation.inputs[0], "mul") if context.equation.name in ("real", "imag") else None
    if product is None:
        return None
    pair, factor = sorted(product.inputs, key=lambda x: isinstance(x, Expr))
    parts = made_by(pair, "complex")
    if parts is None or not isinstance(factor, Expr) or factor.known is None or pair.shape != context.value.shape:
        return None
    cosine, sine = np.float32(factor.known.real), np.float32(factor.known.imag)
    gains = (cosine, -sine) if context.equation.name == "real" else (sine, cosine)
    terms = [context.affine(context.translate(x), literal(gain)) for x, gain in zip(parts.inputs, gains, strict=True)]
    return context.binary(Add(), *terms)
