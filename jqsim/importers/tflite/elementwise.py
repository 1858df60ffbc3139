"""Arithmetic, curves, comparisons and reductions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jqsim.errors import choose, require
from jqsim.formats.tflite.flatbuffer import Table
from jqsim.formats.tflite.schema import enum_name
from jqsim.importers.steps import static
from jqsim.importers.tflite.graph import Builtin

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "NONE": lambda x: x,
    "RELU": jax.nn.relu,
    "RELU6": jax.nn.relu6,
    "RELU_N1_TO_1": lambda x: jnp.clip(x, -1, 1),
    "TANH": jnp.tanh,
}
# JAX has no 64-bit types, and a model that stores float16 computes in float32.
DTYPES = {
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64"), np.dtype(np.float32)),
    **{name: np.dtype(name) for name in ("bool", "int8", "uint8", "int16", "int32")},
    "int64": np.dtype(np.int32),
}


def activate(options: Table, x: Any) -> Any:
    """Apply the operator's fused activation."""
    name = enum_name("ActivationFunctionType", options.get("FusedActivationFunction", 0))
    return ACTIVATIONS[choose("fused activation", name, ACTIVATIONS)](x)


def _is_filled_with(value: float, x: Any) -> bool:
    return isinstance(x, np.ndarray) and bool((x == value).all())


def _stretched(x: Any, *others: Any) -> Any:
    return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, *(other.shape for other in others)))


def _add(options: Table, a: Any, b: Any) -> Any:
    """Keras's norms add a tensor of zeros, and multiply by one of ones. Those would hide the norm's pattern."""
    for x, other in ((a, b), (b, a)):
        if _is_filled_with(0, other):
            return activate(options, _stretched(x, other))
    return activate(options, jnp.add(a, b))


def _multiply(options: Table, a: Any, b: Any) -> Any:
    for x, other in ((a, b), (b, a)):
        if _is_filled_with(1, other):
            return activate(options, _stretched(x, other))
    return activate(options, jnp.multiply(a, b))


def _divide(options: Table, a: Any, b: Any) -> Any:
    """A quotient of integers is rounded toward zero."""
    return activate(options, jnp.divide(a, b) if a.dtype.kind == "f" else lax.div(*jnp.broadcast_arrays(a, b)))


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.item() in range(-4, 5):
        return _stretched(lax.integer_pow(x, int(exponent.item())), exponent)
    return jnp.power(x, exponent)


def _select(condition: Any, a: Any, b: Any) -> Any:
    for value, chosen in ((True, a), (False, b)):
        if _is_filled_with(value, condition):
            return _stretched(chosen, condition, a, b)
    return jnp.where(condition, a, b)


def _select_rows(condition: Any, a: Any, b: Any) -> Any:
    """In the older SELECT, a condition with one axis chooses whole rows."""
    return _select(condition.reshape(-1, *[1] * (a.ndim - 1)) if condition.ndim == 1 else condition, a, b)


def _l2_normalization(options: Table, x: Any) -> Any:
    return activate(options, x / jnp.maximum(jnp.sqrt(jnp.sum(jnp.square(x), -1, keepdims=True)), 1e-6))


def _softmax(options: Table, x: Any) -> Any:
    return jax.nn.softmax(x if options["Beta"] == 1 else jnp.multiply(x, options["Beta"]))


def _reduction(function: Callable[..., Any]) -> Builtin:
    def reduce(options: Table, x: Any, axes: Any) -> Any:
        listed = np.ravel(static(axes, "axes")).tolist()
        require(all(-x.ndim <= axis < x.ndim for axis in listed), f"its axes {listed} are out of range")
        return function(x, tuple(sorted({axis % x.ndim for axis in listed})), keepdims=options["KeepDims"])

    return Builtin(reduce, "ReducerOptions")


def axis_of(operand: Any) -> int:
    """An operand that holds one axis, with or without an axis of its own."""
    (axis,) = np.ravel(static(operand, "axis")).tolist()
    return axis


def _cumsum(options: Table, x: Any, axis: Any) -> Any:
    sums = lax.cumsum(x, axis_of(axis) % x.ndim, reverse=options["Reverse"])
    return sums - x if options["Exclusive"] else sums


