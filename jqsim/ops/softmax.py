"""Softmax and its logarithm, over the last axis."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
from jax import Array

from jqsim.errors import require
from jqsim.ir.op import Op
from jqsim.ir.tensor import Shape, Tensor


@dataclasses.dataclass(frozen=True)
class Softmax(Op):
    kind = "softmax"
    fixed_output = (1 / 256, -128)
    beta: float = 1.0

    def shape(self, *inputs: Shape) -> Shape:
        require(inputs[0], "it needs at least one axis")
        return super().shape(*inputs)

    def reference(self, *inputs: Array) -> Array:
        return jax.nn.softmax(self.beta * inputs[0])

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        return {"sum overflows": result.shape[-1] >= (2**16 if operands[0].dtype == "int16" else 2**12)}


class LogSoftmax(Op):
    kind = "log_softmax"
    fixed_output = (1 / 16, 127)

    def shape(self, *inputs: Shape) -> Shape:
        require(inputs[0], "it needs at least one axis")
        return super().shape(*inputs)

    def reference(self, *inputs: Array) -> Array:
        return jax.nn.log_softmax(inputs[0])
