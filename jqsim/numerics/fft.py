"""The real FFT with the roundings of KISS FFT, which TFLite Micro uses, in int16, int32 and float32.

It is a mixed-radix Cooley-Tukey transform. In fixed point, each stage first divides by its radix, every product rounds
ties up, and every sum wraps.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.numerics import ieee
from jqsim.numerics.fusion import once, rounded


def radices(length: int) -> list[int]:
    """The radix of each stage, from the last stage to the first. Prime factors above 5 are left out."""
    found = []
    for radix in (4, 2, 3, 5):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found


def _dot(*pairs: tuple[Any, Any]) -> Array:
    """A sum of products. In fixed point the second factors are fractions, and the sum is rounded once."""
    dtype = pairs[0][0].dtype
    if dtype == jnp.float32:
        first, *others = (rounded(a * b) for a, b in pairs)
        return sum(others, first)
    bits = jnp.iinfo(dtype).bits
    with jax.enable_x64(bits == 32):  # No 64-bit value leaves this block.
        wide = jnp.int64 if bits == 32 else jnp.int32
        total: Any = sum(a.astype(wide) * jnp.asarray(b).astype(wide) for a, b in pairs)
        return ((total + (1 << (bits - 2))) >> (bits - 1)).astype(dtype)


def _half(x: Array) -> Array:
    return rounded(x * 0.5) if x.dtype == jnp.float32 else x >> 1


@dataclasses.dataclass(frozen=True)
class _Complex:
    real: Any
    imag: Any

    def __getitem__(self, index: Any) -> "_Complex":
        return _Complex(self.real[index], self.imag[index])

    def __add__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, twiddle: "_Complex") -> "_Complex":
        real = _dot((self.real, twiddle.real), (self.imag, -twiddle.imag))
        return _Complex(real, _dot((self.real, twiddle.imag), (self.imag, twiddle.real)))

    def map(self, function: Any) -> "_Complex":
        return _Complex(function(self.real), function(self.imag))

    def scaled(self, factor: Any) -> "_Complex":
        return self.map(lambda x: _dot((x, factor)))

    def divided(self, radix: int) -> "_Complex":
        """Fixed point divides at each stage, so that the sums fit. Floats do not."""
        dtype = self.real.dtype
        return self if dtype == jnp.float32 else self.scaled(dtype.type(jnp.iinfo(dtype).max // radix))

    def conjugate(self) -> "_Complex":
        return _Complex(self.real, -self.imag)

    def times_i(self) -> "_Complex":
        return _Complex(-self.imag, self.real)


def _joined(parts: Sequence[_Complex]) -> _Complex:
    real, imag = (jnp.concatenate(column, -1) for column in zip(*((x.real, x.imag) for x in parts), strict=True))
    return _Complex(real, imag) if real.dtype == jnp.float32 else _Complex(*once((real, imag)))


def _twiddles(phases: Iterable[float], dtype: Any) -> _Complex:
    """The C library's cosine and sine are used, since a third of a turn lies on a rounding tie."""
    values = np.array([(math.cos(phase), math.sin(phase)) for phase in phases]).T
    if dtype != np.float32:
        values = np.floor(0.5 + np.iinfo(dtype).max * values)
    return _Complex(*values.astype(dtype))


def _butterfly(x: Sequence[_Complex], roots: _Complex, inverse: bool) -> list[_Complex]:
    """The transform of 2 to 5 values. `roots` are the roots of unity of that order."""
    if len(x) == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if len(x) == 3:
        total, turned = x[1] + x[2], (x[1] - x[2]).scaled(roots.imag[1]).times_i()
        middle = x[0] - total.map(_half)
        return [x[0] + total, middle + turned, middle - turned]
    if len(x) == 4:
        even, odd, total, turned = x[0] + x[2], x[0] - x[2], x[1] + x[3], (x[1] - x[3]).times_i()
        first, last = (odd + turned, odd - turned) if inverse else (odd - turned, odd + turned)
        return [even + total, first, even - total, last]
    (a, b), (c, d), one, two = (x[1] + x[4], x[2] + x[3]), (x[1] - x[4], x[2] - x[3]), roots[1], roots[2]
    near, far = x[0] + a.scaled(one.real) + b.scaled(two.real), x[0] + a.scaled(two.real) + b.scaled(one.real)
    near_turn = (c.scaled(one.imag) + d.scaled(two.imag)).times_i()
    far_turn = (c.scaled(two.imag) - d.scaled(one.imag)).times_i()
    return [x[0] + (a + b), near + near_turn, far + far_turn, far - far_turn, near - near_turn]


