"""ONNX's elementwise operators."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from jqsim.errors import require
from jqsim.importers.layouts import Operator, in_any_layout, plain
from jqsim.importers.onnx.tensors import dtype_for, numbers


def _is_integer(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer)


def _divide(a: Any, b: Any) -> Any:
    return lax.div(*jnp.broadcast_arrays(a, b)) if _is_integer(a) else jnp.divide(a, b)


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.item() in range(5):
        return lax.integer_pow(x, int(exponent.item())).reshape(np.broadcast_shapes(x.shape, exponent.shape))
    return jnp.power(x, exponent).astype(x.dtype)


def _cast(x: Any, to: int, **_: Any) -> Any:
    """The other attributes concern only 8-bit floats."""
    return jnp.asarray(x).astype(dtype_for(to, "its result"))


def _cast_like(x: Any, like: Any, **_: Any) -> Any:
    return jnp.asarray(plain(x)).astype(like.dtype)


def _dropout(x: Any, ratio: Any = None, training_mode: Any = None, seed: int = 0) -> Any:
    drops = numbers(training_mode, "mode") and numbers(ratio, "ratio", 0.5)
    require(not drops, "it drops values, so the model was not in evaluation mode when it was exported")
    return x, jnp.ones(x.shape, bool)


def _is_infinite(x: Any, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return (jnp.isneginf(x) & bool(detect_negative)) | (jnp.isposinf(x) & bool(detect_positive))


def _shrink(x: Any, bias: float = 0, lambd: float = 0.5) -> Any:
    return jnp.where(x < -lambd, x + bias, jnp.where(x > lambd, x - bias, 0)).astype(x.dtype)


def _of_all(function: Operator) -> Operator:
    return lambda *operands: functools.reduce(function, operands)


_AS_IN_NUMPY = "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Exp Expm1 Floor Greater IsNaN Less Log"
_AS_IN_NUMPY += " Log1p Reciprocal Round Sign Sin Sinh Sqrt Tan Tanh Where"

ACTIVATIONS: dict[str, Any] = {
    "Celu": nn.celu,
    "Elu": nn.elu,
    "Gelu": lambda x, approximate="none": nn.gelu(x, approximate == "tanh"),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: jnp.clip(x * alpha + beta, 0, 1),
    "HardSwish": nn.hard_swish,
    "LeakyRelu": lambda x, alpha=0.01: nn.leaky_relu(x, alpha),
    "Mish": nn.mish,
    "Relu": nn.relu,
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * nn.elu(x, alpha),
    "Shrink": _shrink,
    "Sigmoid": nn.sigmoid,
    "Softplus": nn.softplus,
    "Softsign": nn.soft_sign,
    "Swish": lambda x, alpha=1.0: nn.silu(x) if alpha == 1 else x * nn.sigmoid(alpha * x),
    "Tanh": jnp.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: jnp.where(x > alpha, x, 0),
}
_FUNCTIONS: dict[str, Operator] = {
    **{name: getattr(jnp, name.lower()) for name in _AS_IN_NUMPY.split()},
    **ACTIVATIONS,
    "And": jnp.logical_and,
    "Cast": _cast,
    "Clip": jnp.clip,
    "Div": _divide,
    "Erf": lax.erf,
    "GreaterOrEqual": jnp.greater_equal,
    "Identity": lambda x: x,
    "IsInf": _is_infinite,
    "LessOrEqual": jnp.less_equal,
    "Max": _of_all(jnp.maximum),
    "Mean": lambda *operands: _of_all(jnp.add)(*operands) / len(operands),
    "Min": _of_all(jnp.minimum),
    "Mod": lambda a, b, fmod=0: jnp.fmod(a, b) if fmod else jnp.mod(a, b),
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Or": jnp.logical_or,
    "Pow": _power,
    "PRelu": lambda x, slope: jnp.where(x >= 0, x, slope * x),
    "Sub": jnp.subtract,
    "Sum": _of_all(jnp.add),
    "Xor": jnp.logical_xor,
}
OPERATORS: dict[str, Operator] = {
    **{name: in_any_layout(function) for name, function in _FUNCTIONS.items()},
    "CastLike": _cast_like,
    "Dropout": _dropout,
}
