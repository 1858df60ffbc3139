"""The C library's float32 functions, called on the host. The runtimes build their tables with the same functions.

They are not always correctly rounded, and NumPy's and XLA's differ from them in the last bit.
"""

import ctypes
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def _in_float64(name: str) -> Callable[..., np.ndarray]:
    return np.vectorize(math.erfc) if name == "erfc" else getattr(np, name)


@functools.cache
def _function(name: str, operands: int) -> Callable[..., float | np.ndarray]:
    try:
        function = getattr(ctypes.CDLL("libm.so.6"), f"{name}f")
    except OSError:  # This is not Linux, so the correctly rounded result is the best guess.
        return _in_float64(name)
    function.argtypes, function.restype = [ctypes.c_float] * operands, ctypes.c_float
    return function


def _apply(name: str, *operands: np.ndarray) -> np.ndarray:
    """Each distinct input is computed once, so floats that come from codes cost no more than a table of those codes."""
    if operands[0].dtype == np.float64:
        return _in_float64(name)(*operands)
    count, function = len(operands), _function(name, len(operands))
    bits = np.stack([x.ravel() for x in operands], -1, dtype=np.float32).view(f"u{4 * count}")
    distinct, places = np.unique(bits, return_inverse=True)
    results = [function(*row) for row in distinct.view(np.float32).reshape(-1, count).tolist()]
    return np.array(results, np.float32)[places.ravel()].reshape(operands[0].shape)


cos, erfc, exp, expm1, log, power, sin, tanh = (
    functools.partial(_apply, name) for name in ("cos", "erfc", "exp", "expm1", "log", "pow", "sin", "tanh")
)


def on_host(function: Callable[..., np.ndarray], *operands: Array) -> Array:
    """Apply an elementwise NumPy function to float32 arrays that may be traced. It has no gradient."""

    def call(*arrays: Array) -> np.ndarray:
        with np.errstate(all="ignore"):
            return function(*map(np.asarray, arrays)).astype(np.float32)

    arrays = jnp.broadcast_arrays(*jax.lax.stop_gradient(operands))
    result = jax.ShapeDtypeStruct(arrays[0].shape, np.float32)
    return jax.pure_callback(call, result, *arrays, vmap_method="broadcast_all")
