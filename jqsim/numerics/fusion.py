"""Keep XLA from fusing where that costs time or changes a result."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics.backends import by_backend

Arrays = TypeVar("Arrays")  # An array, or a pytree of arrays.


def once(x: Arrays) -> Arrays:
    """The arrays `x`, computed once and stored.

    XLA takes integer operations for free, and copies them into every fusion that reads their result.
    Along a chain of residual additions, that makes compile time and run time quadratic in depth.
    """
    if jax.__version_info__ >= (0, 11, 2):
        return lax.optimization_barrier(x)
    # Older CPU back ends drop a barrier before they fuse, but nothing fuses across a conditional.
    return by_backend(x, cpu=_through_conditional, other=lax.optimization_barrier)


def _through_conditional(x: Arrays) -> Arrays:
    return lax.cond(lax.optimization_barrier(True), lambda x: x, lambda x: jax.tree.map(_other, x), x)


def _other(x: Array) -> Array:
    """This never runs. It only has to differ from `x`, so that XLA keeps the conditional."""
    return lax.neg(x) if jnp.issubdtype(x.dtype, jnp.floating) else lax.bitwise_not(x)


def rounded(x: Array) -> Array:
    """The float32 `x`, kept from merging with what reads it, as a product does with a sum into an FMA.

    The detour through integers changes one NaN into another, so no compiler can remove it.
    """
    bits = jnp.minimum(lax.bitcast_convert_type(x, jnp.uint32), np.uint32(2**32 - 2))
    return lax.bitcast_convert_type(bits, jnp.float32)
