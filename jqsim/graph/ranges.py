"""Which values of an actual run leave the range in which the target's arithmetic is sound."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jqsim.graph.execution import Feeds, Numbers, Request, State, chunk_rows, execute
from jqsim.graph.hazards import Layer, operand_bits, width
from jqsim.graph.structure import Graph
from jqsim.ops.binary import Add
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.reductions import Sum
from jqsim.ops.weighted import Weighted


def count_outside(
    graph: Graph, layers: list[Layer], numbers: Numbers, feeds: Feeds, state: State | None = None
) -> dict[str, int]:
    """For each layer that has any, how many of its sums overflow, or are too large for the rescale that follows."""
    summed = [layer for layer in layers if layer.node.op.accumulates and layer.site.result.scaled]
    plain = [layer for layer in layers if isinstance(layer.node.op, Add) and layer.site.result.dtype == "int32"]
    request = Request(graph, graph.activations, tuple(layer.node.output for layer in summed))
    counts, size = dict.fromkeys((graph.name(node) for node in graph.nodes), 0), chunk_rows(graph)
    estimates = {layer.node.output: _estimate(layer) for layer in summed}
    for start in range(0, len(feeds[graph.inputs[0]]), size):
        found, state = execute(request, numbers, {i: x[start : start + size] for i, x in feeds.items()}, state)
        codes = dict(zip(graph.activations, found, strict=False))
        for layer, total in zip(summed, found[len(graph.activations) :], strict=True):
            outside = _outside(layer, total.astype(np.int64))
            if estimate := estimates[layer.node.output]:  # A sum that wrapped is a multiple of 2**32 off.
                outside |= np.abs(np.asarray(estimate(*_operands(layer, codes, len(total)))) - total) > 2.0**31
            counts[layer.site.result.name] += int(outside.sum())
        for layer in plain:
            total = layer.node.op.real(*_aligned(_operands(layer, codes, len(found[0]))))
            counts[layer.site.result.name] += int((total != total.astype(np.int32)).sum())
    return {name: count for name, count in counts.items() if count}


def _outside(layer: Layer, total: np.ndarray) -> np.ndarray:
    bits: Any = layer.sums.bits if layer.sums else 32
    if layer.setup and layer.setup.multipliers:
        scale = jax.device_get(layer.setup.multipliers[-1])
        if scale.rule == "reduced":  # What counts is whether the result fits.
            multiplier, shift = scale.programmed
            result = np.ldexp(total * multiplier.astype(np.float64), -shift) + 0.5
            return (result < -(2.0**31)) | (result >= 2.0**31) | _wider(total, bits)
        bits = np.minimum(bits, operand_bits(scale, layer.site.rule))
    return _wider(total, bits)


def _wider(total: np.ndarray, bits: Any) -> np.ndarray:
    return total >> np.clip(bits - 1, 0, 63) != total >> 63


def _estimate(layer: Layer) -> Callable[..., Any] | None:
    """The layer's sums in float, if they can wrap."""
    op, sums = layer.node.op, layer.sums
    if not (sums and sums.bits == 32 < width(sums) and isinstance(op, Weighted | BatchMatmul | Sum)):
        return None
    gain = op.divisor(layer.site) if isinstance(op, Sum) else 1
    return jax.jit(jax.vmap(lambda *operands: gain * op.real(*(x.astype(np.float32) for x in operands))))


def _operands(layer: Layer, codes: Mapping[int, np.ndarray], rows: int) -> list[np.ndarray]:
    """Each as [rows, *shape], less its zero point."""
    found = (codes[i] if i in codes else layer.constants[n][None] for n, i in enumerate(layer.node.inputs))
    centred = (x.astype(np.int64) - int(quant.zero_point) for x, quant in zip(found, layer.site.inputs, strict=True))
    return [np.broadcast_to(x, (rows, *x.shape[1:])) for x in centred]


def _aligned(operands: list[np.ndarray]) -> list[Any]:
    rank = max(x.ndim for x in operands)
    return [x.reshape(len(x), *[1] * (rank - x.ndim), *x.shape[1:]) for x in operands]
