"""The largest few of some values, with equal ones in the order that GCC's `std::partial_sort` leaves them in.

That sort is not stable. It keeps the largest values so far in a heap, whose root is the least of them.
"""

import jax.numpy as jnp
from jax import Array, lax


def largest(values: Array, count: int) -> Array:
    """The indices of the `count` largest entries of a vector, from the largest down."""
    if count == 1:
        return jnp.argmax(values, keepdims=True).astype(jnp.int32)

    def insert(heap: Array, top: Array, length: Array | int, index: Array) -> Array:
        """Replace the entry at `top`: the hole sinks to a leaf, and rises again to where the new entry belongs."""
        hole = top
        for _ in range(count.bit_length() - 1):
            left, right = 2 * hole + 1, 2 * hole + 2
            child = jnp.where((right < length) & (values[heap[right]] <= values[heap[left]]), right, left)
            child = jnp.where(left < length, child, hole)
            heap, hole = heap.at[hole].set(heap[child]), child
        for _ in range(count.bit_length() - 1):
            parent = (hole - 1) // 2
            parent = jnp.where((hole > top) & (values[heap[parent]] > values[index]), parent, hole)
            heap, hole = heap.at[hole].set(heap[parent]), parent
        return heap.at[hole].set(index)

    def build(heap: Array, parent: Array) -> tuple[Array, None]:
        return insert(heap, parent, count, heap[parent]), None

    def offer(heap: Array, index: Array) -> tuple[Array, None]:
        return jnp.where(values[index] > values[heap[0]], insert(heap, root, count, index), heap), None

    def retire(heap: Array, last: Array) -> tuple[Array, None]:
        return insert(heap.at[last].set(heap[0]), root, last, heap[last]), None

    root, indices = jnp.int32(0), jnp.arange(len(values), dtype=jnp.int32)
    heap, _ = lax.scan(build, indices[:count], indices[: count // 2], reverse=True)
    heap, _ = lax.scan(offer, heap, indices[count:])
    return lax.scan(retire, heap, indices[1:count], reverse=True)[0]
