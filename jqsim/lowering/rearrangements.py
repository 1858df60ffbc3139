"""The passes that shorten each chain of reshapes and transposes, and that transpose an input only once."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import Layer, rewrite
from jqsim.ir.tensor import Shape
from jqsim.lowering.orders import Loop, Transposition, by_axis, chain_to, order_after
from jqsim.ops.builder import Builder
from jqsim.ops.movement import Transpose


def shorten_rearrangements(model: FloatModel) -> FloatModel:
    """Replace each chain by nothing, one reshape or one transposition, wherever that is cheaper.

    The transposition has the least rank, unless a higher one saves a reshape before or after it.
    """
    return rewrite(model, _shorten)


def share_input_transposes(model: FloatModel) -> FloatModel:
    """Each reader of a channels-first input has transposed it for itself, and now they use the first of those."""
    first: dict[Hashable, Layer] = {}

    def share(layer: Layer, _: Counter[Layer]) -> Layer:
        if isinstance(layer.op, Transpose) and layer.inputs[0].op is None:
            return first.setdefault((layer.op, layer.inputs[0]), layer)
        return layer

    return rewrite(model, share)


def _shorten(layer: Layer, uses: Counter[Layer]) -> Layer:
    chain, build = chain_to(layer), Builder(layer.origin)
    best, least = layer, _cost(chain)
    shared = max((i for i, x in enumerate(chain[:-1]) if uses[x] > 1), default=-1)
    saved = _cost(chain[shared + 1 :])  # The layers up to the last that has another reader stay in the graph.
    for start, first in enumerate(chain):
        source = first.inputs[0]
        for form in _forms(order_after(chain[start:], source.shape), source.shape, layer.shape):
            new = chain_to(result := form.build(build, source, layer.shape))
            added = [x for x in new if x not in chain]
            if _cost(new) < least and _cost(added)[:2] <= saved[:2]:
                best, least = result, _cost(new)
    return best


def _cost(layers: Sequence[Layer]) -> tuple[int, int, int]:
    """The number of transpositions counts first, then the number of layers, and then the transpositions' ranks."""
    ranks = [len(x.shape) for x in layers if isinstance(x.op, Transpose)]
    return len(ranks), len(layers), sum(ranks)


def _forms(order: Sequence[Loop] | None, before: Shape, after: Shape) -> Iterator[Transposition]:
    """The transposition of least rank, and any that takes the operand's own shape or gives the result's."""
    if order is None or len(order) > Transpose.max_rank:
        return
    yield Transposition.of(order)
    if len(order) < 2:
        return
    if len(before) <= Transpose.max_rank and (form := _from_shape(order, before, after)):
        yield form
    axes = by_axis(order, after)
    if len(after) <= Transpose.max_rank and axes and all(len(loops) <= 1 for loops in axes):
        yield Transposition.of([loops[0] if loops else Loop(1, math.prod(after)) for loops in axes])


def _from_shape(order: Sequence[Loop], before: Shape, after: Shape) -> Transposition | None:
    """The transposition of the operand's own axes, if each lies inside one loop. Axes of length 1 follow `after`."""
    axes: list[int] = []
    for loop in order:
        span = range(loop.stride, loop.stride * loop.size)
        inside = [axis for axis, size in enumerate(before) if size > 1 and math.prod(before[axis + 1 :]) in span]
        if math.prod(before[axis] for axis in inside) != loop.size:
            return None
        axes += inside
    places = [place for place, size in enumerate(after) if size == 1]
    for axis in (axis for axis, size in enumerate(before) if size == 1):
        axes.insert(places.pop(0) if places else 0, axis)
    return Transposition(before, tuple(axes))
