"""From the arrays that train to the file's scales and integer constants, and the gradients back to those arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.engine.clamping import Value, clamp
from jqsim.ir.tensor import Quant
from jqsim.kernels.base import Result
from jqsim.numerics.affine import steps
from jqsim.numerics.packing import join, raise_at, split, take
from jqsim.numerics.ste import ste
from jqsim.numerics.wide import Wide, from_float, shifted_sum, wide
from jqsim.quantization.layout import flat, layout_of
from jqsim.quantization.lookups import table_codes
from jqsim.quantization.plan import HUGE, LEAST_WEIGHT_SCALE, Plan
from jqsim.quantization.scales import divide, learned_scales, log_factors, with_minimums
from jqsim.quantization.state import QuantizerState, real_constants
from jqsim.quantization.tiles import Tiles

INT32_FLOATS = (-(2.0**31), 2.0**31 - 128)  # The extremes of int32 that float32 holds exactly.


class QuantizedParameters(NamedTuple):
    """Every scale and code of a model, in the flat arrays that `Layout` describes."""

    scales: Array  # By slot.
    zero_points: Array  # By slot.
    bias_scales: Array  # For each channel of `Layout.layers`.
    weights: list[Result]  # For each of `Layout.tiles`: the codes before their clamp, and the values that were rounded.
    biases: dict[str, Array | Wide]  # The codes of all of `Layout.biases`, in each type that any of them has.
    tables: dict[int, Array]  # The codes of each curve's table, by tensor.
    finite: Array  # Whether training has left every constant and scale finite.


def _round(x: Array) -> Array:
    return jnp.round(x).clip(*INT32_FLOATS).astype(jnp.int32)


def _unless_dead(dead: np.ndarray, scales: Array, stand_in: float) -> Array:
    return jnp.where(dead, stand_in, scales) if dead.any() else scales


def _zero_points(plan: Plan, tiles: Tiles, zero_points: Array) -> Any:
    """The zero point of each element of the matrix. Most models' weights have none, which saves the lookup."""
    if (
        tiles.slots.min() >= len(plan.groups)
        and not layout_of(plan).own_zero_points[tiles.slots - len(plan.groups)].any()
    ):
        return np.zeros((), np.int32)
    return tiles.spread(zero_points)


def _weight_codes(plan: Plan, tiles: Tiles, rows: Array, scales: Array, zero_points: Array) -> Array:
    ratios = divide(rows, tiles.spread(_unless_dead(layout_of(plan).dead, scales, 1)), tiles.shares_scales)
    if tiles.dtype.odd:
        return 2 * _round(jnp.floor(ratios * 0.5).clip(-2, 1)) + 1
    codes = _round(ratios + _zero_points(plan, tiles, zero_points).astype(jnp.float32))
    if plan.loaded.offsets.keys() & tiles.members.keys():
        codes += tiles.pack_on_host(plan.loaded.offsets).astype(np.int32)
    return codes


def _bias_codes(plan: Plan, biases: Array, scales: Array, dtype: str) -> Array | Wide:
    layout = layout_of(plan)
    scales = _unless_dead(layout.by_channel(plan, layout.biases, plan.loaded.dead, bool), scales, 1)
    if dtype == "int32" and not plan.loaded.quants:
        return _round(biases / scales)
    # These codes can be so large that the last bit of the division counts.
    whole, offsets = (
        steps(biases, scales, "half_even"),
        layout.by_channel(plan, layout.biases, plan.loaded.offsets, int),
    )
    if dtype == "int64":
        return shifted_sum([(from_float(whole), 0), (wide(offsets), 0)])
    low, high = (bound.astype(np.int32) for bound in (-(2**31) - offsets.clip(max=0), 2**31 - 1 - offsets.clip(min=0)))
    return _round(whole).clip(low, high) + offsets.astype(np.int32)


def _bias_scales(plan: Plan, scales: Array, biases: Mapping[int, Any]) -> Array:
    inputs, weights = (layout_of(plan).operand_slots(plan, biases, position) for position in (0, 1))
    return take(scales, weights) * take(scales, inputs)


