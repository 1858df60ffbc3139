"""The vector of all scales: what training has made of each, raised to the minimums that the kernels need."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.ir.expressions import Path
from jqsim.ir.graph import Node
from jqsim.numerics.dtypes import IntType
from jqsim.numerics.packing import raise_at, split, take
from jqsim.quantization.bounding import bounded_scale
from jqsim.quantization.layout import flat, layout_of
from jqsim.quantization.plan import HUGE, LEAST_WEIGHT_SCALE, Plan, minimum_scale
from jqsim.quantization.state import QuantizerState, real_constants

# For each narrow type, the step of least squared error, in standard deviations of normal weights (J. Max, 1960).
_BEST_STEPS = {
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
_MAX_LOG_FACTOR = 12.0  # How far training can take a scale from its base.


def starting_scale(weights: np.ndarray, dtype: IntType, axis: int | None) -> np.ndarray:
    """The scale that these weights start with, for each channel along `axis` or for all. It is 0 for zeros."""
    others = tuple(i for i in range(weights.ndim) if i != axis)
    scale = np.abs(weights).max(others) / np.float32(dtype.max)
    if dtype.bits < 8:
        scale = np.minimum(scale, np.sqrt(np.square(weights).mean(others)) * _BEST_STEPS[dtype.name])
    return np.asarray(scale, np.float32)


def _narrow_steps(plan: Plan, reals: Mapping[int, Array]) -> Array:
    """Each channel's scale of least squared error, if its weights are normal. It is infinite from 8 bits up."""
    steps: list[Any] = []
    for index, axis in plan.channel_axes.items():
        if (dtype := plan.int_type(index)).bits < 8:
            others = tuple(i for i in range(reals[index].ndim) if i != axis)
            squares = jnp.square(lax.clamp(-HUGE, reals[index], HUGE))
            steps.append((jnp.sqrt(squares.mean(others)) * _BEST_STEPS[dtype.name]).reshape(-1))
        else:
            steps.append(np.full(plan.channels(index), np.inf, np.float32))
    return jnp.concatenate(steps)


@jax.jit(static_argnames="plan")
def _calibrated_steps(plan: Plan, variables: Mapping[Path, Array]) -> Array:
    return _narrow_steps(plan, real_constants(plan, variables))


def _has_narrow_weights(plan: Plan) -> bool:
    return any(plan.int_type(index).bits < 8 for index in plan.channel_axes)


def _inverse_ranges(plan: Plan) -> np.ndarray:
    """For each channel of each weight, 1 over the largest code."""
    return flat((np.full(plan.channels(i), 1 / plan.int_type(i).max) for i in plan.channel_axes), np.float32)


def calibrated_bases(plan: Plan, variables: Mapping[Path, Array], weights: Mapping[int, np.ndarray]) -> np.ndarray:
    """As `_current_bases`, for scales that stay fixed. It takes NumPy weights with their channels last.

    A channel of zeros gets its layer's largest scale, so that it has room to grow.
    """
    peaks = (np.abs(weights[index]).reshape(-1, plan.channels(index)).max(0) for index in plan.channel_axes)
    bases = np.minimum(flat(peaks, np.float32), HUGE) * _inverse_ranges(plan)
    if _has_narrow_weights(plan):
        bases = np.minimum(bases, np.asarray(_calibrated_steps(plan, variables)))
    for layer in split(bases, [(plan.channels(index),) for index in plan.channel_axes]):
        usable = layer >= np.finfo(np.float32).tiny  # XLA takes a denormal for zero.
        layer[~usable] = layer.max() if usable.any() else 1 / 127
    return np.where(_pinned_scales(plan) > 0, _pinned_scales(plan), bases)


def _pinned_scales(plan: Plan) -> np.ndarray:
    """For each channel of each weight, the scale that a rule gives it, or 0."""
    return flat((np.full(plan.channels(i), plan.pinned_weights.get(i, 0)) for i in plan.channel_axes), np.float32)


def log_factors(plan: Plan, state: QuantizerState) -> tuple[Array, Array]:
    """Those of the activations and of the weights. For a frozen or pinned scale it is 0, whatever the state has."""
    held = plan.frozen_weights.union(plan.pinned_weights)
    groups = flat((group.frozen for group in plan.groups), bool)
    channels = flat((np.full(plan.channels(index), index in held) for index in plan.channel_axes), bool)
    return (
        jnp.where(groups, 0, state.activation_log_factors) if groups.any() else state.activation_log_factors,
        jnp.where(channels, 0, state.weight_log_factors) if channels.any() else state.weight_log_factors,
    )


def _current_bases(plan: Plan, reals: Mapping[int, Array], largest: Sequence[Array]) -> Array:
    """The scales at which each channel's largest weight has the largest code, or finer ones for a narrow type."""
    layout = layout_of(plan)
    peaks = jnp.zeros(len(layout.dead), jnp.float32)
    for tiles, by_tile in zip(layout.tiles, largest, strict=True):
        peaks = raise_at(peaks, tiles.slots.ravel(), by_tile.ravel())
    bases = peaks[len(plan.groups) :] * _inverse_ranges(plan)
    return jnp.minimum(bases, _narrow_steps(plan, reals)) if _has_narrow_weights(plan) else bases


