"""Operators that sum products with weights: convolutions and fully connected."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import require
from jqsim.ir.op import Op, Role, Site
from jqsim.ir.tensor import MAX_ELEMENTS, Shape, Tensor
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.ops import windows
from jqsim.ops.windows import Pair, Window, same_pads


def slide(x: Shape, kernel: Shape, stride: Pair, dilation: Pair, padding: str) -> tuple[Window, Shape]:
    """Return the window of a "same" or "valid" operator over NHWC `x`, and the output's height and width."""
    require(len(x) == 4, f"it needs an NHWC input, not shape {x}")
    require(min(*kernel, *stride, *dilation) > 0, "its window, stride and dilation must be positive")
    pads, sizes = [], []
    for size, taps, step, gap in zip(x[1:3], kernel, stride, dilation, strict=True):
        extent = (taps - 1) * gap + 1
        pads.append(same_pads(size, extent, step) if padding == "same" else (0, 0))
        sizes.append((size + sum(pads[-1]) - extent) // step + 1)
    require(min(sizes) > 0, f"its window {kernel} does not fit the input {x}")
    padded = x[0] * (x[1] + sum(pads[0])) * (x[2] + sum(pads[1])) * x[3]
    require(padded <= MAX_ELEMENTS, "its padded input would have more than 2**28 elements")
    return Window(stride, dilation, (pads[0], pads[1])), tuple(sizes)


@dataclasses.dataclass(frozen=True)
class Weighted(Op):
    """A sum of products of x with weights, plus a bias. The operands are those three.

    Attributes:
        biased: False if the file has no bias. Zeros then stand in for it.
        declares_int32: For a 16-bit input, whether the options in the file declare the bias to be int32.
    """

    roles = (Role.DATA, Role.WEIGHT, Role.BIAS)
    fuses_activation = accumulates = True
    channel_axis: ClassVar[int] = 0
    biased: bool = dataclasses.field(default=True, kw_only=True)
    declares_int32: bool = dataclasses.field(default=False, kw_only=True)

    def positions(self, x: Shape, w: Shape) -> Shape:
        """Return the output's shape without its channels."""
        raise NotImplementedError

    def product(self, x: Array, w: Array) -> Array:
        """Compute the sums in floats, without the bias."""
        raise NotImplementedError

    def has_weight_offset(self, site: Site) -> bool:
        """Whether the weights may have a zero point other than 0."""
        return site.operands[1].dtype == "uint8"

    def shape(self, *inputs: Shape) -> Shape:
        x, w, bias = inputs
        positions = self.positions(x, w)
        require(bias == (w[self.channel_axis],), f"its bias {bias} does not match its weights {w}")
        return (*positions, *bias)

    def reference(self, *inputs: Array) -> Array:
        x, w, bias = inputs
        return self.product(x, w) + bias

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        x, w, bias = operands
        narrow_bias = (x.dtype, bias.dtype) == ("int16", "int32")
        return {
            "per tensor": not w.per_channel,
            "per channel": w.per_channel,
            "no bias": not self.biased,
            "unscaled bias": not bias.scaled,
            "int32 bias": narrow_bias,
            "undeclared": narrow_bias and not self.declares_int32,
            "declares int32": self.declares_int32 and not self.biased,
            "matrix times vector": result.size == bias.size >= 4 and w.size >= 8 * bias.size,
        }

    def check(self, site: Site) -> None:
        (x, w, bias), quant = site.operands, site.inputs[1]
        require(bias.dtype == "int32" or (x.dtype, bias.dtype) == ("int16", "int64"), f"its bias is {bias.dtype}")
        require(not (self.declares_int32 and self.biased and bias.dtype == "int64"), "it declares its int64 bias int32")
        shapes = [()] if w.dtype == "uint8" else [(), bias.shape]
        require(quant.scale.shape in shapes, f"its weights have {quant.scale.size} scales for {bias.size} channels")
        require(np.all((quant.scale >= 0) & (quant.scale < np.inf)), "a weight scale is negative or not finite")
        low, high = (INT_TYPES[w.dtype].min, INT_TYPES[w.dtype].max) if self.has_weight_offset(site) else (0, 0)
        require(low <= quant.zero_point <= high, f"its weights' zero point is {quant.zero_point}")

    def macs(self, site: Site) -> int:
        return site.result.size * site.operands[1].size // site.operands[2].size


@dataclasses.dataclass(frozen=True)
class Convolution(Weighted):
    """What ordinary and depthwise convolutions of an NHWC image have in common."""

    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: str = "valid"

    def window(self, x: Shape, w: Shape) -> Window:
        return self._slide(x, w)[0]

    def _slide(self, x: Shape, w: Shape) -> tuple[Window, Shape]:
        require(len(w) == 4, f"its weights need 4 axes, not shape {w}")
        return slide(x, w[1:3], self.stride, self.dilation, self.padding)

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        x, w, bias = operands
        taps = math.prod(w.shape[1:3])
        one_to_one = x.shape[3:] == bias.shape and w.size == taps * bias.size  # Each channel has one filter of its own.
        own = {"grouped": x.shape[3:] != w.shape[3:], "small depthwise": one_to_one and taps <= 25}
        return {**super().traits(operands, result), **own}


@dataclasses.dataclass(frozen=True)
class Conv(Convolution):
    """The weights are OHWI. It is a grouped convolution if they have fewer input channels than x."""

    kind = "conv"

    def positions(self, x: Shape, w: Shape) -> Shape:
        sizes = self._slide(x, w)[1]
        require(x[3] % w[3] == 0 and w[0] % (x[3] // w[3]) == 0, f"its weights {w} do not match its input {x}")
        return (x[0], *sizes)

    def product(self, x: Array, w: Array) -> Array:
        return windows.conv(x, w, self.window(x.shape, w.shape))


@dataclasses.dataclass(frozen=True)
class DepthwiseConv(Convolution):
    """The weights are 1HWO, where O is the input's channels times the channel multiplier."""

    kind = "depthwise_conv"
    channel_axis = 3

    def positions(self, x: Shape, w: Shape) -> Shape:
        sizes = self._slide(x, w)[1]
        require(w[0] == 1 and w[3] % x[3] == 0, f"its weights {w} do not match its input {x}")
        return (x[0], *sizes)

    def product(self, x: Array, w: Array) -> Array:
        return windows.depthwise(x, w, self.window(x.shape, w.shape))


@dataclasses.dataclass(frozen=True)
class TransposedConv(Weighted):
    """The transpose of the convolution that takes an image of `size` to the input's size. The weights are OHWI.

    `computed_size` is true if the file works that size out when it runs.
    """

    kind = "transposed_conv"
    size: Pair
    stride: Pair = (1, 1)
    padding: str = "valid"
    computed_size: bool = False

    def cropped(self, w: Shape) -> Pair:
        """Return how many rows at the top, and columns at the left, the padding takes from the full result."""
        forward, _ = slide((1, *self.size, 1), w[1:3], self.stride, (1, 1), self.padding)
        return forward.pads[0][0], forward.pads[1][0]

    def window(self, x: Shape, w: Shape) -> Window:
        """Return the window of the ordinary convolution that gives the same result with the weights flipped."""
        cropped = self.cropped(w)
        before = [w[1 + i] - 1 - cropped[i] for i in (0, 1)]
        after = [self.size[i] - 1 + cropped[i] - (x[1 + i] - 1) * self.stride[i] for i in (0, 1)]
        return Window((1, 1), (1, 1), ((before[0], after[0]), (before[1], after[1])), self.stride)

    def positions(self, x: Shape, w: Shape) -> Shape:
        require(len(x) == len(w) == 4 and x[3] == w[3], f"its weights {w} do not match its input {x}")
        self.window(x, w)  # This refuses a window that does not fit.
        spread = x[0] * math.prod((x[1 + i] - 1) * self.stride[i] + w[1 + i] for i in (0, 1)) * x[3]
        require(spread <= MAX_ELEMENTS, "its spread input would have more than 2**28 elements")
        return (x[0], *self.size)

    def product(self, x: Array, w: Array) -> Array:
        return windows.conv(x, jnp.flip(w, (1, 2)), self.window(x.shape, w.shape))

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        x, w = (tensor.shape[1:3] for tensor in operands[:2])
        regular = slide((1, *self.size, 1), w, self.stride, (1, 1), self.padding)[1] == x
        gaps = self.padding == "same" and any(taps < step for taps, step in zip(w, self.stride, strict=True))
        return {**super().traits(operands, result), "irregular": gaps or not regular or self.computed_size}

    def macs(self, site: Site) -> int:
        return math.prod(site.operands[0].shape[:3]) * site.operands[1].size


@dataclasses.dataclass(frozen=True)
class FullyConnected(Weighted):
    """x of shape [..., in] times weights of shape [out, in].

    Attributes:
        keep_dims: If false, x is first flattened to [rows, in].
        general: Whether its int8 weights are computed or have a zero point, as in a product of any two matrices.
        declares_int64: Whether it has a 16-bit input and no bias, and its options declare the bias to be int64.
    """

    kind = "fully_connected"
    keep_dims: bool = False
    general: bool = False
    declares_int64: bool = dataclasses.field(default=False, kw_only=True)

    def has_weight_offset(self, site: Site) -> bool:
        return self.general or super().has_weight_offset(site)

    def positions(self, x: Shape, w: Shape) -> Shape:
        fits = len(w) == 2 and (x[-1:] == w[1:] if self.keep_dims else math.prod(x) % w[1] == 0)
        require(fits, f"its weights {w} do not match its input {x}")
        return x[:-1] if self.keep_dims else (math.prod(x) // w[1],)

    def product(self, x: Array, w: Array) -> Array:
        return windows.matmul(x.reshape(*self.positions(x.shape, w.shape), -1), w)

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        own = {
            "odd depth": operands[1].shape[1] % 2 == 1,
            "general": self.general,
            "declares int64": self.declares_int64,
        }
        return {**super().traits(operands, result), **own}
