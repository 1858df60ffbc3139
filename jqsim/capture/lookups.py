"""Patterns for indices that depend on the input: an embedding, a pick of steps, and the arithmetic before those."""

import math

import jax.numpy as jnp
import numpy as np

from jqsim.capture.context import Context, made_by, scalar_of
from jqsim.capture.equations import TracedArray
from jqsim.capture.truth import compare_integers
from jqsim.ir.expressions import Expr, literal
from jqsim.ir.rewriter import Layer
from jqsim.numerics.arrays import is_float
from jqsim.ops.binary import Add, Mul, Sub
from jqsim.ops.indexing import Gather
from jqsim.ops.matmul import BatchMatmul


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


def pick_steps(context: Context) -> Layer | None:
    """A gather from an activation along one axis, at computed indices, such as that of each row's last token.

    TFLite Micro's GATHER takes no int16, so this is a product with a one-hot matrix.
    """
    if context.equation.name != "gather" or not all(isinstance(x, TracedArray) for x in context.equation.inputs):
        return None
    (x, indices), numbers = context.equation.inputs, context.param("dimension_numbers")
    picked = [axis for axis, size in enumerate(context.param("slice_sizes")) if size < x.shape[axis]]
    if (
        len(picked) != 1
        or not is_float(x)
        or picked[0] not in {*numbers.start_index_map} & {*numbers.collapsed_slice_dims}
    ):
        return None
    axis, count, shape = picked[0], math.prod(indices.shape[:-1]), context.value.shape
    column = numbers.start_index_map.index(axis)
    places = context.slice(
        context.reshape(context.translate(indices), (1, count, indices.shape[-1])), {2: range(column, column + 1)}
    )
    one_hot = compare_integers(context, "eq", places, literal(np.arange(x.shape[axis], dtype=np.int32)))
    moved = context.transpose(context.translate(x), [axis, *(i for i in range(len(x.shape)) if i != axis)])
    rows = context.add(BatchMatmul(), one_hot, context.reshape(moved, (1, x.shape[axis], math.prod(moved.shape[1:]))))
    order = [*(i for i in range(len(shape)) if i not in numbers.offset_dims), *numbers.offset_dims]
    return context.transpose(context.reshape(rows, [shape[i] for i in order]), np.argsort(order).tolist())


def rotated_index(context: Context) -> Layer | None:
    """`(positions + length) % steps`, with which Flax reverses sequences of unequal lengths.

    A length is at most the number of steps, so one subtraction gives the remainder.
    """
    total = made_by(context.equation.inputs[0], "add") if context.equation.name == "rem" else None
    if total is None or not context.gives_integers:
        return None
    steps = scalar_of(context.equation.inputs[1])
    positions = [x.known for x in total.inputs if isinstance(x, Expr) and x.known is not None]
    if not steps or not positions or not np.array_equal(np.unique(positions[0]), np.arange(steps)):
        return None
    x, limit = context.operand(), literal(np.int32(steps))
    past_the_end = context.cast(compare_integers(context, "ge", x, limit), "int32")
    return context.binary(Sub(), x, context.binary(Mul(), past_the_end, limit))


def counted_index(context: Context) -> Layer | None:
    """An exact sum or running sum of integers along one axis, such as a count of tokens, by doubling shifts."""
    name, params = context.equation.name, context.equation.params
    axes = (
        [params["axis"]]
        if name == "cumsum" and not params["reverse"]
        else params["axes"]
        if name == "reduce_sum"
        else []
    )
    if not context.gives_integers or len(axes) != 1:
        return None
    x, axis = context.operand(), int(axes[0])
    size = x.shape[axis]
    for shift in (1 << power for power in range((size - 1).bit_length())):
        x = context.binary(
            Add(), x, context.pad(x, [(shift, -shift) if i == axis else (0, 0) for i in range(len(x.shape))])
        )
    return (
        x if name == "cumsum" else context.reshape(context.slice(x, {axis: range(size - 1, size)}), context.value.shape)
    )
