"""Kernels for convolutions, fully connected layers and matrix products."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import require
from jqsim.ir.op import Site
from jqsim.kernels import integer_products
from jqsim.kernels.arithmetic import XNNPACK_LIMIT
from jqsim.kernels.base import Call, Constants, Kernel, MinimumScale, Ratio, Result, Sums, Vectorised, in_lanes
from jqsim.kernels.integer_products import Limb, limbs
from jqsim.kernels.sums import accumulator_bits, corner_sums, finish_sum, product_sums
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.wide import Wide, to_float, wide
from jqsim.ops.conv_3d import Conv3d
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.weighted import Conv, DepthwiseConv, FullyConnected, TransposedConv, Weighted


class _Packed(NamedTuple):
    """A frozen layer's weights with the output channels last, and for each limb of x what its zero point adds."""

    weights: np.ndarray
    offsets: list[np.ndarray]


def _convolved(op: Weighted, x: Array, w: Array, fill: Array) -> Array:
    match op:
        case Conv():
            return integer_products.conv(x, w, fill, op.window(x.shape, w.shape))
        case DepthwiseConv():
            return integer_products.depthwise(x, w, fill, op.window(x.shape, w.shape))
        case TransposedConv():
            return integer_products.conv(x, jnp.flip(w, (1, 2)), fill, op.window(x.shape, w.shape))
    assert isinstance(op, Conv3d)
    image, weights, window = op.planar(x, w, fill)
    return integer_products.conv(image, weights, fill, window).reshape(*op.positions(x.shape, w.shape), -1)


def _sums_of_products(op: Weighted, parts: Sequence[Limb], w: Array) -> Sequence[Array]:
    """For each limb, compute the int32 sums of its codes times the int8 `w`. Any padding holds its zero point."""
    if not isinstance(op, FullyConnected):
        return [_convolved(op, part.codes, w, part.zero_point) for part in parts]
    # With all the limbs in one product, the weights are read only once.
    rows = jnp.concatenate([part.codes.reshape(-1, w.shape[1]) for part in parts])
    shape = len(parts), *op.positions(parts[0].codes.shape, w.shape), -1
    return list(integer_products.matmul(rows, w).reshape(shape))


def _sums_of_weights(op: Weighted, w: Array) -> Array:
    return w.sum((0, 1, 2), jnp.int32) if op.channel_axis else integer_products.row_sums(w.reshape(len(w), -1))


def _ones(op: Weighted, x: Array, w: Array) -> Array:
    """Return weights of ones, with which the operator sums the inputs of each output.

    One channel is enough if all channels read the same inputs.
    """
    same_inputs = isinstance(op, FullyConnected) or (not op.channel_axis and x.shape[-1] == w.shape[-1])
    return jnp.ones_like(w[:1] if same_inputs else w)


