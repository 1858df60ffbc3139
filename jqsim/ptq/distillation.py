"""Train each channel's scale and bias to match the float model: distillation (Hinton et al., 2015).

The integer weights stay as they are. Training those too undoes more of the careful rounding than it gains.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jqsim.ptq.layerwise import fitted_layers, has_free_scale, with_weight_scales
from jqsim.ptq.teacher import Rows, file_grids, in_float, judged, products_in_row
from jqsim.quantization import offsets
from jqsim.quantization.plan import Plan, along
from jqsim.quantization.quantizer import snapshot
from jqsim.quantization.state import QuantizerState, float_constants

_BATCH = 16
_STEPS = 50, 300  # Fewer steps than this are not worth their time.
_MOST_PRODUCTS = 2**39
_GAIN_RATE, _BIAS_RATE = 0.003, 2e-4  # The second is a part of the range of the layer's output.
_ADAM = optax.scale_by_adam(b2=0.99)


class _Changes(NamedTuple):
    """By tensor: the logarithm of a factor on each channel of the weights, and a shift of the bias."""

    log_gains: dict[int, Any]
    shifts: dict[int, Any]


def step_count(plan: Plan) -> int:
    steps = min(_MOST_PRODUCTS // (_BATCH * products_in_row(plan)), _STEPS[1])
    return steps if steps >= _STEPS[0] and fitted_layers(plan) else 0


def distil(
    plan: Plan, state: QuantizerState, teacher: Mapping[int, Array], rows: Rows, advance: Callable[[], None]
) -> QuantizerState:
    """A state with the same integer weights. `teacher` has the float model's constants. Each step calls `advance`."""
    reals, (quants, codes, _) = jax.device_get(float_constants(plan, state.variables)), snapshot(plan, state)
    rounded, rates = dict(reals), _Changes({}, {})
    for node in fitted_layers(plan):
        (_, w, bias), dtype = node.inputs, plan.graph.tensors[node.output].int_type
        scale = along(quants[w].scale, reals[w].ndim, plan.channel_axes[w])
        rounded[w] = codes[w] * scale
        if has_free_scale(plan, w):
            rates.log_gains[w] = np.full(scale.shape, _GAIN_RATE, np.float32)
        if bias in plan.constants:
            span = quants[node.output].scale * (dtype.max - dtype.min)
            rates.shifts[bias] = np.full(reals[bias].shape, _BIAS_RATE * span, np.float32)

    changes, random, steps = jax.tree.map(np.zeros_like, rates), np.random.default_rng(0), step_count(plan)
    fixed, moments = jax.device_put((rounded, teacher, file_grids(plan), rates)), jax.jit(_ADAM.init)(changes)
    for number in range(steps):
        chosen = random.choice(len(rows[0]), min(_BATCH, len(rows[0])), replace=False)
        pace = np.float32(min((number + 1) / 10, 1, 5 * (steps - number) / steps))  # It warms up, and then decays.
        changes, moments = jax.device_get(_step(plan, changes, moments, pace, [x[chosen] for x in rows], *fixed))
        advance()

    gains = {w: np.exp(logs) for w, logs in changes.log_gains.items()}
    moves = {w: reals[w] * (gain - 1) for w, gain in gains.items()} | changes.shifts
    moved = {index: np.asarray(state.variables[offsets.path(plan, index)]) + x for index, x in moves.items()}
    state = offsets.replaced(plan, state, moved)
    return with_weight_scales(plan, state, {w: quants[w].scale * gain.ravel() for w, gain in gains.items()})


@jax.jit(static_argnames="plan")
def _step(
    plan: Plan,
    changes: _Changes,
    moments: Any,
    pace: Array,
    batch: Rows,
    rounded: dict[int, Array],
    teacher: dict[int, Array],
    grids: Any,
    rates: _Changes,
) -> tuple[_Changes, Any]:
    """The outputs count as much as all the layers together."""
    graph, layers = plan.graph, [node.output for node in fitted_layers(plan)]
    ends = [index for index in judged(plan) if graph.tensors[index].scaled]
    expected = in_float(plan, (*ends, *layers), teacher, grids, batch)
    shares = np.array([1 / len(part) for part in (ends, layers) for _ in part], np.float32)

    def loss(changes: _Changes) -> Array:
        constants = rounded | {w: rounded[w] * jnp.exp(logs) for w, logs in changes.log_gains.items()}
        constants |= {bias: rounded[bias] + shift for bias, shift in changes.shifts.items()}
        pairs = zip(in_float(plan, (*ends, *layers), constants, grids, batch), expected, strict=True)
        errors = [jnp.square(y - goal).mean() / (jnp.square(goal).mean() + 1e-12) for y, goal in pairs]
        return jnp.stack(errors) @ shares

    updates, moments = _ADAM.update(jax.grad(loss)(changes), moments)
    return jax.tree.map(lambda x, update, rate: x - pace * rate * update, changes, updates, rates), moments
