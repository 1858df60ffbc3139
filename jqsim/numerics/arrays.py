"""Convert and check a caller's numbers without losing precision.

Python numbers and NumPy arrays stay on the host here, because JAX would cut them to 32 bits.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqsim.errors import Error

AnyArray = Any  # A NumPy or a JAX array.


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_array(x: Any, what: str) -> AnyArray:
    """Return `x` as an array of its own type. Python numbers become float64 or int64."""
    if hasattr(x, "__jax_array__") or is_traced(x):
        x = jnp.asarray(x[...] if hasattr(x, "__jax_array__") else x)
    elif not isinstance(x, jax.Array):
        try:
            x = np.asarray(x)
        except (TypeError, ValueError) as error:
            raise Error(f"{what} must be a number or a rectangular array: {error}") from None
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise Error(f"{what} must hold real numbers of at most 64 bits, but its type is {x.dtype}.")
    return x


def is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and bool(jnp.issubdtype(x.dtype, jnp.floating))


def is_host_float64(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == np.float64


def as_float(x: AnyArray) -> jax.Array:
    """Convert `x` to a JAX float32 array. A JAX float64 array keeps its type."""
    keep = isinstance(x, jax.Array) and x.dtype == np.float64
    return jnp.asarray(x) if keep else jnp.asarray(x.astype(np.float32))


def check_channels(what: str, shape: tuple[int, ...], data_shape: tuple[int, ...]) -> None:
    """Refuse a per-channel argument that does not broadcast against the data."""
    if shape in ((), data_shape[-1:]):
        return
    try:
        np.broadcast_shapes(shape, data_shape)
    except ValueError:
        raise Error(
            f"{what} has shape {shape} and the data has shape {data_shape}. "
            "Give one value, or one for each channel of the last axis."
        ) from None


def as_scale(x: Any, what: str, allow_zero: bool = False) -> AnyArray:
    """Check a scale and return it as a float array. The values of a traced scale cannot be checked."""
    x = as_array(x, what)
    if not is_float(x):
        x = x.astype(np.float32) if is_traced(x) else np.asarray(x, np.float64)
    if not is_traced(x):
        values = np.asarray(x, np.float64)
        good = np.isfinite(values) & ((values >= 0) if allow_zero else (values > 0))
        if not good.all():
            need = "zero or more" if allow_zero else "above zero"
            raise Error(f"{what} must be finite and {need}, but holds {values[~good].flat[0]}.")
    return x


def as_zero_point(x: Any, what: str, data_shape: tuple[int, ...], low: int, high: int) -> AnyArray:
    """Check that a zero point holds whole numbers in [low, high], and return it as int32.

    Traced floats are returned unchanged.
    """
    if type(x) is int and low <= x <= high:  # This is the usual case, and the checks below take 20 microseconds.
        return np.asarray(x, np.int32)
    x = as_array(x, what)
    check_channels(what, x.shape, data_shape)
    if is_traced(x):
        return x if is_float(x) else x.astype(np.int32)
    x = np.asarray(x)
    values = x.astype(np.float64)
    good = (values == np.floor(values)) & (values >= low) & (values <= high)
    if not good.all():
        raise Error(f"{what} must be a whole number from {low} to {high}, but holds {x[~good].flat[0]}.")
    return x.astype(np.int32)
