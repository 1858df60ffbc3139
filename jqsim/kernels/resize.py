"""Kernels for bilinear resizing."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jqsim.kernels.base import Call, Kernel, Result
from jqsim.numerics.fusion import multiply_add, rounded
from jqsim.ops.resize import HALF, ResizeBilinear, Taps
from jqsim.ops.windows import Pair


def fixed_grid(op: ResizeBilinear, before: int, after: int) -> Pair:
    """Return the input coordinate of the first output, and the step between outputs, both in 1024ths."""
    source, target = op.spans(before, after)
    step = (1024 * source + target // 2) // target
    return (step // 2 - 512 if op.half_pixel else 0), step


class FixedPointResize(Kernel):
    """Coordinates and weights have 10 fractional bits, and ties go away from zero."""

    computes = (ResizeBilinear,)
    bits: ClassVar[int] = 10
    ties_up: ClassVar[bool] = False

    def taps(self, op: ResizeBilinear, before: int, after: int) -> Taps:
        start, step = fixed_grid(op, before, after)
        places = start + np.arange(after) * step
        first = (places >> 10).clip(min=0)
        return Taps(first, (places + 1023) >> 10, (places - 1024 * first).astype(np.int32))

    def run(self, call: Call) -> Result:
        op, x, bits = call.op, call.codes[0].astype(jnp.int32), self.bits
        corners, down, right = op.corners(x, lambda before, after: self.taps(op, before, after))
        top, bottom = ((a << bits) + (b - a) * right for a, b in corners)
        # top * 2**bits + (bottom - top) * down needs 36 bits for int16, so its low bits are kept apart.
        low = ((bottom - top) & ((1 << bits) - 1)) * down
        high = top + ((bottom - top) >> bits) * down + (low >> bits)
        if not self.ties_up:
            high -= ((high < 0) & (low & ((1 << bits) - 1) == 0)).astype(jnp.int32)
        return Result((high + (1 << (bits - 1))) >> bits)


class TiesUpResize(FixedPointResize):
    """The resize of TOSA and of TFLITE_SINGLE_ROUNDING, which is the fixed-point one with ties rounded up."""

    name = "ties_up"
    ties_up = True


class ElevenBitResize(FixedPointResize):
    """XNNPACK's bilinear resize. Coordinates are float32, weights have 11 fractional bits, and ties round up."""

    name = "eleven_bits"
    bits = 11
    ties_up = True

    def taps(self, op: ResizeBilinear, before: int, after: int) -> Taps:
        positions, step = op.grid(before, after)
        offset = HALF * step - HALF if op.half_pixel else np.float32(0)
        places = multiply_add(positions, step, offset, self.arithmetic.fused).clip(0, before - 1)
        first = places.astype(np.int32)
        return Taps(first, first + 1, np.rint((places - np.floor(places)) * 2048).astype(np.int32))


class FloatResize(Kernel):
    """Sums four float32 products in a fixed order, and for codes adds a half and truncates."""

    name = "float"
    computes = (ResizeBilinear,)

    def run(self, call: Call) -> Result:
        corners, down, right = call.op.corners(call.codes[0].astype(jnp.float32), call.op.taps)
        a, b, c, d = (
            rounded(rounded(corners[i][j] * (down if i else 1 - down)) * (right if j else 1 - right))
            for j in (0, 1)
            for i in (0, 1)
        )
        total = a + b + c + d
        return Result((total + HALF).astype(jnp.int32) if call.result.scaled else total)
