"""Kernels that use no multiplier: they move codes, or compute on floats and plain integers."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp

from jqsim.errors import require
from jqsim.ir.op import Op, Site, activate
from jqsim.kernels.base import Call, Kernel, Result
from jqsim.numerics.casts import round_float
from jqsim.numerics.fusion import multiply_add, rounded
from jqsim.numerics.softfloat import quotient32
from jqsim.ops import blocks, movement, unscaled


@dataclasses.dataclass(frozen=True)
class Plain(Kernel):
    """Runs the operator's own function on the stored values, and ignores any scales."""

    name = "plain"
    computes: ClassVar[tuple[type[Op], ...]] = (Op,)
    reads_scales = False

    def run(self, call: Call) -> Result:
        first, *others = call.op.references(*call.codes)
        if call.op.activation != "none" and not call.result.scaled:
            first = activate(first, call.op.activation)
        return Result(first, others=tuple(others), fails=call.op.fails(*call.codes))

    def check(self, site: Site) -> None:
        if site.op.fuses_activation:
            require(not site.result.scaled, "its output has a scale, which the runtime would ignore")


class Padding(Plain):
    """Pads with the given fill value, or else with the zero point, which is the code of real zero."""

    computes = (movement.Pad, blocks.SpaceToBatch)

    def run(self, call: Call) -> Result:
        x, *fill = call.codes
        return Result(call.op.filled(x, fill[0] if fill else call.output.zero_point))


class UnsetPadding(Plain):
    """TFLite Micro's SPACE_TO_BATCH_ND. It never sets its fill value, which is the code 0 in an arena of zeros."""

    name = "code_0"
    computes = (blocks.SpaceToBatch,)

    def run(self, call: Call) -> Result:
        return Result(call.op.filled(call.codes[0], jnp.int32(0)))


class Casting(Plain):
    """Converts as C does: a float is truncated, and an integer that does not fit wraps."""

    computes = (unscaled.Cast,)

    def run(self, call: Call) -> Result:
        (x,), storage = call.codes, call.result.storage
        if x.dtype != jnp.float32 or call.result.dtype in ("float32", "bool"):
            return Result(x.astype(storage))
        whole, limits = jnp.trunc(x), jnp.iinfo(storage)
        return Result(x.astype(storage), fails=~((whole >= float(limits.min)) & (whole < limits.max + 1.0)).all())


class RescalingConcatenation(Kernel):
    """LiteRT's concatenation of uint8, which rescales each operand to the output's scale in float32."""

    name = "rescaling"
    computes = (movement.Concatenate,)

    def run(self, call: Call) -> Result:
        inverse, parts = quotient32(jnp.float32(1), call.output.scale), []
        for x, quant in zip(call.codes, call.inputs, strict=True):
            ratio = rounded(quant.scale * inverse)
            offset = rounded(-quant.zero_point.astype(jnp.float32) * ratio)
            steps = multiply_add(x.astype(jnp.float32), ratio, offset, self.arithmetic.fused)
            codes = round_float(steps, "half_away").clip(-256, 256).astype(jnp.int32) + call.output.zero_point
            parts.append(codes.clip(0, 255).astype(jnp.uint8))
        return Result(call.op.reference(*parts))
