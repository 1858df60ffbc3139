"""The kernel of a detector's post-processing. The runtimes decode boxes in float64, and compare them in float32."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.ir.op import Site
from jqsim.kernels.base import Call, Kernel, Result
from jqsim.numerics import float64
from jqsim.numerics.fusion import once, rounded
from jqsim.ops.detection import Detect


@dataclasses.dataclass(frozen=True)
class Float64Boxes(Kernel):
    """`flat_boxes` says whether the runtime goes on when a box's height or width has rounded to 0."""

    name = "float64_boxes"
    computes = (Detect,)
    reads_scales = False
    flat_boxes: bool = False

    def table(self, site: Site) -> np.ndarray:
        return np.array(self.flat_boxes)  # It is passed as an array, so that the runtimes share compiled code.

    def for_running(self) -> Self:
        return super().for_running().but(flat_boxes=False)

    def run(self, call: Call) -> Result:
        encoded, scores, anchors = (_real(call, position) for position in range(3))
        encoded = encoded[0, :, :4]
        corners = decode(encoded, anchors, jnp.float32(call.op.divisors))
        low, high = corners[:, :2], corners[:, 2:]
        sound = jnp.where(call.table, low <= high, low < high).all()
        for values in (encoded, scores, anchors, corners):
            sound &= jnp.isfinite(values).all()
        boxes, *others = call.op.choose(corners, scores)
        return Result(boxes, others=tuple(others), fails=~sound)


def _real(call: Call, position: int) -> Array:
    if not call.operands[position].scaled:
        return call.codes[position]
    return rounded(call.centred(position).astype(jnp.float32) * call.inputs[position].scale)


@jax.jit
def decode(encoded: Array, anchors: Array, divisors: Array) -> Array:
    """The corners of each box. Its centre and half its size are each rounded to float32 once."""
    quotients = float64.divide(float64.widen(encoded), float64.widen(divisors))
    shifts, logarithms = jax.tree.map(lambda x: x[:, :2], quotients), jax.tree.map(lambda x: x[:, 2:], quotients)
    sizes = float64.widen(anchors[:, 2:])
    centres = float64.add(once(float64.multiply(shifts, sizes)), float64.widen(anchors[:, :2]))
    halves = float64.multiply(float64.exp(logarithms), float64.widen(0.5 * anchors[:, 2:]))
    centre, half = (rounded(float64.narrow(once(x))) for x in (centres, halves))
    return jnp.concatenate([centre - half, centre + half], 1)
