"""The base of all kernels. A kernel says how one runtime computes an operator on integers."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.ir.op import Op, Site
from jqsim.ir.tensor import Quant, Shape
from jqsim.kernels.arithmetic import DOUBLE, Arithmetic
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.wide import Wide

Ratio = tuple[Array | float, Array | float, Array | float]  # It stands for a * b / c.
Constants = Mapping[int, np.ndarray]  # These are the constant operands, by position.
Body = Callable[[Sequence[Array]], tuple[list[Array], Array]]  # It gives a subgraph's outputs, and whether it failed.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(Site):
    """All that a kernel may read when it runs. The multipliers and the table were prepared from the scales."""

    codes: Sequence[Any]
    multipliers: Sequence[Multiplier]
    table: Any
    packed: Any = None
    bodies: Sequence[Body] = ()

    def centred(self, index: int = 0) -> Array:
        """Return an operand's codes minus their zero point, as int32."""
        return self.codes[index].astype(jnp.int32) - self.inputs[index].zero_point


class Result(NamedTuple):
    """The result of running a kernel.

    Attributes:
        codes: The first output, before the activation and the saturating cast.
        real: The real value that was rounded to those codes, if the kernel has it at hand.
        accumulator: What the last multiplier was applied to.
        others: Any further outputs, in their final types.
        fails: Whether the input is of the kind that the operator's `failure` describes.
        saturated: Where the accumulator saturated, so that no gradient passes.
    """

    codes: Array
    real: Array | None = None
    accumulator: Array | Wide | None = None
    others: tuple[Array, ...] = ()
    fails: Array | None = None
    saturated: Array | None = None


class Sums(NamedTuple):
    """The least and the greatest value that an accumulator can reach on any input, and its width on the runtime."""

    low: int
    high: int
    bits: int = 32

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


class MinimumScale(NamedTuple):
    """The least output scale that training allows, safely above where the kernel would abort or overflow.

    It is the largest scale of the operands at the positions `first`, times the largest of those at `second`, times
    `factor`. The second term counts as 1 if it has no operand, and with `at_least_one` it is never below 1.
    """

    factor: float
    first: tuple[int, ...] = (0,)
    second: tuple[int, ...] = ()
    at_least_one: bool = False


@dataclasses.dataclass(frozen=True)
class Kernel:
    """An integer algorithm, with the options by which runtimes vary it. Kernels are compared and hashed by value.

    Before a model runs, the engine derives a multiplier for each of `ratios`, passes those through `prepare`, and
    asks for `table`. In training that happens inside each step, so those three must work on traced scales.

    Class attributes:
        name: What `jqsim inspect` and the test vectors call it.
        computes: The operators that it can run.
        reads_scales: Whether its data and its output must have scales.
        int16_offsets: Whether it takes int16 tensors whose zero point is not 0.
        table_on_host: Whether `table` needs NumPy or the C library, so that a training step must call the host.
        runs_on_host: Whether `run` calls the C library, so that even a frozen model must call the host.
        input_scales: The range of input scales for which it is sound. Training stays inside that.

    Attributes:
        otherwise: The kernel that the runtime falls back on when the scales do not pass `selected`.
        span: The range of ratios that passes `selected`, unless the kernel has a test of its own.
    """

    name: ClassVar[str] = "standard"
    computes: ClassVar[tuple[type[Op], ...]]
    reads_scales: ClassVar[bool] = True
    int16_offsets: ClassVar[bool] = False
    table_on_host: ClassVar[bool] = False
    runs_on_host: ClassVar[bool] = False
    input_scales: ClassVar[tuple[float, float] | None] = None

    arithmetic: Arithmetic = DOUBLE
    otherwise: "Kernel | None" = dataclasses.field(default=None, kw_only=True)
    span: tuple[float, float] | None = dataclasses.field(default=None, kw_only=True)

    def ratios(self, site: Site) -> Sequence[Ratio]:
        """Return the real ratios from which the runtime derives its multipliers."""
        return ()

    def selected(self, site: Site, multipliers: Sequence[Multiplier]) -> Array:
        """True if the current scales choose this kernel over its fallback."""
        assert self.span
        return within(self.span, *(multiplier.float32 for multiplier in multipliers))

    def prepare(self, site: Site, multipliers: Sequence[Multiplier]) -> Sequence[Multiplier]:
        """Convert the multipliers to the form that `run` uses.

        If there is an accumulator, the last one is applied to it.
        """
        return multipliers

    def table(self, site: Site) -> Any:
        """Return any other arrays that the runtime computes from the scales, such as a lookup table."""
        return None

    def activation_quant(self, site: Site) -> Quant:
        """Return the scale and zero point with which the activation's bounds are converted to codes."""
        return site.output

    def run(self, call: Call) -> Result:
        raise NotImplementedError

    def minimum_scale(self, site: Site) -> MinimumScale | None:
        """Return the smallest output scale that training may use.

        This may read the site's operator and tensors, but not its scales.
        """
        return None

    def check(self, site: Site) -> None:
        """Raise an Error for scales that the runtime rejects, or for which the kernel is not sound."""

    def sums(self, site: Site, constants: Constants) -> Sums | None:
        """Return the worst-case bounds of the accumulator, if the kernel has one."""
        return None

    def largest_operand(self, site: Site, constants: Constants) -> int | None:
        """Return a bound on the magnitude of all that the multipliers are applied to, if one is known.

        A frozen model rescales faster where that bound is small.
        """
        return None

    def pack(self, site: Site, constants: Constants) -> Any:
        """Return NumPy arrays that save `run` some work on the constants. Only a frozen model passes them to it."""
        return None

    def but(self, **changes: Any) -> Self:
        """Return a copy with other options. An option that the kernel lacks is applied to its `arithmetic`."""
        own = {key: value for key, value in changes.items() if key in vars(self)}
        shared = {key: value for key, value in changes.items() if key not in own}
        return dataclasses.replace(self, **{"arithmetic": self.arithmetic.but(**shared), **own})

    def for_running(self) -> Self:
        """Return a copy without the options that `run` does not read, so that more targets share compiled code."""
        return dataclasses.replace(self, arithmetic=self.arithmetic.for_running(), otherwise=None, span=None)

    @property
    def choices(self) -> list["Kernel"]:
        """This kernel and its fallbacks, in the order in which the runtime tries them."""
        return [self, *self.otherwise.choices] if self.otherwise else [self]


@dataclasses.dataclass(frozen=True)
class Vectorised(Kernel):
    """A kernel that may have a vector loop of `lanes` elements, which rounds differently from its scalar loop."""

    lanes: int = dataclasses.field(default=0, kw_only=True)


def lanes_of(kernel: Kernel) -> int:
    return kernel.lanes if isinstance(kernel, Vectorised) else 0


def in_lanes(shape: Shape, run: int, lanes: int) -> Array:
    """Mark the elements that the vector loop computes, if it restarts every `run` elements.

    A scalar loop computes the rest.
    """
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape) % run < run // lanes * lanes


def within(span: tuple[float, float], *ratios: Array) -> Array:
    return jnp.stack([((span[0] <= ratio) & (ratio < span[1])).all() for ratio in ratios]).all()


def near_power_of_two(scale: Array) -> Array:
    """Return whether the runtimes treat a scale as a power of two. They allow an error of 0.001 in its logarithm."""
    fraction = jnp.frexp(scale)[0]
    return (fraction < 2 ** (0.001 - 1)) | (fraction > 2**-0.001)