class WeightedSum(Vectorised):
    """Sums `(x - zero point) * (w - zero point)` and the bias, and rescales that with a multiplier for each channel.

    The accumulator is as wide as the bias, or as the `reduced` rule requires. The vector loop runs along the channels,
    or for uint8 along the whole output, and its second rounding rounds ties up.
    """

    computes = (Weighted,)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, site.inputs[1].scale, site.output.scale)]

    def selected(self, site: Site, multipliers: Sequence[Multiplier]) -> Array:
        """XNNPACK declines a layer in which a channel's weights have a scale of 0."""
        return (site.inputs[1].scale >= 2.0**-126).all()

    def run(self, call: Call) -> Result:
        op, (x, weights, bias) = call.op, call.codes
        parts, ((w, w_zero, _),) = limbs(x, call.inputs[0].zero_point), limbs(weights, call.inputs[1].zero_point)
        if call.packed:
            w, offsets = jnp.moveaxis(call.packed.weights, -1, op.channel_axis), call.packed.offsets
        else:
            offsets = [-part.zero_point * _sums_of_weights(op, w) for part in parts]
        sums = [total + offset for total, offset in zip(_sums_of_products(op, parts, w), offsets, strict=True)]
        if op.has_weight_offset(call):
            for i, inputs in enumerate(_sums_of_products(op, parts, _ones(op, x, w))):
                sums[i] -= w_zero * (inputs - parts[i].zero_point * (w.size // w.shape[op.channel_axis]))
        terms = [(total, part.shift) for total, part in zip(sums, parts, strict=True)]
        total, saturated = finish_sum(terms, bias, self.arithmetic)
        real = to_float(total) if isinstance(total, Wide) else total.astype(jnp.float32)
        real *= call.inputs[0].scale * call.inputs[1].scale
        codes = call.multipliers[0](total)
        if self.lanes:
            lanes = in_lanes(codes.shape, codes.size if x.dtype == jnp.uint8 else codes.shape[-1], self.lanes)
            codes = jnp.where(lanes, call.multipliers[0].by("double_up")(total), codes)
        return Result(codes + call.output.zero_point, real, total, saturated=saturated)

    def pack(self, site: Site, constants: Constants) -> _Packed | None:
        if 1 not in constants:
            return None
        ((w, _, _),) = limbs(np.moveaxis(constants[1], site.op.channel_axis, -1), site.inputs[1].zero_point)
        sums = w.reshape(-1, w.shape[-1]).sum(0, np.int32)
        parts = limbs(np.zeros(0, site.operands[0].storage), site.inputs[0].zero_point)
        stored = np.ascontiguousarray(w, np.int32 if isinstance(site.op, DepthwiseConv) else np.int8)
        return _Packed(stored, [-np.int32(part.zero_point) * sums for part in parts])

    def minimum_scale(self, site: Site) -> MinimumScale:
        """With a smaller scale, one unit of the sum would span the whole range of the output."""
        return MinimumScale(1 / 255, second=(1,))

    def check(self, site: Site) -> None:
        x, w, bias = site.operands
        # Each byte of an int16 is summed in 32 bits.
        require(x.dtype != "int16" or w.size // bias.size <= 2**16, "it sums more than 65,536 products of an int16")
        if self.arithmetic.limit == XNNPACK_LIMIT and np.all(site.inputs[1].scale >= 2.0**-126):
            require(np.all(site.inputs[2].scale >= 2.0**-126), "its bias has a scale of 0, so XNNPACK may decline it")

    def sums(self, site: Site, constants: Constants) -> Sums:
        bias, bits = constants[2], accumulator_bits(self.arithmetic, site.operands[2].dtype)
        if 1 not in constants:
            low, high = corner_sums(site, site.operands[1].size // len(bias))
            return Sums(low + int(bias.min()), high + int(bias.max()), bits)
        rows = np.moveaxis(constants[1], site.op.channel_axis, 0).reshape(len(bias), -1)
        return Sums(*product_sums(rows.astype(np.int16) - int(site.inputs[1].zero_point), site.span(), bias), bits)

    def largest_operand(self, site: Site, constants: Constants) -> int:
        return self.sums(site, constants).magnitude


class MatrixProduct(Kernel):
    """Subtracts both operands' zero points, sums their products, and rescales the sum with one multiplier."""

    computes = (BatchMatmul,)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, site.inputs[1].scale, site.output.scale)]

    def selected(self, site: Site, multipliers: Sequence[Multiplier]) -> Array:
        """XNNPACK declines a right-hand matrix whose zero point is not 0."""
        return jnp.asarray(site.inputs[1].zero_point == 0)

    def run(self, call: Call) -> Result:
        left, right = call.op.oriented(*call.codes)
        lefts, rights = limbs(left, call.inputs[0].zero_point), limbs(right, call.inputs[1].zero_point)
        terms = integer_products.products_of_limbs(lefts, rights)
        total, saturated = finish_sum(terms, wide(0) if left.dtype == jnp.int16 else jnp.int32(0), self.arithmetic)
        return Result(call.multipliers[0](total) + call.output.zero_point, accumulator=total, saturated=saturated)

    def minimum_scale(self, site: Site) -> MinimumScale:
        return MinimumScale(2.0**-6, second=(1,))

    def check(self, site: Site) -> None:
        if site.result.dtype == "int16":
            require(site.inputs[1].zero_point == 0, "its zero points must be 0")
            require(site.op.depth(site) <= 2**15, "it sums more than 32,768 int16 products")

    def sums(self, site: Site, constants: Constants) -> Sums:
        bits = accumulator_bits(self.arithmetic, "int64" if site.result.dtype == "int16" else "int32")
        if not constants:
            return Sums(*corner_sums(site, site.op.depth(site)), bits)
        index = min(constants)
        summed_last = site.op.transposed[index] == bool(index)
        rows = constants[index] if summed_last else constants[index].swapaxes(-1, -2)
        centred = rows.astype(np.int32) - int(site.inputs[index].zero_point)
        return Sums(*product_sums(centred, site.span(1 - index)), bits)

    def largest_operand(self, site: Site, constants: Constants) -> int:
        return self.sums(site, constants).magnitude
