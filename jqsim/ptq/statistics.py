"""Re-estimate BatchNorm's statistics for a quantized model.

Narrow codes shift each channel's mean and spread, which frozen statistics then pass on. So each folded BatchNorm's
`mean` and `var` are moved until its layer's sums have the mean and the spread that they had in float.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.engine.execution import Request, execute
from jqsim.engine.interpreter import evaluate_float
from jqsim.engine.model import IntegerModel, feed, numbers
from jqsim.engine.schedule import chunk_rows
from jqsim.ir.expressions import Path, evaluate
from jqsim.ir.graph import Node
from jqsim.ops.loops import loops_of
from jqsim.ops.weighted import Weighted
from jqsim.ptq.teacher import as_graph_rows, exact_values, float_values, outputs_of, relative_error
from jqsim.quantization.batches import as_inputs
from jqsim.quantization.damage import decibels
from jqsim.quantization.plan import Plan
from jqsim.quantization.quantizer import as_trained
from jqsim.quantization.state import QuantizerState, float_constants

_MOST_PASSES = 12  # Each pass makes at least one more layer right, and the changes to deep layers are small.
_NEAR_DB, _HARM_DB = 10, 1


def _norms(plan: Plan) -> dict[Node, tuple[Path, Path]]:
    """Each layer with one BatchNorm of its own folded in, and the paths of its mean and its variance."""
    found, in_loops = {}, loops_of(plan.graph)
    for node in (node for node in plan.graph.nodes if isinstance(node.op, Weighted) and node.output not in in_loops):
        paths = plan.constants[node.inputs[2]].paths
        pairs = [(mean, variance) for mean, variance in plan.statistics if mean in paths and variance in paths]
        if len(pairs) == 1:
            found[node] = pairs[0]
    return {node: pair for node, pair in found.items() if list(found.values()).count(pair) == 1}


def _moments(x: Any) -> np.ndarray:
    """Each channel's mean and mean square."""
    flat = np.asarray(x, np.float64).reshape(-1, x.shape[-1])
    return np.stack([flat.mean(0), np.square(flat).mean(0)])


def _spread(moments: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(moments[1] - moments[0] ** 2, 0))


def reestimate(
    plan: Plan, state: QuantizerState, batches: Iterable[Sequence[np.ndarray]]
) -> tuple[Plan, QuantizerState]:
    """The same plan, and a state with new statistics. Each batch has rows of each input."""
    inputs = as_inputs(plan.graph, [np.concatenate(parts) for parts in zip(*batches, strict=True)])
    variables = dict(state.variables)
    norms = {
        n: pair
        for n, pair in _norms(plan).items()
        if variables[pair[0]].shape == (plan.graph.tensors[n.output].shape[-1],)
    }
    if not norms:
        return plan, state

    @jax.jit
    def in_float(values: Mapping[Path, Array], rows: Sequence[Array]) -> list[Array]:
        constants = float_constants(plan, values)
        operands = evaluate_float(plan.graph, constants, [x[:, None] for x in rows], [node.inputs[0] for node in norms])
        return [
            jax.vmap(node.op.reference, (0, None, None))(x, *(constants[i] for i in node.inputs[1:]))
            for node, x in zip(norms, operands, strict=True)
        ]

    @jax.jit
    def biases(values: Mapping[Path, Array]) -> list[tuple[Array, Array]]:
        """Each layer's bias, and its gain: the slope of the bias in minus the mean."""
        slopes = {mean: -jnp.ones_like(values[mean]) for mean, _ in norms.values()}
        expressions = [plan.constants[node.inputs[2]] for node in norms]
        found = jax.jvp(
            lambda means: evaluate(expressions, {**values, **means}), [{p: values[p] for p in slopes}], [slopes]
        )
        return list(zip(*found, strict=True))

    size = min(chunk_rows(plan.graph), len(inputs[0]))
    chunks = [[x[i : i + size] for x in inputs] for i in range(0, len(inputs[0]) - size + 1, size)]
    goals: list[Any] = [
        sum(parts) / len(chunks) for parts in zip(*(map(_moments, in_float(variables, c)) for c in chunks), strict=True)
    ]
    for _ in range(min(len(norms), _MOST_PASSES) + 1):
        seen, before = (
            _sums(as_trained(plan, state._replace(variables=variables)), list(norms), chunks),
            jax.device_get(biases(variables)),
        )
        for (_, var), goal, found in zip(norms.values(), goals, seen, strict=True):
            ratio = np.divide(
                _spread(found), _spread(goal), out=np.ones_like(goal[0]), where=_spread(found) * _spread(goal) > 0
            )
            variables[var] *= jnp.asarray(ratio.clip(0.25, 4) ** 2, variables[var].dtype)
        for (mean, _), goal, found, (old, old_gain), (new, gain) in zip(
            norms.values(), goals, seen, before, jax.device_get(biases(variables)), strict=True
        ):
            with np.errstate(all="ignore"):
                shift = ((found[0] - old) * gain / old_gain + new - goal[0]) / gain
            variables[mean] += jnp.asarray(np.where(np.isfinite(shift), shift, 0), variables[mean].dtype)
    return plan, state._replace(variables=variables)


def does_harm(plan: Plan, old: QuantizerState, new: QuantizerState, batches: Iterable[Sequence[np.ndarray]]) -> bool:
    """Whether the outputs were near float's with the `old` statistics, and are clearly further with the `new` ones.

    A new variance rounds its layer's weights anew, so the passes need not settle. A model that was far from float is
    not judged, since outputs that have merely shrunk would count as the nearer ones.
    """
    rows, outputs = as_graph_rows(plan, [np.concatenate(x) for x in zip(*batches, strict=True)]), plan.graph.outputs
    expected = outputs_of(plan, float_values(plan, float_constants(plan, old.variables), rows, outputs))
    before, after = (
        decibels(1, relative_error(expected, outputs_of(plan, exact_values(plan, state, rows, outputs, outputs))))
        for state in (old, new)
    )
    return bool(before > _NEAR_DB and after < before - _HARM_DB)


def _sums(frozen: IntegerModel, nodes: Sequence[Node], chunks: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """The moments of these layers' accumulators, in real units."""
    totals = [np.zeros(())] * len(nodes)
    request = Request(frozen._graph, (), tuple(node.output for node in nodes))
    for chunk in chunks:
        feeds, _ = feed(frozen, [port.quantize(x) for port, x in zip(frozen.inputs, chunk, strict=True)])
        totals = [
            total + _moments(y) for total, y in zip(totals, execute(request, numbers(frozen), feeds)[0], strict=True)
        ]
    scales = (np.asarray(frozen._quants[node.inputs[2]].scale, np.float64).reshape(-1) for node in nodes)
    return [total / len(chunks) * np.stack([scale, scale**2]) for total, scale in zip(totals, scales, strict=True)]
