"""Operators that accumulate products with weights: convolutions and fully connected."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jqsim.ops import kernels
from jqsim.ops.base import Call, Op, Quant, Ratio, Result, Shape, require
from jqsim.ops.kernels import Pair, Window, same_pads


def slide(x: Shape, kernel: Shape, stride: Pair, dilation: Pair, padding: str) -> tuple[Window, Shape]:
    """The window of a "same" or "valid" operator over NHWC `x`, and the output's height and width."""
    require(len(x) == 4, f"it needs an NHWC input, not shape {x}")
    require(min(*kernel, *stride, *dilation) > 0, "its window, stride and dilation must be positive")
    pads, sizes = [], []
    for size, taps, step, gap in zip(x[1:3], kernel, stride, dilation, strict=True):
        extent = (taps - 1) * gap + 1
        pads.append(same_pads(size, extent, step) if padding == "same" else (0, 0))
        sizes.append((size + sum(pads[-1]) - extent) // step + 1)
    require(min(sizes) > 0, f"its window {kernel} does not fit the input {x}")
    return Window(stride, dilation, (pads[0], pads[1])), tuple(sizes)


@dataclasses.dataclass(frozen=True)
class Weighted(Op):
    """rescale(sum of (x - zero point) * w + bias). The inputs are x, int8 weights and an int32 bias."""

    fuses_activation = True
    channel_axis: ClassVar[int] = 0  # The weights' axis of output channels.

    def positions(self, x: Shape, w: Shape) -> Shape:
        """The output's shape without its channels."""
        raise NotImplementedError

    def product(self, x: Array, w: Array) -> Array:
        raise NotImplementedError

    def exact_product(self, x: Array, w: Array, zero_point: Array) -> Array:
        raise NotImplementedError

    def shape(self, *inputs: Shape) -> Shape:
        x, w, bias = inputs
        positions = self.positions(x, w)
        require(bias == (w[self.channel_axis],), f"its bias {bias} does not match its weights {w}")
        return (*positions, *bias)

    def real(self, *inputs: Array) -> Array:
        x, w, bias = inputs
        return self.product(x, w) + bias

    def ratios(self, inputs: Sequence[Quant], output: Quant) -> Sequence[Ratio]:
        return [(inputs[0].scale, inputs[1].scale, output.scale)]

    def exact(self, call: Call) -> Result:
        x, w, bias = call.codes
        total = self.exact_product(x, w, call.inputs[0].zero_point) + bias
        real = total.astype(jnp.float32) * (call.inputs[0].scale * call.inputs[1].scale)
        return Result(call.multipliers[0](total) + call.output.zero_point, real)

    def least_output_scale(self, *scales: Array) -> Array | float:
        # Past this multiplier, one unit of the sum spans the whole output range.
        return scales[0] * scales[1].max() * 2.0**-8


@dataclasses.dataclass(frozen=True)
class Conv(Weighted):
    """NHWC by OHWI. It is grouped where the weights have fewer input channels than x."""

    kind = "conv"
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: str = "valid"

    def _slide(self, x: Shape, w: Shape) -> tuple[Window, Shape]:
        require(len(w) == 4, f"its weights need 4 axes, not shape {w}")
        return slide(x, w[1:3], self.stride, self.dilation, self.padding)

    def positions(self, x: Shape, w: Shape) -> Shape:
        sizes = self._slide(x, w)[1]
        require(x[3] % w[3] == 0 and w[0] % (x[3] // w[3]) == 0, f"its weights {w} do not match its input {x}")
        return (x[0], *sizes)

    def product(self, x: Array, w: Array) -> Array:
        return kernels.conv(x, w, self._slide(x.shape, w.shape)[0])

    def exact_product(self, x: Array, w: Array, zero_point: Array) -> Array:
        return kernels.exact_conv(x, w, zero_point, self._slide(x.shape, w.shape)[0])


@dataclasses.dataclass(frozen=True)
class DepthwiseConv(Conv):
    """NHWC by 1HWO, where O is C times the channel multiplier."""

    kind = "depthwise_conv"
    channel_axis = 3

    def positions(self, x: Shape, w: Shape) -> Shape:
        sizes = self._slide(x, w)[1]
        require(w[0] == 1 and w[3] % x[3] == 0, f"its weights {w} do not match its input {x}")
        return (x[0], *sizes)

    def product(self, x: Array, w: Array) -> Array:
        return kernels.depthwise(x, w, self._slide(x.shape, w.shape)[0])

    def exact_product(self, x: Array, w: Array, zero_point: Array) -> Array:
        return kernels.exact_depthwise(x, w, zero_point, self._slide(x.shape, w.shape)[0])


@dataclasses.dataclass(frozen=True)
class TransposedConv(Weighted):
    """The transpose of the convolution that takes an image of `size` to the input's. Weights are OHWI."""

    kind = "transposed_conv"
    size: Pair
    stride: Pair = (1, 1)
    padding: str = "valid"

    def _window(self, x: Shape, w: Shape) -> Window:
        forward, _ = slide((1, *self.size, 1), w[1:3], self.stride, (1, 1), self.padding)
        before = [w[1 + i] - 1 - forward.pads[i][0] for i in (0, 1)]
        after = [self.size[i] - 1 + forward.pads[i][0] - (x[1 + i] - 1) * self.stride[i] for i in (0, 1)]
        return Window((1, 1), (1, 1), ((before[0], after[0]), (before[1], after[1])), self.stride)

    def positions(self, x: Shape, w: Shape) -> Shape:
        require(len(x) == len(w) == 4 and x[3] == w[3], f"its weights {w} do not match its input {x}")
        self._window(x, w)
        return (x[0], *self.size)

    def product(self, x: Array, w: Array) -> Array:
        return kernels.conv(x, jnp.flip(w, (1, 2)), self._window(x.shape, w.shape))

    def exact_product(self, x: Array, w: Array, zero_point: Array) -> Array:
        return kernels.exact_conv(x, jnp.flip(w, (1, 2)), zero_point, self._window(x.shape, w.shape))


@dataclasses.dataclass(frozen=True)
class FullyConnected(Weighted):
    """[..., in] by [out, in]. Without `keep_dims`, x is first flattened to [rows, in]."""

    kind = "fully_connected"
    keep_dims: bool = False

    def positions(self, x: Shape, w: Shape) -> Shape:
        fits = len(w) == 2 and (x[-1:] == w[1:] if self.keep_dims else math.prod(x) % w[1] == 0)
        require(fits, f"its weights {w} do not match its input {x}")
        return x[:-1] if self.keep_dims else (math.prod(x) // w[1],)

    def product(self, x: Array, w: Array) -> Array:
        return kernels.matmul(x.reshape(*self.positions(x.shape, w.shape), -1), w)

    def exact_product(self, x: Array, w: Array, zero_point: Array) -> Array:
        total = kernels.exact_matmul(x.reshape(-1, w.shape[1]), w, zero_point)
        return total.reshape(*self.positions(x.shape, w.shape), -1)
