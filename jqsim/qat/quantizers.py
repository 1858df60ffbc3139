"""From what trains to what ships: the file's scales and integer constants, and their gradients."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.capture.expressions import Path, evaluate
from jqsim.graph.interpreter import Value, clamp
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.ste import ste
from jqsim.ops.base import Quant, Result
from jqsim.ops.weighted import Weighted
from jqsim.qat.plan import LEAST_WEIGHT_SCALE, Plan

_INT8 = INT_TYPES["int8"]
_WEIGHT = dataclasses.replace(_INT8, symmetric=True)
# Stands in for infinite padding and bounds: it saturates as they would, and keeps gradients free of NaN.
_HUGE = 2.0**80
_MAX_LOG_FACTOR = 12.0  # How far training can take a scale from its calibrated value.


class State(NamedTuple):
    """All the arrays of a trainable model. A scale is its base times exp(its log factor)."""

    variables: Mapping[Path, Array]
    activation_bases: Array  # One for each group.
    zero_points: Array  # Floats, so that `jax.grad` takes the model as a whole.
    activation_factors: Array
    weight_bases: Array  # One for each channel of each weight. Read only where scales are fixed.
    weight_factors: Array


class Settled(NamedTuple):
    quants: dict[int, Quant]
    codes: dict[int, Array]  # Before the clamp.
    finite: dict[int, Array]  # For each constant: whether training has left it and its scale finite.


def real_constants(plan: Plan, variables: Mapping[Path, Array]) -> dict[int, Array]:
    values = evaluate(plan.constants.values(), variables)
    return {i: jnp.asarray(v, jnp.float32).clip(-_HUGE, _HUGE) for i, v in zip(plan.constants, values, strict=True)}


def _base(w: Array, axis: int | None) -> Array:
    """The scale at which each channel's largest weight has the largest code."""
    others = [i for i in range(w.ndim) if i != axis]
    return jnp.abs(w).max(others).reshape(-1) * (1 / _WEIGHT.max)


@functools.partial(jax.jit, static_argnames="plan")
def weight_bases(plan: Plan, variables: Mapping[Path, Array]) -> Array:
    """Scales to keep fixed. A channel of zeros gets its layer's largest, so that it has room to grow."""
    reals = real_constants(plan, variables)
    bases = [_base(reals[index], axis) for index, axis in plan.channel_axes.items()]
    bases = [jnp.where(b > 0, b, jnp.where(b.max() > 0, b.max(), 1 / _WEIGHT.max)) for b in bases]
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *bases])


def _by_weight(plan: Plan, vector: Array) -> dict[int, Array]:
    ends = np.cumsum([plan.channels(index) for index in plan.channel_axes], dtype=int)
    return dict(zip(plan.channel_axes, jnp.split(vector, ends[:-1]), strict=False))


def _along(scale: Array, rank: int, axis: int | None) -> Array:
    return scale if axis is None else scale.reshape(-1, *[1] * (rank - 1 - axis))


def _round(x: Array) -> Array:
    return jnp.round(x).clip(-(2.0**31), 2.0**31 - 128).astype(jnp.int32)


def _least_weight_scale(w: Array, bias: Array, input_scale: Array) -> Array:
    """The scale at which the bias leaves room in int32 for any sum of products."""
    products = w.size // bias.size * (_INT8.max - _INT8.min) * _WEIGHT.max
    return jnp.abs(bias) / (input_scale * float(min(2**30, max(2**31 - 2**10 - products, 2**24))))


