"""What every operator provides."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import Error
from jqsim.numerics.dtypes import INT_TYPES, NARROW_TYPES, IntType
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.wide import Wide
from jqsim.targets.arithmetic import PLAIN, Arithmetic

Shape = tuple[int, ...]
Ratio = tuple[Array | float, Array | float, Array | float]  # Stands for a * b / c.
Constants = Mapping[int, np.ndarray]  # An operator's constant operands on the host, by position.

MAX_ELEMENTS = 2**28  # In one tensor, for one row.

# The real bounds of each activation that can be fused into an operator's output clamp.
ACTIVATIONS: dict[str, tuple[float | None, float | None]] = {
    "none": (None, None),
    "relu": (0.0, None),
    "relu6": (0.0, 6.0),
    "relu_n1_to_1": (-1.0, 1.0),
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape  # As in the file, which holds one row.
    dtype: str = "int8"
    scaled: bool = True  # If not, it holds floats, indices or truth values, and its scale is 0.
    stray_axis: bool = False  # It has one scale, yet names a quantized dimension other than 0.
    narrow: str = ""  # A narrower type than `dtype`, to which its codes keep.

    @property
    def int_type(self) -> IntType:
        return NARROW_TYPES[self.narrow] if self.narrow else INT_TYPES[self.dtype]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def storage(self) -> type:
        """The type that holds it while it is computed with. An int64 tensor other than a bias holds indices."""
        others = {"float32": np.float32, "int64": np.int32}
        return others[self.dtype] if self.dtype in others else INT_TYPES[self.dtype].storage

    @property
    def bytes(self) -> int:
        return (self.size + 1) // 2 if self.dtype == "int4" else self.size * np.dtype(self.dtype).itemsize


class Quant(NamedTuple):
    """real = scale * (code - zero_point). A weight's scale may have one entry for each output channel."""

    scale: Array
    zero_point: Array


@dataclasses.dataclass(frozen=True)
class Site:
    """One use of an operator: its tensors, their scales and zero points, and the target's arithmetic."""

    operands: Sequence[Tensor]
    result: Tensor
    inputs: Sequence[Quant]
    output: Quant
    rule: Arithmetic = PLAIN

    def span(self, index: int = 0) -> tuple[int, int]:
        """The least and the greatest code of an operand, less its zero point, which must be on the host."""
        dtype, zero_point = self.operands[index].int_type, int(self.inputs[index].zero_point)
        return dtype.min - zero_point, dtype.max - zero_point


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(Site):
    """All that an integer kernel may read. `multipliers` answers to `applied`, and `table` to `tabulate`."""

    codes: Sequence[Any]
    multipliers: Sequence[Multiplier]
    table: Any

    def centred(self, index: int = 0) -> Array:
        return self.codes[index].astype(jnp.int32) - self.inputs[index].zero_point


class Result(NamedTuple):
    codes: Array  # Before the clamp.
    real: Array | None = None  # The value that was rounded, where the kernel has it at hand.
    accumulator: Array | Wide | None = None  # What the last multiplier was applied to.
    updates: tuple[Array, ...] = ()  # The next state.
    fails: Array | None = None  # Whether the runtime would stop, for the reason in the operator's `failure`.
    saturated: Array | None = None  # Where the accumulator did, so that no gradient passes.


class Sums(NamedTuple):
    """Bounds that no input can make an accumulator pass, and the width that the runtime gives it."""

    low: int
    high: int
    bits: int = 32


