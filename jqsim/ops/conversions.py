"""From floats to codes, from codes to floats, and from one scale to another. On real numbers each is the identity."""

import dataclasses

from jax import Array

from jqsim.ir.op import Op


@dataclasses.dataclass(frozen=True)
class Conversion(Op):
    def reference(self, *inputs: Array) -> Array:
        return inputs[0]


@dataclasses.dataclass(frozen=True)
class Quantize(Conversion):
    kind = "quantize"
    failure = "it quantizes NaN, or a value too large for a defined code"


@dataclasses.dataclass(frozen=True)
class Dequantize(Conversion):
    kind = "dequantize"


@dataclasses.dataclass(frozen=True)
class Requantize(Conversion):
    kind = "requantize"
    accumulates = True
