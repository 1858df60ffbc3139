"""Pooling and the mean."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.ops.base import Call, Multiplier, Op, Quant, Ratio, Result, Shape, require
from jqsim.ops.kernels import Pair
from jqsim.ops.weighted import slide


def window_counts(size: int, window: int, stride: int, pads: Pair) -> np.ndarray:
    """How many elements of each window along one axis are not padding."""
    starts = np.arange(-pads[0], size + pads[1] - window + 1, stride)
    return np.minimum(starts + window, size) - np.maximum(starts, 0)


@dataclasses.dataclass(frozen=True)
class Pool(Op):
    shares_quant = True
    window: Pair
    stride: Pair
    padding: str = "valid"

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        sizes = slide(x, self.window, self.stride, (1, 1), self.padding)[1]
        return (x[0], *sizes, x[3])

    def _pads(self, x: Shape) -> tuple[Pair, Pair]:
        return slide(x, self.window, self.stride, (1, 1), self.padding)[0].pads

    def _reduce(self, x: Array, start: Any, combine: Callable[..., Array], reduce: Callable[..., Array]) -> Array:
        pads, (n, h, w, c), (kh, kw) = self._pads(x.shape), self.shape(x.shape), self.window
        if x.shape[1:3] == (h * kh, w * kw) and self.window == self.stride:
            # Windows that tile the image are a plain reduction, whose gradient is far faster.
            return reduce(x.reshape(n, h, kh, w, kw, c), (2, 4)).astype(x.dtype)
        window, stride = (1, *self.window, 1), (1, *self.stride, 1)
        return lax.reduce_window(x, np.array(start, x.dtype), combine, window, stride, [(0, 0), *pads, (0, 0)])


@dataclasses.dataclass(frozen=True)
class MaxPool(Pool):
    kind = "max_pool"
    selects = True

    def real(self, *inputs: Array) -> Array:
        (x,) = inputs
        return self._reduce(x, -np.inf if x.dtype == jnp.float32 else np.iinfo(x.dtype).min, lax.max, jnp.max)


@dataclasses.dataclass(frozen=True)
class AveragePool(Pool):
    """The raw codes' sum over the count of unpadded elements, ties away from zero."""

    kind = "average_pool"

    def _counts(self, x: Shape) -> np.ndarray:
        axes = zip(x[1:3], self.window, self.stride, self._pads(x), strict=True)
        return np.outer(*(window_counts(*axis) for axis in axes))[..., None].astype(np.int32)

    def real(self, *inputs: Array) -> Array:
        (x,) = inputs
        return self._reduce(x, 0, lax.add, jnp.sum) / self._counts(x.shape).astype(np.float32)

    def exact(self, call: Call) -> Result:
        (x,) = call.codes
        total, counts = self._reduce(x.astype(jnp.int32), 0, lax.add, jnp.sum), self._counts(x.shape)
        return Result(jnp.sign(total) * ((jnp.abs(total) + counts // 2) // counts))


@dataclasses.dataclass(frozen=True)
class Mean(Op):
    """The sum, rescaled by a multiplier into which the runtime folds 1 / count by a truncating division."""

    kind = "mean"
    axes: tuple[int, ...]
    keep_dims: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        (x,) = inputs
        require(all(0 <= axis < len(x) for axis in self.axes), f"its axes {self.axes} do not fit shape {x}")
        return tuple(1 if i in self.axes else n for i, n in enumerate(x) if self.keep_dims or i not in self.axes)

    def real(self, *inputs: Array) -> Array:
        return inputs[0].mean(self.axes, keepdims=self.keep_dims)

    def ratios(self, inputs: Sequence[Quant], output: Quant) -> Sequence[Ratio]:
        return [(inputs[0].scale, 1.0, output.scale)]

    def exact(self, call: Call) -> Result:
        scale, count = call.multipliers[0], math.prod(call.codes[0].shape[axis] for axis in self.axes)
        bits = count.bit_length() - 1
        quotient, remainder = jnp.divmod(scale.multiplier, count)
        for _ in range(bits):  # floor(multiplier * 2**bits / count), a bit at a time
            fits = (2 * remainder >= count).astype(jnp.int32)
            quotient, remainder = 2 * quotient + fits, 2 * remainder - fits * count
        used = jnp.minimum(bits, 62 - scale.shift)
        folded = Multiplier(quotient >> (bits - used), scale.shift + used, scale.rounding)
        total = call.centred().sum(self.axes, keepdims=self.keep_dims, dtype=jnp.int32)
        return Result(folded(total) + call.output.zero_point)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * 2.0**-20
