"""Convolution over depth, height and width."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax

from jqsim.errors import require
from jqsim.ir.tensor import MAX_ELEMENTS, Shape
from jqsim.ops import windows
from jqsim.ops.weighted import Weighted
from jqsim.ops.windows import Pair, Window


@dataclasses.dataclass(frozen=True)
class Conv3d(Weighted):
    """The input is NDHWC and the weights are ODHWI. It can be grouped, as `Conv` can."""

    kind = "conv_3d"
    stride: Shape
    dilation: Shape
    pads: tuple[Pair, ...]

    def positions(self, x: Shape, w: Shape) -> Shape:
        fits = len(x) == len(w) == 5 and x[4] % w[4] == 0 and w[0] % (x[4] // w[4]) == 0
        require(fits, f"its weights {w} do not match its input {x}")
        padded = [size + sum(pads) for size, pads in zip(x[1:4], self.pads, strict=True)]
        axes = zip(padded, w[1:4], self.stride, self.dilation, strict=True)
        sizes = [(size - (taps - 1) * gap - 1) // step + 1 for size, taps, step, gap in axes]
        require(min(sizes) > 0, f"its window {w[1:4]} does not fit the input {x}")
        require(x[0] * math.prod(padded) * x[4] <= MAX_ELEMENTS, "its padded input would have more than 2**28 elements")
        return (x[0], *sizes)

    def planar(self, x: Array, w: Array, fill: Array | int) -> tuple[Array, Array, Window]:
        """Return the image, the weights and the window of an equivalent 2-D convolution, with the depth taps as
        channels.
        """
        (sd, sh, sw), (dd, dh, dw), taps = self.stride, self.dilation, w.shape[1]
        x = lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), (*self.pads[0], 0), *[(0, 0, 0)] * 3])
        x, length = x.reshape(*x.shape[:4], -1, w.shape[4]), x.shape[1] - (taps - 1) * dd
        x = jnp.concatenate([lax.slice_in_dim(x, i * dd, i * dd + length, sd, axis=1) for i in range(taps)], -1)
        w = jnp.moveaxis(w, 1, 3).reshape(len(w), *w.shape[2:4], -1)
        window = Window((sh, sw), (dh, dw), (self.pads[1], self.pads[2]))
        return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:4], -1), w, window

    def product(self, x: Array, w: Array) -> Array:
        return windows.conv(*self.planar(x, w, 0)).reshape(*self.positions(x.shape, w.shape), -1)
