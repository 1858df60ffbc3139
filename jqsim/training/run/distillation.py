"""The float model as a teacher for exact training: distillation (Hinton et al., 2015)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.tree_util import Partial

from jqsim.ptq.teacher import file_grids, in_float
from jqsim.quantization.module import TrainableModel, float_state
from jqsim.quantization.plan import Plan
from jqsim.quantization.state import float_constants
from jqsim.training.run.fine_tuning import place_of_logits

# It gives the float model's outputs for rows. It is a pytree of that model's constants, so `jit` can take it.
Teacher = Callable[[jax.Array], jax.Array]


def teacher_of(qat: TrainableModel, before_softmax: bool = False) -> Teacher:
    """The float model that `qat` has now. Training `qat` does not change it."""
    plan = qat._plan
    index, factor = place_of_logits(plan.graph) if before_softmax else (plan.graph.outputs[0], 1.0)
    constants = float_constants(plan, float_state(qat).variables)
    return Partial(functools.partial(_outputs, plan, index, factor), constants, file_grids(plan))


def _outputs(plan: Plan, index: int, factor: float, constants: Any, grids: Any, x: jax.Array) -> jax.Array:
    (y,) = in_float(plan, (index,), constants, grids, [x[:, None]])
    return factor * y.reshape(len(x), -1)


def loss(outputs: jax.Array, goals: jax.Array, are_logits: bool) -> jax.Array:
    """The mean Kullback-Leibler divergence from the teacher's `goals`, or without classes the mean squared error."""
    if are_logits:
        return optax.losses.kl_divergence_with_log_targets(*map(jax.nn.log_softmax, (outputs, goals))).mean()
    return optax.squared_error(outputs.reshape(goals.shape), goals).mean()
