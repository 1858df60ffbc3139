"""The tables of curves: their codes for the current scales, and the range of inputs that they need to cover."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.ir.graph import Graph, Node
from jqsim.numerics.packing import split, take
from jqsim.ops.formulas import Lookup
from jqsim.quantization.layout import layout_of
from jqsim.quantization.plan import Plan

_MOST_SAMPLES = 4096
_FLAT = 2.0**-9  # A curve counts as flat where it changes by less than this part of its range, which is half a step.


def table_codes(plan: Plan, scales: Array, zero_points: Array) -> dict[int, Array]:
    """The codes of each table, by its tensor. They are not clamped yet, so that the gradient can see saturation."""
    slots, tables = layout_of(plan).slots, dict[int, Array]()
    alike = defaultdict[Any, list[Node]](list)
    for node in plan.graph.nodes:
        if isinstance(node.op, Lookup) and node.inputs[1] not in plan.loaded.quants:  # A loaded table stays as it is.
            alike[node.op.function].append(node)
    for function, nodes in alike.items():
        ends = np.array([[slots[node.inputs[0]], slots[node.output]] for node in nodes]).T[..., None]
        (step, output_step), (zero, output_zero) = take(scales, ends), take(zero_points, ends)
        inputs = (np.arange(-128, 128, dtype=np.int32) - zero).astype(jnp.float32) * step
        for number in function.tested_for_equality:
            inputs = jnp.where(jnp.abs(inputs - number) <= step / 2, number, inputs)
        codes = (
            jnp.round(jnp.nan_to_num(function(inputs) / output_step).clip(-512, 512)).astype(jnp.int32) + output_zero
        )
        tables.update(zip((node.inputs[1] for node in nodes), split(codes.ravel(), [(256,)] * len(nodes)), strict=True))
    return tables


def without_flat_ends(graph: Graph, found: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    """The tensors' values, with each that only a table reads clipped to where its curve stops changing."""
    values, read = dict(found), [*graph.outputs, *(index for node in graph.nodes for index in node.inputs)]
    for node in graph.nodes:
        index = node.inputs[0]
        if not isinstance(node.op, Lookup) or read.count(index) > 1 or not found.keys() >= {index, node.output}:
            continue
        x, y = found[index].ravel(), found[node.output].ravel()
        sample = np.append(np.linspace(0, x.size - 1, min(x.size, _MOST_SAMPLES), dtype=int), [x.argmin(), x.argmax()])
        sample = sample[x[sample].argsort()]
        x, y, tolerance = x[sample], y[sample], _FLAT * np.ptp(y)
        if tolerance and len(np.unique(y)) > 2:  # A comparison is flat on both sides, and its ends must stay apart.
            low = x[(np.abs(y - y[0]) > tolerance).argmax() - 1]
            high = x[::-1][(np.abs(y[::-1] - y[-1]) > tolerance).argmax() - 1]
            values[index] = found[index].clip(low, high) if low < high else found[index]
    return values
