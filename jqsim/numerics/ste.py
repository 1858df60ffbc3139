"""The straight-through estimator (STE), which gives exact integer results a gradient."""

import jax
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
