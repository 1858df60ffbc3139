"""Two's-complement integers of any width, as lists of uint32 arrays with the low word first.

JAX has 64-bit integers only under a flag, and none wider, so sums and products past 32 bits are built here.
XLA defines a shift by 32 or more to move every bit out, and the shifts below rely on that.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Words = list[Array]


def unsigned(x: Array) -> Array:
    return x.astype(jnp.uint32)


def signed(x: Array) -> Array:
    return x.astype(jnp.int32)


def mulhi(a: Array, b: Array) -> Array:
    """Return the high 32 bits of the 64-bit product of two int32s or two uint32s."""
    # In older versions, lax.mulhi is missing or fails to compile for several devices.
    if jax.__version_info__ >= (0, 12):
        return lax.mulhi(*jnp.broadcast_arrays(a, b))
    # JAX truncates a 64-bit constant after the x64 context has ended, so the shift count is computed from an operand.
    a, b, count = jnp.broadcast_arrays(a, b, (a & 0) + 32)
    with jax.enable_x64():
        x, y, count = (lax.convert_element_type(v, np.dtype(f"{a.dtype.kind}8")) for v in (a, b, count))
        return lax.convert_element_type(lax.shift_right_logical(lax.mul(x, y), count), a.dtype)


def constant(value: int, count: int) -> Words:
    return [jnp.asarray(np.uint32((value >> 32 * i) & 0xFFFFFFFF)) for i in range(count)]


def is_negative(a: Words) -> Array:
    return signed(a[-1]) < 0


def extend(a: Words, count: int) -> Words:
    """Sign-extend to `count` words."""
    return a + [unsigned(signed(a[-1]) >> 31)] * (count - len(a))


def select(condition: Array, a: Words, b: Words) -> Words:
    return [jnp.where(condition, x, y) for x, y in zip(a, b, strict=True)]


def add(a: Words, b: Words, carry_in: bool = False) -> Words:
    total, carry = [], jnp.asarray(carry_in)
    for x, y in zip(a, b, strict=True):
        word = x + y + unsigned(carry)
        carry = jnp.where(carry, word <= x, word < x)
        total.append(word)
    return total


def subtract(a: Words, b: Words) -> Words:
    return add(a, [~word for word in b], carry_in=True)


def multiply(a: Words, factor: Array) -> Words:
    """Multiply `a` by an unsigned word, modulo the width of `a`."""
    highs = constant(0, 1) + [mulhi(word, factor) for word in a[:-1]]
    return add([word * factor for word in a], highs)


def shift_left(a: Words, count: Array | int) -> Words:
    """Shift left by 0 to 32 bits."""
    below = constant(0, 1) + a[:-1]
    return [(word << count) | (low >> (32 - count)) for word, low in zip(a, below, strict=True)]


def shift_right(a: Words, count: Array | int) -> Words:
    """Compute floor(a / 2**count), for any count >= 0."""
    size = len(a)
    n = unsigned(jnp.minimum(count, 32 * size - 1))
    padded = extend(a, 2 * size)
    moved = padded[: size + 1]
    for skip in range(1, size):
        moved = select((n >> 5) == skip, padded[skip : skip + size + 1], moved)
    return [(moved[i] >> (n & 31)) | (moved[i + 1] << (32 - (n & 31))) for i in range(size)]


def clamp(a: Words, low: int, high: int) -> tuple[Words, Array]:
    """Clamp `a` to [low, high], and also return whether it was inside that range. `a` needs a spare top bit."""
    floor, ceiling = constant(low, len(a)), constant(high, len(a))
    under, over = is_negative(subtract(a, floor)), is_negative(subtract(ceiling, a))
    return select(under, floor, select(over, ceiling, a)), ~(under | over)
