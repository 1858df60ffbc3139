"""The base of layers that become several operators, and what such a layer can say about its inner tensors."""

import dataclasses
from typing import Any, ClassVar

from jqsim.ir.op import Op


@dataclasses.dataclass(frozen=True)
class Composite(Op):
    """An operator with a float function and no kernel. Lowering replaces it by stock operators before calibration.

    Class attributes:
        ends_in_affine: Whether its second and third operands are a constant gain and offset that it applies last.
            Folding can then merge a later gain and offset into them.
    """

    ends_in_affine: ClassVar[bool] = False


@dataclasses.dataclass(frozen=True)
class StandIn(Op):
    """An operator that only a trainable model has. Freezing replaces it by stock operators that give the same codes.

    Those only move codes and count, so it computes the same on every target. It exists because they have no gradient.
    """


@dataclasses.dataclass(frozen=True)
class Part:
    """Marks a tensor as one of those that a composite was expanded to.

    Attributes:
        layer: The composite's name. The rules that match it apply to this tensor.
        name: The tensor is called "layer:name". It is empty for the composite's result, which is called "layer".
        at_least: The narrowest type that its operator may compute in. If it is empty, the rules alone decide.
        keeps_type: Whether it has its operand's type where no rule gives it one.
    """

    layer: str
    name: str
    at_least: str = ""
    keeps_type: bool = False


@dataclasses.dataclass(frozen=True)
class Bound:
    """A limit on the magnitude of a tensor. It sets the tensor's scale, which is not calibrated or learned.

    With no `source`, the limit is `factor`. Otherwise it is `factor * max(reach, least) ** power`, where `reach` is the
    largest magnitude that the source's codes can stand for. It then follows the source's scale during training.

    Attributes:
        source: A tensor that has no bound itself. This is its index in a FloatModel, and its Layer in the rewriter.
        power: -1, -0.5, 0.5, 1 or 2.
    """

    factor: float
    source: Any = None
    power: float = 1
    least: float = 0.0


# These give an int8 and an int16 the scale 1 and the zero point 0, so that a code is the number that it stands for.
TRUTH_VALUES, WHOLE_NUMBERS = Bound(127), Bound(32767)
