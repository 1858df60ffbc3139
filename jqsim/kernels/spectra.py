"""Kernels for the Signal operators that take a frame of samples to its features.

A uint64 is held as two uint32 words along a last axis of its own, the low word first. No 64-bit value leaves a kernel.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.kernels.base import Call, Result
from jqsim.kernels.plain import Plain
from jqsim.numerics import fft, tables
from jqsim.numerics.words import signed, unsigned
from jqsim.ops import signal

# This is how far log2(1 + f) lies above f, in Q16, at the ends of 128 segments.
_LOG_CORRECTIONS = np.rint(65536 * (np.log2(1 + np.arange(129) / 128) - np.arange(129) / 128)).astype(np.int32)
_LN_2 = round(65536 * np.log(2))


def _bit_length(x: Array) -> Array:
    return 32 - signed(lax.clz(x))


def _shifted_sum(shift: int, *pairs: tuple[Array, Array | np.ndarray | int]) -> Array:
    """The low word of a sum of products of uint32s, after a right shift."""
    with jax.enable_x64():
        first, *others = (x.astype(jnp.uint64) * jnp.asarray(y).astype(jnp.uint64) for x, y in pairs)
        return unsigned(sum(others, first) >> shift)


class Tapering(Plain):
    computes = (signal.Taper,)

    def run(self, call: Call) -> Result:
        x, weights = map(signed, call.codes)
        return Result(((x.reshape(-1, len(weights)) * weights).reshape(x.shape) >> call.op.shift).clip(-32768, 32767))


class AutoScaling(Plain):
    """The runtime keeps the largest magnitude in an int16, so a sample of -32768 makes it forget those before.

    The running value is then negative, and follows the samples for as long as they are negative and rise. The shift
    can thus be too large for a clipped frame, whose samples then wrap.
    """

    computes = (signal.FftAutoScale,)

    def run(self, call: Call) -> Result:
        x = signed(call.codes[0])
        places = jnp.arange(len(x), dtype=jnp.int32)
        last_lowest = jnp.where(x == -32768, places, -1).max()
        is_followed = (last_lowest >= 0) & (x < 0) & (x > jnp.roll(x, 1))
        first_counted = jnp.where((places > last_lowest) & ~is_followed, places, len(x)).min()
        largest = jnp.where(places >= first_counted, jnp.abs(x), 0).max()
        bits = jnp.where(largest == 0, 0, 15 - _bit_length(largest))
        return Result(x << bits, others=(bits,))


class KissFft(Plain):
    computes = (signal.Rfft, signal.Irfft)

    def run(self, call: Call) -> Result:
        (x,) = call.codes
        if isinstance(call.op, signal.Irfft):
            return Result(fft.inverse_real_fft(x))
        return Result(fft.real_fft(jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, call.op.fft_length - x.shape[-1])])))


class SquaredMagnitude(Plain):
    computes = (signal.Energy,)

    def run(self, call: Call) -> Result:
        x, bins = signed(call.codes[0]), np.arange(call.result.size)
        is_written = (call.op.start_index <= bins) & (bins < call.op.end_index)
        return Result(jnp.where(is_written, unsigned(x[::2] * x[::2] + x[1::2] * x[1::2]), 0))


class Filtering(Plain):
    """The tables are spread into a matrix, with a row for each channel and a column for each bin."""

    computes = (signal.FilterBank,)

    def run(self, call: Call) -> Result:
        x, weights, unweights, *spans = call.codes
        first_bin, first_weight, width = (signed(span[: call.op.num_channels + 1, None]) for span in spans)
        offsets = jnp.arange(len(x), dtype=jnp.int32) - first_bin
        is_inside, places = (offsets >= 0) & (offsets < width), (first_weight + offsets).clip(0, len(weights) - 1)
        falling, rising = (jnp.where(is_inside, signed(table)[places], 0) for table in (weights, unweights))
        with jax.enable_x64():
            total = ((falling[1:] + rising[:-1]).astype(jnp.int64) * x.astype(jnp.int64)).sum(-1)
            words = jnp.stack([unsigned(total), unsigned(total >> 32)], -1)
        fits = (jnp.minimum(first_bin, first_weight) >= 0) & (first_bin + width <= len(x))
        return Result(words, fails=((width > 0) & ~(fits & (first_weight + width <= len(weights)))).any())


class NearestRoot(Plain):
    """Finds the root bit by bit. A root of 2**16 - 1 or of 2**32 - 1 is never rounded up."""

    computes = (signal.FilterBankSquareRoot,)

    def run(self, call: Call) -> Result:
        words, bits = call.codes
        with jax.enable_x64():
            low, high = (words[..., i].astype(jnp.uint64) for i in (0, 1))
            remainder, root = high << 32 | low, jnp.zeros_like(low)
            for bit in (np.uint64(4**power) for power in reversed(range(32))):
                fits = remainder >= root + bit
                remainder, root = (
                    jnp.where(fits, remainder - root - bit, remainder),
                    (root >> 1) | jnp.where(fits, bit, 0),
                )
            rounds_up = (remainder > root) & (root != 2**16 - 1) & (root != np.uint64(2**32 - 1))
            nearest = unsigned(root) + unsigned(rounds_up)
        return Result(nearest >> unsigned(bits), fails=(bits < 0) | (bits > 31))


class NoiseSubtraction(Plain):
    computes = (signal.SpectralSubtraction,)

    def run(self, call: Call) -> Result:
        op, (x, before) = call.op, call.codes
        of_signal = np.resize(np.uint32([op.smoothing, op.alternate_smoothing]), len(x))
        of_noise = np.resize(np.uint32([op.one_minus_smoothing, op.alternate_one_minus_smoothing]), len(x))
        fine = x << op.smoothing_bits
        noise = _shifted_sum(op.spectral_subtraction_bits, (fine, of_signal), (before, of_noise))
        subtracted = jnp.minimum(noise, fine)
        least = _shifted_sum(op.spectral_subtraction_bits, (x, op.min_signal_remaining))
        after = subtracted if op.clamping else noise
        return Result(jnp.maximum((fine - subtracted) >> op.smoothing_bits, least), others=(after, after))


class GainControl(Plain):
    """For each power of two of the noise, the table has a parabola. Only a small result is squared."""

    computes = (signal.Pcan,)

    def run(self, call: Call) -> Result:
        x, noise, table = call.codes
        length = _bit_length(noise).clip(min=2)
        fraction = signed((noise << unsigned(32 - length) >> 21) & 1023)
        constant, linear, square = (tables.look_up(signed(table), 4 * length - 6 + i) for i in range(3))
        parabola = constant + ((((square * fraction >> 5) + (linear << 5)) * fraction + 2**14) >> 15)
        gain = jnp.where(noise <= 2, tables.look_up(signed(table), signed(jnp.minimum(noise, 2))), parabola << 16 >> 16)
        ratio = _shifted_sum(call.op.snr_shift, (x, unsigned(gain)))
        return Result(jnp.where(ratio < 2**13, ratio * ratio >> 20, (ratio >> 6) - 64))


class TableLog(Plain):
    """Takes log2 in Q16 from the leading bit, the 16 bits after it, and a table that corrects those."""

    computes = (signal.FilterBankLog,)

    def run(self, call: Call) -> Result:
        x = call.codes[0] << call.op.input_correction_bits
        whole = _bit_length(x | 1) - 1
        fraction = signed((x << unsigned(31 - whole) >> 15) & 65535)
        start, end = (tables.look_up(_LOG_CORRECTIONS, (fraction >> 9) + i) for i in (0, 1))
        log2 = unsigned((whole << 16) + fraction + start + ((end - start) * (fraction & 511) >> 16))
        natural = _shifted_sum(16, (log2, _LN_2), (jnp.ones_like(log2), 2**15))
        scaled = (natural * np.uint32(call.op.output_scale) + 2**15) >> 16
        return Result(jnp.where(x > 1, jnp.minimum(scaled, 32767), 0))
