"""Scale quantisation: from a real scale to an integer multiplier and a shift."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import Error
from jqsim.numerics import softfloat
from jqsim.numerics.arrays import AnyArray, as_array, as_float, as_scale, check_channels, is_float, is_traced
from jqsim.numerics.softfloat import PRECISION, Real
from jqsim.numerics.ste import ste


@jax.tree_util.register_pytree_node_class
class FixedScale:
    """The scale `multiplier * 2**-shift`: one value, or one for each channel of the last axis.

    `value` is that number in float32. It carries the gradient of the real scale that it came from.
    TFLite and CMSIS-NN store `31 - shift`, and call that the shift.

    >>> import jqsim as jq
    >>> float(jq.FixedScale(3, 2).value)
    0.75
    """

    multiplier: Array
    shift: Array
    value: Array

    def __init__(self, multiplier: Any, shift: Any) -> None:
        multiplier = _integers(multiplier, "multiplier", 0, 2**31 - 1)
        shift = _integers(shift, "shift", -(2**15), 2**15)
        check_channels("shift", shift.shape, multiplier.shape)
        self.multiplier, self.shift = jnp.broadcast_arrays(multiplier, shift)
        self.value = _value(self.multiplier, self.shift)

    def __repr__(self) -> str:
        return f"FixedScale(multiplier={self.multiplier}, shift={self.shift})"

    def tree_flatten(self) -> tuple[tuple[Array, Array, Array], None]:
        return (self.multiplier, self.shift, self.value), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Array, Array, Array]) -> "FixedScale":
        scale = object.__new__(cls)
        scale.multiplier, scale.shift, scale.value = leaves
        return scale


def _integers(x: Any, what: str, low: int, high: int) -> Array:
    x = as_array(x, what)
    if is_float(x):
        raise Error(f"A FixedScale's {what} must be an integer. For a real scale, use jq.quantize_scale.")
    if not is_traced(x) and x.size and not low <= int(x.min()) <= int(x.max()) <= high:
        raise Error(f"A FixedScale's {what} must be from {low} to {high}, but spans {x.min()} to {x.max()}.")
    return jnp.asarray(x.astype(np.int32))


@jax.jit
def _value(multiplier: Array, shift: Array) -> Array:
    shift = jnp.clip(shift, -250, 250)
    halves = softfloat.power_of_two(-(shift >> 1)), softfloat.power_of_two((shift >> 1) - shift)
    # The barrier keeps the two halves from being multiplied first, which could overflow.
    return jax.lax.optimization_barrier(multiplier.astype(jnp.float32) * halves[0]) * halves[1]


def fix(scale: Real, bits: int) -> tuple[Array, Array]:
    """Round f * 2**e, with f in [0.5, 1), to the multiplier round(f * 2**bits) and the shift bits - e."""
    multiplier = (scale.high >> (32 - bits)) + ((scale.high >> (31 - bits)) & 1)
    carry = multiplier >> bits
    shift = bits - scale.exponent * (scale.high != 0).astype(jnp.int32) - carry.astype(jnp.int32)
    return (multiplier >> carry).astype(jnp.int32), shift


def fix_as_runtime(scale: Real) -> tuple[Array, Array]:
    """Apply `fix` with 31 bits. As in the runtimes, a scale that would need a shift of more than 62 becomes 0."""
    multiplier, shift = fix(scale, 31)
    tiny, xp = shift > 62, shift.__array_namespace__()
    return xp.where(tiny, 0, multiplier), xp.where(tiny, 31, shift)


def fix_on_host(scale: float) -> tuple[int, int]:
    """Compute `fix_as_runtime` for a Python float."""
    fraction, exponent = math.frexp(scale)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    multiplier, shift = (multiplier >> 1, 30 - exponent) if multiplier >> 31 else (multiplier, 31 - exponent)
    return (0, 31) if shift > 62 else (multiplier, shift)


def log2_if_whole(scale: Any) -> int | None:
    """Return log2(scale) if the runtimes treat the scale as a power of two, and otherwise None."""
    log = math.log2(scale)
    return round(log) if abs(log - round(log)) < 1e-3 else None


def ratio(a: Real, b: Real, c: Real, product: str = "float64", quotient: str = "float64") -> Real:
    """Compute a * b / c, rounding the product and the quotient to the float types that are named."""
    return softfloat.divide(softfloat.multiply(a, b, PRECISION[product]), c, PRECISION[quotient])


def _attach(scale: Real, real: Array, valid: Array, bits: int) -> FixedScale:
    multiplier, shift = fix(scale, bits)
    multiplier = jnp.where(valid, multiplier, 0)
    value = jnp.where(valid, _value(multiplier, shift), jnp.nan)
    return FixedScale.tree_unflatten(None, (multiplier, shift, ste(value, real.astype(jnp.float32))))


def _valid(x: AnyArray) -> Array:
    """Return whether a traced scale is usable. A scale that is not traced has been checked already."""
    return jnp.isfinite(x) & (x >= 0) if is_traced(x) else jnp.asarray(True)


def _check_bits(bits: int) -> None:
    if not isinstance(bits, int | np.integer) or not 1 <= bits <= 31:
        raise Error(
            f"bits must be a fixed whole number from 1 to 31, not {bits!r}. It leaves out the sign: "
            "use 31 for a 32-bit multiplier and 15 for a 16-bit one."
        )


_quantize_scale = jax.jit(_attach, static_argnames="bits")


def quantize_scale(scale: Any, bits: int = 31) -> FixedScale:
    """Return the nearest `FixedScale` whose multiplier has `bits` bits, with ties rounded away from zero.

    A Python float is read as float64, and an array is read in its own type.

    >>> import jqsim as jq
    >>> jq.quantize_scale(0.0123)
    FixedScale(multiplier=1690499128, shift=37)
    """
    _check_bits(bits)
    scale = as_scale(scale, "scale", allow_zero=True)
    return _quantize_scale(softfloat.unpack(scale), as_float(scale), _valid(scale), int(bits))


@functools.partial(jax.jit, static_argnames="bits")
def _effective_scale(exact: list[Real], reals: list[Array], valid: Array, bits: int) -> FixedScale:
    s_in, s_w, s_out = (real.astype(jnp.float32) for real in reals)
    a, b, c = exact
    return _attach(ratio(a, b, c), s_in * s_w / s_out, valid & (c.high != 0), bits)


def effective_scale(s_in: Any, s_w: Any, s_out: Any, bits: int = 31) -> FixedScale:
    """Compute `quantize_scale(s_in * s_w / s_out)`, with the float64 roundings that the runtimes make.

    >>> import jqsim as jq
    >>> jq.effective_scale(0.5, 0.25, 2.0)
    FixedScale(multiplier=1073741824, shift=34)
    """
    _check_bits(bits)
    scales = as_scale(s_in, "s_in", True), as_scale(s_w, "s_w", True), as_scale(s_out, "s_out")
    check_channels("s_w", scales[1].shape, scales[0].shape)
    check_channels("s_out", scales[2].shape, np.broadcast_shapes(scales[0].shape, scales[1].shape))
    valid = _valid(scales[0]) & _valid(scales[1]) & _valid(scales[2])
    return _effective_scale([*map(softfloat.unpack, scales)], [*map(as_float, scales)], valid, int(bits))
