"""Pooling."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim import vela
from jqsim.numerics import words
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.ops.base import Call, Constants, Op, Result, Shape, Site, Sums, require
from jqsim.ops.weighted import slide
from jqsim.ops.windows import Pair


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
        require(math.prod((x[0], *sizes, x[3], *self.window)) <= 2**34, "it would read more than 2**34 elements")
        return (x[0], *sizes, x[3])

    def pads(self, x: Shape) -> tuple[Pair, Pair]:
        return slide(x, self.window, self.stride, (1, 1), self.padding)[0].pads

    def _reduce(self, x: Array, start: Any, combine: Callable[..., Array], reduce: Callable[..., Array]) -> Array:
        pads, (n, h, w, c), (kh, kw) = self.pads(x.shape), self.shape(x.shape), self.window
        if x.shape[1:3] == (h * kh, w * kw) and self.window == self.stride:
            # Windows that tile the image are a plain reduction, whose gradient is far faster.
            return reduce(x.reshape(n, h, kh, w, kw, c), (2, 4)).astype(x.dtype)
        window, stride = (1, *self.window, 1), (1, *self.stride, 1)
        return lax.reduce_window(x, np.array(start, x.dtype), combine, window, stride, [(0, 0), *pads, (0, 0)])


@dataclasses.dataclass(frozen=True)
class MaxPool(Pool):
    kind = "max_pool"
    selects = True

    def traits(self, site: Site) -> Mapping[str, bool]:
        return {"gaps": any(step > taps for step, taps in zip(self.stride, self.window, strict=True))}

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return self._reduce(x, -np.inf if x.dtype == jnp.float32 else np.iinfo(x.dtype).min, lax.max, jnp.max)


@dataclasses.dataclass(frozen=True)
class AveragePool(Pool):
    """A sum over the count of unpadded elements. The kernels:

    plain       Divides the raw codes' sum, ties away from zero.
    reciprocal  Multiplies it by a little more than 1 / count, and rounds once.
    centred     The same, for the codes less their zero point.
    """

    kind = "average_pool"
    accumulates = True

    def _counts(self, x: Shape) -> np.ndarray:
        axes = zip(x[1:3], self.window, self.stride, self.pads(x), strict=True)
        return np.outer(*(window_counts(*axis) for axis in axes))[..., None].astype(np.int32)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return self._reduce(x, 0, lax.add, jnp.sum) / self._counts(x.shape).astype(np.float32)

    def reciprocals(self, site: Site) -> tuple[np.ndarray, np.ndarray]:
        """The uint32 multiplier and the shift at each place of the output, as [height, width, 1]."""
        return vela.quantise_pooling_scale(self._counts(site.operands[0].shape), 32 - site.rule.pooling_bits)

    def exact(self, call: Call) -> Result:
        (x,), zero_point = call.codes, call.inputs[0].zero_point if call.rule.kernel == "centred" else 0
        total, counts = self._reduce(x.astype(jnp.int32) - zero_point, 0, lax.add, jnp.sum), self._counts(x.shape)
        if call.rule.kernel == "plain":
            return Result(jnp.sign(total) * ((jnp.abs(total) + counts // 2) // counts), accumulator=total)
        multiplier, shift = map(jnp.asarray, self.reciprocals(call))
        twice = words.shift_right(words.multiply(words.extend([words.unsigned(total)], 2), multiplier), shift - 1)
        return Result(((words.signed(twice[0]) + 1) >> 1) + zero_point, accumulator=total)

    def sums(self, site: Site, constants: Constants) -> Sums:
        dtype, count = INT_TYPES[site.result.dtype], int(self._counts(site.operands[0].shape).max())
        low, high = site.span() if site.rule.kernel == "centred" else (dtype.min, dtype.max)
        return Sums(low * count, high * count)
