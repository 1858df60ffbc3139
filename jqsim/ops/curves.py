"""Smooth functions of one code: logistic, tanh and 1 / sqrt."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics import fixedpoint, libm, tables
from jqsim.numerics.casts import round_float
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.fixedpoint import shift_round
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.scales import fix_on_host
from jqsim.ops.base import Call, Op, Ratio, Result, Site, near_power_of_two, require, within

_F32 = np.float32


def _all_codes(site: Site) -> np.ndarray:
    dtype = INT_TYPES[site.operands[0].dtype]
    return np.arange(dtype.min, dtype.max + 1, dtype=np.int32)


def _look_up(table: Array, call: Call) -> Array:
    return tables.look_up(table, call.codes[0].astype(jnp.int32) - INT_TYPES[call.operands[0].dtype].min)


@dataclasses.dataclass(frozen=True)
class Tabulated(Op):
    """A function of one 8-bit code, worked out for all 256 and then looked up.

    For int16, the `knots` kernel draws straight lines through 513 of its values, evenly spaced over all the codes.
    """

    def in_float64(self, x: np.ndarray) -> np.ndarray:
        """The function itself, on the host."""
        raise NotImplementedError

    def tabulate(self, site: Site) -> Any:
        if site.rule.kernel != "knots":
            return None
        return tables.sample(self.in_float64, np.float64(site.inputs[0].scale), 0, np.float64(site.output.scale))

    def check_knots(self, site: Site) -> None:
        steepest = np.abs(np.diff(self.tabulate(site))).max()
        require(steepest < 2**15, "its table is too steep for an int16; its input scale must be smaller")

    def curve(self, x: Array, call: Call) -> Array:
        """The output minus its zero point, for inputs minus theirs."""
        raise NotImplementedError

    def exact(self, call: Call) -> Result:
        if call.rule.kernel == "knots":
            return Result(tables.interpolate(call.table, call.centred()))
        table = self.curve(_all_codes(call) - call.inputs[0].zero_point, call)
        return Result(_look_up(table + call.output.zero_point, call))


def radius(scale: Multiplier, integer_bits: int) -> Array:
    """How far from zero an input can be while its rescaled value still fits that many integer bits."""
    return jnp.int32((2**integer_bits - 1) << (31 - integer_bits)) >> jnp.clip(31 - scale.shift, 0, 31)


def log2_if_whole(scale: Any) -> int | None:
    """The logarithm of a scale that the runtimes take for a power of two."""
    log = math.log2(scale)
    return round(log) if abs(log - round(log)) < 1e-3 else None


@dataclasses.dataclass(frozen=True)
class Logistic(Tabulated):
    """The kernels:

    standard       gemmlowp's, from Q4. It ignores the output's scale.
    float_table    A table made with the C library's float32 functions, ties away from zero.
    double_table   XNNPACK's table: the zero point is added before rounding, ties to even.
    float64_table  Vela's table: all in float64, the zero point added before rounding, ties away from zero.
    interpolated   For int16: straight lines between 256 fixed knots.
    sixteen_bits   For int16 in Q3.12, and for tanh Q4.11 too: gemmlowp's, in 16-bit words.
    """

    kind = "logistic"
    fixed_output = (1 / 256, -128)
    input_scales = (2.0**-27, 1.0)
    saturates_at = 8.0
    whole_shifts: ClassVar[tuple[int, ...]] = (-12,)  # Logarithms of int16 input scales that need no multiplier.

    def reference(self, *inputs: Array) -> Array:
        return jax.nn.sigmoid(inputs[0])

    def in_fixed_point(self, x: Array) -> Array:
        return shift_round(fixedpoint.logistic(x, 4), 23) - 128

    def in_float(self, x: np.ndarray, kernel: str) -> np.ndarray:
        if kernel == "float_table":
            return _F32(1) / (_F32(1) + libm.exp(-x))
        return self.in_float64(x.astype(np.float64)).astype(_F32)

    def in_float64(self, x: np.ndarray) -> np.ndarray:
        power = np.exp(x.clip(-101, 101))
        return power / (1 + power)

    def interpolated(self, x: Array) -> Array:
        return tables.logistic16(x)

    def in_sixteen_bits(self, x: Array) -> Array:
        return fixedpoint.logistic(x, 3, 16)

    def suits(self, site: Site, multipliers: Sequence[Multiplier]) -> Array:
        scale = site.inputs[0].scale
        return near_power_of_two(scale) & within((0.75 * 2**-12, 1.5 * 2 ** self.whole_shifts[-1]), scale)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, 2.0**27, 1.0)] if site.rule.kernel == "standard" else []  # To Q4.

    def tabulate(self, site: Site) -> Any:
        (scale, zero_point), output, kernel = site.inputs[0], site.output, site.rule.kernel
        if kernel in ("standard", "sixteen_bits", "knots"):
            return super().tabulate(site)
        if kernel == "float64_table":
            steps = self.in_float64(float(scale) * (_all_codes(site) - zero_point)) / float(output.scale)
            return round_float(steps + output.zero_point, "half_away").clip(-256, 256).astype(np.int32)
        if kernel == "interpolated":
            return np.array(self._to_knots(float(scale)), np.int32)
        steps = self.in_float(scale * (_all_codes(site) - zero_point).astype(_F32), kernel) * (_F32(1) / output.scale)
        if kernel == "float_table":
            codes = round_float(steps, "half_away") + _F32(output.zero_point)
        else:
            codes = np.rint(steps + _F32(output.zero_point))
        return codes.clip(-256, 256).astype(np.int32)

    def _to_knots(self, scale: float) -> tuple[int, int]:
        """A 15-bit multiplier and a right shift, to steps of 1 / (3 * 4096)."""
        if (log := log2_if_whole(scale)) in self.whole_shifts and log is not None:
            return 3 << (log + 12), 0
        ratio, shift = scale * 3 * 4096, 0
        while ratio <= 32767 / 2 and shift <= 30:
            ratio, shift = ratio * 2, shift + 1
        return int(ratio), shift

    def curve(self, x: Array, call: Call) -> Array:
        to_q4 = call.multipliers[0]
        edge = radius(to_q4, 4)
        codes = jnp.where(x <= -edge, -128, jnp.where(x >= edge, 127, jnp.minimum(self.in_fixed_point(to_q4(x)), 127)))
        return codes - call.output.zero_point

    def exact(self, call: Call) -> Result:
        if call.rule.kernel in ("standard", "knots"):
            return super().exact(call)
        if call.rule.kernel == "interpolated":
            multiplier, shift = call.table
            return Result(self.interpolated((call.centred() * multiplier + (1 << shift >> 1)) >> shift))
        if call.rule.kernel == "sixteen_bits":
            x = call.centred() << (call.inputs[0].scale > 1.5 * 2**-12).astype(jnp.int32)
            return Result(self.in_sixteen_bits(x.clip(-32768, 32767)))
        return Result(_look_up(call.table, call))

    def check(self, site: Site) -> None:
        scale, dtype = float(site.inputs[0].scale), site.result.dtype
        if site.rule.kernel == "knots":
            self.check_knots(site)
        elif dtype == "int16":
            require(2.0**-40 <= scale < 16 / 3, f"its input scale {scale:.3g} makes the runtime's multiply overflow")
            require(log2_if_whole(site.output.scale) == -15, "its output must have scale 2**-15")
        elif site.rule.kernel == "standard" or self.kind == "logistic":
            assert self.fixed_output
            step, zero_point = self.fixed_output[0], self.fixed_output[1] + 128 * (dtype == "uint8")
            require(site.output == (step, zero_point), f"its output must have scale {step} and zero point {zero_point}")
        if site.rule.kernel == "standard":
            require(2.0**-28 <= scale < 2.0**35, f"its input scale {scale:.3g} makes the runtime's shift overflow")


@dataclasses.dataclass(frozen=True)
class Tanh(Logistic):
    kind = "tanh"
    fixed_output = (1 / 128, 0)
    saturates_at = 4.0
    whole_shifts = (-12, -11)

    def reference(self, *inputs: Array) -> Array:
        return jnp.tanh(inputs[0])

    def in_fixed_point(self, x: Array) -> Array:
        return shift_round(fixedpoint.tanh(x, 4), 24)

    def in_float(self, x: np.ndarray, kernel: str) -> np.ndarray:
        return libm.tanh(x)

    def in_float64(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x)

    def interpolated(self, x: Array) -> Array:
        return tables.tanh16(x)

    def in_sixteen_bits(self, x: Array) -> Array:
        return fixedpoint.tanh(x, 3, 16)


@dataclasses.dataclass(frozen=True)
class Rsqrt(Op):
    """Newton's method in fixed point, or with the `interpolated` kernel a table of 513 knots. 0 gives the top code."""

    kind = "rsqrt"
    failure = "it takes the root of a negative number"

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return jnp.where(x > 0, lax.rsqrt(jnp.where(x > 0, x, 1)), 0)

    def tabulate(self, site: Site) -> Any:
        scale, output = _F32(site.inputs[0].scale), _F32(site.output.scale)
        if site.rule.kernel == "interpolated":
            return tables.sample(lambda x: np.where(x > 0, 1 / np.sqrt(x), 32767 * output), scale, 0, output)
        real = np.dtype(site.rule.product).type
        return np.array(fix_on_host(1 / float(np.sqrt(real(scale)) * real(output))), np.int32)

    def exact(self, call: Call) -> Result:
        x = call.centred()
        if call.rule.kernel == "interpolated":
            return Result(tables.interpolate(call.table, x), fails=(x < 0).any())
        scale = Multiplier(call.table[0], call.table[1] + 20, call.rule.rounding)
        codes = scale(fixedpoint.inverse_root(jnp.maximum(x, 1))) + call.output.zero_point
        return Result(jnp.where(x == 0, INT_TYPES[call.result.dtype].max, codes), fails=(x < 0).any())

    def check(self, site: Site) -> None:
        ratio = 1 / (math.sqrt(site.inputs[0].scale) * float(site.output.scale))
        require(2.0**-12 <= ratio < 2.0**30, f"its multiplier {ratio:.3g} must be from 2**-12 to 2**30")
