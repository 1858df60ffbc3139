"""Work out the true shapes in a file that was converted with a free batch size.

Such a file declares a length of 1 for every axis that depends on the batch, even where the length for one row is more,
as after a SPACE_TO_BATCH_ND or a reshape to [-1, features]. LiteRT works the shapes out again when it runs, and so does
this module. TFLite Micro trusts the file, so saving puts the true shapes in it.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jqsim.engine.structure import check_size
from jqsim.errors import Error
from jqsim.formats.tflite.builtins import BUILTINS
from jqsim.formats.tflite.builtins.control import VARIABLE_BUILTINS
from jqsim.formats.tflite.builtins.record import Builtin, StoredOperator
from jqsim.formats.tflite.tables import ABSENT, integers
from jqsim.ir.op import Op, activate
from jqsim.ir.tensor import Shape
from jqsim.ops.binary import Binary
from jqsim.ops.movement import Movement
from jqsim.ops.reductions import Reduction
from jqsim.ops.unscaled import BroadcastArgs, Cast, Range, ShapeOf

_MOST_FOLLOWED = 64  # A computed list of lengths or axes is never longer than this.


def with_true_shapes(operators: Iterable[StoredOperator]) -> Iterator[StoredOperator]:
    """Yield a subgraph's operators, each after its outputs have been given their true shapes in `file.tensors`.

    Each operator also learns the values of the operands that the file computes from shapes and constants alone.
    """
    computed: dict[int, np.ndarray] = {}
    for operator in operators:
        stored, builtin = dataclasses.replace(operator, computed=computed), BUILTINS.get(operator.name)
        if builtin and builtin not in VARIABLE_BUILTINS and not builtin.bodies and stored.outputs:
            try:
                _resize_outputs(builtin, stored)
                _compute(builtin, stored, computed)
            except Error:
                pass  # The declared shapes stay, and reading the operator or checking its shapes names the fault.
        yield stored


def _shapes(stored: StoredOperator, op: Op, operands: Sequence[int]) -> Sequence[Shape]:
    """Only a bias can be absent, and it has one entry for each of the output's channels."""
    absent = stored.output_shape[-1:]
    return op.shapes(*(absent if index == ABSENT else stored.file.tensors[index].shape for index in operands))


def _resize_outputs(builtin: Builtin, stored: StoredOperator) -> None:
    tensors = stored.file.tensors
    if not any(-1 in integers(stored.file.stored[index]["ShapeSignature"]) for index in stored.outputs):
        return
    shapes = [builtin.output_shape(stored)] if builtin.output_shape else _shapes(stored, *builtin.read(stored))
    for index, shape in zip(stored.outputs, shapes, strict=False):
        resized = dataclasses.replace(tensors[index], shape=tuple(shape))
        check_size(resized)
        tensors[index] = resized


def _compute(builtin: Builtin, stored: StoredOperator, computed: dict[int, np.ndarray]) -> None:
    """Add the operator's outputs to `computed`, if they are a few plain integers that no input can change."""
    results = [stored.file.tensors[index] for index in stored.outputs]
    if any(y.scaled or y.dtype not in ("int32", "int64") or y.size > _MOST_FOLLOWED for y in results):
        return
    op, operands = builtin.read(stored)
    if isinstance(op, ShapeOf):
        computed[stored.outputs[0]] = np.array(stored.tensor(0).shape, np.int32)
        return
    if not isinstance(op, Movement | Binary | Reduction | Cast | Range | BroadcastArgs):
        return
    values = [stored.values(index) for index in operands]
    known = [x.astype(np.int32) for x in values if x is not None and x.dtype.kind == "i" and x.size <= _MOST_FOLLOWED]
    if len(known) == len(values) and list(_shapes(stored, op, operands)) == [y.shape for y in results]:
        with jax.core.eval_context():
            for index, y in zip(stored.outputs, op.references(*map(jnp.asarray, known)), strict=True):
                computed[index] = np.asarray(y if op.activation == "none" else activate(y, op.activation), np.int32)
