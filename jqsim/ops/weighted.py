"""Operators that accumulate products with weights: convolutions and fully connected."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.kernels import integer_products
from jqsim.numerics import words
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.wide import Wide, shifted_sum, to_float, to_words, wide
from jqsim.ops import windows
from jqsim.ops.base import MAX_ELEMENTS, Call, Constants, Op, Ratio, Result, Shape, Site, Sums, in_lanes, require
from jqsim.ops.windows import Pair, Window, same_pads
from jqsim.targets.arithmetic import Arithmetic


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
    padded = x[0] * (x[1] + sum(pads[0])) * (x[2] + sum(pads[1])) * x[3]
    require(padded <= MAX_ELEMENTS, "its padded input would have more than 2**28 elements")
    return Window(stride, dilation, (pads[0], pads[1])), tuple(sizes)


def accumulator_bits(rule: Arithmetic, dtype: str) -> int:
    """How many bits of an accumulator of this type the rule takes in whole."""
    whole = dtype == "int64" and (rule.rounding == "float64" or rule.multiplier_bits)
    return rule.accumulator_bits or (64 if whole else 48 if rule.rounding == "reduced" else 32)


def product_sums(rows: np.ndarray, span: tuple[int, int], bias: np.ndarray | int = 0) -> tuple[int, int]:
    """The extremes of `row @ x + bias` over the rows, for any x inside `span`."""
    up, down = rows.clip(min=0).sum(-1, dtype=np.int64), rows.clip(max=0).sum(-1, dtype=np.int64)
    low, high, bias = up * span[0] + down * span[1], up * span[1] + down * span[0], np.asarray(bias).astype(object)
    return int(np.min(low.astype(object) + bias)), int(np.max(high.astype(object) + bias))


def corner_sums(site: Site, count: int) -> tuple[int, int]:
    """The extremes of a sum of `count` products of the first two operands, whatever they hold."""
    corners = [a * b * count for a in site.span(0) for b in site.span(1)]
    return min(corners), max(corners)


def accumulate(terms: Sequence[tuple[Array, int]], bias: Array | Wide) -> Array | Wide:
    """The sum of `x * 2**n` over the pairs (x, n) and the bias, wrapping at the width of the bias."""
    if isinstance(bias, Wide):
        return shifted_sum([*terms, (bias, 0)])
    return sum((x << n for x, n in terms), bias)


def finish_sum(
    terms: Sequence[tuple[Array, int]], bias: Array | Wide, rule: Arithmetic
) -> tuple[Array | Wide, Array | None]:
    """`accumulate` at the rule's width, and where it saturated, if it can."""
    bits = rule.accumulator_bits or 32
    if rule.overflow == "saturate" or (rule.overflow and bits > 32):
        total = to_words(shifted_sum([*terms, (bias, 0)]))
        if rule.overflow == "saturate":
            (low, high, _), inside = words.clamp(total, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
            return Wide(low, words.signed(high)) if bits > 32 else words.signed(low), ~inside
        return Wide(total[0], words.signed(total[1]) << (64 - bits) >> (64 - bits)), None
    found = accumulate(terms, wide(bias) if rule.rounding == "reduced" else bias)
    if bits > 32 or not rule.accumulator_bits:
        return found, None
    return (words.signed(found.low) if isinstance(found, Wide) else found) << (32 - bits) >> (32 - bits), None


@dataclasses.dataclass(frozen=True)
class Weighted(Op):
    """rescale(sum of (x - zero point) * (w - zero point) + bias). The inputs are x, the weights and the bias.

    The accumulator is as wide as the bias, or as the `reduced` rule asks. Where the file has no bias, zeros stand
    in and `biased` is False.
    """

    typed, biases = (0, 1), (2,)
    fuses_activation = accumulates = True
    channel_axis: ClassVar[int] = 0  # The weights' axis of output channels.
    biased: bool = dataclasses.field(default=True, kw_only=True)
    declares_int32: bool = dataclasses.field(default=False, kw_only=True)  # For a 16-bit input, in its options.

    def positions(self, x: Shape, w: Shape) -> Shape:
        """The output's shape without its channels."""
        raise NotImplementedError

    def product(self, x: Array, w: Array) -> Array:
        raise NotImplementedError

    def exact_product(self, x: Array, w: Array, zero_point: Array) -> Array:
        """The int32 sums of `(x - zero_point) * w`, for int8 `x` and `w`."""
        raise NotImplementedError

    def has_weight_offset(self, site: Site) -> bool:
        """Whether the weights may have a zero point other than 0."""
        return site.operands[1].dtype == "uint8"

    def ones(self, x: Array, w: Array) -> Array:
        """The smallest weights whose product gives each output's sum of inputs."""
        return jnp.ones_like(w[:1])

    def shape(self, *inputs: Shape) -> Shape:
        x, w, bias = inputs
        positions = self.positions(x, w)
        require(bias == (w[self.channel_axis],), f"its bias {bias} does not match its weights {w}")
        return (*positions, *bias)

    def traits(self, site: Site) -> Mapping[str, bool]:
        x, _, bias = site.operands
        narrow = (x.dtype, bias.dtype) == ("int16", "int32")
        return {
            "per tensor": np.ndim(site.inputs[1].scale) == 0,
            "per channel": np.ndim(site.inputs[1].scale) > 0,
            "no bias": not self.biased,
            "unscaled bias": not bias.scaled,
            "int32 bias": narrow,
            "undeclared": narrow and not self.declares_int32,
            "declares int32": self.declares_int32 and not self.biased,
        }

    def reference(self, *inputs: Array) -> Array:
        x, w, bias = inputs
        return self.product(x, w) + bias

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, site.inputs[1].scale, site.output.scale)]

    def suits(self, site: Site, multipliers: Sequence[Multiplier]) -> Array:
        return (site.inputs[1].scale >= 2.0**-126).all()

    def exact(self, call: Call) -> Result:
        (x, weights, bias), terms = call.codes, []
        ((w, w_zero, _),) = integer_products.limbs(weights, call.inputs[1].zero_point)
        for codes, zero_point, shift in integer_products.limbs(x, call.inputs[0].zero_point):
            part = self.exact_product(codes, w, zero_point)
            if self.has_weight_offset(call):
                part -= w_zero * self.exact_product(codes, self.ones(x, w), zero_point)
            terms.append((part, shift))
        total, saturated = finish_sum(terms, bias, call.rule)
        real = to_float(total) if isinstance(total, Wide) else total.astype(jnp.float32)
        real *= call.inputs[0].scale * call.inputs[1].scale
        codes = call.multipliers[0](total)
        if call.rule.lanes:  # They run along the channels, or for uint8 the whole output. The second tie goes up.
            lanes = in_lanes(codes.shape, codes.size if x.dtype == jnp.uint8 else codes.shape[-1], call.rule.lanes)
            codes = jnp.where(lanes, call.multipliers[0].by("double_up")(total), codes)
        return Result(codes + call.output.zero_point, real, total, saturated=saturated)

    def check(self, site: Site) -> None:
        (x, w, bias), quant = site.operands, site.inputs[1]
        require(bias.dtype == "int32" or (x.dtype, bias.dtype) == ("int16", "int64"), f"its bias is {bias.dtype}")
        require(not (self.declares_int32 and self.biased and bias.dtype == "int64"), "it declares its int64 bias int32")
        shapes = [()] if w.dtype == "uint8" else [(), bias.shape]
        require(quant.scale.shape in shapes, f"its weights have {quant.scale.size} scales for {bias.size} channels")
        require(np.all((quant.scale >= 0) & (quant.scale < np.inf)), "a weight scale is negative or not finite")
        low, high = (INT_TYPES[w.dtype].min, INT_TYPES[w.dtype].max) if self.has_weight_offset(site) else (0, 0)
        require(low <= quant.zero_point <= high, f"its weights' zero point is {quant.zero_point}")
        if site.rule.rounding == "float32" and np.all(quant.scale >= 2.0**-126):
            require(np.all(site.inputs[2].scale >= 2.0**-126), "its bias has a scale of 0, so XNNPACK may decline it")
        # Each byte of an int16 is summed in 32 bits.
        require(x.dtype != "int16" or w.size // bias.size <= 2**16, "it sums more than 65,536 products of an int16")

    def sums(self, site: Site, constants: Constants) -> Sums:
        bias, bits = constants[2], accumulator_bits(site.rule, site.operands[2].dtype)
        if 1 not in constants:
            low, high = corner_sums(site, site.operands[1].size // len(bias))
            return Sums(low + int(bias.min()), high + int(bias.max()), bits)
        rows = np.moveaxis(constants[1], self.channel_axis, 0).reshape(len(bias), -1)
        return Sums(*product_sums(rows.astype(np.int16) - int(site.inputs[1].zero_point), site.span(), bias), bits)

    def macs(self, site: Site) -> int:
        return site.result.size * site.operands[1].size // site.operands[2].size

    def least_output_scale(self, *scales: Array) -> Array | float:
        # Past this multiplier, one unit of the sum spans the whole output range.
        return scales[0] * scales[1].max() * (1 / 255)


@dataclasses.dataclass(frozen=True)
class Conv(Weighted):
    """NHWC by OHWI. It is grouped where the weights have fewer input channels than x."""

    kind = "conv"
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: str = "valid"

    def window(self, x: Shape, w: Shape) -> Window:
        return self._slide(x, w)[0]

    def _slide(self, x: Shape, w: Shape) -> tuple[Window, Shape]:
        require(len(w) == 4, f"its weights need 4 axes, not shape {w}")
        return slide(x, w[1:3], self.stride, self.dilation, self.padding)

    def positions(self, x: Shape, w: Shape) -> Shape:
        sizes = self._slide(x, w)[1]
        require(x[3] % w[3] == 0 and w[0] % (x[3] // w[3]) == 0, f"its weights {w} do not match its input {x}")
        return (x[0], *sizes)

    def product(self, x: Array, w: Array) -> Array:
        return windows.conv(x, w, self.window(x.shape, w.shape))

    def exact_product(self, x: Array, w: Array, zero_point: Array) -> Array:
        return integer_products.conv(x, w, zero_point, self.window(x.shape, w.shape))

    def traits(self, site: Site) -> Mapping[str, bool]:
        return {**super().traits(site), "grouped": site.operands[0].shape[3:] != site.operands[1].shape[3:]}

    def ones(self, x: Array, w: Array) -> Array:
        return jnp.ones_like(w[:1] if x.shape[3] == w.shape[3] and not self.channel_axis else w)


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
        return windows.depthwise(x, w, self.window(x.shape, w.shape))

    def exact_product(self, x: Array, w: Array, zero_point: Array) -> Array:
        return integer_products.depthwise(x, w, zero_point, self.window(x.shape, w.shape))


@dataclasses.dataclass(frozen=True)
class TransposedConv(Weighted):
    """The transpose of the convolution that takes an image of `size` to the input's. Weights are OHWI."""

    kind = "transposed_conv"
    size: Pair
    stride: Pair = (1, 1)
    padding: str = "valid"
    computed_size: bool = False  # The file works the size out when it runs.

    def window(self, x: Shape, w: Shape) -> Window:
        forward, _ = slide((1, *self.size, 1), w[1:3], self.stride, (1, 1), self.padding)
        before = [w[1 + i] - 1 - forward.pads[i][0] for i in (0, 1)]
        after = [self.size[i] - 1 + forward.pads[i][0] - (x[1 + i] - 1) * self.stride[i] for i in (0, 1)]
        return Window((1, 1), (1, 1), ((before[0], after[0]), (before[1], after[1])), self.stride)

    def positions(self, x: Shape, w: Shape) -> Shape:
        require(len(x) == len(w) == 4 and x[3] == w[3], f"its weights {w} do not match its input {x}")
        self.window(x, w)
        spread = x[0] * math.prod((x[1 + i] - 1) * self.stride[i] + w[1 + i] for i in (0, 1)) * x[3]
        require(spread <= MAX_ELEMENTS, "its spread input would have more than 2**28 elements")
        return (x[0], *self.size)

    def traits(self, site: Site) -> Mapping[str, bool]:
        x, w = (tensor.shape[1:3] for tensor in site.operands[:2])
        regular = slide((1, *self.size, 1), w, self.stride, (1, 1), self.padding)[1] == x
        gaps = self.padding == "same" and any(taps < step for taps, step in zip(w, self.stride, strict=True))
        return {**super().traits(site), "irregular": gaps or not regular or self.computed_size}

    def macs(self, site: Site) -> int:
        return math.prod(site.operands[0].shape[:3]) * site.operands[1].size

    def product(self, x: Array, w: Array) -> Array:
        return windows.conv(x, jnp.flip(w, (1, 2)), self.window(x.shape, w.shape))

    def exact_product(self, x: Array, w: Array, zero_point: Array) -> Array:
        return integer_products.conv(x, jnp.flip(w, (1, 2)), zero_point, self.window(x.shape, w.shape))


@dataclasses.dataclass(frozen=True)
class FullyConnected(Weighted):
    """[..., in] by [out, in]. Without `keep_dims`, x is first flattened to [rows, in]."""

    kind = "fully_connected"
    keep_dims: bool = False
    general: bool = False  # Its int8 weights are computed, or have a zero point: a product of any two matrices.

    def has_weight_offset(self, site: Site) -> bool:
        return self.general or super().has_weight_offset(site)

    def positions(self, x: Shape, w: Shape) -> Shape:
        fits = len(w) == 2 and (x[-1:] == w[1:] if self.keep_dims else math.prod(x) % w[1] == 0)
        require(fits, f"its weights {w} do not match its input {x}")
        return x[:-1] if self.keep_dims else (math.prod(x) // w[1],)

    def traits(self, site: Site) -> Mapping[str, bool]:
        return {**super().traits(site), "odd depth": site.operands[1].shape[1] % 2 == 1, "general": self.general}

    def product(self, x: Array, w: Array) -> Array:
        return windows.matmul(x.reshape(*self.positions(x.shape, w.shape), -1), w)

    def exact_product(self, x: Array, w: Array, zero_point: Array) -> Array:
        total = integer_products.matmul(x.reshape(-1, w.shape[1]), w, zero_point)
        return total.reshape(*self.positions(x.shape, w.shape), -1)
