"""Operators with state: LSTM and SVDF. The state comes in as the last operands, and leaves as `updates`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.kernels import integer_products
from jqsim.numerics import fixedpoint, tables
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.fixedpoint import shift_round
from jqsim.numerics.wide import Wide, wide
from jqsim.ops.base import Call, Constants, Op, Ratio, Result, Shape, Site, Sums, require
from jqsim.ops.curves import log2_if_whole
from jqsim.ops.weighted import accumulate, accumulator_bits, product_sums

_HIDDEN, _CELL = 13, 14


def _dense(x: Array, zero_point: Array, w: Array, bias: Array | Wide) -> Array | Wide:
    terms = [
        (integer_products.matmul(codes, w, zero), shift) for codes, zero, shift in integer_products.limbs(x, zero_point)
    ]
    return accumulate(terms, bias)


def _saturate16(x: Array) -> Array:
    return x.clip(-32768, 32767)


@dataclasses.dataclass(frozen=True)
class Lstm(Op):
    """The inputs are x; four input weights, four recurrent weights and four biases, each in the order input, forget,
    cell and output gate; the hidden state; and the int16 cell state, whose scale is 2**cell_power.

    Gates are Q3.12 before their activation and Q0.15 after it. The kernels:

    interpolated  TFLite Micro's. Activations come from the int16 table, each half of a gate's sum saturates by
                  itself, and the cell's products are rescaled by multipliers.
    summed_first  CMSIS-NN's. The same, but the recurrent half of a gate's sum saturates only with the other.
    standard      LiteRT's. Activations are gemmlowp's in 16 bits, and the cell's products are shifted.
    """

    kind = "lstm"
    typed, biases = tuple(range(9)), (9, 10, 11, 12)
    cell_power: int
    cell_clip: float = 0.0
    time_major: bool = False
    # LiteRT quantizes the new hidden state by an intermediate tensor. This is its scale and zero point, if different.
    hidden: tuple[float, int] | None = None

    def shape(self, *inputs: Shape) -> Shape:
        x, units = inputs[0], inputs[_HIDDEN][-1:]
        require(len(x) == 3, f"its input needs 3 axes, not shape {x}")
        expected = [*[(*units, x[2])] * 4, *[units * 2] * 4, *[units] * 4, *[(x[self.time_major], *units)] * 2]
        require(list(inputs[1:]) == expected, "the shapes of its weights and states do not match")
        return (*x[:2], *units)

    def _hidden(self, site: Site) -> Any:
        return self.hidden if self.hidden and site.rule.kernel == "standard" else site.inputs[_HIDDEN]

    def ratios(self, site: Site) -> Sequence[Ratio]:
        x, hidden, cell = (site.inputs[i].scale for i in (0, _HIDDEN, _CELL))
        gates = [(x if i < 5 else hidden, site.inputs[i].scale, 2.0**-12) for i in range(1, 9)]
        return [*gates, (2.0**-15, 1.0, 1.0), (2.0**-30, 1.0, cell), (2.0**-30, 1.0, self._hidden(site)[0])]

    def tabulate(self, site: Site) -> Any:
        real = np.dtype(site.rule.quotient).type
        limit = real(self.cell_clip) / real(site.inputs[_CELL].scale)
        return np.int32(min(limit, 32767) if self.cell_clip > 0 else 0)

    def exact(self, call: Call) -> Result:
        x, codes, scales = call.codes[0], call.codes, call.multipliers
        x = x if self.time_major else x.swapaxes(0, 1)
        tabled, dtype = call.rule.kernel != "standard", INT_TYPES[call.result.dtype]
        no_bias = wide(0) if isinstance(codes[9], Wide) else jnp.int32(0)

        def half(x: Array, source: int, first: int, biases: Sequence[Any]) -> Array:
            """One operand's share of the four gates, as [rows, gate, unit]."""
            zero_point = call.inputs[source].zero_point
            sums = (scales[first + i](_dense(x, zero_point, codes[1 + first + i], biases[i])) for i in range(4))
            return jnp.stack(list(sums), 1)

        def tanh(x: Array, power: int) -> Array:
            if not tabled:
                return fixedpoint.tanh(x, 15 + power, 16)
            right = max(-12 - power, 0)
            return tables.tanh16((x * (3 << max(12 + power, 0)) + (1 << right >> 1)) >> right)

        def multiply(a: Array, b: Array, scale: int, count: int) -> Array:
            """A product in the cell's scale."""
            if tabled:
                return _saturate16(scales[scale].by(call.rule.cell_rounding)(a * b))
            return shift_round(a * b, count) << 16 >> 16

        def step(state: tuple[Array, Array], fed: Array) -> tuple[tuple[Array, Array], Array]:
            hidden, cell = state
            recurrent = half(hidden, _HIDDEN, 4, [no_bias] * 4)
            sums = _saturate16(fed + (_saturate16(recurrent) if call.rule.kernel == "interpolated" else recurrent))
            gates = tables.logistic16(3 * sums) if tabled else fixedpoint.logistic(sums, 3, 16)
            kept = multiply(gates[:, 1], cell.astype(jnp.int32), 8, 15)
            new = _saturate16(kept + multiply(gates[:, 0], tanh(sums[:, 2], -12), 9, 30 + self.cell_power))
            clips = (self.cell_clip > 0) if tabled else call.table > 0
            new = jnp.where(clips, new.clip(-call.table, call.table), new)
            shown = scales[10].by(call.rule.cell_rounding)(gates[:, 3] * tanh(new, self.cell_power))
            hidden = (shown + self._hidden(call)[1]).clip(dtype.min, dtype.max).astype(dtype.storage)
            return (hidden, new.astype(jnp.int16)), hidden

        fed = _saturate16(half(x.reshape(-1, x.shape[2]), 0, 0, codes[9:13])).reshape(*x.shape[:2], 4, -1)
        state, outputs = lax.scan(step, (codes[_HIDDEN], codes[_CELL]), fed)
        return Result(outputs if self.time_major else outputs.swapaxes(0, 1), updates=state)

    def check(self, site: Site) -> None:
        x, dtypes = site.operands[0].dtype, [tensor.dtype for tensor in site.operands[9:]]
        expected = ["int64" if x == "int16" else "int32"] * 4 + [x, "int16"]
        require(dtypes == expected, f"its biases and states must be {', '.join(expected)}")
        require(all(quant.zero_point == 0 for quant in site.inputs[1:9]), "its weights' zero points must be 0")
        require(site.operands[_HIDDEN].scaled and site.operands[_CELL].scaled, "its states have no scales")
        power = log2_if_whole(site.inputs[_CELL].scale)
        require(power is not None and -15 <= power <= -9, "its cell's scale must be a power of two, 2**-15 to 2**-9")

    def sums(self, site: Site, constants: Constants) -> Sums | None:
        if not constants.keys() >= set(range(1, 13)):
            return None
        fed = (product_sums(constants[i], site.span(0), constants[i + 8]) for i in range(1, 5))
        lows, highs = zip(*fed, *(product_sums(constants[i], site.span(_HIDDEN)) for i in range(5, 9)), strict=True)
        return Sums(min(lows), max(highs), accumulator_bits(site.rule, site.operands[9].dtype))

    def macs(self, site: Site) -> int:
        return 4 * site.result.size * (site.operands[0].shape[2] + site.result.shape[2])


