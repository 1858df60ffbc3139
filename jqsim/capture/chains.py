"""Name an elementwise chain of one tensor by what it computes, however it was spelt."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jqsim.capture.tracing import Step, Value
from jqsim.ir.expressions import Expr
from jqsim.ir.op import Op
from jqsim.ops.activations import LeakyRelu, Relu, Relu6
from jqsim.ops.binary import Prelu
from jqsim.ops.curves import HardSwish, Logistic, Tanh

_LONGEST = 24  # Steps in one chain.


def _logistic(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "exp": np.exp,
    "tanh": np.tanh,
    "logistic": _logistic,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": lambda which, *cases: np.select([which == i for i in range(len(cases))], cases, np.nan),
    "convert_element_type": lambda x: np.asarray(x, np.float64),
}

_NAMED: list[tuple[Op, Callable[[np.ndarray], np.ndarray]]] = [
    (Relu(), lambda x: np.maximum(x, 0)),
    (Relu6(), lambda x: np.clip(x, 0, 6)),
    (Logistic(), _logistic),
    (Tanh(), np.tanh),
    (HardSwish(), lambda x: x * np.clip(x + 3, 0, 6) / 6),
]


class Match(NamedTuple):
    op: Op
    root: Value
    constants: list[Expr]


def _is_link(value: Value) -> bool:
    step = value.step
    if step is None or step.name not in _FUNCTIONS:
        return False
    if step.name == "convert_element_type" and np.issubdtype(value.dtype, np.integer):
        return False
    return all(x.shape == value.shape for x in step.inputs if isinstance(x, Value))


def _chains(end: Value) -> Iterator[tuple[Value, list[Step]]]:
    """Each tensor from which `end` follows elementwise with no other tensor, nearest first, and the steps."""
    frontier = {end}
    steps: list[Step] = []
    while len(steps) < _LONGEST:
        latest = max(frontier, key=lambda value: value.step.position if value.step else -1)
        if latest.step is None or not _is_link(latest):
            return
        steps = [latest.step, *steps]
        frontier = (frontier - {latest}) | {x for x in latest.step.inputs if isinstance(x, Value)}
        if len(frontier) == 1:
            yield next(iter(frontier)), steps


def _probes(constants: list[Expr]) -> np.ndarray:
    """Points across all magnitudes, and around each of the chain's own numbers, where a clamp may bend."""
    own = [c.scalar for c in constants if c.scalar is not None and np.isfinite(c.scalar)]
    sizes = np.concatenate([np.linspace(0, 8, 129), np.logspace(-6, 12, 109), np.outer(own, [0.5, 1, 2]).ravel()])
    return np.concatenate([[1.0, -1.0], sizes, -sizes])


def _compute(root: Value, steps: list[Step], x: np.ndarray, free: float = np.nan) -> np.ndarray:
    """The chain at `x`, with `free` for any constant that is not one known number."""
    values = {root: x}
    for step in steps:
        operands = [values[v] if isinstance(v, Value) else free if v.scalar is None else v.scalar for v in step.inputs]
        values[step.outputs[0]] = _FUNCTIONS[step.name](*operands)
    return np.asarray(values[steps[-1].outputs[0]], np.float64)


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return np.allclose(a, b, rtol=1e-5, atol=1e-9)


def _identify(root: Value, steps: list[Step]) -> Match | None:
    constants = [x for step in steps for x in step.inputs if isinstance(x, Expr)]
    free, x = list({c for c in constants if c.scalar is None}), _probes(constants)
    if free:
        slopes = (-2.0, 0.25, 3.0)
        if len(free) == 1 and all(_same(_compute(root, steps, x, a), np.where(x >= 0, x, a * x)) for a in slopes):
            return Match(Prelu(), root, free)
        return None
    y = _compute(root, steps, x)
    for op, function in _NAMED:
        if _same(y, function(x)):
            return Match(op, root, [])
    slope = float(np.float32(-y[1]))
    if abs(slope - 1) > 1e-5 and _same(y, np.where(x >= 0, x, slope * x)):
        return Match(LeakyRelu(slope), root, [])
    return None


def match(end: Value) -> Match | None:
    """The operator that computes the longest chain ending in `end`, if any does."""
    with np.errstate(all="ignore"):
        found = (_identify(root, steps) for root, steps in reversed(list(_chains(end))) if root.dtype != bool)
        return next(filter(None, found), None)
