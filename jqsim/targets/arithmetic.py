"""The choices in which runtimes differ."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """How a runtime rescales in one operator.

    The multiplier comes from a * b / c of the file's float32 scales. `product` and `quotient` name
    the float types in which the runtime takes those two steps.
    """

    rounding: str = "double"
    product: str = "float64"
    quotient: str = "float64"


DOUBLE = Arithmetic()
