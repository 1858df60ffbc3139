"""Pooling over the height and width of an NHWC image."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.errors import require
from jqsim.ir.op import Op
from jqsim.ir.tensor import Shape, Tensor
from jqsim.numerics import ieee
from jqsim.ops.weighted import slide
from jqsim.ops.windows import Pair


def window_counts(size: int, window: int, stride: int, pads: Pair) -> np.ndarray:
    """Count, for each window along one axis, the elements that are not padding."""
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

    def window_sums(self, x: Array) -> Array:
        return self._reduce(x, 0, lax.add, jnp.sum)

    def counts(self, x: Shape) -> np.ndarray:
        """Return the divisor for each output position, as [height, width, 1]."""
        axes = zip(x[1:3], self.window, self.stride, self.pads(x), strict=True)
        return np.outer(*(window_counts(*axis) for axis in axes))[..., None].astype(np.int32)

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

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return self._reduce(x, -np.inf if x.dtype == jnp.float32 else np.iinfo(x.dtype).min, lax.max, jnp.max)

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        return {"gaps": any(step > taps for step, taps in zip(self.stride, self.window, strict=True))}


@dataclasses.dataclass(frozen=True)
class AveragePool(Pool):
    """Each window's sum, divided by the count of its elements that are not padding."""

    kind = "average_pool"
    accumulates = True

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return self.window_sums(x) / self.counts(x.shape).astype(np.float32)


class L2Pool(Pool):
    """The root of the mean square of each window's elements that are not padding."""

    kind = "l2_pool"

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return ieee.sqrt(self.window_sums(x * x) / self.counts(x.shape).astype(np.float32))
