"""The trainable model: an NNX module around the functions of `quantizer.py`."""

from collections.abc import Collection, Sequence
from typing import Any

from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from jqsim.engine.clamping import Value
from jqsim.engine.model import IntegerModel
from jqsim.engine.table import layer_table
from jqsim.ir.expressions import Path
from jqsim.numerics.arrays import is_traced
from jqsim.quantization import quantizer
from jqsim.quantization.plan import Plan
from jqsim.quantization.state import QuantizerState
from jqsim.targets import Target


class Fixed(nnx.Variable):
    """State that no optimiser should touch."""


class TrainableModel(nnx.Module):
    """A model that computes the target's integers and has gradients. Get one from `jq.prepare`.

    `weights` holds the source model's variables under their own paths, in real units. Calling the
    model changes no state, so training and evaluation mode are the same.
    """

    def __init__(self, plan: Plan, state: QuantizerState, trainable: Collection[Path]) -> None:
        variables = {path: nnx.Param(x) if path in trainable else Fixed(x) for path, x in state.variables.items()}
        factors = nnx.Param if plan.learn_scales else Fixed
        self._plan = plan
        # Checkpoints hold the state under these names.
        self.weights = nnx.data(unflatten_dict(variables))
        self.activation_scales = Fixed(state.activation_bases)
        self.zero_points = Fixed(state.zero_points)
        self.weight_scales = Fixed(state.weight_bases)
        self.activation_log_factors = factors(state.activation_log_factors)
        self.weight_log_factors = factors(state.weight_log_factors)

    @property
    def target(self) -> Target:
        return self._plan.target

    def _state(self) -> QuantizerState:
        return QuantizerState(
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
        return quantizer.freeze(self._plan, self._state())

    def __repr__(self) -> str:
        state = self._state()
        quants = {} if is_traced(state) else quantizer.snapshot(self._plan, state).quants
        return layer_table(f"TrainableModel for {self.target.name}", self._plan.graph, quants)

    __str__ = __repr__


def run(model: TrainableModel, inputs: Sequence[Any], wanted: tuple[int, ...]) -> list[Value]:
    """The tensors `wanted`, as the training forward pass computes them."""
    return quantizer.apply(model._plan, model._state(), inputs, wanted)
