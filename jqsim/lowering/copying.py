"""The pass that finds mirror padding and nearest-neighbour resizing, however they are written.

Both only copy elements. Following one line along each axis back through a group of layers shows which operator it could
be. Only then are the two run on an array of element numbers, and compared at every element.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from jqsim.ir.float_model import FloatModel
from jqsim.ir.op import Op
from jqsim.ir.rewriter import Layer, rewrite
from jqsim.ir.tensor import Shape
from jqsim.ops.builder import Builder
from jqsim.ops.movement import Concatenate, MirrorPad, Reshape, Slice, Transpose
from jqsim.ops.resize import SAMPLINGS, ResizeNearest, is_exportable

_MOST_SOURCES = 16  # Looking no further back keeps the time linear in the number of layers.

Candidate = tuple[Op, Shape]  # An operator, and the shape in which it takes the source.


def use_copying_operators(model: FloatModel, kinds: Collection[str]) -> FloatModel:
    """Replace each group of layers that only copies one tensor's elements by one operator, where that is cheaper."""
    return rewrite(model, _Finder(kinds).replace) if kinds else model


class _Finder:
    def __init__(self, kinds: Collection[str]) -> None:
        self.kinds = kinds
        self.sources: Callable[[Layer], list[Layer]] = functools.cache(self._sources)

    def replace(self, layer: Layer, _: Counter[Layer]) -> Layer:
        build = Builder(layer.origin)
        for source in reversed(self.sources(layer)):
            group = _between(source, layer)
            is_thinned = sum(isinstance(x.op, Slice) for x in group) > 1
            if len(group) < 2 or not (is_thinned or math.prod(layer.shape) > math.prod(source.shape)):
                continue
            for op, view in _candidates(layer, source):
                if op.kind not in self.kinds:
                    continue
                new = build.add(op, source if view == source.shape else build.add(Reshape(view), source))
                new = build.reshape(new, layer.shape)
                is_cheaper = _cost(_between(source, new)) < _cost(group)
                if is_cheaper and np.array_equal(_all_places(new, source), _all_places(layer, source)):
                    return new
        return layer

    def _sources(self, layer: Layer) -> list[Layer]:
        """The layers of which this one is a copy, with the nearest first. All its elements come from each of them."""
        if not _copies(layer):
            return []
        first, *others = ([x, *self.sources(x)] for x in layer.inputs)
        return [x for x in first if all(x in other for other in others)][:_MOST_SOURCES]


def _copies(layer: Layer) -> bool:
    if not layer.shape or (isinstance(layer.op, Reshape) and layer.op.detach):
        return False
    if isinstance(layer.op, Slice) and layer.op.dropped:
        return False
    is_known = isinstance(layer.op, Reshape | Transpose | Slice | Concatenate | MirrorPad | ResizeNearest)
    return is_known and layer.dtype == "float32" and all(isinstance(x, Layer) for x in layer.inputs)


def _between(source: Layer, layer: Layer) -> list[Layer]:
    """The layer, and those that lead to it after the source."""
    found = [layer]
    for x in found:
        found.extend(y for y in dict.fromkeys(x.inputs) if y is not source and y not in found)
    return found


def _cost(layers: Sequence[Layer]) -> tuple[int, int]:
    return sum(not isinstance(x.op, Reshape) for x in layers), len(layers)


def _places(layer: Layer, source: Layer, wanted: np.ndarray) -> np.ndarray:
    """Follow some of the layer's elements back to the source. Both are given by their places in a flattened tensor."""
    if layer is source or not wanted.size:
        return wanted
    op, x = layer.op, layer.inputs[0]
    if isinstance(op, Reshape):
        return _places(x, source, wanted)
    positions = list(np.unravel_index(wanted, layer.shape))
    if isinstance(op, Concatenate):
        found, start = np.empty_like(wanted), 0
        for x in layer.inputs:
            inside = (positions[op.axis] >= start) & (positions[op.axis] < start + x.shape[op.axis])
            in_part = [p[inside] - (start if axis == op.axis else 0) for axis, p in enumerate(positions)]
            found[inside] = _places(x, source, np.ravel_multi_index(in_part, x.shape))
            start += x.shape[op.axis]
        return found
    if isinstance(op, Transpose):
        positions = [positions[axis] for axis in np.argsort(op.order)]
    else:
        positions = [pick[p] for pick, p in zip(_picks(op, x.shape), positions, strict=True)]
    return _places(x, source, np.ravel_multi_index(positions, x.shape))


