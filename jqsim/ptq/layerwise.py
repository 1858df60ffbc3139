"""Refit and round the layers in running order, each on the integers that the layers before it give."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jqsim.ir.graph import Node
from jqsim.ptq import rounding
from jqsim.ptq.patches import Patches
from jqsim.ptq.teacher import Chunks, Rows, exact_values, float_values, judged
from jqsim.quantization import offsets
from jqsim.quantization.controls import nonzero_mask
from jqsim.quantization.layout import layout_of
from jqsim.quantization.narrowing import has_own_weights
from jqsim.quantization.plan import Plan
from jqsim.quantization.quantizer import snapshot
from jqsim.quantization.state import QuantizerState, float_constants

_INSIDE_CELL = 0.45  # A weight stays this near to its code, so that no float rounding can take it to another.


def fitted_layers(plan: Plan) -> list[Node]:
    """The layers whose weights are their own, symmetric and not frozen."""
    readers = Counter(index for node in plan.graph.nodes for index in node.inputs)
    return [
        node
        for node in plan.graph.nodes
        if has_own_weights(plan.graph, node)
        and node.inputs[1] in plan.channel_axes.keys() - plan.frozen_weights
        and readers[node.inputs[1]] == 1
    ]


def stages_of(plan: Plan) -> list[list[Node]]:
    """The fitted layers in stages, where each reads only what earlier stages give. The model runs once for each stage.

    A layer must not be fitted before those that it reads are final, or it would make up for errors that then vanish.
    """
    layers, stages, depths = set(fitted_layers(plan)), defaultdict[int, list[Node]](list), dict[int, int]()
    for node in plan.graph.nodes:
        depth = max((depths.get(index, 0) for index in node.inputs), default=0)
        if node in layers:
            stages[depth].append(node)
        depths |= dict.fromkeys(node.outputs, depth + (node in layers))
    return [stages[depth] for depth in sorted(stages)]


def watched(plan: Plan) -> tuple[int, ...]:
    """The tensors that one program gives, both for fitting and for judging."""
    return tuple(sorted({*plan.graph.outputs, *judged(plan), *(node.inputs[0] for node in fitted_layers(plan))}))


def refit(plan: Plan, state: QuantizerState, rows: Rows, advance: Callable[[], None]) -> QuantizerState:
    """A state with new offsets and weight scales. Its offsets must be zero at the start. Each stage calls `advance`."""
    layers, wanted = fitted_layers(plan), watched(plan)
    patches = {node: Patches(plan.graph, node, len(rows[0])) for node in layers}
    constants = float_constants(plan, state.variables)
    floats = jax.device_get(constants)
    weights = {node: patches[node].as_rows(floats[node.inputs[1]]) for node in layers}

    def sampled(nodes: Sequence[Node], chunks: Chunks, convert: Callable[..., np.ndarray]) -> list[np.ndarray]:
        parts = [[convert(n, patches[n].of(found[n.inputs[0]], start)) for n in nodes] for start, found in chunks]
        return [np.concatenate(column, axis=1) for column in zip(*parts, strict=True)]

    products = sampled(layers, float_values(plan, constants, rows, wanted), lambda node, x: x @ weights[node].mT)
    goals, before = dict(zip(layers, products, strict=True)), snapshot(plan, state).quants
    for stage in stages_of(plan):
        chunks = exact_values(plan, state, rows, wanted, [node.inputs[0] for node in stage])
        changes, scales = {}, {}
        for node, inputs in zip(stage, sampled(stage, chunks, lambda _, x: x), strict=True):
            _, w, bias = node.inputs
            fit = rounding.least_squares(inputs, goals.pop(node), weights[node], centred=bias in plan.constants)
            mask = np.asarray(state.variables.get(nonzero_mask(plan, w), np.ones_like(floats[w])))
            ratios, codes, scale = _rounded(plan, w, fit, before[w].scale, patches[node].as_rows(mask != 0))
            inside = codes + (ratios - codes).clip(-_INSIDE_CELL, _INSIDE_CELL)
            changes[w], scales[w] = patches[node].as_stored(inside * scale[..., None]) - floats[w], scale.ravel()
            if bias in plan.constants:
                changes[bias] = rounding.corrected_bias(fit, codes * scale[..., None]).ravel()
        state = _with_scales(plan, offsets.replaced(plan, state, changes), scales)
        advance()
    return state


def _rounded(
    plan: Plan, index: int, fit: rounding.Fit, current: Any, allowed: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights in units of their scale, their codes, and that scale, which is the candidate of least error."""
    dtype, per_channel = plan.int_type(index), plan.channel_axes[index] is not None
    current = np.broadcast_to(current, fit.weights[..., 0].size).reshape(fit.weights.shape[:2])
    candidates = np.where(current > 0, current, np.float32(1))[None]
    if not (index in plan.pinned_weights or index in plan.powers_of_two or plan.bounded):
        clipped = rounding.clipped_scales(fit.weights, dtype, per_channel)
        candidates = np.where(clipped > 1e-4 * candidates, clipped, candidates)  # A channel may be all zeros.
    ratios, errors = rounding.round_in_turn(fit, candidates, dtype, allowed)
    best = errors.argmin(0) if per_channel else np.full(current.shape, errors.sum((1, 2)).argmin())
    ratios = np.take_along_axis(ratios, best[None, ..., None], 0)[0]
    return ratios, dtype.nearest(ratios), np.take_along_axis(candidates, best[None], 0)[0]


def _with_scales(plan: Plan, state: QuantizerState, scales: dict[int, np.ndarray]) -> QuantizerState:
    """Set the factors that give these weights these scales. A scale's base may have moved with its weights."""
    quants, logs = snapshot(plan, state).quants, np.array(state.weight_log_factors)
    for index, wanted in scales.items():
        slots, current = layout_of(plan).slots[index].ravel() - len(plan.groups), np.ravel(quants[index].scale)
        logs[slots] += np.log(np.divide(wanted[: len(slots)], current, out=np.ones_like(current), where=current > 0))
    return state._replace(weight_log_factors=jax.device_put(logs))
