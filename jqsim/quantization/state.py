"""The arrays of a trainable model, and the real values of the constants that they stand for."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.ir.expressions import Path, evaluate
from jqsim.quantization.plan import Plan, along


class StartingScales(NamedTuple):
    """What calibration found, or what a file holds. All three are float32 vectors."""

    activations: np.ndarray  # One for each group.
    zero_points: np.ndarray  # One for each group.
    weights: np.ndarray  # One for each channel of each weight.


class QuantizerState(NamedTuple):
    """A scale is its base times the exponential of its log factor.

    So no step can make a scale negative, and weight decay pulls it back to its base, not to zero.
    """

    variables: Mapping[Path, Array]  # The source model's, in real units.
    activation_bases: Array  # One for each group.
    zero_points: Array  # One for each group. They are floats, so that `jax.grad` accepts the whole model.
    activation_log_factors: Array
    # One for each channel of each weight. They are read only if the scales are fixed or came from a file.
    # Otherwise a weight's base follows its current values.
    weight_bases: Array
    weight_log_factors: Array


@jax.jit(static_argnames="plan")
def real_constants(plan: Plan, variables: Mapping[Path, Array]) -> dict[int, Array]:
    """The weights and biases that train, in real units. They may be infinite."""
    values = evaluate(plan.constants.values(), variables)
    reals = {index: jnp.asarray(value, jnp.float32) for index, value in zip(plan.constants, values, strict=True)}
    for index in sorted(plan.loaded.dead.keys() & reals.keys()):
        dead = along(plan.loaded.dead[index], reals[index].ndim, plan.channel_axes.get(index))
        reals[index] = jnp.where(dead, 0, reals[index])
    return reals


def float_constants(plan: Plan, variables: Mapping[Path, Array]) -> dict[int, Array]:
    """All the constants that the float graph reads: those that train, and the others."""
    kept = {index: value.codes if value.real is None else value.real for index, value in plan.loaded.kept.items()}
    return kept | real_constants(plan, variables)
