"""From what trains to what ships: the file's scales and integer constants, and their gradients."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.engine.interpreter import Value, clamp
from jqsim.ir.expressions import Path, evaluate
from jqsim.ir.graph import Node
from jqsim.ir.tensor import Quant
from jqsim.kernels.base import Result
from jqsim.numerics.affine import steps
from jqsim.numerics.dtypes import IntType
from jqsim.numerics.ste import ste
from jqsim.numerics.wide import Wide, from_float, shifted_sum, wide
from jqsim.ops.weighted import Weighted
from jqsim.quantization.bounding import bounded_scale
from jqsim.quantization.plan import LEAST_WEIGHT_SCALE, Plan, along, minimum_scale

# The step of least squared error for a narrow type, in standard deviations of normal weights (J. Max, 1960).
_STEPS = {
    "binary": 0.8,
    "ternary": 1.22,
    "int2": 1.0,
    "int3": 0.586,
    "int4": 0.335,
    "int5": 0.188,
    "int6": 0.104,
    "int7": 0.057,
}
_INT16_MARGIN = 32  # Kernels for int16 take multipliers up to this many times smaller than those for int8.
# Stands in for infinite padding and bounds: it saturates as they would, and keeps gradients free of NaN.
_HUGE = 2.0**80
INT32_FLOATS = (-(2.0**31), 2.0**31 - 128)
_MAX_LOG_FACTOR = 12.0  # How far training can take a scale from its calibrated value.


class State(NamedTuple):
    """All the arrays of a trainable model. A scale is its base times exp(its log factor)."""

    variables: Mapping[Path, Array]
    activation_bases: Array  # One for each group.
    zero_points: Array  # Floats, so that `jax.grad` takes the model as a whole.
    activation_factors: Array
    weight_bases: Array  # One for each channel of each weight. Read only where scales are fixed, or came from a file.
    weight_factors: Array


class Settled(NamedTuple):
    quants: dict[int, Quant]
    codes: dict[int, Any]  # Before the clamp.
    finite: dict[int, Array]  # For each constant: whether training has left it and its scale finite.


def real_constants(plan: Plan, variables: Mapping[Path, Array]) -> dict[int, Array]:
    values = evaluate(plan.constants.values(), variables)
    reals = {i: jnp.asarray(v, jnp.float32).clip(-_HUGE, _HUGE) for i, v in zip(plan.constants, values, strict=True)}
    for i in plan.origin.dead.keys() & reals.keys():
        reals[i] = jnp.where(along(plan.origin.dead[i], reals[i].ndim, plan.channel_axes.get(i)), 0, reals[i])
    return reals


def _base(w: Array, axis: int | None, dtype: IntType) -> Array:
    """The scale at which each channel's largest weight has the largest code, or for a narrow type a finer one."""
    others = tuple(i for i in range(w.ndim) if i != axis)
    base = jnp.abs(w).max(others) * (1 / dtype.max)
    if dtype.bits < 8:
        base = jnp.minimum(base, jnp.sqrt(jnp.square(w).mean(others)) * _STEPS[dtype.name])
    return base.reshape(-1)


def _power_above(scale: Array) -> Array:
    """The least power of two that is no smaller."""
    bits = lax.bitcast_convert_type(scale, jnp.uint32)
    return jnp.where(scale < np.inf, lax.bitcast_convert_type((bits + 0x7FFFFF) >> 23 << 23, jnp.float32), scale)


@functools.partial(jax.jit, static_argnames="plan")
def weight_bases(plan: Plan, variables: Mapping[Path, Array]) -> Array:
    """Scales to keep fixed. A channel of zeros gets its layer's largest, so that it has room to grow."""
    reals = real_constants(plan, variables)
    bases = [_base(reals[index], axis, plan.int_type(index)) for index, axis in plan.channel_axes.items()]
    bases = [jnp.where(b > 0, b, jnp.where(b.max() > 0, b.max(), 1 / 127)) for b in bases]
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *bases])


def _by_weight(plan: Plan, vector: Array) -> dict[int, Array]:
    ends = np.cumsum([plan.channels(index) for index in plan.channel_axes], dtype=int)
    return dict(zip(plan.channel_axes, jnp.split(vector, ends[:-1]), strict=False))


