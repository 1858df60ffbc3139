"""The C library's float32 functions, called on the host. The runtimes build their tables with the same functions.

They are not always correctly rounded, and NumPy's and XLA's differ from them in the last bit.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np


@functools.cache
def _function(name: str) -> Callable[[float], float]:
    try:
        function = getattr(ctypes.CDLL("libm.so.6"), f"{name}f")
    except OSError:  # This is not Linux, so the correctly rounded result is the best guess.
        return getattr(np, name)
    function.argtypes, function.restype = [ctypes.c_float], ctypes.c_float
    return function


def _apply(name: str, x: np.ndarray) -> np.ndarray:
    if x.dtype == np.float64:
        return getattr(np, name)(x)
    return np.array([*map(_function(name), x.ravel().tolist())], np.float32).reshape(x.shape)


def exp(x: np.ndarray) -> np.ndarray:
    return _apply("exp", x)


def tanh(x: np.ndarray) -> np.ndarray:
    return _apply("tanh", x)


def expm1(x: np.ndarray) -> np.ndarray:
    return _apply("expm1", x)
