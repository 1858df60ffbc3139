"""64-bit integers that survive a `jit` boundary."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import Error
from jqsim.numerics import words
from jqsim.numerics.arrays import as_array, is_float, is_traced
from jqsim.numerics.dtypes import IntType
from jqsim.numerics.words import Words


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Wide:
    """The integers `high * 2**32 + low`, as a pytree. `np.asarray` gives them back as int64."""

    low: Array
    high: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    def __getitem__(self, index: Any) -> "Wide":
        return Wide(self.low[index], self.high[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        joined = (np.asarray(self.high, np.int64) << 32) | np.asarray(self.low, np.int64)
        return np.asarray(joined, dtype)


def wide(x: Any) -> Wide:
    """Split integers of up to 64 bits into two words, so that `jit`, `vmap` and `scan` keep them whole.

    >>> import jax, numpy as np, jqsim as jq
    >>> halve = jax.jit(lambda acc: jq.rescale(acc, jq.FixedScale(1, 41)))
    >>> int(halve(jq.wide(np.int64(10 << 40))))
    5
    """
    if isinstance(x, Wide):
        return x
    x = as_array(x, "x")
    if is_float(x):
        raise Error(f"jq.wide takes integers, not {x.dtype}. Round first, with jq.cast(x, 'int48').")
    if x.dtype.itemsize == 8:
        if x.dtype == np.uint64 and not is_traced(x) and x.size and int(x.max()) >> 63:
            raise Error(f"{x.max()} does not fit a signed 64-bit integer. Keep values below 2**63.")
        return Wide(jnp.asarray(x.astype(np.uint32)), jnp.asarray((x >> 32).astype(np.int32)))
    x = jnp.asarray(x)
    if x.dtype == jnp.uint32:
        return Wide(x, jnp.zeros_like(x, jnp.int32))
    return Wide(words.unsigned(words.signed(x)), words.signed(x) >> 31)


def to_words(x: Wide) -> Words:
    """Convert to three words. The spare word keeps a difference or a product with 31 bits from overflowing."""
    return words.extend([x.low, words.unsigned(x.high)], 3)


def from_words(a: Words, dtype: IntType) -> Array | Wide:
    """Convert words that hold a value of `dtype` to that type's storage."""
    low, high = jnp.broadcast_arrays(a[0], words.signed(a[1]))
    return Wide(low, high) if dtype.bits > 32 else words.signed(low).astype(dtype.storage)


def shifted_sum(terms: Iterable[tuple[Array | Wide, int]]) -> Wide:
    """Sum `x * 2**n` over the pairs (x, n), modulo 2**64."""
    parts = (words.shift_left(to_words(wide(x))[:2], n) for x, n in terms)
    low, high = jnp.broadcast_arrays(*functools.reduce(words.add, parts))
    return Wide(low, words.signed(high))


def from_float(x: Array) -> Wide:
    """Convert whole-numbered floats exactly. Magnitudes saturate at 2**62."""
    size = jnp.minimum(jnp.abs(x), 2.0**62)
    high = jnp.floor(size * 2.0**-32)
    parts = [words.unsigned(size - high * 2.0**32), words.unsigned(high)]
    low, high = words.select(x < 0, words.subtract(words.constant(0, 2), parts), parts)
    return Wide(low, words.signed(high))


def to_float(x: Wide) -> Array:
    """Convert to the nearest float32, rounding only once."""
    parts = to_words(x)
    low, high, _ = words.select(x.high < 0, words.subtract(words.constant(0, 3), parts), parts)
    # Keep the top 32 bits, and let the last one say whether any bit below it was set.
    drop = 32 - jax.lax.clz(high)
    top = (high << (32 - drop)) | (low >> drop) | words.unsigned((low << (32 - drop)) != 0)
    size = top.astype(jnp.float32) * jax.lax.bitcast_convert_type((drop + 127) << 23, jnp.float32)
    return jnp.where(x.high < 0, -size, size)


def deliver(result: Any, given: Any) -> Any:
    """Convert a 48-bit result to NumPy int64, unless it is being traced or the caller passed a `Wide`."""
    if isinstance(result, Wide) and not isinstance(given, Wide) and not is_traced(result):
        return np.asarray(result)
    return result