def _round(x: Array) -> Array:
    return jnp.round(x).clip(*INT32_FLOATS).astype(jnp.int32)


def _least_weight_scale(w: Array, bias: Array, input_scale: Array, size: Any, wide: bool) -> Array:
    """The scale at which the bias leaves room for any sum of products, or is no larger than `size`.

    That is room in int32, or for a `wide` bias in the 40 bits of an Ethos-U55.
    """
    room = np.float32(2**38 if wide else min(2**30, max(2**31 - 2**10 - w.size // bias.size * 255 * 127, 2**24)))
    return jnp.abs(bias) / (input_scale * np.maximum(room, size))


def _scales(plan: Plan, state: State, reals: Mapping[int, Array]) -> dict[int, Quant]:
    def snapped(indices: Iterable[int], scale: Array) -> Array:
        return scale if plan.powers_of_two.isdisjoint(indices) else _power_above(scale)

    origin = plan.origin
    activation_factors, weight_factors = (
        jnp.exp(logs.clip(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR))
        for logs in (state.activation_factors, state.weight_factors)
    )
    low, high = np.array([group.bounds for group in plan.groups], np.float32).reshape(-1, 2).T
    group_scales = list(jnp.unstack((state.activation_bases * activation_factors).clip(low, high)))
    group_of = {index: number for number, group in enumerate(plan.groups) for index in group.members}
    zero_points = list(jnp.unstack(_round(state.zero_points)))
    for number, group in enumerate(plan.groups):
        group_scales[number] = snapped(group.members, group_scales[number])
        if group.fixed:
            group_scales[number], zero_points[number] = jnp.float32(group.fixed[0]), jnp.int32(group.fixed[1])

    for number, group in enumerate(plan.groups):
        if bound := group.follows:  # Its scale is that at which the largest int16 code stands for the bound.
            codes, source = plan.graph.tensors[bound.source].int_type, group_of[bound.source]
            reach = jnp.maximum(codes.max - zero_points[source], zero_points[source] - codes.min) * group_scales[source]
            limit = bound.factor * jnp.maximum(reach, bound.least) ** bound.power
            group_scales[number] = snapped(group.members, limit / 32767)

    own = {index: jnp.asarray(quant.scale) for index, quant in origin.quants.items() if index not in group_of}
    bases, factors = _by_weight(plan, state.weight_bases), _by_weight(plan, weight_factors)
    for index, axis in plan.channel_axes.items():
        base = (
            _base(reals[index], axis, plan.int_type(index)) if plan.learn_scales and not origin.quants else bases[index]
        )
        own[index] = snapped([index], jnp.maximum(base * factors[index], LEAST_WEIGHT_SCALE))
        own[index] = own[index].reshape(() if axis is None else -1)

    def scale(index: int) -> Array:
        return own[index] if index in own else group_scales[group_of[index]]

    def bounded(node: Node, bits: int) -> Array:
        (x, w, bias), axis = node.inputs, getattr(node.op, "channel_axis", 0)
        rows, dtype = jnp.moveaxis(reals[w], axis, 0), plan.graph.tensors[x].int_type
        offsets = reals[bias] / scale(x) if bias in reals else jnp.zeros(len(rows), jnp.float32)
        span = dtype.min - zero_points[group_of[x]], dtype.max - zero_points[group_of[x]]
        found = bounded_scale(rows.reshape(len(rows), -1), offsets, own[w], span, plan.int_type(w), bits)
        return found if own[w].ndim else found.max()

    # In running order, a group's scale is final before any layer outside the group reads it.
    for node in plan.graph.nodes:
        if isinstance(node.op, Weighted):
            x, w, bias = node.inputs
            is_wide, size = plan.graph.tensors[bias].dtype == "int64", origin.bias_sizes.get(bias, np.float32(0))
            if w in reals and bias in reals and not (is_wide and origin.quants):
                least = _least_weight_scale(reals[w], reals[bias], scale(x), size, is_wide)
                own[w] = snapped([w], jnp.maximum(own[w], least if own[w].ndim else least.max()))
            if node.output in plan.bounded:
                own[w] = snapped([w], bounded(node, plan.bounded[node.output]))
            if w in origin.dead and w in own:
                own[w] = jnp.where(origin.dead[w], origin.quants[w].scale, own[w])
            if bias in reals or not node.op.biased:
                own[bias] = scale(w) * scale(x)
        if node.output in group_of and not node.op.shares_quant and not plan.groups[group_of[node.output]].fixed:
            floor = minimum_scale(plan.program, node, [*map(scale, node.inputs)]) * origin.slack.get(node.output, 1.0)
            floor *= _INT16_MARGIN if plan.graph.tensors[node.output].dtype == "int16" and not origin.quants else 1
            number = group_of[node.output]
            group_scales[number] = snapped(plan.groups[number].members, jnp.maximum(scale(node.output), floor))

    quants = {index: Quant(group_scales[number], zero_points[number]) for index, number in group_of.items()}
    indices = [i for i in plan.graph.activations if i not in quants and i not in own]  # They have no scale.
    quants |= dict.fromkeys(indices, Quant(jnp.float32(0), jnp.int32(0)))
    own_zero_points = {index: quant.zero_point for index, quant in origin.quants.items()}
    return quants | {index: Quant(value, jnp.int32(own_zero_points.get(index, 0))) for index, value in own.items()}


def _divisor(plan: Plan, index: int, scale: Array, rank: int) -> Array:
    alive = jnp.where(plan.origin.dead[index], 1, scale) if index in plan.origin.dead else scale
    return along(alive, rank, plan.channel_axes.get(index))


def _codes(plan: Plan, index: int, quant: Quant, real: Array) -> Array | Wide:
    scale, offsets = _divisor(plan, index, quant.scale, real.ndim), plan.origin.offsets.get(index, np.int64(0))
    if plan.graph.tensors[index].narrow == "binary":
        return 2 * _round(jnp.floor(real / scale * 0.5).clip(-2, 1)) + 1
    if index not in plan.origin.bias_sizes and plan.graph.tensors[index].dtype != "int64":
        return _round(real / scale + quant.zero_point.astype(jnp.float32)) + offsets.astype(np.int32)
    whole = steps(real, scale, "half_even")  # So large that the last bit of the division counts.
    if plan.graph.tensors[index].dtype == "int64":
        return shifted_sum([(from_float(whole), 0), (wide(offsets), 0)])
    low, high = (np.int32(bound) for bound in (-(2**31) - offsets.clip(max=0), 2**31 - 1 - offsets.clip(min=0)))
    return _round(whole).clip(low, high) + offsets.astype(np.int32)


def _settle(plan: Plan, state: State) -> Settled:
    reals = real_constants(plan, state.variables)
    quants = _scales(plan, state, reals)
    grouped = {index for group in plan.groups for index in group.members}
    finite = {
        index: jnp.isfinite(quants[index].scale).all()
        & (jnp.abs(real) < (math.inf if index in grouped else _HUGE)).all()
        for index, real in reals.items()
    }
    return Settled(quants, {index: _codes(plan, index, quants[index], real) for index, real in reals.items()}, finite)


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
            if not group.fixed and not group.follows:
                quants.update(dict.fromkeys(group.members, learn(group.members[0], log_factor)))
        quants |= {index: learn(index, logs) for index, logs in _by_weight(plan, state.weight_factors).items()}
    reals = real_constants(plan, state.variables)
    trained = {index: _constant(plan, index, quants[index], settled.codes[index], reals[index]) for index in reals}
    return quants, jax.tree.map(jnp.asarray, plan.origin.kept) | trained


def _constant(plan: Plan, index: int, quant: Quant, codes: Any, real: Array | None) -> Value:
    if plan.graph.tensors[index].dtype in ("int32", "int64"):
        return Value(codes, real)
    scale = along(quant.scale, codes.ndim, plan.channel_axes.get(index))
    scale = jnp.maximum(scale, LEAST_WEIGHT_SCALE) if index in plan.origin.dead else scale
    return clamp(Result(codes), (None, None), quant._replace(scale=scale), plan.int_type(index), real)


@functools.partial(jax.jit, static_argnames="plan")
def frozen(plan: Plan, state: State) -> Settled:
    """`settle`, with the codes clamped to their types."""
    settled = settle(plan, state)
    codes = {i: _constant(plan, i, settled.quants[i], codes, None).codes for i, codes in settled.codes.items()}
    return settled._replace(codes={i: value.codes for i, value in plan.origin.kept.items()} | codes)
