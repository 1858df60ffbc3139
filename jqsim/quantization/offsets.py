"""What `jq.refine` adds to a model's weights and biases.

A layer's weights are an expression of the model's variables, such as a kernel times a BatchNorm's gain, so new values
cannot be written back into those. They are kept as offsets beside them, which do not train. So the float model stays
whole, and training goes on in its own variables.
"""

import dataclasses
import operator
from collections.abc import Collection, Mapping

import jax
import numpy as np

from jqsim.ir.expressions import Path, apply, variable
from jqsim.quantization.plan import Plan
from jqsim.quantization.state import QuantizerState

KEY = "jqsim_offsets"


def path(plan: Plan, index: int) -> Path:
    return KEY, plan.graph.tensors[index].name


def added(plan: Plan, state: QuantizerState, indices: Collection[int]) -> tuple[Plan, QuantizerState]:
    """The same model, in which these constants have offsets. Those that are new are zero."""
    constants, zeros = dict(plan.constants), {}
    for index in indices:
        if path(plan, index) not in state.variables:
            zeros[index] = np.zeros(plan.graph.tensors[index].shape, np.float32)
            constants[index] = apply(operator.add, constants[index], variable(path(plan, index), zeros[index].shape))
    return dataclasses.replace(plan, constants=constants), replaced(plan, state, zeros)


def replaced(plan: Plan, state: QuantizerState, values: Mapping[int, np.ndarray]) -> QuantizerState:
    new = {path(plan, index): jax.device_put(np.asarray(x, np.float32)) for index, x in values.items()}
    return state._replace(variables={**state.variables, **new})


def cleared(state: QuantizerState) -> QuantizerState:
    """The state of the float model."""
    zeros = {path: np.zeros(x.shape, np.float32) for path, x in state.variables.items() if path[0] == KEY}
    return state._replace(variables={**state.variables, **jax.device_put(zeros)})