def _all_places(layer: Layer, source: Layer) -> np.ndarray:
    """The same for all the layer's elements, in its shape. Going forwards from the source is faster for that."""

    @functools.cache
    def places(x: Layer) -> np.ndarray:
        if x is source:
            return np.arange(math.prod(x.shape), dtype=np.int32).reshape(x.shape)
        inputs = [*map(places, x.inputs)]
        if isinstance(x.op, Concatenate):
            return np.concatenate(inputs, x.op.axis)
        if isinstance(x.op, Transpose):
            return inputs[0].transpose(x.op.order)
        if isinstance(x.op, Reshape):
            return inputs[0].reshape(x.shape)
        return inputs[0][np.ix_(*_picks(x.op, inputs[0].shape))]

    return places(layer)


def _picks(op: Op | None, shape: Shape) -> list[np.ndarray]:
    """For an operator that treats each axis by itself: which of the operand's positions it takes along each."""
    whole = [*map(np.arange, shape)]
    if isinstance(op, MirrorPad):
        return [np.pad(line, pair, op.mode) for line, pair in zip(whole, op.widths, strict=True)]
    if isinstance(op, ResizeNearest):
        return [whole[0], *map(op.sources, shape[1:3], op.size), whole[3]]
    assert isinstance(op, Slice)
    return [np.arange(kept.start, kept.stop, kept.step) for kept in op.ranges]


def _candidates(layer: Layer, source: Layer) -> Iterator[Candidate]:
    """The operators that agree with the layer along its first line on each axis."""
    shape = layer.shape
    wanted = [np.arange(size) * math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)]
    lines = np.split(_places(layer, source, np.concatenate(wanted)), np.cumsum(shape[:-1], dtype=int))
    # The source may have had another shape when it was enlarged. Each axis then had as many entries as its line has.
    view = tuple(map(_entries, lines))
    if math.prod(view) != math.prod(source.shape):
        view = source.shape
    if len(view) == len(shape) and view != shape:
        picks = [np.unravel_index(line, view)[axis] for axis, line in enumerate(lines)]
        yield from _mirror_pads(picks, view)
        yield from _resizes(picks, view)


def _entries(line: np.ndarray) -> int:
    """How many different places a line has, given that it never skips one."""
    step = np.abs(np.diff(line)).max(initial=1)
    return int(np.ptp(line) // step) + 1


def _mirror_pads(picks: Sequence[np.ndarray], view: Shape) -> Iterator[Candidate]:
    """`picks` has, for each axis, the source's position that each of the result's positions copies."""
    for symmetric in (False, True) if len(view) <= MirrorPad.max_rank else ():
        widths = []
        for pick, size in zip(picks, view, strict=True):
            for before in (int(pick[0]), int(pick[0]) + 1):
                pair = before, len(pick) - size - before
                fits = all(0 <= width < size + symmetric for width in pair)
                if fits and np.array_equal(_picks(MirrorPad((pair,), symmetric), (size,))[0], pick):
                    widths.append(pair)
                    break
        if len(widths) == len(view):
            yield MirrorPad(tuple(widths), symmetric), view


def _resizes(picks: Sequence[np.ndarray], view: Shape) -> Iterator[Candidate]:
    """One axis or two neighbours may change. The axes before them become the batch, and those after the channels."""
    changed = [axis for axis, size in enumerate(view) if len(picks[axis]) != size]
    first, last = (1, 2) if len(view) == 4 and set(changed) <= {1, 2} else (changed[0], changed[-1])
    if last > first + 1 or any(len(picks[axis]) == 1 for axis in changed):
        return
    height, rows = (view[first], picks[first]) if first < last else (1, np.zeros(1, int))
    image = math.prod(view[:first]), height, view[last], math.prod(view[last + 1 :])
    axes = (height, rows), (view[last], picks[last])
    for sampling in SAMPLINGS:
        op = ResizeNearest((len(rows), len(picks[last])), **sampling)
        if all(is_exportable(n, len(pick)) and np.array_equal(op.sources(n, len(pick)), pick) for n, pick in axes):
            yield op, image
            return
