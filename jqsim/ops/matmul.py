"""The product of two batches of matrices."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.kernels.integer_products import dot, limbs
from jqsim.numerics.wide import wide
from jqsim.ops.base import Call, Constants, Op, Ratio, Result, Shape, Site, Sums, require
from jqsim.ops.binary import broadcast
from jqsim.ops.weighted import accumulator_bits, corner_sums, finish_sum, product_sums


@dataclasses.dataclass(frozen=True)
class BatchMatmul(Op):
    """[..., m, k] by [..., k, n], either of which may be stored transposed. Both have zero points."""

    kind = "batch_matmul"
    accumulates = True
    transposed: tuple[bool, bool] = (False, False)

    def _oriented(self, *inputs: Any) -> list[Any]:
        return [x.swapaxes(-1, -2) if swap else x for x, swap in zip(inputs, self.transposed, strict=True)]

    def _depth(self, site: Site) -> int:
        return site.operands[0].shape[-1 - self.transposed[0]]

    def shape(self, *inputs: Shape) -> Shape:
        require(min(map(len, inputs)) >= 2, f"it needs matrices, not shapes {inputs}")
        (m, k), (depth, n) = (x[:-3:-1] if swap else x[-2:] for x, swap in zip(inputs, self.transposed, strict=True))
        require(k == depth, f"it cannot multiply shapes {inputs}")
        return (*broadcast(*(x[:-2] for x in inputs)), m, n)

    def reference(self, *inputs: Array) -> Array:
        return jnp.matmul(*self._oriented(*inputs))

    def ratios(self, site: Site) -> Sequence[Ratio]:
        return [(site.inputs[0].scale, site.inputs[1].scale, site.output.scale)]

    def suits(self, site: Site, multipliers: Sequence[Any]) -> Array:
        return jnp.asarray(site.inputs[1].zero_point == 0)

    def exact(self, call: Call) -> Result:
        (left, right), terms = self._oriented(*call.codes), []
        for a, a_zero, a_shift in limbs(left, call.inputs[0].zero_point):
            for b, b_zero, b_shift in limbs(right, call.inputs[1].zero_point):
                rows, columns = a.sum(-1, jnp.int32, keepdims=True), b.sum(-2, jnp.int32, keepdims=True)
                zeros = b_zero * (rows - a.shape[-1] * a_zero) + a_zero * columns
                terms.append((dot(a, b) - zeros, a_shift + b_shift))
        total, saturated = finish_sum(terms, wide(0) if left.dtype == jnp.int16 else jnp.int32(0), call.rule)
        return Result(call.multipliers[0](total) + call.output.zero_point, accumulator=total, saturated=saturated)

    def least_output_scale(self, *scales: Array) -> Array | float:
        return scales[0] * scales[1] * 2.0**-6

    def check(self, site: Site) -> None:
        require(site.result.dtype != "int16" or site.inputs[1].zero_point == 0, "its zero points must be 0")
        require(site.result.dtype != "int16" or self._depth(site) <= 2**15, "it sums more than 32,768 int16 products")

    def sums(self, site: Site, constants: Constants) -> Sums:
        bits = accumulator_bits(site.rule, "int64" if site.result.dtype == "int16" else "int32")
        for index, values in constants.items():
            rows = values if self.transposed[index] == bool(index) else values.swapaxes(-1, -2)
            centred = rows.astype(np.int32) - int(site.inputs[index].zero_point)
            return Sums(*product_sums(centred, site.span(1 - index)), bits)
        return Sums(*corner_sums(site, self._depth(site)), bits)

    def macs(self, site: Site) -> int:
        return site.result.size * self._depth(site)
