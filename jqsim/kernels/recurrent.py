"""Kernels for LSTM and SVDF. An LSTM's gates are Q3.12 before their activation and Q0.15 after it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.ir.op import Site
from jqsim.kernels import integer_products
from jqsim.kernels.base import Call, Constants, Kernel, Ratio, Result, Sums
from jqsim.kernels.sums import accumulate, accumulator_bits, product_sums
from jqsim.numerics import fixedpoint, softfloat, tables
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.fixedpoint import shift_round
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.wide import Wide, wide
from jqsim.ops.recurrent import CELL, HIDDEN, Lstm, Svdf


def _saturate16(x: Array) -> Array:
    return x.clip(-32768, 32767)


def _gate_sums(call: Call, x: Array, source: int, first: int, bias: Any) -> Array:
    """One operand's share of the four gates, as [rows, gate, unit]. `first` counts the weights before its own."""
    w = jnp.concatenate(call.codes[1 + first : 5 + first])
    terms = [
        (integer_products.centred_matmul(codes, w, zero_point).reshape(len(x), 4, -1), shift)
        for codes, zero_point, shift in integer_products.limbs(x, call.inputs[source].zero_point)
    ]
    scale = jax.tree.map(lambda *gates: jnp.stack(gates)[:, None], *call.multipliers[first : first + 4])
    return scale(accumulate(terms, bias))


@functools.partial(jax.jit, static_argnames="quotient")
def _clip_code(clip: softfloat.Real, scale: Array, quotient: str) -> Array:
    """Compute `clip / scale` in the float type `quotient`, truncate it, and limit it to 32767."""
    code = softfloat.divide(clip, softfloat.unpack(scale), softfloat.PRECISION[quotient])
    return jnp.minimum(code.high >> (32 - code.exponent).clip(0, 32).astype(jnp.uint32), 32767).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class StandardLstm(Kernel):
    """LiteRT's LSTM. It uses gemmlowp's 16-bit activations, and rescales the products in the cell by shifts.

    `cell_rounding` is the rule for the multipliers inside the cell, whose operands always fit 32 bits.
    """

    computes = (Lstm,)
    cell_rounding: str = dataclasses.field(default="double", kw_only=True)

    def hidden_quant(self, site: Site) -> Any:
        """Return the scale and zero point with which the new hidden state is quantized."""
        return site.op.hidden or site.inputs[HIDDEN]

    def join(self, fed: Array, recurrent: Array) -> Array:
        """Add the contributions of the input and of the hidden state to the gates."""
        return _saturate16(fed + recurrent)

    def logistic(self, x: Array) -> Array:
        return fixedpoint.logistic(x, 3, 16)

    def tanh(self, x: Array, power: int) -> Array:
        """Compute tanh of codes whose scale is 2**power."""
        return fixedpoint.tanh(x, 15 + power, 16)

    def to_cell_scale(self, product: Array, scale: Multiplier, shift: int) -> Array:
        return shift_round(product, shift) << 16 >> 16

    def clips(self, call: Call) -> Any:
        return call.table > 0

    def ratios(self, site: Site) -> Sequence[Ratio]:
        x, hidden, cell = (site.inputs[i].scale for i in (0, HIDDEN, CELL))
        gates = [(x if i < 5 else hidden, site.inputs[i].scale, 2.0**-12) for i in range(1, 9)]
        return [*gates, (2.0**-15, 1.0, 1.0), (2.0**-30, 1.0, cell), (2.0**-30, 1.0, self.hidden_quant(site)[0])]

    def table(self, site: Site) -> Any:
        """Return the cell state's clipping bound as a code."""
        if not site.op.cell_clip > 0:
            return np.int32(0)
        clip = np.array(min(site.op.cell_clip, 2.0**16), self.arithmetic.quotient)  # No cell state is larger.
        return _clip_code(softfloat.unpack(clip), site.inputs[CELL].scale, self.arithmetic.quotient)

    def run(self, call: Call) -> Result:
        op, codes, dtype = call.op, call.codes, INT_TYPES[call.result.dtype]
        x = codes[0] if op.time_major else codes[0].swapaxes(0, 1)
        biases = jax.tree.map(lambda *gates: jnp.stack(gates), *codes[9:13])
        no_bias = wide(0) if isinstance(biases, Wide) else jnp.int32(0)
        forget_scale, input_scale, output_scale = (scale.by(self.cell_rounding) for scale in call.multipliers[8:])

        def step(state: tuple[Array, Array], fed: Array) -> tuple[tuple[Array, Array], Array]:
            hidden, cell = state
            sums = self.join(fed, _gate_sums(call, hidden, HIDDEN, 4, no_bias))
            gates = self.logistic(sums)
            kept = self.to_cell_scale(gates[:, 1] * cell.astype(jnp.int32), forget_scale, 15)
            added = self.to_cell_scale(gates[:, 0] * self.tanh(sums[:, 2], -12), input_scale, 30 + op.cell_power)
            cell = _saturate16(kept + added)
            cell = jnp.where(self.clips(call), cell.clip(-call.table, call.table), cell)
            hidden = output_scale(gates[:, 3] * self.tanh(cell, op.cell_power)) + self.hidden_quant(call)[1]
            hidden = hidden.clip(dtype.min, dtype.max).astype(dtype.storage)
            return (hidden, cell.astype(jnp.int16)), hidden

        fed = _saturate16(_gate_sums(call, x.reshape(-1, x.shape[2]), 0, 0, biases))
        state, outputs = lax.scan(step, (codes[HIDDEN], codes[CELL]), fed.reshape(*x.shape[:2], 4, -1))
        return Result(outputs if op.time_major else outputs.swapaxes(0, 1), others=state)

    def sums(self, site: Site, constants: Constants) -> Sums | None:
        if not constants.keys() >= set(range(1, 13)):
            return None
        fed = [product_sums(constants[i], site.span(0), constants[i + 8]) for i in range(1, 5)]
        recurrent = [product_sums(constants[i], site.span(HIDDEN)) for i in range(5, 9)]
        lows, highs = zip(*fed, *recurrent, strict=True)
        return Sums(min(lows), max(highs), accumulator_bits(self.arithmetic, site.operands[9].dtype))