def _all_finite(plan: Plan, largest: Sequence[Array], biases: Array, scales: Array, bias_scales: Array) -> Array:
    """A constant that shares an activation's scale, such as a pad's fill value, may be infinite but not NaN."""
    layout = layout_of(plan)
    checks = [jnp.abs(biases) < HUGE, jnp.isfinite(scales[: len(scales) - len(layout.kept_scales)])]
    for tiles, by_tile in zip(layout.tiles, largest, strict=True):
        checks.append((by_tile < np.where(tiles.slots < len(plan.groups), np.float32(np.inf), HUGE)).ravel())
    failed = ~jnp.concatenate([*checks, jnp.isfinite(bias_scales)])
    # This is `not failed.any()`, which XLA would compile to several loops for each check.
    return raise_at(jnp.zeros(1, jnp.int32), np.zeros(len(failed), np.int32), failed.astype(jnp.int32))[0] == 0


@jax.jit(static_argnames="plan")
def _quantize(plan: Plan, state: QuantizerState) -> QuantizedParameters:
    layout, reals = layout_of(plan), real_constants(plan, state.variables)
    matrices = [lax.clamp(-HUGE, tiles.pack(reals), HUGE) for tiles in layout.tiles]
    largest = [tiles.largest(rows) for tiles, rows in zip(layout.tiles, matrices, strict=True)]
    biases = join([reals[index] for index in layout.biases]) if layout.biases else jnp.zeros(0, jnp.float32)

    is_fixed = np.array([group.fixed_zero_point is not None for group in plan.groups], bool)
    fixed = np.array([group.fixed_zero_point or 0 for group in plan.groups], np.int32)
    zero_points = jnp.concatenate([jnp.where(is_fixed, fixed, _round(state.zero_points)), layout.own_zero_points])
    scales = with_minimums(plan, learned_scales(plan, state, zero_points, reals, largest), zero_points, reals, biases)

    weights = [
        Result(_weight_codes(plan, tiles, rows, scales, zero_points), rows)
        for tiles, rows in zip(layout.tiles, matrices, strict=True)
    ]
    trained_scales = _bias_scales(plan, scales, layout.biases)
    types = sorted({plan.graph.tensors[index].dtype for index in layout.biases})
    bias_codes = {dtype: _bias_codes(plan, biases, trained_scales, dtype) for dtype in types}
    finite = _all_finite(plan, largest, biases, scales, trained_scales)
    bias_scales, tables = _bias_scales(plan, scales, layout.layers), table_codes(plan, scales, zero_points)
    return QuantizedParameters(scales, zero_points, bias_scales, weights, bias_codes, tables, finite)


def quantize_parameters(plan: Plan, state: QuantizerState) -> QuantizedParameters:
    """The scales and codes for this state. They are the same to the bit in training, in evaluation and in `freeze`.

    This is float work, and XLA rounds it differently depending on what it is fused with or folded into. So it runs
    in a branch of a conditional, which XLA compiles apart from its surroundings. On JAX 0.10 a barrier is not enough.
    """
    state = lax.optimization_barrier(lax.stop_gradient(state))
    shapes = _quantize.eval_shape(plan, state)

    def diverged(_: QuantizerState) -> QuantizedParameters:
        return jax.tree.map(lambda s: jnp.full(s.shape, np.nan if s.dtype == jnp.float32 else 0, s.dtype), shapes)

    return lax.cond(jnp.isnan(state.activation_log_factors).any(), diverged, lambda s: _quantize(plan, s), state)


