"""TFLite Micro's CIRCULAR_BUFFER, which gives a streaming convolution the last few steps of its input."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jqsim.errors import require
from jqsim.ir.graph import Graph
from jqsim.ir.op import Op, Role, Site
from jqsim.ir.tensor import Shape


@dataclasses.dataclass(frozen=True)
class CircularBuffer(Op):
    """Drops the oldest step along axis 1, and appends the input. The states are those steps and a count of calls.

    A stride in time is a buffer with several `cycles`: the runtime goes past it only once in that many times, and
    otherwise ends the call there. jqsim runs every layer in every call, so a buffer holds still in the calls that would
    not have reached it.

    Attributes:
        every: It is reached in one call of this many, which is the product of the cycles of the buffers before it.
    """

    kind = "circular_buffer"
    roles = (Role.DATA, Role.STATE, Role.STATE)
    shares_quant = True
    selects = True
    cycles: int = 1
    every: int = 1

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        x, steps, count = inputs
        fits = len(steps) == 4 and steps[0] == 1 and x == (1, 1, *steps[2:]) and count == (1,)
        require(fits, f"it must append one step to a buffer of shape (1, steps, width, channels), not {x} to {steps}")
        require(min(self.cycles, self.every) > 0 and self.cycles * self.every < 2**31, "its cycles are out of range")
        return steps, steps, count

    def references(self, *inputs: Array) -> tuple[Array, ...]:
        x, steps, count = inputs
        count = (count + 1) % self.every
        steps = jnp.where(count[0] == 0, jnp.concatenate([steps[:, 1:], x], 1), steps)
        return steps, steps, count

    def check(self, site: Site) -> None:
        dtypes = [tensor.dtype for tensor in site.operands[1:]]
        require(dtypes == [site.result.dtype, "int32"], "its states have unfit types")


def calls_for_a_result(graph: Graph) -> int:
    """The runtime finishes only the last of each so many calls. It is 1 unless a buffer has several cycles."""
    return math.prod(node.op.cycles for node in graph.nodes if isinstance(node.op, CircularBuffer))
