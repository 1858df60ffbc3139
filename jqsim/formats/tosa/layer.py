"""What a lowering rule is given."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jqsim.formats.tosa.block import Block, Value
from jqsim.kernels.base import Call
from jqsim.numerics.multiplier import Multiplier


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step(Call):
    """A layer with its numbers on the host. Its `codes` are values of the block."""

    kernel: Any
    block: Block
    codes: Sequence[Value]

    def widened(self, index: int = 0) -> Value:
        """An operand less its zero point, as int32."""
        return self.block.centred(self.codes[index], self.inputs[index].zero_point)

    def scaled(self, x: Value, scale: Multiplier) -> Value:
        return self.block.rescale(x, *scale.programmed, scale.rule, "int32")

    def to_output(self, x: Value, zero_point: Any = 0) -> Value:
        """An accumulator as the output's codes, by the layer's last multiplier."""
        scale = self.multipliers[-1]
        return self.block.rescale(
            x, *scale.programmed, scale.rule, self.result.dtype, zero_point, self.output.zero_point
        )

    def saturated(self, x: Value) -> Value:
        """int32 steps from the output's zero point, as its codes."""
        return self.block.rescale(x, 2**30, 30, "single", self.result.dtype, zero_out=self.output.zero_point)


Rule = Callable[[Step], Value]  # The result has the output's elements, in any shape, before the activation.