_FACTORS = (0, "scale"), (1, "scale")
_TERMS = (0, "bias"), (1, "bias")

BUILTINS = {
    "ADD": Builtin(_add, "AddOptions", _TERMS),
    "SUB": Builtin(lambda options, a, b: activate(options, jnp.subtract(a, b)), "SubOptions", _TERMS),
    "MUL": Builtin(_multiply, "MulOptions", _FACTORS),
    "DIV": Builtin(_divide, "DivOptions"),
    "ADD_N": Builtin(lambda first, *others: sum(others, jnp.asarray(first))),
    "SQUARED_DIFFERENCE": Builtin(lambda a, b: jnp.square(jnp.subtract(a, b))),
    "POW": Builtin(_power),
    "FLOOR_DIV": Builtin(jnp.floor_divide),
    "FLOOR_MOD": Builtin(jnp.mod),
    "MAXIMUM": Builtin(jnp.maximum),
    "MINIMUM": Builtin(jnp.minimum),
    "ABS": Builtin(jnp.abs),
    "CEIL": Builtin(jnp.ceil),
    "COS": Builtin(jnp.cos),
    "EXP": Builtin(jnp.exp),
    "FLOOR": Builtin(jnp.floor),
    "LOG": Builtin(jnp.log),
    "NEG": Builtin(jnp.negative),
    "ROUND": Builtin(jnp.round),
    "RSQRT": Builtin(lax.rsqrt),
    "SIGN": Builtin(jnp.sign),
    "SIN": Builtin(jnp.sin),
    "SQRT": Builtin(jnp.sqrt),
    "SQUARE": Builtin(jnp.square),
    **{name: Builtin(function) for name, function in ACTIVATIONS.items() if name != "NONE"},
    "RELU_0_TO_1": Builtin(lambda x: jnp.clip(x, 0, 1)),
    "ELU": Builtin(lambda x: jax.nn.elu(x)),
    "GELU": Builtin(lambda options, x: jax.nn.gelu(x, options["Approximate"]), "GeluOptions"),
    "HARD_SWISH": Builtin(jax.nn.hard_swish),
    "LEAKY_RELU": Builtin(lambda options, x: jax.nn.leaky_relu(x, options["Alpha"]), "LeakyReluOptions"),
    "LOGISTIC": Builtin(jax.nn.sigmoid),
    "PRELU": Builtin(lambda x, alpha: jnp.where(x >= 0, x, jnp.multiply(alpha, x)), weights=((1, "alpha"),)),
    "SOFTMAX": Builtin(_softmax, "SoftmaxOptions"),
    "LOG_SOFTMAX": Builtin(lambda x: jax.nn.log_softmax(x)),
    "L2_NORMALIZATION": Builtin(_l2_normalization, "L2NormOptions"),
    "EQUAL": Builtin(jnp.equal),
    "NOT_EQUAL": Builtin(jnp.not_equal),
    "GREATER": Builtin(jnp.greater),
    "GREATER_EQUAL": Builtin(jnp.greater_equal),
    "LESS": Builtin(jnp.less),
    "LESS_EQUAL": Builtin(jnp.less_equal),
    "LOGICAL_AND": Builtin(jnp.logical_and),
    "LOGICAL_NOT": Builtin(jnp.logical_not),
    "LOGICAL_OR": Builtin(jnp.logical_or),
    "SELECT": Builtin(_select_rows),
    "SELECT_V2": Builtin(_select),
    "CAST": Builtin(lambda options, x: jnp.astype(x, options["OutputType"]), "CastOptions"),
    "MEAN": _reduction(jnp.mean),
    "SUM": _reduction(jnp.sum),
    "REDUCE_ALL": _reduction(jnp.all),
    "REDUCE_ANY": _reduction(jnp.any),
    "REDUCE_MAX": _reduction(jnp.max),
    "REDUCE_MIN": _reduction(jnp.min),
    "REDUCE_PROD": _reduction(jnp.prod),
    "ARG_MAX": Builtin(lambda x, axis: jnp.argmax(x, axis_of(axis))),
    "ARG_MIN": Builtin(lambda x, axis: jnp.argmin(x, axis_of(axis))),
    "CUMSUM": Builtin(_cumsum, "CumsumOptions"),
}