def _transform(x: _Complex, inverse: bool) -> _Complex:
    """The complex FFT of the last axis."""
    length, sign = x.real.shape[-1], 1 if inverse else -1
    twiddles = _twiddles((sign * 2 * math.pi * i / length for i in range(length)), x.real.dtype)

    def stage(x: _Complex, radices: Sequence[int]) -> _Complex:
        if not radices:
            return x
        radix, count = radices[0], x.real.shape[-1]
        decimated = x.map(lambda part: part.reshape(*part.shape[:-1], -1, radix).swapaxes(-1, -2))
        parts = stage(decimated, radices[1:]).divided(radix)
        places = np.arange(count // radix) * (length // count)
        turned = [parts[..., 0, :], *(parts[..., k, :] * twiddles[k * places] for k in range(1, radix))]
        return _joined(_butterfly(turned, twiddles[:: length // radix], inverse))

    return stage(x, radices(length))


def _pairs(x: Array) -> _Complex:
    return _Complex(x[..., ::2], x[..., 1::2])


def _interleaved(x: _Complex) -> Array:
    return jnp.stack([x.real, x.imag], -1).reshape(*x.real.shape[:-1], -1)


def _mirrored(x: _Complex, count: int, inverse: bool) -> tuple[_Complex, _Complex]:
    """The sum of each bin k up to count / 2 with the conjugate of bin count - k, and their twiddled difference."""
    half, sign = count // 2, 1 if inverse else -1
    low = x[..., 1 : half + 1].divided(2)
    high = x[..., count - half : count][..., ::-1].conjugate().divided(2)
    twiddles = _twiddles((sign * math.pi * (k / count + 0.5) for k in range(1, half + 1)), x.real.dtype)
    return low + high, (low - high) * twiddles


def _inner_bins(low: _Complex, high: _Complex, count: int) -> list[_Complex]:
    """Bins 1 to count - 1. Where the two halves meet, the high one is written last."""
    return [low[..., : (count - 1) // 2], high[..., ::-1]]


def real_fft(x: Array) -> Array:
    """Transform an even count of samples, taken in pairs as complex numbers. The result has two values more."""
    count, bins = x.shape[-1] // 2, _transform(_pairs(x), inverse=False)
    first, zero = bins[..., :1].divided(2), jnp.zeros_like(x[..., :1])
    roomy = jnp.int32 if x.dtype == jnp.int16 else x.dtype  # An int16 sum is halved before it is narrowed.
    total, turned = (y.map(lambda z: z.astype(roomy)) for y in _mirrored(bins, count, inverse=False))
    low, high = (y.map(lambda z: _half(z).astype(x.dtype)) for y in (total + turned, (total - turned).conjugate()))
    ends = _Complex(first.real + first.imag, zero), _Complex(first.real - first.imag, zero)
    return _interleaved(_joined([ends[0], *_inner_bins(low, high, count), ends[1]]))


def inverse_real_fft(x: Array) -> Array:
    """The inverse, whose result is divided by its length in any type."""
    count, bins = x.shape[-1] // 2 - 1, _pairs(x)
    lowest, highest = bins.real[..., :1], bins.real[..., -1:]
    total, turned = _mirrored(bins, count, inverse=True)
    inner = _inner_bins(total + turned, (total - turned).conjugate(), count)
    first = _Complex(lowest + highest, lowest - highest).divided(2)
    samples = _interleaved(_transform(_joined([first, *inner]), inverse=True))
    return ieee.divide(samples, jnp.float32(2 * count)) if x.dtype == jnp.float32 else samples