def learned_scales(
    plan: Plan, state: QuantizerState, zero_points: Array, reals: Mapping[int, Array], largest: Sequence[Array]
) -> Array:
    """Each base times its learned factor. `largest` holds the result of `Tiles.largest` for each type of weights."""
    activation_factors, weight_factors = (
        jnp.exp(lax.clamp(np.float32(-_MAX_LOG_FACTOR), logs, np.float32(_MAX_LOG_FACTOR)))
        for logs in log_factors(plan, state)
    )
    low, high = np.array([group.bounds for group in plan.groups], np.float32).reshape(-1, 2).T
    groups = _to_powers_of_two(plan, lax.clamp(low, state.activation_bases * activation_factors, high))
    fixed = np.array([group.fixed_scale for group in plan.groups], np.float32)
    follows_weights = plan.learn_scales and not plan.loaded.quants
    bases = _current_bases(plan, reals, largest) if follows_weights else state.weight_bases
    if plan.pinned_weights:
        bases = jnp.where(_pinned_scales(plan) > 0, _pinned_scales(plan), bases)
    weights = jnp.maximum(bases * weight_factors, LEAST_WEIGHT_SCALE)
    groups = _follow_bounds(plan, jnp.where(fixed > 0, fixed, groups), zero_points)
    return jnp.concatenate([groups, weights, layout_of(plan).kept_scales])


def _follow_bounds(plan: Plan, scales: Array, zero_points: Array) -> Array:
    """Give each group that follows a `Bound` the scale at which the largest int16 code stands for that bound."""
    bounds = {number: group.follows for number, group in enumerate(plan.groups) if group.follows}
    if not bounds:
        return scales
    sources = flat((layout_of(plan).slots[bound.source] for bound in bounds.values()), np.int32)
    types = [plan.graph.tensors[bound.source].int_type for bound in bounds.values()]
    low, high = np.array([(dtype.min, dtype.max) for dtype in types], np.int32).T
    factors, powers, least = np.array([(b.factor, b.power, b.least) for b in bounds.values()], np.float32).T
    zeros = take(zero_points, sources)
    reach = jnp.maximum(jnp.maximum(high - zeros, zeros - low).astype(jnp.float32) * take(scales, sources), least)
    reach = jnp.where(np.abs(powers) == 0.5, jnp.sqrt(reach), reach)
    limits = factors * jnp.where(powers < 0, 1 / reach, jnp.where(powers == 2, reach * reach, reach))
    return _to_powers_of_two(plan, scales.at[flat(bounds, np.int32)].set(limits / 32767))


def _to_powers_of_two(plan: Plan, scales: Array) -> Array:
    """Round up those of the leading slots that must be powers of two."""
    layout = layout_of(plan)
    chosen = np.zeros(len(layout.dead), bool)
    chosen[flat((layout.slots[i] for i in plan.powers_of_two if i in layout.slots), np.int32)] = True
    chosen[[number for number, group in enumerate(plan.groups) if group.fixed_scale]] = False
    if not chosen.any():
        return scales
    bits = lax.bitcast_convert_type(scales, jnp.uint32)
    powers = lax.bitcast_convert_type((bits + 0x7FFFFF) >> 23 << 23, jnp.float32)
    return jnp.where(chosen[: len(scales)] & (scales < np.inf), powers, scales)


def with_minimums(plan: Plan, learned: Array, zero_points: Array, reals: Mapping[int, Array], biases: Array) -> Array:
    """Raise each scale to its minimum. `biases` holds the real values of all the biases that train.

    A weight's minimum depends on its layer's input scale, and an output's minimum on the scales of the operands. So
    raising one scale can raise those of later layers. Each round of the loop serves all layers at once, and the loop
    ends when no activation's scale has changed. That is nearly always after the first round.
    """
    count = len(plan.groups)

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        _, changed, rounds = carry
        return changed & (rounds <= len(plan.graph.nodes))

    def one_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        previous, _, rounds = carry
        scales = _to_powers_of_two(plan, _make_room_for_biases(plan, learned, previous, biases))
        for node in plan.graph.nodes:
            if node.output in plan.bounded:
                scales = _to_powers_of_two(plan, _fit_accumulator(plan, node, scales, previous, zero_points, reals))
        scales = _restore_dead_channels(plan, scales)
        operands = jnp.where(np.arange(len(scales)) < count, previous, scales)
        scales = _to_powers_of_two(plan, _raise_outputs(plan, scales, operands))
        return scales, (scales[:count] != previous[:count]).any(), rounds + 1

    return lax.while_loop(unfinished, one_round, (learned, jnp.bool_(True), jnp.int32(0)))[0]