class SummedFirstLstm(StandardLstm):
    """CMSIS-NN's LSTM. Its activations use the int16 table, and multipliers rescale the products in the cell."""

    name = "summed_first"

    def hidden_quant(self, site: Site) -> Any:
        return site.inputs[HIDDEN]

    def logistic(self, x: Array) -> Array:
        return tables.logistic16(3 * x)

    def tanh(self, x: Array, power: int) -> Array:
        right = max(-12 - power, 0)
        return tables.tanh16((x * (3 << max(12 + power, 0)) + (1 << right >> 1)) >> right)

    def to_cell_scale(self, product: Array, scale: Multiplier, shift: int) -> Array:
        return _saturate16(scale(product))

    def clips(self, call: Call) -> Any:
        return call.op.cell_clip > 0


class InterpolatedLstm(SummedFirstLstm):
    """TFLite Micro's LSTM.

    It differs from CMSIS-NN's in saturating the hidden state's contribution to a gate before adding it.
    """

    name = "interpolated"

    def join(self, fed: Array, recurrent: Array) -> Array:
        return _saturate16(fed + _saturate16(recurrent))


class StandardSvdf(Kernel):
    computes = (Svdf,)

    def memory_zero_point(self, site: Site) -> Any:
        return site.inputs[4].zero_point

    def ratios(self, site: Site) -> Sequence[Ratio]:
        x, feature, time, _, memory = (quant.scale for quant in site.inputs)
        return [(x, feature, memory), (memory, time, site.output.scale)]

    def run(self, call: Call) -> Result:
        x, feature, time, bias, memory = call.codes
        dtype, zero_point = INT_TYPES[call.operands[4].dtype], self.memory_zero_point(call)
        newest = call.multipliers[0](integer_products.centred_matmul(x, feature, call.inputs[0].zero_point))
        newest = (newest.clip(dtype.min, dtype.max) + zero_point).astype(dtype.storage)  # This sum can wrap.
        memory = jnp.concatenate([memory.reshape(len(x), *time.shape)[..., 1:], newest[..., None]], -1)
        products = (memory.astype(jnp.int32) - zero_point) * time.astype(jnp.int32)
        total = products.reshape(*call.result.shape, -1).sum(-1, dtype=jnp.int32) + bias
        codes = call.multipliers[1](total) + call.output.zero_point
        return Result(codes, accumulator=total, others=(memory.reshape(len(x), -1),))

    def sums(self, site: Site, constants: Constants) -> Sums | None:
        if not constants.keys() >= {1, 2, 3}:
            return None
        # The memory holds only what the feature weights can put there.
        fed, (x, feature, memory) = product_sums(constants[1], site.span(0)), (site.inputs[i].scale for i in (0, 1, 4))
        reach = int(max(map(abs, fed)) * float(x) * float(feature) / float(memory) * (1 + 2**-20)) + 1
        low, high = site.span(4)
        span = (-reach, reach) if reach <= min(-low, high) else (low, high)
        if self.memory_zero_point(site) != site.inputs[4].zero_point:
            span = (-128, 127)
        rows = constants[2].reshape(len(constants[3]), -1)
        lows, highs = zip(fed, product_sums(rows, span, constants[3]), strict=True)
        return Sums(min(lows), max(highs))


class UncentredSvdf(StandardSvdf):
    """CMSIS-NN's SVDF, which ignores the memory's zero point."""

    name = "uncentred"

    def memory_zero_point(self, site: Site) -> Any:
        return 0
