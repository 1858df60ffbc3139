"""Join many small arrays into one, and cut it up again, in a way that XLA compiles quickly.

XLA compiles each distinct loop once, and two slices at different fixed offsets are distinct loops. Here the offsets
are hidden from the compiler, so all pieces of one shape share their code, and so does whatever is fused with them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.numerics.fusion import once

Shapes = Sequence[tuple[int, ...]]


def _starts(sizes: Sequence[int]) -> list[np.int32]:
    return list(np.cumsum([0, *sizes], dtype=np.int32)[:-1])


def split(vector: Any, shapes: Shapes) -> list[Any]:
    """Cut a vector into consecutive pieces of these shapes. A NumPy vector gives NumPy pieces."""
    if not shapes:
        return []
    if isinstance(vector, np.ndarray):
        pieces = np.split(vector, _starts([math.prod(shape) for shape in shapes])[1:])
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    return _split(vector, tuple(shapes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _split(vector: Array, shapes: Shapes) -> list[Array]:
    starts = once(_starts([math.prod(shape) for shape in shapes]))
    return [
        lax.reshape(lax.dynamic_slice(vector, [start], [math.prod(shape)], allow_negative_indices=False), shape)
        for start, shape in zip(starts, shapes, strict=True)
    ]


@_split.defjvp
def _split_jvp(shapes: Shapes, primals: tuple[Array], tangents: tuple[Array]) -> tuple[list[Array], list[Array]]:
    """The tangent is cut at fixed offsets, because the transpose of that is a single concatenation."""
    pieces = lax.split(tangents[0], [math.prod(shape) for shape in shapes])
    return _split(primals[0], shapes), [lax.reshape(piece, shape) for piece, shape in zip(pieces, shapes, strict=True)]


@jax.custom_jvp
def join(arrays: Sequence[Array]) -> Array:
    """The elements of all the arrays, in one vector."""
    return lax.concatenate([lax.reshape(array, (array.size,)) for array in arrays], 0)


@join.defjvp
def _join_jvp(primals: tuple[Sequence[Array]], tangents: tuple[Sequence[Array]]) -> tuple[Array, Array]:
    """The tangent is written as a sum, because the transpose of each term is one slice at a hidden offset."""
    vector = join(primals[0])
    zeros, starts = jnp.zeros_like(vector), once(_starts([array.size for array in primals[0]]))
    one = jnp.ones_like(vector, shape=())  # With explicit sharding, it puts each piece on the vector's mesh.
    terms = (
        lax.dynamic_update_slice(zeros, tangent.reshape(-1) * one, [start], allow_negative_indices=False)
        for tangent, start in zip(tangents[0], starts, strict=True)
    )
    return vector, functools.reduce(lax.add, terms)


def take(values: Any, indices: np.ndarray) -> Array:
    """`values[indices]`, without the code that would handle indices out of range."""
    found = jnp.asarray(values).at[indices.ravel()].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return found.reshape(*indices.shape, *values.shape[1:])


def raise_at(values: Array, indices: np.ndarray, minimums: Array) -> Array:
    """`values`, with each of `values[indices]` raised to its minimum. An index may repeat."""
    return values.at[indices].max(minimums, mode="promise_in_bounds", wrap_negative_indices=False)
