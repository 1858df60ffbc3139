"""The base of all operators. An operator says what it computes; how a runtime rounds that is a kernel's job."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import jax.numpy as jnp
from jax import Array

from jqsim.ir.tensor import Quant, Shape, Tensor

T = TypeVar("T")

# These are the real bounds of each activation that can be fused into an operator's output clamp.
ACTIVATIONS: dict[str, tuple[float | None, float | None]] = {
    "none": (None, None),
    "relu": (0.0, None),
    "relu6": (0.0, 6.0),
    "relu_n1_to_1": (-1.0, 1.0),
    "relu_0_to_1": (0.0, 1.0),  # A file has this one only as an operator of its own.
}

OPERATORS: dict[str, type["Op"]] = {}  # Every class that declares a `kind` is entered here, by its own name.


class Role(enum.Enum):
    """What an operand is for."""

    DATA = enum.auto()  # Values that the operator computes with or moves.
    WEIGHT = enum.auto()  # The other factor in a sum of products.
    BIAS = enum.auto()  # A constant that is added to such a sum, at the sum's scale.
    INDEX = enum.auto()  # Indices, a condition or a shape: it steers the operator and has no scale.
    STATE = enum.auto()  # Memory from the last call. Its next value is one of the operator's last outputs.


@dataclasses.dataclass(frozen=True)
class Op:
    """An operator, with its options as fields. It works on one row, and the interpreter maps it over rows.

    Class attributes:
        kind: Its name in the targets' tables, in layers' names and in `jqsim inspect`.
        stored_as: Its name in a `.jqsim` file, which it needs only if another operator has the same `kind`.
        roles: The role of each operand. The last one also applies to any further operands.
        channel_axis: The axis along which its weights may have a scale for each output channel.
        fuses_activation: Whether it can apply `activation` to its own output.
        shares_quant: Whether its data and its output are meant to have one scale and zero point.
        selects: Whether each output element is one of the input elements, or a bound of the activation.
        accumulates: Whether each output element is one integer sum, rescaled.
        fixed_output: The scale and zero point that the quantization specification gives its int8 output.
        saturates_at: The magnitude past which all inputs give the same code, so that calibration can ignore them.
        failure: A clause that says on what input it has no defined result, if there is any.
    """

    kind: ClassVar[str]
    stored_as: ClassVar[str] = ""
    roles: ClassVar[tuple[Role, ...]] = (Role.DATA,)
    channel_axis: ClassVar[int | None] = None
    fuses_activation: ClassVar[bool] = False
    shares_quant: ClassVar[bool] = False
    selects: ClassVar[bool] = False
    accumulates: ClassVar[bool] = False
    fixed_output: ClassVar[tuple[float, int] | None] = None
    saturates_at: ClassVar[float] = float("inf")
    failure: ClassVar[str] = ""

    activation: str = dataclasses.field(default="none", kw_only=True)

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            OPERATORS[cls.__name__] = cls

    def shape(self, *inputs: Shape) -> Shape:
        """Return the output's shape, or raise an Error for input shapes that the operator cannot take."""
        (x,) = inputs
        return x

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        """Return the shape of each output. An operator with several outputs overrides this in place of `shape`."""
        return (self.shape(*inputs),)

    def reference(self, *inputs: Array) -> Array:
        """Compute the operator on real numbers, before its activation.

        Calibration runs this, and gradients come from it.
        """
        raise NotImplementedError

    def references(self, *inputs: Array) -> tuple[Array, ...]:
        """Compute each output on real numbers.

        An operator with several outputs overrides this in place of `reference`.
        """
        return (self.reference(*inputs),)

    def fails(self, *inputs: Array) -> Array | None:
        """Return whether the operator has no defined result on these values, for the reason that `failure` gives."""
        return None

    def check(self, site: "Site") -> None:
        """Raise an Error for types and scales that are wrong on every runtime."""

    def traits(self, operands: Sequence[Tensor], result: Tensor) -> Mapping[str, bool]:
        """Return the facts, other than types and scale values, by which a runtime may choose its kernel."""
        return {}

    def macs(self, site: "Site") -> int:
        """Count the multiply-accumulate operations for one row."""
        return 0

    def role(self, position: int) -> Role:
        return self.roles[min(position, len(self.roles) - 1)]

    @property
    def biases(self) -> tuple[int, ...]:
        """The positions of its biases."""
        return tuple(position for position, role in enumerate(self.roles) if role is Role.BIAS)

    def data(self, operands: Sequence[T]) -> list[T]:
        """Select the operands whose role is data or weight."""
        return [x for position, x in enumerate(operands) if self.role(position) in (Role.DATA, Role.WEIGHT)]

    def types(self, operands: Sequence[Tensor], result: Tensor) -> str:
        """Spell the types as a target's rows do, such as "int8", "int16*int8" or "float32>int8"."""
        names = list(dict.fromkeys(tensor.dtype for tensor in self.data(operands))) or [result.dtype]
        return "*".join(names) + ("" if result.dtype == names[0] else f">{result.dtype}")


@dataclasses.dataclass(frozen=True)
class Site:
    """One use of an operator: its operands and one of its results, each with a scale and a zero point."""

    op: Any
    operands: Sequence[Tensor]
    result: Tensor
    inputs: Sequence[Quant]
    output: Quant

    @property
    def types(self) -> str:
        return self.op.types(self.operands, self.result)

    @property
    def traits(self) -> Mapping[str, bool]:
        return self.op.traits(self.operands, self.result)

    def span(self, index: int = 0) -> tuple[int, int]:
        """Return the least and the greatest code of an operand, minus its zero point, which must not be traced."""
        dtype, zero_point = self.operands[index].int_type, int(self.inputs[index].zero_point)
        return dtype.min - zero_point, dtype.max - zero_point


def activate(x: Array, activation: str) -> Array:
    return jnp.clip(x, *(bound if bound is None else jnp.asarray(bound, x.dtype) for bound in ACTIVATIONS[activation]))
