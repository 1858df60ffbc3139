"""Kernels for the float layers that a converter leaves between a DEQUANTIZE and a QUANTIZE.

An operator that IEEE 754 defines to the last bit needs only `Plain`. The others depend on the order of a sum or on the
C library, and the reference kernels' steps for them are written out here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.ir.op import Op, activate
from jqsim.kernels.base import Call, Result
from jqsim.kernels.plain import Plain
from jqsim.numerics import ieee, libm
from jqsim.numerics.fusion import multiply_add, rounded
from jqsim.ops.curves import Elu


class Estimate(Plain):
    """The last bits depend on the processor. jqsim accepts this only where they provably do not matter."""

    name = "estimate"


def estimate_with_margin(op: Op, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The true value of a function that XNNPACK estimates, and how far from that the estimate may be."""
    others = {"rsqrt": lambda x: 1 / np.sqrt(x), "elu": Elu().in_float64}
    y = (others[op.kind] if op.kind in others else getattr(np, op.kind))(x)
    # A sine's error grows with its argument, which is reduced to one period in float32.
    return y, 2.0**-20 * (np.abs(y) + (np.abs(x) / 8 if op.kind in ("sin", "cos") else 0))


class InOrder(Plain):
    """Rounds to float32 after each step, and sums from the first element to the last."""

    name = "in_order"

    def run(self, call: Call) -> Result:
        y = _STEPS[call.op.kind](call.op, *lax.stop_gradient(call.codes))
        return Result(activate(y, call.op.activation), fails=call.op.fails(*call.codes))


class OnHost(InOrder):
    """As `InOrder`, with a function of the C library, whose last bit XLA's does not match."""

    name = "c_library"
    runs_on_host = True


class FusedNormalization(Plain):
    """An L2 normalization in order. The squares after a row's last whole block of 8 are added with one rounding."""

    name = "fused"

    def run(self, call: Call) -> Result:
        x = lax.stop_gradient(call.codes[0])
        in_blocks = x.shape[-1] // 8 * 8
        total = sum_in_order(rounded(x * x)[..., :in_blocks]) if in_blocks else jnp.zeros_like(x[..., :1])
        for i in range(in_blocks, x.shape[-1]):
            total = multiply_add(x[..., i, None], x[..., i, None], total, fused=True)
        return Result(ieee.divide(x, jnp.maximum(ieee.sqrt(total), call.op.least_length)))


def sum_in_order(x: Array, axes: Sequence[int] = (-1,)) -> Array:
    """Sum over these axes, which keep a length of 1, in the order in which the elements are stored."""
    moved = jnp.moveaxis(x, axes, range(len(axes)))
    terms = moved.reshape(-1, *moved.shape[len(axes) :])
    total, _ = lax.scan(lambda total, term: (total + term, None), jnp.zeros_like(terms[0]), terms)
    return jnp.expand_dims(total, axes)


def _cumsum(op: Any, x: Array) -> Array:
    def step(total: Array, term: Array) -> tuple[Array, Array]:
        return total + term, total if op.exclusive else total + term

    terms = jnp.moveaxis(x, op.axis, 0)
    return jnp.moveaxis(lax.scan(step, jnp.zeros_like(terms[0]), terms, reverse=op.reverse)[1], 0, op.axis)


def _sum(op: Any, x: Array) -> Array:
    return sum_in_order(x, op.axes).reshape(op.shape(x.shape))


def _mean(op: Any, x: Array) -> Array:
    total = _sum(op, x)
    return ieee.divide(total, jnp.float32(x.size // total.size))


def _average_pool(op: Any, x: Array) -> Array:
    (_, height, width, _), (down, across) = op.shape(x.shape), op.stride
    padded = jnp.pad(x, [(0, 0), *op.pads(x.shape), (0, 0)])

    def add_tap(total: Array, tap: Array) -> tuple[Array, None]:
        rows = lax.dynamic_slice_in_dim(padded, tap // op.window[1], (height - 1) * down + 1, 1)
        terms = lax.dynamic_slice_in_dim(rows, tap % op.window[1], (width - 1) * across + 1, 2)
        return total + terms[:, ::down, ::across], None

    taps = jnp.arange(op.window[0] * op.window[1], dtype=jnp.int32)
    total, _ = lax.scan(add_tap, jnp.zeros_like(x, shape=op.shape(x.shape)), taps)
    return ieee.divide(total, op.counts(x.shape).astype(np.float32))


def _l2_normalization(op: Any, x: Array) -> Array:
    return ieee.divide(x, jnp.maximum(ieee.sqrt(sum_in_order(rounded(x * x))), op.least_length))


def _softmax(op: Any, x: Array) -> Array:
    powers = libm.on_host(libm.exp, (x - x.max(-1, keepdims=True)) * op.beta)
    return ieee.divide(powers, sum_in_order(powers))


def _log_softmax(op: Any, x: Array) -> Array:
    gaps = x - x.max(-1, keepdims=True)
    return gaps - libm.on_host(libm.log, sum_in_order(libm.on_host(libm.exp, gaps)))


def _logistic(x: np.ndarray) -> np.ndarray:
    return np.where(x < -9, libm.exp(x), 1 / (1 + libm.exp(-x)))


def _floor_div(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.floor(a.astype(np.float64) / b)


def _pow(op: Any, base: Array, exponent: Array) -> Array:
    is_one_number = exponent.size == 1 and exponent.shape != base.shape
    return libm.on_host(_power_by_squaring if is_one_number else libm.power, base, exponent)


def _power_by_squaring(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """LiteRT multiplies if the exponent is one number that is nearly a positive integer. Each product saturates."""
    nearest, largest = np.rint(exponent), np.finfo(np.float32).max
    multiplies = (np.abs(exponent - nearest) < np.float32(1e-5)) & (nearest >= 1) & (nearest < 2**31)
    whole, result = np.where(multiplies, nearest, 0).astype(np.int32), np.ones_like(base)
    for bit in reversed(range(int(whole.max()).bit_length())):
        result = (result * result).clip(-largest, largest)
        result = np.where(whole >> bit & 1, result * base, result).clip(-largest, largest)
    return np.where(multiplies, result, libm.power(base, exponent))


def _elementwise(function: Callable[..., np.ndarray]) -> Callable[..., Array]:
    return lambda op, *operands: libm.on_host(function, *operands)


_STEPS: dict[str, Any] = {
    "add_n": lambda op, *terms: functools.reduce(lambda total, term: rounded(total + term), terms),
    "cumsum": _cumsum,
    "sum": _sum,
    "mean": _mean,
    "average_pool": _average_pool,
    "l2_pool": lambda op, x: ieee.sqrt(_average_pool(op, rounded(x * x))),
    "l2_normalization": _l2_normalization,
    "rsqrt": lambda op, x: ieee.divide(jnp.float32(1), ieee.sqrt(x)),
    "hard_swish": lambda op, x: ieee.divide(x * jax.nn.relu6(x + 3), jnp.float32(6)),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "pow": _pow,
    "sin": _elementwise(libm.sin),
    "cos": _elementwise(libm.cos),
    "exp": _elementwise(libm.exp),
    "log": _elementwise(libm.log),
    "tanh": _elementwise(libm.tanh),
    "logistic": _elementwise(_logistic),
    "elu": _elementwise(lambda x: np.where(x < 0, libm.expm1(x), x)),
    "floor_div": _elementwise(_floor_div),
    "floor_mod": _elementwise(np.mod),
}
