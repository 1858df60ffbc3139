"""Recognise an activation by what it computes, however it was written.

A chain is a run of elementwise equations that all follow from one array, its root. The chain is evaluated in NumPy at
many points and compared with each activation. Every `Curve` operator is a candidate, so a new one needs no edit here.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from jqsim.capture.equations import Equation, TracedArray
from jqsim.ir.expressions import Expr
from jqsim.ir.op import OPERATORS, Op
from jqsim.numerics.arrays import is_float
from jqsim.ops.activations import LeakyRelu, Relu, Relu6
from jqsim.ops.binary import Prelu
from jqsim.ops.curves import Curve

_LONGEST = 24  # This is the most equations that one chain may have.

_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": lambda which, *cases: np.select([which == i for i in range(len(cases))], cases, np.nan),
    "convert_element_type": lambda x: np.asarray(x, np.float64),
}


class Activation(NamedTuple):
    """An operator that computes a whole chain from its root and these constants."""

    op: Op
    root: TracedArray
    constants: list[Expr]


def match(end: TracedArray) -> Activation | None:
    """The activation that computes the longest chain that ends in `end`, if any does."""
    for root, equations in reversed(list(ending_in(end, _IN_NUMPY, _LONGEST))):
        with np.errstate(all="ignore"):
            if is_float(root) and (found := _identify(root, equations)):
                return found
    return None


def ending_in(end: TracedArray, names: Collection[str], longest: int) -> Iterator[tuple[TracedArray, list[Equation]]]:
    """The root and the equations of each chain of these primitives that ends in `end`, shortest first."""
    frontier = {end}
    equations: list[Equation] = []
    while len(equations) < longest:
        latest = max(frontier, key=lambda x: x.equation.position if x.equation else -1)
        if latest.equation is None or latest.equation.name not in names or not _is_elementwise(latest.equation, latest):
            return
        equations = [latest.equation, *equations]
        frontier = (frontier - {latest}) | {x for x in latest.equation.inputs if isinstance(x, TracedArray)}
        if len(frontier) == 1:
            yield next(iter(frontier)), equations


def _is_elementwise(equation: Equation, result: TracedArray) -> bool:
    if equation.name == "convert_element_type" and np.issubdtype(result.dtype, np.integer):
        return False
    return all(x.shape == result.shape for x in equation.inputs if isinstance(x, TracedArray))


def _identify(root: TracedArray, equations: list[Equation]) -> Activation | None:
    constants = [x for equation in equations for x in equation.inputs if isinstance(x, Expr)]
    x = _probes(constants)
    # These are the constants that are not one known number. A PReLU has one, its slopes, which may be read twice.
    unknown = list({id(constant): constant for constant in constants if constant.scalar is None}.values())
    if len(unknown) == 1 and all(_same(_compute(root, equations, x, a), _leaky(x, a)) for a in (-2.0, 0.25, 3.0)):
        return Activation(Prelu(), root, unknown)
    if unknown:
        return None
    y = _compute(root, equations, x)
    for op, expected in _candidates(x):
        if _same(y, expected):
            return Activation(op, root, [])
    slope = float(np.float32(-y[1]))  # The second probe is -1.
    if abs(slope - 1) > 1e-5 and _same(y, _leaky(x, slope)):
        return Activation(LeakyRelu(slope), root, [])
    return None


def _candidates(x: np.ndarray) -> Iterator[tuple[Op, np.ndarray]]:
    """Each activation that has no options, and its values at `x`."""
    yield Relu(), np.maximum(x, 0)
    yield Relu6(), np.clip(x, 0, 6)
    for kind in OPERATORS.values():
        if issubclass(kind, Curve):
            yield kind(), kind().in_float64(x)


def _leaky(x: np.ndarray, slope: float) -> np.ndarray:
    return np.where(x >= 0, x, slope * x)


def _probes(constants: list[Expr]) -> np.ndarray:
    """Points of all magnitudes, and points around each of the chain's own numbers, where a clamp may bend."""
    own = [c.scalar for c in constants if c.scalar is not None and np.isfinite(c.scalar)]
    sizes = np.concatenate([np.linspace(0, 8, 129), np.logspace(-6, 12, 109), np.outer(own, [0.5, 1, 2]).ravel()])
    return np.concatenate([[1.0, -1.0], sizes, -sizes])


def _compute(root: TracedArray, equations: list[Equation], x: np.ndarray, unknown: float = np.nan) -> np.ndarray:
    """The chain's values at `x`, with `unknown` in place of any constant that is not one known number."""
    values = {root: x}

    def read(operand: TracedArray | Expr) -> Any:
        if isinstance(operand, TracedArray):
            return values[operand]
        return unknown if operand.scalar is None else operand.scalar

    for equation in equations:
        values[equation.outputs[0]] = _IN_NUMPY[equation.name](*map(read, equation.inputs))
    return np.asarray(values[equations[-1].outputs[0]], np.float64)


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return np.allclose(a, b, rtol=1e-5, atol=1e-9)
