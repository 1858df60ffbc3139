"""Nonlinear elementwise functions, which runtimes compute in fixed point or look up in tables."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.ir.op import Op

# An int16 RSQRT is made to saturate at this multiple of its smallest result, which is where its input is 32 codes. With
# a higher limit, the runtimes that interpolate in a table would give far too much between their first two entries.
RSQRT_RANGE = 32


@dataclasses.dataclass(frozen=True)
class Curve(Op):
    """An activation with no options, which a runtime can tabulate."""

    def in_float64(self, x: np.ndarray) -> np.ndarray:
        """Compute the same function as `reference`, in NumPy's float64."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Logistic(Curve):
    kind = "logistic"
    fixed_output = (1 / 256, -128)
    saturates_at = 8.0

    def reference(self, *inputs: Array) -> Array:
        return jax.nn.sigmoid(inputs[0])

    def in_float64(self, x: np.ndarray) -> np.ndarray:
        power = np.exp(x.clip(-101, 101))
        return power / (1 + power)


@dataclasses.dataclass(frozen=True)
class Tanh(Curve):
    kind = "tanh"
    fixed_output = (1 / 128, 0)
    saturates_at = 4.0

    def reference(self, *inputs: Array) -> Array:
        return jnp.tanh(inputs[0])

    def in_float64(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x)


@dataclasses.dataclass(frozen=True)
class HardSwish(Curve):
    """x times a gate that rises from 0 at -3 to 1 at 3."""

    kind = "hard_swish"

    def reference(self, *inputs: Array) -> Array:
        return jax.nn.hard_swish(inputs[0])

    def in_float64(self, x: np.ndarray) -> np.ndarray:
        return x * (x + 3).clip(0, 6) / 6


@dataclasses.dataclass(frozen=True)
class Elu(Curve):
    """x above zero, and exp(x) - 1 below it."""

    kind = "elu"

    def reference(self, *inputs: Array) -> Array:
        return jax.nn.elu(inputs[0])

    def in_float64(self, x: np.ndarray) -> np.ndarray:
        return np.where(x > 0, x, np.expm1(x.clip(max=0)))


@dataclasses.dataclass(frozen=True)
class Rsqrt(Op):
    """1 / sqrt(x). At 0 the runtimes give the highest code, and the float function gives 0 to keep gradients finite."""

    kind = "rsqrt"
    failure = "it takes the root of a negative number"

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return jnp.where(x > 0, lax.rsqrt(jnp.where(x > 0, x, 1)), 0)
