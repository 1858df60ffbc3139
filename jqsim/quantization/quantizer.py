"""The quantizer as pure functions of a plan, which is static, and a state, which holds all the arrays.

    state = init(plan, variables, calibration)
    values = apply(plan, state, inputs, wanted)
    model = freeze(plan, state)

`TrainableModel` only wraps them.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.engine.checks import check
from jqsim.engine.clamping import Value, clamp, dequantized
from jqsim.engine.execution import State
from jqsim.engine.hazards import examine, width
from jqsim.engine.interpreter import evaluate, evaluate_in_turn
from jqsim.engine.model import Contents, IntegerModel
from jqsim.engine.ports import as_rows
from jqsim.engine.program import quantizes_by_reciprocal
from jqsim.engine.setup import set_up
from jqsim.errors import Error
from jqsim.ir.expressions import Path
from jqsim.ir.tensor import Quant
from jqsim.kernels.base import Result
from jqsim.kernels.conversions import to_codes
from jqsim.numerics.affine import quantize
from jqsim.numerics.arrays import is_traced
from jqsim.numerics.casts import cast
from jqsim.numerics.ste import ste
from jqsim.ops.weighted import Weighted
from jqsim.quantization.parameters import (
    codes_by_tensor,
    quantize_parameters,
    quants_by_tensor,
    with_gradients,
)
from jqsim.quantization.plan import HUGE, Plan
from jqsim.quantization.state import QuantizerState, StartingScales, real_constants
from jqsim.quantization.stock import with_stock_operators
from jqsim.quantization.streaming import one_step_a_call


def init(plan: Plan, variables: Mapping[Path, Any], scales: StartingScales) -> QuantizerState:
    """The state before any training. It keeps only those of the variables that the plan reads."""
    used = {path for constant in plan.constants.values() for path in constant.paths}
    return QuantizerState(
        {path: jax.device_put(value) for path, value in variables.items() if path in used},
        *jax.device_put((scales.activations, scales.zero_points, np.zeros_like(scales.activations))),
        *jax.device_put((scales.weights, np.zeros_like(scales.weights))),
    )


def restored(plan: Plan, state: QuantizerState) -> QuantizerState:
    """A state as a model stores it, which may have come from a checkpoint. It is refused if it is for other layers."""
    version = np.ndim(state.zero_points)
    if version != plan.lowering:
        raise Error(
            f"This state is for the layers of version {version} of lowering, and the model has those of version "
            f"{plan.lowering}. Prepare the model again with jq.prepare(..., lowering={version}), and restore into that."
        )
    state = state._replace(zero_points=state.zero_points.reshape(-1) if version > 1 else state.zero_points)
    channels = sum(map(plan.channels, plan.channel_axes))
    if [np.shape(vector) for vector in state[1:]] != [(len(plan.groups),)] * 3 + [(channels,)] * 2:
        older = ", and with lowering=1 if an earlier release stored it" if plan.lowering > 1 else ""
        raise Error(
            "This state has another number of scales than the model, so it is for other layers. Restore it into the "
            f"same model, prepared with the same target and rules{older}."
        )
    return state


def apply(plan: Plan, state: QuantizerState, inputs: Sequence[Any], wanted: tuple[int, ...]) -> list[Value]:
    """The tensors `wanted`, as the target computes them from float inputs, with gradients to the state."""
    return apply_in_turn(plan, state, inputs, wanted, None)[0]


def apply_in_turn(
    plan: Plan, state: QuantizerState, inputs: Sequence[Any], wanted: tuple[int, ...], memory: State | None
) -> tuple[list[Value], State | None]:
    """As `apply`. Given the codes of the graph's states as `memory`, the rows are successive calls that carry it on."""
    graph = plan.graph
    rows, join = as_rows(graph, inputs)
    types = [np.float32 if graph.tensors[i].scaled else graph.tensors[i].storage for i in graph.inputs]
    rows = [x.astype(dtype) for x, dtype in zip(rows, types, strict=True)]
    values, memory = _forward(plan, state, rows, wanted, memory)
    return jax.tree.map(join, values), memory


def _quantize_input(plan: Plan, index: int, quant: Quant, x: Array) -> Value:
    tensor = plan.graph.tensors[index]
    if not tensor.scaled:
        return Value(x, x if tensor.dtype == "float32" else None)
    fixed_x, fixed_quant = lax.stop_gradient((x, quant))
    if tensor.dtype == "int32":  # Its codes can pass the bounds of `to_codes`.
        codes = cast(quantize(fixed_x, *fixed_quant, "int32"), "int32")
    else:
        codes = _to_codes(fixed_x, fixed_quant, quantizes_by_reciprocal(plan.target, tensor.dtype))
    return clamp(Result(codes), (None, None), quant, tensor.int_type, x)


_to_codes = jax.jit(to_codes, static_argnums=2)


@jax.jit(static_argnames="plan")
def _prepare_step(plan: Plan, state: QuantizerState) -> tuple[Any, ...]:
    """All that has no gradient is under one `jit`, which differentiation passes over without looking inside."""
    parameters = quantize_parameters(plan, state)
    quants = quants_by_tensor(plan, parameters)
    return parameters, quants, set_up(plan.program, quants)