def quants_by_tensor(plan: Plan, parameters: QuantizedParameters) -> dict[int, Quant]:
    """Each tensor's scale and zero point. The parameters may be traced, or NumPy arrays."""
    layout, count = layout_of(plan), len(plan.groups)
    shapes = [()] * count + [layout.slots[index].shape for index in plan.channel_axes]
    scales = split(parameters.scales[: len(parameters.scales) - len(layout.kept_scales)], shapes)
    own = dict(zip(plan.channel_axes, scales[count:], strict=True))
    channels = split(parameters.bias_scales, [plan.graph.tensors[bias].shape for bias in layout.layers])
    for (bias, node), scale in zip(layout.layers.items(), channels, strict=True):
        own[bias] = scale if layout.slots[node.inputs[1]].ndim else scale[0]

    unscaled: Any = np.zeros((), np.float32), np.zeros((), np.int32)
    quants = dict.fromkeys((*plan.graph.activations, *plan.loaded.kept), Quant(*unscaled)) | plan.loaded.quants
    for index, scale in own.items():
        quants[index] = Quant(scale, quants[index].zero_point if index in quants else unscaled[1])
    zero_points = split(parameters.zero_points[:count], [()] * count)
    for group, scale, zero_point in zip(plan.groups, scales[:count], zero_points, strict=True):
        quants.update(dict.fromkeys(group.members, Quant(scale, zero_point)))
    return quants


def _biases_by_tensor(plan: Plan, parameters: QuantizedParameters) -> dict[int, Any]:
    tensors = {index: plan.graph.tensors[index] for index in layout_of(plan).biases}
    shapes, found = [tensor.shape for tensor in tensors.values()], dict[int, Any]()
    for dtype, codes in parameters.biases.items():
        if isinstance(codes, Wide):
            pieces = list(map(Wide, split(codes.low, shapes), split(codes.high, shapes)))
        else:
            pieces = split(codes, shapes)
        found |= {index: piece for index, piece in zip(tensors, pieces, strict=True) if tensors[index].dtype == dtype}
    return found


def codes_by_tensor(plan: Plan, parameters: QuantizedParameters) -> dict[int, Any]:
    """Each constant's codes, clamped to its type. The parameters may be traced, or NumPy arrays."""
    codes = {index: value.codes for index, value in plan.loaded.kept.items()} | _biases_by_tensor(plan, parameters)
    for tiles, result in zip(layout_of(plan).tiles, parameters.weights, strict=True):
        codes |= tiles.unpack(result.codes.clip(tiles.dtype.min, tiles.dtype.max).astype(tiles.dtype.storage))
    return codes | parameters.tables


def with_gradients(
    plan: Plan, state: QuantizerState, parameters: QuantizedParameters, quants: Mapping[int, Quant]
) -> tuple[dict[int, Quant], dict[int, Value]]:
    """The `quants` of these parameters and their constants, now with straight-through gradients to the state."""
    layout, quants, scales = layout_of(plan), dict(quants), parameters.scales
    if plan.learn_scales:
        learns = flat((group.learns for group in plan.groups), bool)
        logs = jnp.where(learns, state.activation_log_factors, 0), log_factors(plan, state)[1]
        scales = ste(scales, scales * jnp.concatenate([*logs, np.zeros_like(layout.kept_scales)]))
        exact = [quants[group.members[0]] for group in plan.groups]
        learned = ste([quant.scale for quant in exact], split(scales[: len(exact)], [()] * len(exact)))
        for group, quant, scale in zip(plan.groups, exact, learned, strict=True):
            if group.learns:
                quants.update(dict.fromkeys(group.members, Quant(scale, quant.zero_point)))

    # With their gradients stored, all vectors of one length share the optimiser's loops.
    vectors = lax.optimization_barrier({path: x for path, x in state.variables.items() if x.ndim == 1})
    reals = real_constants(plan, {**state.variables, **vectors})
    constants = jax.tree.map(jnp.asarray, dict(plan.loaded.kept))
    constants |= {index: Value(codes) for index, codes in parameters.tables.items()}
    constants |= {index: Value(codes, reals[index]) for index, codes in _biases_by_tensor(plan, parameters).items()}
    scales = _unless_dead(layout.dead, scales, LEAST_WEIGHT_SCALE)
    for tiles, result in zip(layout.tiles, parameters.weights, strict=True):
        quant = Quant(tiles.spread(scales), _zero_points(plan, tiles, parameters.zero_points))
        # Storing the gradient keeps the clamp's mask out of the optimiser's loops.
        value = clamp(result, (None, None), quant, tiles.dtype, lax.optimization_barrier(tiles.pack(reals)))
        codes, rounded = tiles.unpack(value.codes), tiles.unpack(value.real)
        constants |= {index: Value(codes[index], rounded[index]) for index in tiles.members}
    return quants, constants
