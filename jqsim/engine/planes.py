"""A layer's weights as bit planes, and the layer computed from those by AND and popcount."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.engine.clamping import clamp
from jqsim.engine.setup import Setup
from jqsim.errors import Error
from jqsim.ir.op import Site
from jqsim.kernels.base import Result, lanes_of
from jqsim.kernels.sums import finish_sum
from jqsim.numerics.arrays import as_array, is_float, is_traced
from jqsim.numerics.bitserial import bitpack, bitserial_conv2d, bitserial_dense, bitunpack
from jqsim.ops.weighted import Conv, FullyConnected


@dataclasses.dataclass(frozen=True, eq=False)
class BitPlanes:
    """One layer for a bit-serial kernel. Call it on rows of the input's codes to get the output's codes.

    With u = code - `data_offset` and w the unpacked planes, an accumulator is sum(u * (w + `weight_offset`)) + `bias`.
    """

    planes: np.ndarray  # It is uint32 [weight_bits, out, words] or [weight_bits, out, height, width, words].
    weight_bits: int
    weight_encoding: str
    weight_offset: int
    data_bits: int
    data_offset: int
    bias: np.ndarray  # The input's zero point is folded into it.
    _site: Site = dataclasses.field(repr=False)
    _setup: Setup = dataclasses.field(repr=False)

    def __call__(self, codes: Any) -> Array:
        (x, weights, _), site, setup = self._site.operands, self._site, self._setup
        codes = as_array(codes, "codes")
        if is_float(codes) or codes.shape[1:] != x.shape[1:] or not (is_traced(codes) or x.int_type.holds(codes)):
            raise Error(f"This layer takes {x.int_type.name} codes of shape {x.shape}, with any number of rows.")
        u, w = jnp.asarray(codes, jnp.int32) - self.data_offset, bitunpack(self.planes)[..., : weights.shape[-1]]
        total = self._product(u, w, self.weight_bits, self.weight_encoding)
        if self.weight_offset:
            total += self.weight_offset * self._product(u, jnp.ones_like(w[:1]), 1, "unsigned")
        result = setup.multipliers[0](finish_sum([(total, 0)], jnp.asarray(self.bias), setup.arithmetic)[0])
        y = clamp(Result(result + site.output.zero_point), setup.bounds, site.output, site.result.int_type, None).codes
        return y.reshape(-1, *site.result.shape[1:])

    def _product(self, u: Array, w: Array, bits: int, encoding: str) -> Array:
        if not isinstance(self._site.op, Conv):
            return bitserial_dense(u.reshape(-1, w.shape[1]), w, self.data_bits, bits, encoding)
        pads, zero = (
            self._site.op.window(u.shape, w.shape).pads,
            int(self._site.inputs[0].zero_point) - self.data_offset,
        )
        image = jnp.pad(u, [(0, 0), *pads, (0, 0)], constant_values=zero)
        return bitserial_conv2d(image, jnp.moveaxis(w, 0, 3), self.data_bits, bits, encoding, self._site.op.stride)


def bit_planes(site: Site, setup: Setup, constants: Any) -> BitPlanes:
    """Pack a layer's weights into bit planes. `constants` holds its weights and bias, if they are constant."""
    op = site.op
    plain = isinstance(op, Conv) and op.dilation == (1, 1) and not site.traits["grouped"]
    fits = (plain or (isinstance(op, FullyConnected) and not op.general)) and site.operands[0].dtype == "int8"
    if not fits or lanes_of(setup.kernel):
        raise Error(
            f"Layer {site.result.name!r} ({site.types} {op.kind}) has no bit-serial form. Choose a fully connected "
            "layer, or a convolution with no groups or dilation, on activations of at most 8 bits."
        )
    (w, bias), (x, weights) = (np.asarray(c, np.int64) for c in constants), (t.int_type for t in site.operands[:2])
    unsigned, bits = ((w + 1) // 2, 1) if weights.odd else (w - weights.min, weights.bits)
    padded = np.pad(unsigned, [(0, 0)] * (w.ndim - 1) + [(0, -w.shape[-1] % 32)])
    folded = (bias + (x.min - int(site.inputs[0].zero_point)) * w.reshape(len(w), -1).sum(1)).astype(np.int32)
    encoding, offset = ("bipolar", 0) if weights.odd else ("unsigned", weights.min)
    planes = np.asarray(bitpack(padded, bits))
    return BitPlanes(planes, bits, encoding, offset, x.bits, x.min, folded, site, jax.device_get(setup))
