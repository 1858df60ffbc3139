"""The trainable model."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, lax

from jqsim.engine.checks import check
from jqsim.engine.hazards import examine, width
from jqsim.engine.interpreter import Value, clamp, evaluate
from jqsim.engine.model import IntegerModel
from jqsim.engine.ports import as_rows
from jqsim.engine.program import quantizes_by_reciprocal
from jqsim.engine.setup import set_up
from jqsim.engine.table import layer_table
from jqsim.errors import Error
from jqsim.ir.expressions import Path
from jqsim.ir.tensor import Quant
from jqsim.kernels.base import Result
from jqsim.kernels.conversions import to_codes
from jqsim.numerics.affine import quantize
from jqsim.numerics.arrays import is_traced
from jqsim.numerics.casts import cast
from jqsim.numerics.ste import ste
from jqsim.quantization import quantizers
from jqsim.quantization.plan import Plan
from jqsim.quantization.quantizers import State
from jqsim.targets import Target


class Fixed(nnx.Variable):
    """State that no optimiser should touch."""


class TrainableModel(nnx.Module):
    """A model that computes the target's integers and has gradients. Get one from `jq.prepare`.

    `weights` holds the source model's variables under their own paths, in real units. Calling the
    model changes no state, so training and evaluation mode are the same.
    """

    def __init__(
        self,
        plan: Plan,
        variables: Mapping[Path, Any],
        trainable: Collection[Path],
        scales: np.ndarray,
        zero_points: np.ndarray,
        bases: np.ndarray | None = None,
    ) -> None:
        used = {path for constant in plan.constants.values() for path in constant.paths}
        variables = {path: jnp.asarray(value) for path, value in variables.items() if path in used}
        factor = nnx.Param if plan.learn_scales else Fixed
        self._plan = plan
        self.weights = nnx.data(
            unflatten_dict({path: (nnx.Param if path in trainable else Fixed)(v) for path, v in variables.items()})
        )
        self.activation_scales = Fixed(jnp.asarray(scales))
        self.zero_points = Fixed(jnp.asarray(zero_points))
        self.weight_scales = Fixed(quantizers.weight_bases(plan, variables) if bases is None else jnp.asarray(bases))
        # Learned scales are kept as logarithms of a factor: no step can make one negative, and weight
        # decay pulls it back to its calibrated value, not to zero.
        self.activation_log_factors = factor(jnp.zeros(len(scales), jnp.float32))
        self.weight_log_factors = factor(jnp.zeros_like(self.weight_scales[...]))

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
            check(self._plan.program, settled.quants, settled.codes)
            _prove_bounds(self._plan, settled)
        return IntegerModel(graph, self.target, settled.quants, settled.codes, self._plan.origin.source)

    def __repr__(self) -> str:
        state = self._state()
        quants = {} if is_traced(state) else quantizers.frozen(self._plan, state).quants
        return layer_table(f"TrainableModel for {self.target.name}", self._plan.graph, quants)

    __str__ = __repr__


def _prove_bounds(plan: Plan, settled: quantizers.Settled) -> None:
    for layer in examine(plan.program, settled.quants, settled.codes)[0] if plan.bounded else ():
        if layer.sums and layer.node.op.macs(layer.site) and width(layer.sums) > layer.sums.bits:
            raise Error(
                f"Layer {layer.site.result.name!r} needs {width(layer.sums)} bits, and no scale fits it into "
                f"{layer.sums.bits}: its weights are binary, or not its own. Widen the accumulator or narrow its input."
            )


def run(model: TrainableModel, inputs: Sequence[Any], wanted: tuple[int, ...]) -> list[Value]:
    """The tensors `wanted`, as the training forward pass computes them."""
    graph = model._plan.graph
    rows, join = as_rows(graph, inputs)
    types = [np.float32 if graph.tensors[i].scaled else graph.tensors[i].storage for i in graph.inputs]
    rows = [x.astype(dtype) for x, dtype in zip(rows, types, strict=True)]
    return jax.tree.map(join, _forward(model._plan, model._state(), rows, wanted))


def _enter(plan: Plan, index: int, quant: Quant, x: Array) -> Value:
    tensor = plan.graph.tensors[index]
    if not tensor.scaled:
        return Value(x, x if tensor.dtype == "float32" else None)
    codes = to_codes(x, lax.stop_gradient(quant), quantizes_by_reciprocal(plan.target, tensor.dtype))
    if tensor.dtype == "int32":  # Its codes can pass the bounds of `to_codes`.
        codes = cast(quantize(*lax.stop_gradient((x, quant.scale, quant.zero_point)), "int32"), "int32")
    return clamp(Result(codes), (None, None), quant, tensor.int_type, x)


@functools.partial(jax.jit, static_argnames=("plan", "wanted"))
def _forward(plan: Plan, state: State, rows: list[Array], wanted: tuple[int, ...]) -> list[Value]:
    graph, settled = plan.graph, quantizers.settle(plan, state)
    quants, constants = quantizers.with_gradients(plan, state, settled)
    feeds = {index: _enter(plan, index, quants[index], x) for index, x in zip(graph.inputs, rows, strict=True)}
    outcome = evaluate(graph, set_up(plan.program, settled.quants), quants, constants, feeds, wanted)
    # Integers have no NaN, so without this a diverged model would go on giving a finite loss.
    sound = jnp.array([True, *settled.finite.values()]).all()
    for unsound in [*(jnp.isnan(x).any(tuple(range(1, x.ndim))) for x in rows), *outcome.failures.values()]:
        sound &= ~unsound
    results = []
    for index, (codes, real) in zip(wanted, outcome.values, strict=True):
        value = codes.astype(jnp.float32)
        if graph.tensors[index].scaled:  # In a foreign file, codes can pass from one scale to another unchanged.
            value = (codes.astype(jnp.int32) - quants[index].zero_point).astype(jnp.float32) * settled.quants[
                index
            ].scale
        value = value if real is None else ste(value, real)
        results.append(Value(codes, jnp.where(sound.reshape(-1, *[1] * (value.ndim - 1)), value, jnp.nan)))
    return results
