"""Which model a `.tosa` file holds, where the one to be saved is for another target."""

import dataclasses

import jax
import numpy as np

from jqsim import targets
from jqsim.graph.checks import check
from jqsim.graph.model import IntegerModel
from jqsim.graph.setup import Setup, for_kernels, set_up


def is_tosa(target: targets.Target) -> bool:
    return targets.family(target) in ("tosa", "tosa-single")


def for_tosa(model: IntegerModel) -> tuple[IntegerModel, list[str]]:
    """The model under the nearest TOSA target, and the layers whose integers that may change."""
    if is_tosa(model.target):
        return model, []
    graph, quants = model._graph, model._quants
    target = targets.target("tosa-single" if targets.family(model.target).endswith("-single") else "tosa")
    check(graph, target, quants, model._constants)
    before, after = (for_kernels(set_up(graph, chosen, quants)) for chosen in (model.target, target))
    changed = [graph.name(n) for n in graph.nodes if not _alike(before[n.output][0], after[n.output][0])]
    return dataclasses.replace(model, target=target), changed


def _alike(a: Setup, b: Setup) -> bool:
    first, second = map(jax.tree.leaves, (a, b))
    return a.rule == b.rule and len(first) == len(second) and all(map(np.array_equal, first, second))