def _bias_room(plan: Plan, node: Node) -> Any:
    """How large a bias's code may be, so that any sum of products can be added to it.

    The sum must fit in int32, or for an int64 bias in the 40 bits of an Ethos-U55. A file's bias may stay as it was.
    """
    _, weights, bias = (plan.graph.tensors[index] for index in node.inputs)
    products = weights.size // bias.size * 255 * 127
    room = 2**38 if bias.dtype == "int64" else min(2**30, max(2**31 - 2**10 - products, 2**24))
    return np.maximum(np.float32(room), plan.loaded.bias_sizes.get(node.inputs[2], np.float32(0)))


def _make_room_for_biases(plan: Plan, scales: Array, previous: Array, biases: Array) -> Array:
    """Raise each weight's scale until its bias fits. The inputs' scales are read from `previous`."""
    layout = layout_of(plan)
    rooms = {
        bias: _bias_room(plan, node)
        for bias, node in layout.biases.items()
        if node.inputs[1] in plan.constants and not (plan.loaded.quants and plan.graph.tensors[bias].dtype == "int64")
    }
    if not rooms:
        return scales
    (channels,) = layout.by_channel(plan, layout.biases, dict.fromkeys(rooms, True), bool).nonzero()
    if len(channels) < len(biases):
        biases = take(biases, channels)
    room = layout.by_channel(plan, rooms, rooms, np.float32)
    shared = {bias: np.size(size) < plan.graph.tensors[bias].size for bias, size in rooms.items()}
    divisors = take(previous, layout.operand_slots(plan, rooms, 0)) * room
    minimums = divide(jnp.abs(biases), divisors, layout.by_channel(plan, rooms, shared, bool))
    return raise_at(scales, layout.operand_slots(plan, rooms, 1), minimums)


def _fit_accumulator(
    plan: Plan, node: Node, scales: Array, previous: Array, zero_points: Array, reals: Mapping[int, Array]
) -> Array:
    """Raise the scales of one layer's weights until no input can overflow its accumulator."""
    assert node.op.channel_axis is not None
    (x, w, bias), slots = node.inputs, layout_of(plan).slots
    rows, dtype = jnp.moveaxis(reals[w], node.op.channel_axis, 0), plan.graph.tensors[x].int_type
    offsets = reals[bias] / take(previous, slots[x]) if bias in reals else jnp.zeros(len(rows), jnp.float32)
    zero_point = take(zero_points, slots[x])
    span, start = (dtype.min - zero_point, dtype.max - zero_point), take(scales, slots[w])
    found = bounded_scale(
        rows.reshape(len(rows), -1), offsets, start, span, plan.int_type(w), plan.bounded[node.output]
    )
    return scales.at[slots[w]].set(found if start.ndim else found.max())


def _restore_dead_channels(plan: Plan, scales: Array) -> Array:
    layout = layout_of(plan)
    if not layout.dead.any():
        return scales
    original = np.zeros(len(layout.dead), np.float32)
    for index in plan.loaded.dead.keys() & layout.slots.keys():
        original[layout.slots[index]] = plan.loaded.quants[index].scale
    return jnp.where(layout.dead, original, scales)


def _raise_outputs(plan: Plan, scales: Array, operands: Array) -> Array:
    """Raise each layer's output scale to what its kernel needs, given the scales in `operands`."""
    slots = layout_of(plan).slots
    learning = {i for group in plan.groups if not group.fixed_scale for i in group.members}
    outputs, factors, read, constants = [], [], [], []
    for node in plan.graph.nodes:
        if node.output in learning and not node.op.shares_quant and (minimum := minimum_scale(plan.program, node)):
            outputs.append(slots[node.output])
            factors.append(_factor(plan, node.output, minimum.factor))
            # The minimum is the factor times two maxima, each over the scales of some operands and a constant.
            read += [flat((slots[node.inputs[i]] for i in side), np.int32) for side in (minimum.first, minimum.second)]
            constants += [0, 1 if minimum.at_least_one or not minimum.second else 0]
    if not outputs:
        return scales
    terms = np.repeat(np.arange(len(read), dtype=np.int32), [len(part) for part in read])
    maxima = raise_at(jnp.asarray(flat(constants, np.float32)), terms, take(operands, flat(read, np.int32)))
    first, second = jnp.unstack(maxima.reshape(-1, 2), axis=1)
    return raise_at(scales, flat(outputs, np.int32), first * second * flat(factors, np.float32))


def _factor(plan: Plan, output: int, factor: float) -> np.float32:
    if plan.loaded.quants:
        return np.float32(factor) * np.float32(plan.loaded.slack.get(output, 1))
    return np.float32(factor * _INT16_MARGIN if plan.graph.tensors[output].dtype == "int16" else factor)


def divide(x: Array, scales: Array, shared: np.ndarray) -> Array:
    """`x / scales`, rounded as XLA rounds it when each tensor is divided by itself, so stored states keep their codes.

    Before JAX 0.12, XLA multiplies by the reciprocal of some divisors that it broadcasts. `shared` marks those.
    """
    if jax.__version_info__ >= (0, 12) or not shared.any():
        return x / scales
    products = x * (1 / scales)
    return products if shared.all() else jnp.where(shared, products, x / scales)
