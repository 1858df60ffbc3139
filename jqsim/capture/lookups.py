"""Patterns for an embedding: a table of weights, indexed by an integer input."""

import jax.numpy as jnp

from jqsim.capture.context import Context, made_by, scalar_of
from jqsim.capture.equations import TracedArray
from jqsim.ir.expressions import Expr
from jqsim.ir.rewriter import Layer
from jqsim.numerics.arrays import is_float
from jqsim.ops.indexing import Gather


def table_lookup(context: Context) -> Layer | None:
    """A gather that takes whole slices along one axis of a table, as `table[ids]` and `jnp.take` do."""
    if context.equation.name != "gather":
        return None
    table, indices = context.equation.inputs
    numbers = context.param("dimension_numbers")
    if not isinstance(table, Expr) or not is_float(context.value) or len(numbers.start_index_map) != 1:
        return None
    (axis,), ids_shape = numbers.start_index_map, indices.shape[:-1]
    other_axes = (*range(axis), *range(axis + len(ids_shape), len(context.value.shape)))
    takes_whole_slices = (
        tuple(context.param("slice_sizes")) == (*table.shape[:axis], 1, *table.shape[axis + 1 :])
        and tuple(numbers.collapsed_slice_dims) == (axis,)
        and tuple(numbers.offset_dims) == other_axes
        and not numbers.operand_batching_dims
    )
    if not takes_whole_slices:
        return None
    ids = context.reshape(context.translate(indices), ids_shape or (1,))
    return context.reshape(context.add(Gather(int(axis)), table, ids), context.value.shape)


def wrapped_index(context: Context) -> Layer | None:
    """`where(i < 0, i + size, i)`, which JAX puts before a lookup so that negative indices count from the end.

    The runtimes have no negative indices, and calibration refuses them, so this is just `i`.
    """
    if context.equation.name != "select_n" or not jnp.issubdtype(context.value.dtype, jnp.integer):
        return None
    which, index, *others = context.equation.inputs
    test, shifted = made_by(which, "lt"), made_by(others[0], "add") if len(others) == 1 else None
    if test is None or shifted is None or not isinstance(index, TracedArray):
        return None
    if test.inputs[0] is index and shifted.inputs[0] is index and scalar_of(test.inputs[1]) == 0:
        return context.translate(index)
    return None
