"""The rows that a target's table is made of."""

from typing import NamedTuple

from jqsim.errors import choose, require
from jqsim.ir.op import OPERATORS
from jqsim.kernels.base import Kernel

CONVOLUTIONS = "conv depthwise_conv transposed_conv"
COMPARISONS = "equal not_equal less less_equal greater greater_equal"
# IEEE 754 defines these operators on floats to the last bit.
EXACT_IN_FLOAT = "abs neg square floor ceil round sqrt div relu relu6 leaky_relu prelu squared_difference max_pool"
ANY_TYPE = "int8 uint8 int16 int32 int64 float32 bool"


class Row(NamedTuple):
    """The kernel for one kind of operator on some types. Of the rows whose traits a layer has, the last one applies.

    Attributes:
        types: Such as "int8", "int16*int8" for unlike operands, or "float32>int8" for another output type.
        traits: Names from the operator's `traits`, which must all hold.
        kernel: None means that the target refuses such a layer.
    """

    kind: str
    types: str
    traits: tuple[str, ...]
    kernel: Kernel | None


def rows(kinds: str, types: str, kernel: Kernel | None, *traits: str) -> tuple[Row, ...]:
    """Make a row for each kind with each of the types. Both arguments are lists of names separated by spaces."""
    for kind in kinds.split():
        choose("operator", kind, {op.kind for op in OPERATORS.values()})
        for choice in kernel.choices if kernel else ():
            fits = any(op.kind == kind and issubclass(op, choice.computes) for op in OPERATORS.values())
            require(fits, f"{type(choice).__name__} is not a kernel for {kind}.")
    return tuple(Row(kind, name, traits, kernel) for kind in kinds.split() for name in types.split())


def conversions(sources: str, results: str) -> str:
    """Spell every conversion from a type in `sources` to a type in `results`, as `rows` takes them."""
    return " ".join(a if a == b else f"{a}>{b}" for a in sources.split() for b in results.split())