@dataclasses.dataclass(frozen=True)
class Svdf(Op):
    """Feature weights put one value for each filter into its memory, and time weights sum over that memory.

    The inputs are x, those two weights, the bias and the memory. The runtimes ignore the fused activation.
    The `uncentred` kernel, CMSIS-NN's, ignores the memory's zero point too.
    """

    kind = "svdf"
    typed, biases = (0, 1, 2), (3,)
    accumulates = True
    rank: int

    def shape(self, *inputs: Shape) -> Shape:
        x, feature, time, bias, memory = inputs
        fits = len(x) == len(time) == 2 and self.rank > 0 and feature == (time[0], x[1]) and time[0] % self.rank == 0
        fits = fits and bias == (time[0] // self.rank,) and memory == (x[0], time[0] * time[1])
        require(fits, "the shapes of its weights and state do not match")
        return (x[0], *bias)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        x, feature, time, _, memory = (quant.scale for quant in site.inputs)
        return [(x, feature, memory), (memory, time, site.output.scale)]

    def exact(self, call: Call) -> Result:
        x, feature, time, bias, memory = call.codes
        dtype, zero_point = (
            INT_TYPES[call.operands[4].dtype],
            0 if call.rule.kernel == "uncentred" else call.inputs[4].zero_point,
        )
        newest = call.multipliers[0](integer_products.matmul(x, feature, call.inputs[0].zero_point))
        newest = (newest.clip(dtype.min, dtype.max) + zero_point).astype(dtype.storage)  # The sum can wrap.
        memory = jnp.concatenate([memory.reshape(len(x), *time.shape)[..., 1:], newest[..., None]], -1)
        products = (memory.astype(jnp.int32) - zero_point) * time.astype(jnp.int32)
        total = products.reshape(*call.result.shape, -1).sum(-1, dtype=jnp.int32) + bias
        codes = call.multipliers[1](total) + call.output.zero_point
        return Result(codes, accumulator=total, updates=(memory.reshape(len(x), -1),))

    def check(self, site: Site) -> None:
        _, feature, time, bias, memory = (tensor.dtype for tensor in site.operands)
        require((feature, bias, memory) == ("int8", "int32", time), "its weights, bias and state have unfit types")
        require(site.operands[4].scaled, "its state has no scale")
        require(memory == "int8" or site.inputs[4].zero_point == 0, "its int16 state's zero point must be 0")

    def sums(self, site: Site, constants: Constants) -> Sums | None:
        if not constants.keys() >= {1, 2, 3}:
            return None
        # The memory holds only what the feature weights can put there.
        fed, (x, feature, memory) = product_sums(constants[1], site.span(0)), (site.inputs[i].scale for i in (0, 1, 4))
        reach = int(max(map(abs, fed)) * float(x) * float(feature) / float(memory) * (1 + 2**-20)) + 1
        low, high = site.span(4)
        span = (-reach, reach) if reach <= min(-low, high) else (low, high)
        if site.rule.kernel == "uncentred" and site.inputs[4].zero_point:
            span = (-128, 127)
        rows = constants[2].reshape(len(constants[3]), -1)
        lows, highs = zip(fed, product_sums(rows, span, constants[3]), strict=True)
        return Sums(min(lows), max(highs))

    def macs(self, site: Site) -> int:
        return site.result.shape[0] * (site.operands[1].size + site.operands[2].size)
