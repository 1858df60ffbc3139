"""The argument of every function that translates a layer to TOSA."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jqsim.formats.tosa.block import Block, TosaValue
from jqsim.kernels.base import Call
from jqsim.numerics.multiplier import Multiplier


@dataclasses.dataclass(frozen=True, kw_only=True)
class TosaLayer(Call):
    """A layer to translate, with its scales and multipliers on the host. Its `codes` are tensors of the TOSA block."""

    kernel: Any
    block: Block
    codes: Sequence[TosaValue]

    def widened(self, index: int = 0) -> TosaValue:
        """Subtract an operand's zero point, giving int32."""
        return self.block.centred(self.codes[index], self.inputs[index].zero_point)

    def scaled(self, x: TosaValue, scale: Multiplier) -> TosaValue:
        return self.block.rescale(x, *scale.programmed, scale.rule, "int32")

    def to_output(self, x: TosaValue, zero_point: Any = 0) -> TosaValue:
        """Rescale an accumulator to the output's codes, using the layer's last multiplier."""
        scale = self.multipliers[-1]
        return self.block.rescale(
            x, *scale.programmed, scale.rule, self.result.dtype, zero_point, self.output.zero_point
        )

    def saturated(self, x: TosaValue) -> TosaValue:
        """Add the output's zero point to an int32, and saturate it to the output's type."""
        return self.block.rescale(x, 2**30, 30, "single", self.result.dtype, zero_out=self.output.zero_point)


Translator = Callable[
    [TosaLayer], TosaValue
]  # A translator returns the output's elements, in any shape, before the activation.
