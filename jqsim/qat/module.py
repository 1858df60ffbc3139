"""The trainable model."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jqsim.capture.source import Source
from jqsim.errors import Error
from jqsim.graph.checks import check
from jqsim.graph.interpreter import Value, clamp, evaluate
from jqsim.graph.model import IntegerModel, as_rows, join_rows
from jqsim.graph.table import layer_table
from jqsim.numerics.affine import steps
from jqsim.numerics.arrays import is_traced
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.ops.base import Result
from jqsim.qat import quantizers
from jqsim.qat.plan import Plan
from jqsim.qat.quantizers import State
from jqsim.targets import Target


class Fixed(nnx.Variable):
    """State that no optimiser should touch."""


class TrainableModel(nnx.Module):
    """A model that computes the target's integers and has gradients. Get one from `jq.prepare`.

    `weights` holds the source model's variables under their own paths, in real units. Calling the
    model changes no state, so training and evaluation mode are the same.
    """

    def __init__(self, plan: Plan, source: Source, scales: np.ndarray, zero_points: np.ndarray) -> None:
        used = {path for constant in plan.constants.values() for path in constant.paths}
        variables = {path: value for path, value in source.variables.items() if path in used}
        bases = quantizers.weight_bases(plan, variables)
        factor = nnx.Param if plan.learn_scales else Fixed
        self._plan = plan
        self.weights = nnx.data(
            unflatten_dict(
                {path: (nnx.Param if path in source.trainable else Fixed)(v) for path, v in variables.items()}
            )
        )
        self.activation_scales = Fixed(jnp.asarray(scales))
        self.zero_points = Fixed(jnp.asarray(zero_points))
        self.weight_scales = Fixed(bases)
        # Learned scales are kept as logarithms of a factor: no step can make one negative, and weight
        # decay pulls it back to its calibrated value, not to zero.
        self.activation_log_factors = factor(jnp.zeros(len(scales), jnp.float32))
        self.weight_log_factors = factor(jnp.zeros_like(bases))

    @property
    def target(self) -> Target:
        return self._plan.target

    def _state(self) -> State:
        return State(
            {path: variable[...] for path, variable in flatten_dict(self.weights).items()},
            self.activation_scales[...],
            self.zero_points[...],
            self.activation_log_factors[...],
            self.weight_scales[...],
            self.weight_log_factors[...],
        )

    def __call__(self, *inputs: Any) -> Any:
        """Floats in and out. The outputs are the device's integers, dequantized."""
        values = run(self, inputs, self._plan.graph.outputs)
        return self._plan.output_tree.unflatten([value.real for value in values])

    def freeze(self) -> IntegerModel:
        """The integers and scales that this model computes with now."""
        graph, settled = self._plan.graph, quantizers.frozen(self._plan, self._state())
        if not is_traced(settled):
            for index, finite in sorted(jax.device_get(settled.finite).items()):
                if not finite:
                    raise Error(
                        f"{graph.tensors[index].name!r} or its scale is not finite, so training has diverged. "
                        "Go back to an earlier state and lower the learning rate."
                    )
            check(graph, settled.quants, settled.codes)
        return IntegerModel(graph, self.target, settled.quants, settled.codes)

    def __repr__(self) -> str:
        state = self._state()
        quants = {} if is_traced(state) else quantizers.frozen(self._plan, state).quants
        return layer_table(f"TrainableModel for {self.target.name}", self._plan.graph, quants)

    __str__ = __repr__


def run(model: TrainableModel, inputs: Sequence[Any], wanted: tuple[int, ...]) -> list[Value]:
    """The tensors `wanted`, as the training forward pass computes them."""
    rows = [x.astype(np.float32) for x in as_rows(model._plan.graph, inputs)]
    return _forward(model._plan, model._state(), rows, wanted)


@functools.partial(jax.jit, static_argnames=("plan", "wanted"))
def _forward(plan: Plan, state: State, rows: list[Array], wanted: tuple[int, ...]) -> list[Value]:
    graph, settled = plan.graph, quantizers.settle(plan, state)
    quants, constants = quantizers.with_gradients(plan, state, settled)
    inputs, sound = [], jnp.array([True, *settled.finite.values()]).all()
    for index, x in zip(graph.inputs, rows, strict=True):
        quant, dtype = quants[index], INT_TYPES[graph.tensors[index].dtype]
        codes = steps(x, quant.scale).clip(-(2.0**24), 2.0**24).astype(jnp.int32) + quant.zero_point
        inputs.append(clamp(Result(codes), "none", quant, dtype, x))
        sound &= ~jnp.isnan(x).any(tuple(range(1, x.ndim)))
    results = []
    for codes, real in evaluate(graph, plan.target, quants, constants, inputs, wanted):
        # Integers have no NaN, so without this a diverged model would go on giving a finite loss.
        assert real is not None
        real = jnp.where(sound.reshape(-1, *[1] * (real.ndim - 1)), real, jnp.nan)
        results.append(Value(join_rows(codes), join_rows(real)))
    return results
