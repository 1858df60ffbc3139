"""The pass that turns an average pool over a whole map into a mean."""

from collections import Counter

from jqsim.ir.composite import Part
from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import Layer, rewrite
from jqsim.ops.builder import Builder
from jqsim.ops.pooling import AveragePool
from jqsim.ops.reductions import Mean


def pools_to_means(model: FloatModel) -> FloatModel:
    """An average pool must keep its input's scale, on which an average of many values spans only a few codes.

    A mean has a scale of its own. It can replace a pool that leaves one value along each axis that it pools.
    """
    return rewrite(model, _pool_to_mean)


def _pool_to_mean(layer: Layer, _: Counter[Layer]) -> Layer:
    if not isinstance(layer.op, AveragePool):
        return layer
    (x,), pool = layer.inputs, layer.op
    covered = {}
    for axis, window, stride, (before, _after) in zip(
        (1, 2), pool.window, pool.stride, pool.pads(x.shape), strict=True
    ):
        if (window, stride) == (1, 1):
            continue
        if layer.shape[axis] > 1:
            return layer
        covered[axis] = range(min(window - before, x.shape[axis]))
    axes = tuple(axis for axis, kept in covered.items() if len(kept) > 1)
    if not axes:
        return layer
    build = Builder(layer.origin)
    mean = build.add(Mean(axes, keep_dims=True), build.slice(x, covered))
    mean.part = Part(layer.name, "", keeps_type=True)  # Users' rules and scripts know it by the pool's name and type.
    return mean
