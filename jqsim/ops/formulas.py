"""Any function of one element: as a formula, as a layer, and as a table of 256 codes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.ir.composite import Bound, Composite, StandIn
from jqsim.ir.expressions import literal
from jqsim.ir.op import Role
from jqsim.ir.rewriter import Layer
from jqsim.ir.tensor import Shape
from jqsim.numerics.ste import with_finite_slopes
from jqsim.ops.activations import Relu
from jqsim.ops.binary import Add, Mul
from jqsim.ops.builder import Builder, before_rearranging
from jqsim.ops.curves import RSQRT_RANGE, Rsqrt
from jqsim.ops.expansion import PartBuilder, expands

_AS_IN_LAX = (
    "add sub mul div neg max min clamp pow rem sign floor ceil square sqrt rsqrt cbrt exp exp2 expm1 log log1p "
    "logistic sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma "
    "eq ne lt le gt ge is_finite stop_gradient"
)
# What a formula can be made of, by the names of JAX's primitives. A truth value is the float 0 or 1.
FUNCTIONS: Mapping[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in _AS_IN_LAX.split()},
    "abs": lambda x: x * lax.sign(x),  # With a slope of 0 at 0, softplus and its like get their true slope there.
    "and": lax.min,
    "or": lax.max,
    "xor": lax.ne,
    "not": lambda x: x == 0,
    "copy": lambda x: x,
    "round": lax.round,
    "round_to_even": jnp.round,
    "select_n": lambda which, if_false, if_true: jnp.where(which == 0, if_false, if_true),
}

# This holds the place of a table's codes, which follow from scales that are not known yet.
BLANK_TABLE = literal(np.zeros(256, np.int32))


class Step(NamedTuple):
    """One function of a formula. An operand is a float, or an int for an earlier value, where 0 is the input."""

    function: str
    operands: tuple[int | float, ...]
    kinds: tuple[type, ...]  # In Python 1 equals 1.0, so two steps need these to tell such operands apart.


def step(function: str, *operands: int | float) -> Step:
    return Step(function, operands, tuple(map(type, operands)))


@dataclasses.dataclass(frozen=True)
class Formula:
    """A function of one float, whose last step gives the result. It compares by value."""

    steps: tuple[Step, ...]

    def __call__(self, x: Array) -> Array:
        values = [x]
        for function, operands, _ in self.steps:
            arguments = [values[i] if isinstance(i, int) else jnp.full_like(x, i) for i in operands]
            if function == "pow" and isinstance(operands[1], float) and operands[1].is_integer():
                values.append(lax.integer_pow(arguments[0], int(operands[1])))
            else:
                values.append(FUNCTIONS[function](*arguments).astype(jnp.float32))
        return values[-1]

    def then(self, *steps: Step) -> "Formula":
        return Formula((*self.steps, *steps))

    def after(self, first: "Formula") -> "Formula":
        """The formula that applies this one to the result of `first`."""
        count = len(first.steps)
        return first.then(
            *(step(s.function, *(i + count if isinstance(i, int) else i for i in s.operands)) for s in self.steps)
        )

    @property
    def tested_for_equality(self) -> list[float]:
        """The numbers that it compares its input with for equality."""
        tests = (s.operands for s in self.steps if s.function in ("eq", "ne") and set(s.kinds) == {int, float})
        return [x for pair in tests for x, other in (pair, pair[::-1]) if isinstance(x, float) and other == 0]

    @property
    def needs_positive_input(self) -> bool:
        """Whether it is undefined just below 0, as a logarithm and a root are."""
        return bool(np.isnan(at_probes(self)[-1e-3]) and np.isfinite(at_probes(self)[1e-3]))

    @property
    def has_pole(self) -> bool:
        """Whether it grows without bound on both sides of 0, as a reciprocal does."""
        y = at_probes(self)
        return all(abs(y[side * 1e-3]) > 50 * abs(y[side * 0.1]) > 0 for side in (-1, 1))

    @property
    def final_slope(self) -> float:
        """If it is flat far below 0 and a rising line far above, as GELU is, that line's slope. Otherwise 0."""
        y = at_probes(self)
        slope = (y[64] - y[32]) / 32
        straight = abs(y[32] - y[16] - 16 * slope) < 1e-2 * slope and abs(y[-64] - y[-16]) < 1e-2 * slope
        return round(slope, 4) if straight else 0.0


_PROBES = [side * size for size in (0, 1e-3, 0.1, 1, 2, 4, 8, 16, 32, 64) for side in (-1, 1)]


@functools.lru_cache(maxsize=256)
def at_probes(formula: Formula) -> dict[float, float]:
    """The formula's values at a few points of all magnitudes."""
    with jax.core.eval_context():
        return dict(zip(_PROBES, np.asarray(jax.jit(formula)(np.array(_PROBES, np.float32))).tolist(), strict=True))


@dataclasses.dataclass(frozen=True)
class Lookup(StandIn):
    """A function of an int8, as a table with an entry for each code. The operands are x and that table.

    The quantizer fills the table from the current scales. In a file, this is a CAST, an ADD and a GATHER.
    """

    kind = "table"
    roles = (Role.DATA, Role.INDEX)
    function: Callable[[Array], Array] = dataclasses.field(repr=False)

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def reference(self, *inputs: Array) -> Array:
        return with_finite_slopes(self.function, inputs[0])


@dataclasses.dataclass(frozen=True)
class Function(Composite):
    """A formula, applied to each element."""

    kind = "curve"
    formula: Formula

    def reference(self, *inputs: Array) -> Array:
        return self.formula(inputs[0])


@expands(Function)
def _function(build: PartBuilder, op: Function, x: Layer) -> Layer:
    formula, wide_part = op.formula, functools.partial(build.part, at_least="int16")
    if formula.needs_positive_input:
        # A logarithm or a root is steep near 0, where 256 even steps are too few. The steps of sqrt(x) are finer there.
        positive = wide_part("positive", Relu(), x, bound=Bound(1, x))
        factor = wide_part("factor", Rsqrt(), positive, bound=Bound(4 * RSQRT_RANGE, x, -0.5))
        root = wide_part("root", Mul(), positive, factor, bound=Bound(1, x, 0.5))
        return build.part("table", Lookup(formula.after(Formula((step("square", 0),)))), root, BLANK_TABLE)
    slope = formula.final_slope
    if not (build.wide and slope):
        return build.part("table", Lookup(formula), x, BLANK_TABLE)
    # A ReLU carries the large values in 16 bits. What the curve adds to that is small, and ends a little way from 0.
    result = len(formula.steps)
    rest = formula.then(step("max", 0, 0.0), step("mul", result + 1, slope), step("sub", result, result + 2))
    ramp = wide_part("ramp", Relu(), x, bound=Bound(1, x))
    if slope != 1:
        ramp = wide_part("scaled_ramp", Mul(), ramp, literal(np.float32(slope)), bound=Bound(slope, x))
    total = wide_part("sum", Add(), ramp, build.part("table", Lookup(rest), x, BLANK_TABLE))
    computed = before_rearranging(total)
    if computed.shape == x.shape:
        computed.shortcut = Builder(build.origin).add(Lookup(formula), x)
    return total
