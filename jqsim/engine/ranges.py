"""Count the values of an actual run that overflow the target's arithmetic, or for which it is undefined."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jqsim.engine.execution import Feeds, Numbers, Request, State, execute
from jqsim.engine.hazards import ExaminedLayer, operand_bits
from jqsim.engine.schedule import chunk_rows
from jqsim.errors import Error
from jqsim.ir.graph import Graph
from jqsim.ops.binary import AddOrSub
from jqsim.ops.reductions import Mean, Sum


def count_outside(
    graph: Graph, layers: list[ExaminedLayer], numbers: Numbers, feeds: Feeds, state: State | None = None
) -> dict[str, int]:
    """Count, for each layer that has any, the sums that overflow or are too large for the rescale that follows.

    Each layer is recomputed from the operands that it actually had, in a type wide enough for its exact sums.
    """
    if len(graph.all_nodes) > len(graph.nodes):
        raise Error("jqsim cannot count overflows inside a loop or a branch. `jqsim inspect` gives their worst cases.")
    summed = [layer for layer in layers if layer.node.op.accumulates and layer.site.result.scaled]
    plain = [layer for layer in layers if isinstance(layer.node.op, AddOrSub) and layer.site.result.dtype == "int32"]
    roomy = {"accumulator_bits": 64, "overflow": "wrap"}
    setups = {
        i: [dataclasses.replace(s, kernel=s.kernel.but(**roomy)) for s in own] for i, own in numbers.setups.items()
    }
    wanted = (*graph.activations, *(now for now, _ in graph.states))
    again = Request(graph, (), tuple(layer.node.output for layer in summed))
    counts, size = dict.fromkeys((graph.name(node) for node in graph.nodes), 0), chunk_rows(graph)
    for start in range(0, len(feeds[graph.inputs[0]]), size):
        found, state = execute(
            Request(graph, wanted), numbers, {i: x[start : start + size] for i, x in feeds.items()}, state
        )
        codes = {index: y.astype(graph.tensors[index].storage) for index, y in zip(wanted, found, strict=True)}
        for layer, total in zip(summed, execute(again, numbers._replace(setups=setups), codes)[0], strict=True):
            if isinstance(op := layer.node.op, Sum | Mean):
                total = _operands(layer, codes)[0].sum(tuple(axis + 1 for axis in op.axes))
            counts[layer.site.result.name] += int(_outside(layer, total.astype(np.int64)).sum())
        for layer in plain:
            total = np.broadcast_to(layer.node.op.reference(*_operands(layer, codes)), codes[layer.node.output].shape)
            counts[layer.site.result.name] += int(_wider(total, 32).sum())
    return {name: count for name, count in counts.items() if count}


def _outside(layer: ExaminedLayer, total: np.ndarray) -> np.ndarray:
    bits: Any = layer.sums.bits if layer.sums else 32
    if layer.setup and layer.setup.multipliers:
        scale = jax.device_get(layer.setup.multipliers[-1])
        if scale.rule == "reduced":  # Under this rule, the question is whether the result fits int32.
            multiplier, shift = scale.programmed
            result = np.ldexp(total * multiplier.astype(np.float64), -shift) + 0.5
            return (result < -(2.0**31)) | (result >= 2.0**31) | _wider(total, bits)
        bits = np.minimum(bits, operand_bits(scale, layer.setup.arithmetic))
    return _wider(total, bits)


def _wider(total: np.ndarray, bits: Any) -> np.ndarray:
    return total >> np.clip(bits - 1, 0, 63) != total >> 63


def _operands(layer: ExaminedLayer, codes: Mapping[int, np.ndarray]) -> list[Any]:
    """Return the operands minus their zero points. All have the same rank, with an axis of rows in front."""
    found = [codes[i] if i in codes else layer.constants[n][None] for n, i in enumerate(layer.node.inputs)]
    rank = max(x.ndim for x in found)
    shaped = (x.reshape(len(x), *[1] * (rank - x.ndim), *x.shape[1:]).astype(np.int64) for x in found)
    return [x - int(quant.zero_point) for x, quant in zip(shaped, layer.site.inputs, strict=True)]
