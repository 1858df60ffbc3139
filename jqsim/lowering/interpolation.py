"""The pass that finds bilinear resizing, which JAX computes as a product with a fixed matrix along each axis."""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection

import numpy as np

from jqsim.ir.expressions import Expr, is_constant
from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import Layer, rewrite
from jqsim.kernels.resize import fixed_grid
from jqsim.lowering.orders import Loop, Transposition, by_axis, chain_to, merged, order_after
from jqsim.ops.builder import Builder
from jqsim.ops.movement import Reshape, Transpose
from jqsim.ops.resize import SAMPLINGS, ResizeBilinear, is_exportable
from jqsim.ops.weighted import FullyConnected

_MOST_DRIFT = 1 / 8  # The runtimes round the step between samples. It may move the last one by this much of a pixel.


def use_bilinear_resizes(model: FloatModel, kinds: Collection[str]) -> FloatModel:
    """Replace each fully connected layer that interpolates by a resize, and join those on an image's two axes."""
    return rewrite(model, _as_resize) if ResizeBilinear.kind in kinds else model


def _as_resize(layer: Layer, uses: Counter[Layer]) -> Layer:
    if not isinstance(layer.op, FullyConnected) or layer.op.activation != "none":
        return layer
    x, weights, bias = layer.inputs
    samplings = _samplings(weights)
    if not samplings or not is_constant(bias, 0):
        return layer
    (after, before), chain, build = weights.shape, chain_to(x), Builder(layer.origin)
    start, inner, back = _earliest_place(chain, x, before, after)
    source = chain[start].inputs[0] if chain[start:] else x
    first = chain[0].inputs[0] if chain else x
    can_join = all(uses[y] <= 1 for y in (first, *chain)) and all(isinstance(y.op, Reshape) for y in chain[:start])
    resized = _joined(build, first, samplings, before, inner) if can_join else None
    return back.build(build, resized or _along_one_axis(build, source, samplings[0], before, inner), layer.shape)


def _earliest_place(chain: list[Layer], x: Layer, before: int, after: int) -> tuple[int, int, Transposition]:
    """Find how early the resize can come in the chain of rearrangements that makes its axis the last one of `x`.

    Return that position, the axis's stride there, and the transposition that does the rest of the chain afterwards.
    """
    rows = math.prod(x.shape) // before
    for start, first in enumerate(chain):
        shape = first.inputs[0].shape
        order = order_after(chain[start:], shape)
        axes = order and by_axis(order, (rows, before))
        own_axes = [[Loop(size, math.prod(shape[axis + 1 :]))] for axis, size in enumerate(shape)]
        if axes and axes[1] in own_axes:
            inner = axes[1][0].stride
            others = [Loop(size, stride // before * after if stride > inner else stride) for size, stride in axes[0]]
            back = Transposition.of(merged([*others, Loop(after, inner)]))
            if len(back.axes) <= Transpose.max_rank:
                return start, inner, back
    return len(chain), 1, Transposition.of(())


def _samplings(weights: Expr) -> list[ResizeBilinear]:
    """The resizes of one row of pixels that multiply it by this matrix."""
    after, before = weights.shape
    if before == after or min(before, after) < 2 or not is_exportable(before, after):
        return []
    if weights.known is None or np.count_nonzero(weights.known[0]) > 2:
        return []
    ops = [ResizeBilinear((1, after), **sampling) for sampling in SAMPLINGS]
    rounding = 1e-6 * before  # Both matrices come from float32 coordinates.
    same = [op for op in ops if np.allclose(op.matrix(before, after), weights.known, rtol=0, atol=rounding)]
    return [op for op in same if _drift(op, before, after) <= _MOST_DRIFT]


def _drift(op: ResizeBilinear, before: int, after: int) -> float:
    source, target = op.spans(before, after)
    return abs(fixed_grid(op, before, after)[1] / 1024 - source / target) * after


def _along_one_axis(build: Builder, x: Layer, op: ResizeBilinear, before: int, inner: int) -> Layer:
    """Resize the axis of length `before` that has `inner` elements inside each of its entries."""
    after = op.size[1]
    if len(x.shape) == 4 and (x.shape[1], math.prod(x.shape[2:])) == (before, inner):
        return build.add(dataclasses.replace(op, size=(after, x.shape[2])), x)
    if len(x.shape) == 4 and x.shape[2:] == (before, inner):
        return build.add(dataclasses.replace(op, size=(x.shape[1], after)), x)
    return build.add(op, build.reshape(x, (math.prod(x.shape) // (before * inner), 1, before, inner)))


def _joined(build: Builder, first: Layer, samplings: list[ResizeBilinear], before: int, inner: int) -> Layer | None:
    """One resize for both axes, if `first` resizes only the axis next to this one and samples it in the same way."""
    if not isinstance(first.op, ResizeBilinear):
        return None
    (x,), after = first.inputs, samplings[0].size[1]
    changed = [axis for axis in (1, 2) if x.shape[axis] != first.shape[axis]]
    if len(changed) > 1 or dataclasses.replace(first.op, size=(1, after)) not in samplings:
        return None
    (axis,) = changed
    length, resized, its_inner = x.shape[axis], first.shape[axis], math.prod(x.shape[axis + 1 :])
    if its_inner == before * inner:
        image, size = (length, before, inner), (resized, after)
    elif inner == resized * its_inner:
        image, size = (before, length, its_inner), (after, resized)
    else:
        return None
    op, batch = dataclasses.replace(first.op, size=size), math.prod(x.shape) // math.prod(image)
    x = build.reshape(x, (batch, *image))
    if image[2] == 1 and any(isinstance(y.op, Transpose) for y in chain_to(x)):
        # A transposition comes before it anyway, so that one may as well give the layout that convolutions have.
        return build.transpose(build.add(op, build.transpose(x, (3, 1, 2, 0))), (3, 1, 2, 0))
    return build.add(op, x)
