"""The rectifiers, which are piecewise linear activations."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import Array

from jqsim.errors import require
from jqsim.ir.op import Op, Site
from jqsim.ir.tensor import Tensor


@dataclasses.dataclass(frozen=True)
class Relu(Op):
    """The identity with a fused activation. Its output may have another scale than its input."""

    kind = "relu"
    accumulates = True
    activation: str = dataclasses.field(default="relu", kw_only=True)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0]


@dataclasses.dataclass(frozen=True)
class Relu6(Op):
    """A clamp with one scale for its input and its output, which is the only form that every runtime gets right."""

    kind = "relu6"
    shares_quant = selects = True
    activation: str = dataclasses.field(default="relu6", kw_only=True)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0]


@dataclasses.dataclass(frozen=True)
class RescaledRelu6(Op):
    """A RELU6 whose output has another scale than its input. Only files from other tools have one."""

    kind = "relu6"
    stored_as = "rescaled_relu6"
    activation: str = dataclasses.field(default="relu6", kw_only=True)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0]

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        return {"rescaled": True}


@dataclasses.dataclass(frozen=True)
class Relu0To1(Op):
    kind = "relu_0_to_1"
    activation: str = dataclasses.field(default="relu_0_to_1", kw_only=True)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0]


@dataclasses.dataclass(frozen=True)
class ReluN1To1(Op):
    kind = "relu_n1_to_1"
    activation: str = dataclasses.field(default="relu_n1_to_1", kw_only=True)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0]


@dataclasses.dataclass(frozen=True)
class LeakyRelu(Op):
    kind = "leaky_relu"
    slope: float = 0.01

    def reference(self, *inputs: Array) -> Array:
        return jax.nn.leaky_relu(inputs[0], self.slope)

    def check(self, site: Site) -> None:
        require(np.isfinite(self.slope), f"its slope is {self.slope}")
