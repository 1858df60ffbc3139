"""The tables of curves: their codes for the current scales, and the range of inputs that they need to cover."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.ir.graph import Graph
from jqsim.numerics.packing import take
from jqsim.ops.formulas import Formula, Lookup
from jqsim.quantization.layout import layout_of
from jqsim.quantization.plan import Plan

_MOST_SAMPLES = 4096
_FLAT = 2.0**-9  # A curve counts as flat where it changes by less than this part of its range, which is half a step.


def table_codes(plan: Plan, scales: Array, zero_points: Array) -> dict[int, Array]:
    """The codes of each table, by its tensor. They are not clamped yet, so that the gradient can see saturation."""
    slots, tables = layout_of(plan).slots, {}
    for node in plan.graph.nodes:
        if not isinstance(node.op, Lookup) or node.inputs[1] in plan.loaded.quants:  # A loaded table stays as it is.
            continue
        (x, table), function = node.inputs, node.op.function
        step = take(scales, slots[x])
        inputs = (np.arange(-128, 128, dtype=np.int32) - take(zero_points, slots[x])).astype(jnp.float32) * step
        for number in function.tested_for_equality if isinstance(function, Formula) else ():
            inputs = jnp.where(jnp.abs(inputs - number) <= step / 2, number, inputs)
        steps = jnp.nan_to_num(function(inputs) / take(scales, slots[node.output])).clip(-512, 512)
        tables[table] = jnp.round(steps).astype(jnp.int32) + take(zero_points, slots[node.output])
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
