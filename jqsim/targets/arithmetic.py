"""The choices in which runtimes differ, and the rows that a target's table is made of."""

import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """How a runtime computes one operator.

    A multiplier comes from a * b / c of the file's float32 scales. `product` and `quotient` name the
    float types in which the runtime takes those two steps, and `rounding` is how it applies the result.
    """

    rounding: str = "double"
    product: str = "float64"
    quotient: str = "float64"
    scaling: str = "tflite"  # Or "vela": who turns that ratio into a multiplier and a shift.
    kernel: str = "standard"  # Where an operator has several; each is explained in its class.
    ties: str = "half_away"  # Where it rounds a float, as for the codes of an activation's bounds.
    lanes: int = 0  # The width of a vector loop that rounds otherwise than the scalar loop after it.
    accumulator_bits: int | None = None  # Where a sum of products wraps sooner than its type does.
    # These two are for `Target.replace`. With the first, no step of the rescale overflows.
    multiplier_bits: int | None = None
    overflow: str | None = None  # "wrap" or "saturate": what the finished sum does at `accumulator_bits`.
    cell_rounding: str = "double"  # Of the 32-bit products inside an LSTM's cell.
    pooling_bits: int = 31  # The width of the multiplier by which an average divides.
    limit: float = 2.0**30  # The runtime rejects a multiplier from here on.
    library: str = ""  # The library of kernels that runs it, where that has pitfalls of its own.
    one_scale: bool = False  # It would rescale codes that others copy, so unequal scales are refused.
    strict: bool = False  # As in TOSA, an overflow or too large an operand of a rescale has no defined result.
    # A runtime may take this kernel only for some scales, such as ratios in `span`, and `otherwise` for the rest.
    span: tuple[float, float] | None = None
    otherwise: "Arithmetic | None" = None

    def but(self, **changes: object) -> "Arithmetic":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


class Row(NamedTuple):
    """The arithmetic of an operator on some types, where it has all of `traits`. With None, it is refused."""

    kind: str
    types: str  # As "int8", "int16*int8" for unlike operands, or "float32>int8" for another output type.
    traits: tuple[str, ...]
    arithmetic: Arithmetic | None


def rows(kinds: str, types: str, arithmetic: Arithmetic | None, *traits: str) -> tuple[Row, ...]:
    """A row for each of the kinds with each of the types. Both are lists with spaces."""
    return tuple(Row(kind, name, traits, arithmetic) for kind in kinds.split() for name in types.split())


DOUBLE = Arithmetic()
REDUCED = Arithmetic("reduced", limit=128)
DOUBLE_UP = Arithmetic("double_up")
PRODUCT32 = Arithmetic(product="float32")
DERIVED32 = Arithmetic(product="float32", quotient="float32")
PLAIN = Arithmetic(kernel="plain")  # Moves values, or computes on them with no scale.

CONVOLUTIONS = "conv depthwise_conv transposed_conv"
ANY_TYPE = "int8 uint8 int16 int32 int64 float32 bool"


def conversions(sources: str, results: str) -> str:
    """Each of the types `sources` with each of `results` as the output's."""
    return " ".join(a if a == b else f"{a}>{b}" for a in sources.split() for b in results.split())
