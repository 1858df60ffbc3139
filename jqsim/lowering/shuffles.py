"""The pass that finds pixel shuffles and their inverse, which cuts an image into patches."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from jqsim.ir.expressions import apply
from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import Layer, rewrite
from jqsim.ir.tensor import Shape
from jqsim.lowering.orders import Transposition, chain_to, order_after
from jqsim.ops.blocks import SWAP, Blocks, DepthToSpace, SpaceToDepth
from jqsim.ops.builder import Builder
from jqsim.ops.weighted import Conv, FullyConnected

# This is the pixel shuffle of PyTorch, whose operand has the axes height, width, channel, block row and block column.
_CHANNEL_MAJOR = (0, 3, 1, 4, 2)


def use_block_operators(model: FloatModel, kinds: Collection[str]) -> FloatModel:
    """Replace a chain of reshapes and transposes by a DEPTH_TO_SPACE or a SPACE_TO_DEPTH, where that is shorter."""
    return rewrite(model, functools.partial(_as_blocks, kinds=kinds)) if kinds else model


def _as_blocks(layer: Layer, uses: Counter[Layer], kinds: Collection[str]) -> Layer:
    chain = chain_to(layer)
    if not chain or any(uses[x] > 1 for x in chain[:-1]):
        return layer
    source = chain[0].inputs[0]
    form = Transposition.of(order_after(chain, source.shape) or ())
    for op, image in _candidates(form):
        count = 1 + (source.shape != image) + (op.shape(image) != layer.shape)
        if op.kind not in kinds or count >= len(chain):
            continue
        if form.axes == _CHANNEL_MAJOR:
            if uses[source] > 1 or not _has_free_channels(source, image[3]):
                continue
            source.inputs[1:] = [apply(_block_major, x, pixels=op.size**2) for x in source.inputs[1:]]
        build = Builder(layer.origin)
        return build.reshape(build.add(op, build.reshape(source, image)), layer.shape)
    return layer


def _candidates(form: Transposition) -> Sequence[tuple[Blocks, Shape]]:
    """The operators that do this transposition, each with the shape in which it takes its operand."""
    if form.axes == _CHANNEL_MAJOR and form.view[3] == form.view[4]:
        return [(DepthToSpace(form.view[3]), (1, *form.view[:2], math.prod(form.view[2:])))]
    if form.axes != SWAP:
        return []
    height, a, b, depth = form.view
    both = (DepthToSpace(b), (1, height, a, b * depth)), (SpaceToDepth(a), (1, height * a, b * a, depth // a))
    return [(op, image) for op, image in both if depth % op.size == 0]


def _has_free_channels(layer: Layer, count: int) -> bool:
    """Whether the layer has `count` channels, which its weights and bias can put in any order."""
    is_ungrouped = isinstance(layer.op, Conv) and layer.inputs[0].shape[3] == layer.inputs[1].shape[3]
    return (is_ungrouped or isinstance(layer.op, FullyConnected)) and layer.shape[-1] == count


def _block_major(x: Any, pixels: int) -> Any:
    """Reorder the first axis from (channel, pixel of the block) to (pixel of the block, channel)."""
    return x.reshape(-1, pixels, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape)
