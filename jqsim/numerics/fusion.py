"""Keep XLA from fusing where that costs time or changes a result, and fuse a multiply-add where a runtime does."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics.backends import by_backend

_BARRIERS_HOLD = jax.__version_info__ >= (0, 11, 2)  # Older CPU back ends drop a barrier before they fuse.
Arrays = TypeVar("Arrays")  # An array, or a pytree of arrays.


def once(x: Arrays) -> Arrays:
    """The integers `x`, computed once and stored.

    XLA takes integer operations for free, and copies them into every fusion that reads their result.
    Along a chain of residual additions, that makes compile time and run time quadratic in depth.
    """
    if _BARRIERS_HOLD:
        return lax.optimization_barrier(x)
    # Nothing fuses across a conditional.
    return by_backend(x, cpu=_through_conditional, other=lax.optimization_barrier)


def _through_conditional(x: Arrays) -> Arrays:
    return lax.cond(lax.optimization_barrier(True), lambda x: x, lambda x: jax.tree.map(lax.bitwise_not, x), x)


def floats_once(x: Array) -> Array:
    """As `once`, for floats. It may turn a denormal into 0, and one NaN into another."""
    if _BARRIERS_HOLD:
        return lax.optimization_barrier(x)
    # XLA takes a division for expensive, so it does not copy one, and that compiles much faster than a conditional.
    return x / jnp.where(x == 0, 2, 1).astype(x.dtype)


def rounded(x: Array) -> Array:
    """The float32 `x`, kept from merging with what reads it, as a product does with a sum into an FMA.

    The detour through integers changes one NaN into another, so no compiler can remove it.
    """
    bits = jnp.minimum(lax.bitcast_convert_type(x, jnp.uint32), np.uint32(2**32 - 2))
    return lax.bitcast_convert_type(bits, jnp.float32)


def multiply_add(a: Any, b: Any, c: Any, fused: bool) -> Any:
    """Compute a * b + c in float32, in NumPy or in JAX. It rounds once if `fused`, and otherwise after each step."""
    on_host = not any(isinstance(x, Array) for x in (a, b, c))
    if not fused:
        return (a * b if on_host else rounded(a * b)) + c
    xp: Any = np if on_host else jnp
    with jax.enable_x64():  # No 64-bit value leaves this block.
        a, b, c = (xp.asarray(x, np.float32).astype(np.float64) for x in (a, b, c))
        product = a * b  # This is exact.
        total = product + c
        error = (product - (total - (total - product))) + (c - (total - product))  # Knuth's two-sum.
        # An inexact total is moved to its odd neighbour, so that it cannot pass for a tie between two float32s.
        bits = total.view(np.int64)
        moves = (xp.abs(error) > 0) & (bits & 1 == 0)
        neighbour = xp.where((error > 0) == (total > 0), bits + 1, bits - 1)
        return xp.where(moves, neighbour, bits).view(np.float64).astype(np.float32)
