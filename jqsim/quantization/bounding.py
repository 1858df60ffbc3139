"""Accumulator-aware training: keep each channel's codes so small that no input can overflow its sum.

This is the bound of A2Q+ (arXiv 2401.10432). With inputs from `low` to `high` about their zero point, a channel whose
positive codes sum to P and negative ones to -N reaches at most P * high - N * low, plus its bias. A2Q+ centres the
weights so that P = N, caps their norm and truncates. Here P and N are bounded as they are, and the cap is met by the
least scale at which the rounded codes fit. So no weight is moved or biased toward zero.
"""

import jax.numpy as jnp
from jax import Array, lax

from jqsim.numerics.dtypes import IntType

_MARGIN = 1 - 2.0**-14  # This allows for float32's rounding, here and where the codes are made.
_HALVINGS = 12


def bounded_scale(
    rows: Array, bias: Array, scale: Array, span: tuple[Array, Array], dtype: IntType, bits: int
) -> Array:
    """For each channel, the least scale from `scale` up at which its sum fits `bits` bits.

    Args:
        rows: The real weights, as [channels, taps].
        bias: The real bias, divided by the input's scale.
        span: The least and the greatest input code, less the zero point.
    """
    low, high = (end.astype(jnp.float32) for end in span)
    limit = (2.0 ** (bits - 1) - 1) * (_MARGIN if bits > 22 else 1)

    def reach(codes: Array, offset: Array) -> Array:
        """The largest magnitude of a sum. The bias counts on both sides, so if a scale fits, all larger ones do."""
        up, down = jnp.maximum(codes, 0).sum(1), jnp.maximum(-codes, 0).sum(1)
        return jnp.maximum(up * high - down * low, down * high - up * low) + jnp.abs(offset)

    def fits(scale: Array) -> Array:
        steps = rows / (scale * _MARGIN)[:, None]
        codes = jnp.where(steps < 0, -1.0, 1.0) if dtype.odd else jnp.round(steps).clip(dtype.min, dtype.max)
        return reach(codes, jnp.round(bias / (scale * _MARGIN))) <= limit

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(ends[0]) * jnp.sqrt(ends[1])
        good = fits(middle)
        return jnp.where(good, ends[0], middle), jnp.where(good, middle, ends[1])

    # Rounding at most doubles a code, so twice the unrounded reach is always enough.
    scale = jnp.broadcast_to(scale, bias.shape)
    enough = jnp.maximum(scale, 2.01 * reach(rows, bias) / limit)
    return jnp.where(fits(scale), scale, lax.fori_loop(0, _HALVINGS, halve, (scale, enough))[1])
