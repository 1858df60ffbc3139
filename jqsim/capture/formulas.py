"""The pattern for a curve that no runtime has an operator for: a chain of elementwise equations, made a table."""

import jax.numpy as jnp
import numpy as np

from jqsim.capture import chains, elementwise, truth
from jqsim.capture.context import Context, scalar_of
from jqsim.capture.equations import Equation, TracedArray
from jqsim.ir.expressions import Expr
from jqsim.ir.rewriter import Layer
from jqsim.numerics.arrays import is_float
from jqsim.ops.formulas import FUNCTIONS, Formula, Function, Step, at_probes, step

_NAMES = {*FUNCTIONS, "integer_pow", "convert_element_type", "add_any"}
_LONGEST = 64  # This is the most equations that one formula may have.
_ARITHMETIC = {"add", "add_any", "sub", "mul", "neg", "max", "min", "clamp", "square", "copy", "stop_gradient"}


def curve(context: Context) -> Layer | None:
    """The longest chain that ends here becomes one layer, unless stock operators can compute all of it."""
    found: list[tuple[TracedArray, Formula]] = []
    for root, equations in chains.ending_in(context.value, _NAMES, _LONGEST):
        steps = _steps(root, equations)
        if steps is None:
            break
        if is_float(root) and not truth.holds_truth_values(root):
            found.append((root, Formula(steps)))
    if not found or _has_operators(context.value, found[-1][0]):
        return None
    root, formula = found[-1]
    if truth.holds_truth_values(context.value):
        return truth.tested(context, context.translate(root), formula)
    for inner, rest in reversed(found[:-1]):
        if not formula.needs_positive_input and rest.needs_positive_input and _falls_to_zero(inner, root):
            root, formula = inner, rest
    if formula.has_pole:  # This is a division, which has a layer of its own.
        return None
    return context.add(Function(formula), context.translate(root))


def _steps(root: TracedArray, equations: list[Equation]) -> tuple[Step, ...] | None:
    """The chain as the steps of a formula, or None if it has a constant that is not one known number."""
    numbers, steps = {root: 0}, list[Step]()
    for equation in equations:
        name, (result,) = equation.name, equation.outputs
        operands = [numbers[x] if isinstance(x, TracedArray) else scalar_of(x) for x in equation.inputs]
        if name == "integer_pow":
            name, operands = "pow", [*operands, float(equation.params["y"])]
        elif name == "convert_element_type":
            name, operands = ("ne", [*operands, 0.0]) if result.dtype == bool else ("copy", operands)
        elif name == "round" and equation.params["rounding_method"]:
            name = "round_to_even"
        known = [x for x in operands if x is not None]
        if len(known) < len(operands) or jnp.issubdtype(result.dtype, jnp.integer):
            return None
        steps.append(step(name.removesuffix("_any"), *known))
        numbers[result] = len(steps)
    return tuple(steps)


def _has_operators(x: TracedArray | Expr, root: TracedArray) -> bool:
    """Whether the translators of named activations and of single primitives can compute `x` from `root`."""
    waiting, seen = [x], {root}
    while waiting:
        x = waiting.pop()
        if isinstance(x, Expr) or x in seen or x.equation is None or _precedes(x, root):
            continue
        seen.add(x)
        equation = x.equation
        if named := chains.match(x):
            waiting.append(named.root)
        elif equation.name == "select_n" and (bound := elementwise.as_bound(equation)):
            waiting.extend(bound[1:])
        elif (equation.name == "select_n" and isinstance(equation.inputs[0], Expr)) or _is_arithmetic(equation):
            waiting.extend(equation.inputs)
        else:
            return False
    return True


def _precedes(x: TracedArray, root: TracedArray) -> bool:
    return x.equation is not None and root.equation is not None and x.equation.position < root.equation.position


def _is_arithmetic(equation: Equation) -> bool:
    match equation.name:
        case "div":
            return isinstance(equation.inputs[1], Expr)
        case "pow" | "integer_pow":
            return elementwise.exponent_of(equation) in (1, 2)
        case "convert_element_type":
            return is_float(equation.inputs[0]) and is_float(equation.outputs[0])
    return equation.name in _ARITHMETIC


def _falls_to_zero(x: TracedArray, root: TracedArray) -> bool:
    """Whether `x` is a clamp or a power of `root` that comes near 0, such as relu(root) + 1e-6.

    A logarithm of that is better given x, since a table over the root has too few entries where it is steep.
    """
    equations = next((found for start, found in chains.ending_in(x, _NAMES, _LONGEST) if start is root), None)
    if equations is None or not all(_is_arithmetic(equation) or equation.name == "abs" for equation in equations):
        return False
    steps = _steps(root, equations)
    return steps is not None and bool(np.min(list(at_probes(Formula(steps)).values())) < 0.05)
