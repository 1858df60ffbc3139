"""Functions of an int16 by interpolation in a table, as the runtimes compute them."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.numerics.casts import round_float
from jqsim.numerics.fusion import multiply_add, once


def look_up(table: Array | np.ndarray, index: Array) -> Array:
    return once(jnp.asarray(table)).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sample(
    function: Callable[[np.ndarray], np.ndarray],
    input_scale: np.floating,
    zero_point: int,
    output_scale: np.floating,
    fused: bool = False,
) -> np.ndarray:
    """Sample `function` at the 513 knots of an interpolation table, computing in the float type of the scales.

    Each knot is corrected by half of the interpolation error at the middle of the segment that it starts.
    `fused` is for float32 scales only, and says whether each multiply-add rounds once.
    """
    real = type(input_scale)
    first, last = (input_scale * real(code - zero_point) for code in (-32768, 32767))
    step, gain = (last - first) / real(512), real(65536) / (output_scale * real(32767) - output_scale * real(-32768))
    knots = multiply_add(np.arange(513, dtype=real), step, first, fused)

    def nearest(x: np.ndarray) -> np.ndarray:
        return round_float(x, "half_away")

    values, middles = function(knots), nearest(function(knots[:-1] + step / real(2)) * gain)
    starts = nearest(values[:-1] * gain)
    errors = nearest(multiply_add(values[1:], gain, starts, fused) / real(2)) - middles
    table = np.append(starts - nearest(errors / real(2)), nearest(function(np.array([last])) * gain))
    return np.nan_to_num(table).clip(-32768, 32767).astype(np.int32)


def interpolate(table: Array | np.ndarray, x: Array) -> Array:
    """Interpolate a table made by `sample` at int16 codes, which are stored as int32."""
    # One lookup gives a segment's start and its slope. The runtimes store the slope in an int16, so it wraps.
    segment = look_up((table[1:] - table[:-1]) << 16 | table[:-1] & 0xFFFF, (x >> 7) + 256)
    return (segment + (((segment >> 16) * (x & 127) + 64) >> 7)) << 16 >> 16


# The runtimes' table holds 65536 * logistic(i / 24) rounded to the nearest integer, except that 44 entries are larger
# by one. Every entry can be deduced from the outputs of their int16 tanh, which is how these indices were found.
_ONE_MORE = (
    "4 8 12 14 15 16 17 19 20 21 22 25 27 28 29 30 31 33 34 35 37 39 40 41 43 44 45 46 49 50 54 62 63 64 66 82 86 93 "
    "100 103 112 116 135 255"
)
_LOGISTIC = np.rint(65536 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int32)
_LOGISTIC[[*map(int, _ONE_MORE.split())]] += 1


def _upper_logistic(size: Array, bits: int, limit: int) -> Array:
    """Interpolate the logistic table at `size / 2**bits`, and return the result times 2**bits."""
    index = jnp.minimum(size >> bits, 254)
    base = look_up(_LOGISTIC, index)
    line = (base << bits) + (size & ((1 << bits) - 1)) * (look_up(_LOGISTIC, index + 1) - base)
    return jnp.where(size >> bits >= 255, limit, line)


def logistic16(x: Array) -> Array:
    """Compute the logistic function in Q0.15, for an input in steps of 1 / (3 * 4096)."""
    upper = _upper_logistic(jnp.abs(x), 9, 32767 << 10)
    return jnp.where(x >= 0, upper + 512, (1 << 25) - upper + 511) >> 10


def tanh16(x: Array) -> Array:
    """Compute tanh in Q0.15 as 2 * logistic(2x) - 1, for an input in steps of 1 / (3 * 4096)."""
    size = _upper_logistic(jnp.abs(x), 8, 65535 << 8) - (1 << 23)
    return jnp.where(x >= 0, size + 128, 127 - size) >> 8
