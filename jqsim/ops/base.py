"""What every operator provides."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jqsim.errors import Error
from jqsim.numerics.rescale import multiply32

Shape = tuple[int, ...]
Ratio = tuple[Array | float, Array | float, Array | float]  # Stands for a * b / c.

# The real bounds of each activation that can be fused into an operator's output clamp.
ACTIVATIONS: dict[str, tuple[float | None, float | None]] = {
    "none": (None, None),
    "relu": (0.0, None),
    "relu6": (0.0, 6.0),
    "relu_n1_to_1": (-1.0, 1.0),
}


class Quant(NamedTuple):
    """real = scale * (code - zero_point). A weight's scale may have one entry for each output channel."""

    scale: Array
    zero_point: Array


class Multiplier(NamedTuple):
    """A ratio of scales, as the target applies it."""

    multiplier: Array
    shift: Array
    rounding: str

    def __call__(self, x: Array) -> Array:
        return multiply32(x, self.multiplier, self.shift, self.rounding)


class Call(NamedTuple):
    """All that an integer kernel may read. `multipliers` answers to the operator's `ratios`."""

    codes: Sequence[Array]
    inputs: Sequence[Quant]
    output: Quant
    multipliers: Sequence[Multiplier]

    def centred(self, index: int = 0) -> Array:
        return self.codes[index].astype(jnp.int32) - self.inputs[index].zero_point


class Result(NamedTuple):
    """Output codes before the clamp. `real` is the value that was rounded, where the kernel has it at hand."""

    codes: Array
    real: Array | None = None


@dataclasses.dataclass(frozen=True)
class Op:
    """An operator and its options. It works on the file's shapes; the interpreter maps it over rows."""

    kind: ClassVar[str]
    fuses_activation: ClassVar[bool] = False
    # The inputs and the output have one scale and zero point.
    shares_quant: ClassVar[bool] = False
    # Each output element is one of the input elements, or a bound of the activation.
    selects: ClassVar[bool] = False
    # The output's scale and zero point, where the runtime fixes them.
    fixed_output: ClassVar[tuple[float, int] | None] = None
    # The input scales for which the kernel is sound. Training stays inside them.
    input_scales: ClassVar[tuple[float, float] | None] = None
    # Inputs beyond this magnitude all give the same code, so calibration need not cover them.
    saturates_at: ClassVar[float] = float("inf")

    activation: str = dataclasses.field(default="none", kw_only=True)

    def shape(self, *inputs: Shape) -> Shape:
        """The output's shape. Refuses input shapes that the operator cannot take."""
        (x,) = inputs
        return x

    def real(self, *inputs: Array) -> Array:
        """The operator on real numbers, before its activation: the float reference and the surrogate."""
        raise NotImplementedError

    def ratios(self, inputs: Sequence[Quant], output: Quant) -> Sequence[Ratio]:
        """The real multipliers that the runtime turns into fixed point."""
        return ()

    def exact(self, call: Call) -> Result:
        """The runtime's integer kernel."""
        return Result(self.real(*call.codes))

    def least_output_scale(self, *scales: Array) -> Array | float:
        """A floor for the output's scale in training, safely above where the kernel aborts or overflows."""
        return 0.0

    def check(self, inputs: Sequence[Quant], output: Quant) -> None:
        """Refuse scales, given on the host, that the runtime aborts on."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)


def activate(x: Array, activation: str) -> Array:
    return jnp.clip(x, *ACTIVATIONS[activation])
