"""Spread a loaded file's weights inside their cells, which leaves their integers as they are.

Adam moves every weight by about the same amount. From the cells' centres, nothing would change for many steps, and
then all the integers would change in one.
"""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jqsim.ir.expressions import Path
from jqsim.quantization.controls import nonzero_mask
from jqsim.quantization.plan import Plan, along, products

_REACH = 0.49  # This is as far as a weight moves, in steps of its scale.


def spread_inside_cells(plan: Plan, variables: Mapping[Path, Any], but: Collection[Path]) -> dict[Path, Any]:
    """The variables, with the layers' weights spread in the same way every time. Those at `but` stay as they are."""
    spread, random = dict(variables), np.random.default_rng(0)
    weights = {node.inputs[1] for node in products(plan.graph)} & plan.channel_axes.keys()
    for index in sorted(weights - plan.frozen_weights):
        tensor = plan.graph.tensors[index]
        if (path := (tensor.name,)) not in but and tensor.int_type.bits <= 8:
            scale = along(plan.loaded.quants[index].scale, len(tensor.shape), plan.channel_axes[index])
            shifts = random.uniform(-_REACH, _REACH, tensor.shape).astype(np.float32) * scale
            is_pruned = np.asarray(variables.get(nonzero_mask(plan, index), 1)) == 0
            spread[path] = jax.device_put(np.asarray(variables[path]) + np.where(is_pruned, 0, shifts))
    return spread