def _settle(plan: Plan, state: State) -> Settled:
    reals = real_constants(plan, state.variables)
    activation_factors, weight_factors = (
        jnp.exp(logs.clip(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR))
        for logs in (state.activation_factors, state.weight_factors)
    )
    low, high = np.array([group.bounds for group in plan.groups], np.float32).T
    group_scales = list(jnp.unstack((state.activation_bases * activation_factors).clip(low, high)))
    group_of = {index: number for number, group in enumerate(plan.groups) for index in group.members}
    zero_points = list(jnp.unstack(_round(state.zero_points).clip(_INT8.min, _INT8.max)))
    for number, group in enumerate(plan.groups):
        if group.fixed:
            group_scales[number], zero_points[number] = jnp.float32(group.fixed[0]), jnp.int32(group.fixed[1])

    own: dict[int, Array] = {}
    bases, factors = _by_weight(plan, state.weight_bases), _by_weight(plan, weight_factors)
    for index, axis in plan.channel_axes.items():
        base = _base(reals[index], axis) if plan.learn_scales else bases[index]
        own[index] = jnp.maximum(base * factors[index], LEAST_WEIGHT_SCALE).reshape(() if axis is None else -1)

    # In running order, a group's scale is final before any layer outside the group reads it.
    for node in plan.graph.nodes:
        if node.op.shares_quant or node.op.fixed_output:
            continue
        if isinstance(node.op, Weighted):
            x, w, bias = node.inputs
            own[w] = jnp.maximum(own[w], _least_weight_scale(reals[w], reals[bias], group_scales[group_of[x]]))
            own[bias] = own[w] * group_scales[group_of[x]]
        least = node.op.least_output_scale(*(own[i] if i in own else group_scales[group_of[i]] for i in node.inputs))
        group_scales[group_of[node.output]] = jnp.maximum(group_scales[group_of[node.output]], least)

    quants = {index: Quant(group_scales[number], zero_points[number]) for index, number in group_of.items()}
    quants |= {index: Quant(scale, jnp.int32(0)) for index, scale in own.items()}
    codes = {}
    for index, real in reals.items():
        scale, zero_point = quants[index]
        ratio = real / _along(scale, real.ndim, plan.channel_axes.get(index))
        codes[index] = _round(ratio + zero_point.astype(jnp.float32))
    finite = {
        index: jnp.isfinite(quants[index].scale).all() & (jnp.abs(real) < (_HUGE if index in own else math.inf)).all()
        for index, real in reals.items()
    }
    return Settled(quants, codes, finite)


def settle(plan: Plan, state: State) -> Settled:
    """The scales and codes for this state: the same to the bit in training, in evaluation and in `freeze`.

    This is float work, and XLA's rounding of it depends on what it is fused with or folded into. A branch
    of a conditional is compiled apart from its surroundings. A barrier alone is not enough on JAX 0.10.
    """
    state = lax.optimization_barrier(lax.stop_gradient(state))
    work = jax.jit(functools.partial(_settle, plan))
    shapes = jax.eval_shape(work, state)

    def broken(_: State) -> Any:
        return jax.tree.map(lambda s: jnp.full(s.shape, math.nan if s.dtype == jnp.float32 else 0, s.dtype), shapes)

    return lax.cond(jnp.isnan(state.activation_factors).any(), broken, work, state)


def with_gradients(plan: Plan, state: State, settled: Settled) -> tuple[dict[int, Quant], dict[int, Value]]:
    """The settled scales and constants, now carrying gradients back to the state."""
    quants = dict(settled.quants)

    def learn(index: int, log_factor: Array) -> Quant:
        scale, zero_point = settled.quants[index]
        return Quant(ste(scale, scale * log_factor.reshape(scale.shape)), zero_point)

    if plan.learn_scales:
        for group, log_factor in zip(plan.groups, jnp.unstack(state.activation_factors), strict=True):
            if not group.fixed:
                quants.update(dict.fromkeys(group.members, learn(group.members[0], log_factor)))
        quants |= {index: learn(index, logs) for index, logs in _by_weight(plan, state.weight_factors).items()}
    reals = real_constants(plan, state.variables)
    return quants, {index: _constant(plan, index, quants[index], settled.codes[index], reals[index]) for index in reals}


def _constant(plan: Plan, index: int, quant: Quant, codes: Array, real: Array | None) -> Value:
    if plan.graph.tensors[index].dtype == "int32":
        return Value(codes, real)
    quant = quant._replace(scale=_along(quant.scale, codes.ndim, plan.channel_axes.get(index)))
    return clamp(Result(codes), "none", quant, _WEIGHT if index in plan.channel_axes else _INT8, real)


@functools.partial(jax.jit, static_argnames="plan")
def frozen(plan: Plan, state: State) -> Settled:
    """`settle`, with the codes clamped to their types."""
    settled = settle(plan, state)
    codes = {i: _constant(plan, i, settled.quants[i], codes, None).codes for i, codes in settled.codes.items()}
    return settled._replace(codes=codes)