@jax.jit(static_argnames=("plan", "wanted"))
def _forward(
    plan: Plan, state: QuantizerState, rows: list[Array], wanted: tuple[int, ...], memory: State | None
) -> tuple[list[Value], State | None]:
    graph = plan.graph
    parameters, exact, setups = _prepare_step(plan, lax.stop_gradient(state))
    quants, constants = with_gradients(plan, state, parameters, exact)
    feeds = {i: _quantize_input(plan, i, quants[i], x) for i, x in zip(graph.inputs, rows, strict=True)}
    if memory is None:
        outcome = evaluate(graph, setups, quants, constants, feeds, wanted)
    else:
        outcome, memory = evaluate_in_turn(graph, setups, quants, constants, feeds, wanted, memory)
    # Integers have no NaN, so without this a diverged model would go on giving a finite loss.
    valid = parameters.finite
    # A sum of magnitudes is NaN only if one of them is. It is a library call, where `any` compiles to three loops.
    sums = [jnp.abs(lax.stop_gradient(x)).sum(tuple(range(1, x.ndim))) for x in rows]
    for invalid in [*map(jnp.isnan, sums), *outcome.failures.values()]:
        valid &= ~invalid
    results = []
    for index, (codes, real) in zip(wanted, outcome.values, strict=True):
        value = codes.astype(jnp.float32)
        if graph.tensors[index].scaled:  # In a loaded file, codes can pass from one scale to another unchanged.
            value = dequantized(codes, exact[index])
        if real is not None:
            value = ste(value, real)
        results.append(Value(codes, jnp.where(valid.reshape(-1, *[1] * (value.ndim - 1)), value, jnp.nan)))
    return results, memory


class Snapshot(NamedTuple):
    """The scales and the constants' codes of one state, by tensor. Outside `jit` they are NumPy arrays."""

    quants: dict[int, Quant]
    codes: dict[int, Any]
    finite: Any  # Whether training has left every constant and scale finite.


_quantize_parameters = jax.jit(quantize_parameters, static_argnames="plan")


def snapshot(plan: Plan, state: QuantizerState) -> Snapshot:
    parameters = _quantize_parameters(plan, state)
    if not is_traced(parameters):
        parameters = jax.device_get(parameters)  # NumPy cuts the arrays up without compiling anything.
    return Snapshot(quants_by_tensor(plan, parameters), codes_by_tensor(plan, parameters), parameters.finite)


def _frozen(plan: Plan, state: QuantizerState) -> Contents:
    quants, codes, finite = snapshot(plan, state)
    if not is_traced(finite):
        if not finite:
            _refuse_divergence(plan, state, quants)
        _refuse_overflow(plan, quants, codes)
    return Contents(plan.file_graph, plan.target, quants, codes, plan.loaded.source)


def _on_device(model: Contents) -> IntegerModel:
    quants, constants = jax.device_put((model.quants, model.constants))
    return IntegerModel(model.graph, model.target, quants, constants, model.source)


def as_trained(plan: Plan, state: QuantizerState) -> IntegerModel:
    """The frozen model with the plan's own layers, stand-ins included. It can be measured, but not saved."""
    return _on_device(_frozen(plan, state))


def freeze(plan: Plan, state: QuantizerState, streaming: bool = False) -> IntegerModel:
    """The integers and scales that `apply` computes with in this state, in a graph of stock operators."""
    model = _frozen(plan, state)
    if plan.loaded.graph is None:
        model = with_stock_operators(one_step_a_call(model) if streaming else model)
    elif streaming:
        raise Error("A loaded file keeps its layers, so it cannot be made to stream. Prepare its float model.")
    else:
        model = model._replace(graph=plan.loaded.graph, quants={i: model.quants[i] for i in plan.loaded.quants})
    if not is_traced(model.quants):
        check(model.program, model.quants, model.constants)
    return _on_device(model)


def bound_accumulators(plan: Plan, state: QuantizerState) -> Plan:
    """The plan with each layer's weights bounded, so that its sums fit the accumulator that the target gives it."""
    model = _frozen(plan, state)
    bounded = {
        layer.node.output: layer.sums.bits
        for layer in examine(plan.program, model.quants, model.constants)[0]
        if layer.sums and isinstance(layer.node.op, Weighted) and layer.node.inputs[1] in plan.channel_axes
    }
    plan = dataclasses.replace(plan, bounded=bounded)
    freeze(plan, state)  # This refuses a bound that cannot be met.
    return plan


def _refuse_divergence(plan: Plan, state: QuantizerState, quants: Mapping[int, Quant]) -> None:
    grouped = {index for group in plan.groups for index in group.members}
    for index, real in sorted(jax.device_get(real_constants(plan, state.variables)).items()):
        allowed = ~np.isnan(real) if index in grouped else np.abs(real) < HUGE
        if not (allowed.all() and np.isfinite(np.asarray(quants[index].scale)).all()):
            raise Error(
                f"{plan.graph.tensors[index].name!r} or its scale is not finite, so training has diverged. "
                "Go back to an earlier state and lower the learning rate."
            )


def _refuse_overflow(plan: Plan, quants: Mapping[int, Quant], codes: Mapping[int, Any]) -> None:
    """If the user asked that no accumulator can overflow, confirm that from the final integers."""
    if not plan.bounded:
        return
    for layer in examine(plan.program, quants, codes)[0]:
        if layer.sums and layer.node.op.macs(layer.site) and width(layer.sums) > layer.sums.bits:
            raise Error(
                f"Layer {layer.site.result.name!r} needs {width(layer.sums)} bits, and no scale fits it into "
                f"{layer.sums.bits}: its weights are binary, or not its own. Widen the accumulator or narrow its input."
            )
