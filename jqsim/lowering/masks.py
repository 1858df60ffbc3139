"""The pass that keeps a fixed mask from spending the range of the scores that it hides.

Models hide scores from a softmax or a maximum by replacing them with a large negative number, or by adding one. A range
that held that number would round all the other scores to one code. So the mask becomes a MINIMUM with a constant, which
saturates to the top code where a score is kept and to the bottom code where it is hidden.
"""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jqsim.ir.composite import Part
from jqsim.ir.expressions import Expr, compact, evaluate, literal
from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import Layer, rewrite
from jqsim.ops.binary import Minimum
from jqsim.ops.builder import Affine, Builder, before_rearranging
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.movement import Reshape, Transpose
from jqsim.ops.pooling import MaxPool
from jqsim.ops.softmax import Softmax

HIDDEN_SCORE = np.float32(-1e9)
# An offset hides a score if it is at most this. Before a maximum it must be far lower, since images are often shifted
# by about 100.
SOFTMAX_MASK, SURELY_A_MASK = -100.0, -1e4
_ERASING = -1e8  # In float32, adding this leaves nothing of a score.


def saturate_masks(model: FloatModel) -> FloatModel:
    """Replace each fixed mask before a softmax or a maximum by a MINIMUM."""
    return rewrite(model, functools.partial(_saturate_masks, model))


def _saturate_masks(model: FloatModel, layer: Layer, uses: Counter[Layer]) -> Layer:
    if not isinstance(layer.op, Softmax | MaxPool):
        return layer
    scores, is_softmax = layer.inputs[0], isinstance(layer.op, Softmax)
    limit = SOFTMAX_MASK if is_softmax else SURELY_A_MASK
    erased, lowered = np.zeros(scores.shape, bool), np.zeros(scores.shape, bool)
    x, later = scores, list[Layer]()
    while uses[x] == 1 and isinstance(x.op, Reshape | Transpose | Affine):
        if isinstance(x.op, Affine):
            if masks := _remove_mask(model, x, limit, added=is_softmax):
                erased |= _rearranged(masks[0], later)
                lowered |= _rearranged(masks[1], later)
            gain = x.inputs[1].scalar
            if gain is None or gain <= 0:
                break
            limit /= gain  # A temperature after a mask weakens it.
        x, later = x.inputs[0], [x, *later]
    # Lowering all of a row's scores by the same amount leaves their softmax as it is.
    hidden = erased | (lowered & ~(erased | lowered).all(-1, keepdims=True))
    if hidden.any():
        ceiling = literal(np.where(compact(hidden), HIDDEN_SCORE, np.float32(np.inf)))
        layer.inputs[0] = Builder(layer.origin).binary(Minimum(), scores, ceiling)
        before_rearranging(layer.inputs[0]).part = Part(layer.name, "masked")
    return layer


def _remove_mask(model: FloatModel, affine: Layer, limit: float, added: bool) -> tuple[np.ndarray, np.ndarray] | None:
    """If this layer is a mask, make it pass every score, and return the scores that it erased and that it lowered.

    A mask that only lowers scores counts if `added` is set.
    """
    gain, offset = (_fixed_value(model, constant) for constant in affine.inputs[1:])
    if gain is None or offset is None:
        return None
    gain, offset = np.broadcast_to(gain, affine.shape), np.broadcast_to(offset, affine.shape)
    hidden = offset <= limit
    erased = hidden & ((gain == 0) | (offset <= _ERASING))
    if not added or (offset[~hidden] <= limit / 2).any() or hidden.all():  # It is a ramp or a shift.
        hidden = erased
    if not hidden.any():
        return None
    neutral = np.where(hidden, 1, gain), np.where(hidden, 0, offset)
    affine.inputs[1:] = [literal(compact(values).astype(np.float32)) for values in neutral]
    return erased, hidden & ~erased


def _fixed_value(model: FloatModel, constant: Expr) -> np.ndarray | None:
    """The constant's value, unless it trains."""
    if not model.trainable.isdisjoint(constant.paths):
        return None
    return np.asarray(evaluate([constant], model.variables)[0]) if constant.paths else constant.known


def _rearranged(values: np.ndarray, layers: Sequence[Layer]) -> np.ndarray:
    for layer in layers:
        values = values.transpose(layer.op.order) if isinstance(layer.op, Transpose) else values.reshape(layer.shape)
    return values


def zero_hidden_probabilities(model: FloatModel) -> FloatModel:
    """In attention, apply a fixed mask to the probabilities too.

    The int16 softmax gives even the bottom code a probability of a step or two. Without this, a decoder would see a
    little of the future, and could not run one step at a time with the same integers.
    """
    return rewrite(model, _zero_hidden_probabilities)


def _zero_hidden_probabilities(layer: Layer, _: Counter[Layer]) -> Layer:
    if not isinstance(layer.op, BatchMatmul):
        return layer
    reader = layer
    while isinstance(reader.inputs[0].op, Reshape | Transpose):
        reader = reader.inputs[0]
    softmax = reader.inputs[0]
    masking = before_rearranging(softmax.inputs[0]) if isinstance(softmax.op, Softmax) else None
    if masking and masking.part and isinstance(masking.op, Minimum):
        hidden = np.broadcast_to(masking.inputs[1].known < 0, masking.shape).reshape(softmax.shape)
        ceiling = np.where(compact(hidden & ~hidden.all(-1, keepdims=True)), np.float32(0), np.float32(np.inf))
        reader.inputs[0] = Builder(softmax.origin).binary(Minimum(), softmax, literal(ceiling))
        before_rearranging(reader.inputs[0]).part = Part(softmax.name, "zeroed")
    return layer


def refuse_infinite_offsets(model: FloatModel) -> FloatModel:
    """Refuse a mask of infinities that `saturate_masks` has left, as no code stands for those."""
    for node in model.graph.nodes:
        offset = model.weights[node.inputs[2]].known if isinstance(node.op, Affine) else None
        if offset is not None and np.isinf(offset).any():
            raise model.origins[node.output].refuse(
                "it sets values to infinity",
                "A mask of -inf must be read only by a softmax or a maximum. Otherwise apply it outside the model.",
            )
    return model
