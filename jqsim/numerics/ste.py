"""The straight-through estimator (STE), which gives exact integer results a gradient."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
def ste(exact: Array, surrogate: Array) -> Array:
    """Return the value of `exact`, with the derivative of `surrogate`.

    The usual `s + stop_gradient(e - s)` rounds twice and is not always `e`. Here the surrogate's
    value is never read, so XLA also drops the work of computing it.
    """
    return exact


@ste.defjvp
def _ste_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return ste(*primals), tangents[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_finite_slopes(function: Callable[..., Array], *operands: Array) -> Array:
    """Apply an elementwise function to operands of one shape, with a slope of 0 wherever it has no finite one.

    Rounding can move an input to such a place, as to 0 for a logarithm.
    """
    return function(*operands)


@with_finite_slopes.defjvp
def _finite_jvp(
    function: Callable[..., Array], primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    y, pull_back = jax.vjp(function, *primals)
    slopes = (jnp.where(jnp.isfinite(slope) & jnp.isfinite(y), slope, 0) for slope in pull_back(jnp.ones_like(y)))
    return y, functools.reduce(jnp.add, map(jnp.multiply, slopes, tangents))