@dataclasses.dataclass(frozen=True)
class Op:
    """An operator and its options. It works on the file's shapes; the interpreter maps it over rows."""

    kind: ClassVar[str]
    # The positions of the operands whose types choose the target's row. None stands for all.
    typed: ClassVar[tuple[int, ...] | None] = None
    biases: ClassVar[tuple[int, ...]] = ()  # The positions of its biases.
    int16_offsets: ClassVar[bool] = False  # It takes int16 tensors whose zero point is not 0.
    fuses_activation: ClassVar[bool] = False
    # The inputs and the output are meant to have one scale and zero point.
    shares_quant: ClassVar[bool] = False
    # Each output element is one of the input elements, or a bound of the activation.
    selects: ClassVar[bool] = False
    # Its kernel gives an accumulator.
    accumulates: ClassVar[bool] = False
    # An int8 output's scale and zero point, where the runtime fixes them.
    fixed_output: ClassVar[tuple[float, int] | None] = None
    # The scales of an 8-bit input for which the kernel is sound. Training stays inside them.
    input_scales: ClassVar[tuple[float, float] | None] = None
    # Inputs beyond this magnitude all give the same code, so calibration need not cover them.
    saturates_at: ClassVar[float] = float("inf")
    # What input makes the runtime stop, if any does.
    failure: ClassVar[str] = ""

    activation: str = dataclasses.field(default="none", kw_only=True)

    def shape(self, *inputs: Shape) -> Shape:
        """The output's shape. Refuses input shapes that the operator cannot take."""
        (x,) = inputs
        return x

    def data(self, operands: Sequence[Any]) -> list[Any]:
        """Those of the operands that are `typed`."""
        return list(operands) if self.typed is None else [operands[i] for i in self.typed]

    def types(self, site: Site) -> str:
        """The types, as a target's rows spell them."""
        names = list(dict.fromkeys(tensor.dtype for tensor in self.data(site.operands))) or [site.result.dtype]
        return "*".join(names) + ("" if site.result.dtype == names[0] else f">{site.result.dtype}")

    def traits(self, site: Site) -> Mapping[str, bool]:
        """What else a runtime chooses its kernel by, apart from the values of scales."""
        return {}

    def reference(self, *inputs: Array) -> Array:
        """The operator on real numbers, before its activation: the float reference and the surrogate."""
        raise NotImplementedError

    def ratios(self, site: Site) -> Sequence[Ratio]:
        """The real multipliers that the runtime derives."""
        return ()

    def tabulate(self, site: Site) -> Any:
        """Arrays that the runtime prepares with float code. This runs on the host, with NumPy scales."""
        return None

    def suits(self, site: Site, multipliers: Sequence[Multiplier]) -> Array:
        """Whether the runtime takes a kernel that it has only for some scales."""
        assert site.rule.span
        return within(site.rule.span, *(multiplier.float32 for multiplier in multipliers))

    def applied(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        """The multipliers as the kernel uses them. Where it has an accumulator, the last is applied to that."""
        return multipliers

    def activation_quant(self, site: Site) -> Quant:
        """The scale and zero point by which the activation's bounds become codes."""
        return site.output

    def exact(self, call: Call) -> Result:
        """The runtime's integer kernel."""
        return Result(self.reference(*call.codes))

    def least_output_scale(self, *scales: Array) -> Array | float:
        """A floor for the output's scale in training, safely above where the kernel aborts or overflows."""
        return 0.0

    def check(self, site: Site) -> None:
        """Refuse scales, given on the host, and types that the runtime rejects."""

    def sums(self, site: Site, constants: Constants) -> Sums | None:
        """The worst case of its accumulator."""
        return None

    def macs(self, site: Site) -> int:
        """How many products it accumulates for one row."""
        return 0


def require(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)


def same_quant(*quants: Quant) -> bool:
    return all(np.array_equal(a, b) for quant in quants[1:] for a, b in zip(quant, quants[0], strict=True))


def within(span: tuple[float, float], *ratios: Array) -> Array:
    return jnp.stack([((span[0] <= ratio) & (ratio < span[1])).all() for ratio in ratios]).all()


def near_power_of_two(scale: Array) -> Array:
    """Whether the runtimes take a scale for a power of two: they allow 0.001 in its logarithm."""
    fraction = jnp.frexp(scale)[0]
    return (fraction < 2 ** (0.001 - 1)) | (fraction > 2**-0.001)


def in_lanes(shape: Shape, run: int, lanes: int) -> Array:
    """Which elements a vector loop takes, where it starts afresh every `run` elements. A scalar loop takes the rest."""
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape) % run < run // lanes * lanes


def activate(x: Array, activation: str) -> Array:
    return jnp.clip(x, *(bound if bound is None else jnp.asarray(bound, x.dtype) for bound in ACTIVATIONS[activation]))
