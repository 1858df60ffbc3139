"""Pooling, reductions and resizing in TOSA."""

import math
from typing import NamedTuple

import numpy as np

from jqsim.errors import require
from jqsim.formats.tosa.block import Block, TosaValue, constant, sizes
from jqsim.formats.tosa.layer import TosaLayer, Translator
from jqsim.formats.tosa.products import whole_windows
from jqsim.kernels.resize import fixed_grid


def _pool(layer: TosaLayer) -> TosaValue:
    op, block, y = layer.op, layer.block, layer.result.shape
    x, pads = whole_windows(block, layer.codes[0], op.window, op.stride, op.pads(layer.operands[0].shape), y)
    sliding = {"kernel": op.window, "stride": op.stride, "pad": pads}
    if op.kind == "max_pool":
        return block.add("MAX_POOL2D", [x], y, **sliding)
    zero_point = constant([layer.inputs[0].zero_point], x.dtype)
    return block.add("AVG_POOL2D", [x, zero_point, zero_point], y, acc_type="int32", **sliding)


def _sum(layer: TosaLayer) -> TosaValue:
    return layer.to_output(layer.block.reduce("REDUCE_SUM", layer.widened(), layer.op.axes))


def _arg_max(layer: TosaLayer) -> TosaValue:
    return layer.block.add("ARGMAX", layer.codes, layer.result.shape, "int32", axis=layer.op.axes[0])


class _Grid(NamedTuple):
    """The sampling positions along one axis: output i lies at the input coordinate (start + i * step) / units."""

    units: int
    step: int
    start: int
    outputs: int

    @classmethod
    def reduced(cls, units: int, step: int, start: int, outputs: int) -> "_Grid":
        step = step if outputs > 1 and step else units
        common = math.gcd(units, step, start)
        return cls(units // common, step // common, start // common, outputs)

    @property
    def is_legal(self) -> bool:
        return self.units <= 2048 and self.step < 16 * self.units and -self.units <= self.start < 16 * self.units


def _resize(block: Block, x: TosaValue, grids: list[_Grid], mode: str, dtype: str) -> TosaValue:
    """Append a RESIZE.

    Its last output must lie near the end of the input, so the input is cropped or its edge repeated.
    """
    borders = []
    for axis, (units, step, start, outputs) in enumerate(grids, 1):
        last, size = start + (outputs - 1) * step, x.shape[axis]
        edge = block.crop(x, {axis: range(size - 1, size)})
        x = block.concatenate([x, *[edge] * (last // units + 1 - size)], axis)
        x = block.crop(x, {axis: range(last // units + 2)} if last // units + 16 < size else {})
        borders.append(last - (x.shape[axis] - 1) * units)
    shape = (x.shape[0], grids[0].outputs, grids[1].outputs, x.shape[3])
    require(max(*x.shape[1:3], *shape[1:3]) < 16384, "RESIZE takes heights and widths below 16,384")
    numbers = [sizes([grid[:2] for grid in grids]), sizes([grid.start for grid in grids]), sizes(borders)]
    return block.add("RESIZE", [x, *numbers], shape, dtype, mode=mode)


def _bilinear(layer: TosaLayer) -> TosaValue:
    (x,), block, grids = layer.codes, layer.block, []
    for before, after in zip(x.shape[1:3], layer.op.size, strict=True):
        start, stride = fixed_grid(layer.op, before, after)
        grids.append(_Grid(1, 1, 0, 1) if before == 1 else _Grid.reduced(1024, stride, start, after))
        require(before == 1 or after == 1 or stride, "RESIZE cannot enlarge so much")
    require(all(grid.is_legal for grid in grids), "RESIZE cannot shrink by 16 times or more")
    total = _resize(block, x, grids, "BILINEAR", "int32" if x.dtype == "int8" else "int48")
    bits = (grids[0].units * grids[1].units).bit_length() - 1
    rule, one = ("single", 30) if x.dtype == "int8" else ("reduced", 14)
    return block.broadcast(block.rescale(total, 1 << one, one + bits, rule, x.dtype), layer.result.shape)


def _nearest(layer: TosaLayer) -> TosaValue:
    """Use RESIZE if its integer coordinates pick the same elements as the float32 ones do, and otherwise GATHER."""
    (x,), op, block, grids = layer.codes, layer.op, layer.block, []
    sources = [*map(op.sources, x.shape[1:3], op.size)]
    for before, wanted in zip(x.shape[1:3], sources, strict=True):
        source, target = op.spans(before, len(wanted))
        start = source if op.half_pixel else 0
        if not op.align_corners:
            start -= target
        grid = _Grid.reduced(2 * target, 2 * source, start, len(wanted))
        picked = (2 * (grid.start + np.arange(grid.outputs) * grid.step) + grid.units) // (2 * grid.units)
        if grid.is_legal and x.dtype != "int32" and np.array_equal(picked.clip(0, before - 1), wanted):
            grids.append(grid)
    if len(grids) == 2:
        return _resize(block, x, grids, "NEAREST", x.dtype)
    return block.take(block.take(x, constant(sources[0]), 1), constant(sources[1]), 2)


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(("max_pool", "average_pool"), _pool),
    **dict.fromkeys(("mean", "sum"), _sum),
    "reduce_max": lambda layer: layer.block.reduce("REDUCE_MAX", layer.codes[0], layer.op.axes),
    "arg_max": _arg_max,
    "resize_bilinear": _bilinear,
    "resize_nearest_neighbor": _nearest,
}
