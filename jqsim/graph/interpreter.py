"""The one interpreter. Training and the frozen model both run `evaluate`, so they cannot disagree."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.graph.structure import Graph
from jqsim.numerics import softfloat
from jqsim.numerics.affine import steps
from jqsim.numerics.dtypes import INT_TYPES, IntType
from jqsim.numerics.fusion import once
from jqsim.numerics.scales import fix, ratio
from jqsim.numerics.ste import ste
from jqsim.ops.base import ACTIVATIONS, Call, Multiplier, Quant, Result, activate
from jqsim.targets import Target, arithmetic


class Value(NamedTuple):
    """A tensor's codes. In training, `real` holds the same values dequantized and carries the gradient."""

    codes: Array
    real: Array | None = None


def derive_multipliers(graph: Graph, target: Target, quants: Mapping[int, Quant]) -> dict[int, list[Multiplier]]:
    """The fixed-point multipliers of each node, by its output. One long division serves them all."""
    batches = defaultdict(list)
    for node in graph.nodes:
        for terms in node.op.ratios([quants[i] for i in node.inputs], quants[node.output]):
            rule = arithmetic(target, node.op.kind, graph.tensors[node.inputs[0]].dtype)
            batches[rule].append((node.output, jnp.broadcast_arrays(*map(jnp.float32, terms))))
    derived: dict[int, list[Multiplier]] = {node.output: [] for node in graph.nodes}
    for rule, entries in batches.items():
        a, b, c = (softfloat.unpack(jnp.concatenate([t[i].ravel() for _, t in entries])) for i in range(3))
        multiplier, shift = fix(ratio(a, b, c, rule.product, rule.quotient), 31)
        tiny = shift > 62  # The runtimes flush such a scale to zero.
        flushed = once(jnp.where(tiny, 0, multiplier)), once(jnp.where(tiny, 31, shift))
        ends = np.cumsum([terms[0].size for _, terms in entries])[:-1]
        for (output, terms), m, s in zip(entries, *(jnp.split(part, ends) for part in flushed), strict=True):
            derived[output].append(Multiplier(m.reshape(terms[0].shape), s.reshape(terms[0].shape), rule.rounding))
    return derived


def _limits(activation: str, quant: Quant, dtype: IntType) -> list[Array | int]:
    """The activation's bounds as codes. They may lie one past the type's range, where the type binds first."""
    limits: list[Array | int] = [dtype.min - 1, dtype.max + 1]
    for side, bound in enumerate(ACTIVATIONS[activation]):
        if bound == 0:
            limits[side] = quant.zero_point
        elif bound is not None:
            code = steps(jnp.float32(bound), quant.scale) + quant.zero_point.astype(jnp.float32)
            limits[side] = once(code.clip(dtype.min - 1, dtype.max + 1).astype(jnp.int32))
    return limits


def clamp(result: Result, activation: str, quant: Quant, dtype: IntType, surrogate: Array | None) -> Value:
    """The last stage of every operator: the activation and the saturating cast, and their gradient.

    With y the real value and q its code, the output (q - zero point) * scale has slope 1 in y where
    the exact code needed no clamping. Its slope in the scale is that of LSQ (arXiv 1902.08153):
    the rounding error there, q - zero point where the type saturates, and 0 where the activation does.
    """
    wanted = result.codes.astype(jnp.int32)
    if surrogate is not None:  # Just wide enough that the gradient can tell which bound was passed.
        wanted = once(
            jnp.clip(wanted, dtype.min - 2, dtype.max + 2).astype(jnp.int16 if dtype.bits <= 8 else jnp.int32)
        ).astype(jnp.int32)
    scale = lax.stop_gradient(quant.scale)
    activated = jnp.clip(wanted, *_limits(activation, quant, dtype))
    codes = jnp.clip(activated, dtype.min, dtype.max)
    if surrogate is None:
        return Value(once(codes.astype(dtype.storage)))
    centred, inside = (codes - quant.zero_point).astype(jnp.float32), codes == wanted
    rounded = lax.stop_gradient(surrogate if result.real is None else result.real)
    slope = jnp.where(inside, centred - rounded * (1 / scale), jnp.where(codes == activated, 0, centred))
    real = ste(centred * scale, jnp.where(inside, surrogate, 0) + slope * quant.scale)
    return Value(codes.astype(dtype.storage), real)


def evaluate(
    graph: Graph,
    target: Target,
    quants: Mapping[int, Quant],
    constants: Mapping[int, Value],
    inputs: Sequence[Value],
    wanted: Sequence[int],
) -> list[Value]:
    """The tensors `wanted`, for inputs that have an extra leading axis of rows."""
    run, placed = functools.partial(_evaluate, graph, target, wanted), jax.typeof(inputs[0].codes).sharding
    if placed.mesh.explicit_axes:
        # On such a mesh, each lookup and many reshapes would have to state their sharding. Let XLA infer it.
        run = jax.sharding.auto_axes(run, out_sharding=placed.update(spec=jax.P(placed.spec[0])))
    return run(quants, constants, inputs)


def _evaluate(
    graph: Graph,
    target: Target,
    wanted: Sequence[int],
    quants: Mapping[int, Quant],
    constants: Mapping[int, Value],
    inputs: Sequence[Value],
) -> list[Value]:
    fixed = lax.stop_gradient(dict(quants))
    multipliers = derive_multipliers(graph, target, fixed)

    def one_row(*row: Value) -> list[Value]:
        values = {**constants, **dict(zip(graph.inputs, row, strict=True))}
        for node in graph.nodes:
            op, out = node.op, node.output
            codes = [values[i].codes for i in node.inputs]
            reals = [real for i in node.inputs if (real := values[i].real) is not None]
            result = op.exact(Call(codes, [fixed[i] for i in node.inputs], fixed[out], multipliers[out]))
            surrogate = op.real(*reals) if reals else None
            if op.selects and op.activation == "none":
                values[out] = Value(result.codes, surrogate)
            else:
                values[out] = clamp(result, op.activation, quants[out], INT_TYPES[graph.tensors[out].dtype], surrogate)
        return [values[i] for i in wanted]

    return jax.vmap(one_row)(*inputs)


def evaluate_float(
    graph: Graph, constants: Mapping[int, Array], inputs: Sequence[Array], wanted: Sequence[int]
) -> list[Array]:
    """As `evaluate`, with nothing quantized: what calibration observes."""

    def one_row(*row: Array) -> list[Array]:
        values = {**constants, **dict(zip(graph.inputs, row, strict=True))}
        for node in graph.nodes:
            values[node.output] = activate(node.op.real(*(values[i] for i in node.inputs)), node.op.activation)
        return [values[i] for i in wanted]

    return jax.vmap(one_row)(*inputs)
