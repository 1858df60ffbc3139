"""The one interpreter. Training and the frozen model both run `evaluate`, so they cannot disagree."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqsim.engine.setup import Bounds, Setup, Setups
from jqsim.ir.graph import Graph, Node, Subgraph
from jqsim.ir.op import Site, activate
from jqsim.ir.tensor import Quant
from jqsim.kernels.base import Body, Call, Result
from jqsim.numerics.dtypes import IntType
from jqsim.numerics.fusion import once, rounded
from jqsim.numerics.ste import ste


class Value(NamedTuple):
    """A tensor's codes. In training, `real` holds the same values dequantized and carries the gradient."""

    codes: Any
    real: Array | None = None


class Outcome(NamedTuple):
    values: list[Value]
    accumulators: list[Any]
    failures: dict[int, Array]  # This says, for each node that can stop a runtime, whether it would.


def clamp(result: Result, bounds: Bounds, quant: Quant, dtype: IntType, surrogate: Array | None) -> Value:
    """The last stage of every operator: the activation and the saturating cast, and their gradient.

    With y the real value and q its code, the output (q - zero point) * scale has slope 1 in y where
    the exact code needed no clamping. Its slope in the scale is that of LSQ (arXiv 1902.08153):
    the rounding error there, q - zero point where the type saturates, and 0 where the activation does.
    """
    wanted = result.codes.astype(jnp.int32)
    if surrogate is not None and dtype.bits < 32:  # Just wide enough that the gradient can tell which bound was passed.
        wanted = once(
            jnp.clip(wanted, dtype.min - 2, dtype.max + 2).astype(jnp.int16 if dtype.bits <= 8 else jnp.int32)
        ).astype(jnp.int32)
    scale = lax.stop_gradient(quant.scale)
    # A bound past the type's range is held one step past it, where the type binds first.
    activated = jnp.clip(wanted, *(b if b is None else b.clip(dtype.min - 1, dtype.max + 1) for b in bounds))
    codes = jnp.clip(activated, dtype.min, dtype.max)
    if surrogate is None:
        return Value(once(codes.astype(dtype.storage)))
    centred, inside = (codes - quant.zero_point).astype(jnp.float32), codes == wanted
    unrounded = lax.stop_gradient(surrogate if result.real is None else result.real)
    slope = jnp.where(inside, centred - unrounded * (1 / scale), jnp.where(codes == activated, 0, centred))
    inside = inside if result.saturated is None else inside & ~result.saturated
    real = ste(centred * scale, jnp.where(inside, surrogate, 0) + slope * quant.scale)
    return Value(codes.astype(dtype.storage), real)


def evaluate(
    graph: Graph,
    setups: Setups,
    quants: Mapping[int, Quant],
    constants: Mapping[int, Value],
    feeds: Mapping[int, Value],
    wanted: Sequence[int],
    summed: Sequence[int] = (),
) -> Outcome:
    """The tensors `wanted`, and the accumulators of the layers `summed`.

    `feeds` have an extra leading axis of rows. They hold the inputs, and may hold any other tensor, which later
    layers then read in place of what was computed.
    """
    run = functools.partial(_evaluate, graph, wanted, summed)
    placed = jax.typeof(feeds[graph.inputs[0]].codes).sharding
    if placed.mesh.explicit_axes:
        # On such a mesh, each lookup and many reshapes would have to state their sharding. Let XLA infer it.
        run = jax.sharding.auto_axes(run, out_sharding=placed.update(spec=jax.P(placed.spec[0])))
    return run(setups, quants, constants, feeds)


def _evaluate(
    graph: Graph,
    wanted: Sequence[int],
    summed: Sequence[int],
    setups: Setups,
    quants: Mapping[int, Quant],
    constants: Mapping[int, Value],
    feeds: Mapping[int, Value],
) -> Outcome:
    fixed = lax.stop_gradient(dict(quants))
    training = any(value.real is not None for value in (*constants.values(), *feeds.values()))

    def run_nodes(
        nodes: Sequence[Node], fed: Mapping[int, Value], wanted: Sequence[int], summed: Sequence[int]
    ) -> Outcome:
        values, computed, results = {**constants, **fed}, dict[int, Value](), {}
        for node in nodes:
            operands, bodies = [values[i] for i in node.inputs], [functools.partial(run_body, b) for b in node.bodies]
            result, bounds = _run_kernel(graph.site(node, fixed), setups[node.output], operands, bodies)
            outputs = _finish(graph, node, result, bounds, quants[node.output], operands, training)
            computed.update(zip(node.outputs, outputs, strict=True))
            values.update({i: computed[i] for i in node.outputs if i not in fed})
            results[node.output] = result
        return Outcome(
            [computed[i] if i in computed else values[i] for i in wanted],
            [results[i].accumulator for i in summed],
            {i: result.fails for i, result in results.items() if result.fails is not None},
        )

    def run_body(body: Subgraph, codes: Sequence[Array]) -> tuple[list[Array], Array]:
        outcome = run_nodes(body.nodes, dict(zip(body.inputs, map(Value, codes), strict=True)), body.outputs, ())
        return [value.codes for value in outcome.values], jnp.array([False, *outcome.failures.values()]).any()

    return jax.vmap(lambda fed: run_nodes(graph.nodes, fed, wanted, summed))(dict(feeds))


def _run_kernel(
    site: Site, setups: Sequence[Setup], operands: Sequence[Value], bodies: Sequence[Body]
) -> tuple[Result, Bounds]:
    """If the scales have yet to choose among the setups, all of them run, and the chosen one's result is kept."""
    setup, *fallbacks = setups
    codes = [value.codes for value in operands]
    call = Call(**vars(site), codes=codes, multipliers=setup.multipliers, table=setup.table, bodies=bodies)
    found = setup.kernel.run(call), setup.bounds
    if not fallbacks:
        return found
    choose = functools.partial(jnp.where, setup.selected)
    return jax.tree.map(choose, found, _run_kernel(site, fallbacks, operands, bodies))


def _finish(
    graph: Graph, node: Node, result: Result, bounds: Bounds, quant: Quant, operands: Sequence[Value], training: bool
) -> list[Value]:
    """A node's outputs, from what its kernel gave."""
    op, tensor, outputs = node.op, graph.tensors[node.output], [result.codes, *result.others]
    surrogates: list[Array | None] = [None] * len(outputs)
    # In training, every tensor that has a scale, and every float one, also has a real value.
    if training and (tensor.scaled or tensor.dtype == "float32"):
        reals = op.references(*(value.codes if value.real is None else value.real for value in operands))
        surrogates = [real.astype(jnp.float32) for real in reals]
    first, *others = map(Value, outputs, surrogates)
    if node.bodies or (op.selects and op.activation == "none"):
        return [first, *others]
    if tensor.scaled:
        return [clamp(result, bounds, quant, tensor.int_type, first.real), *others]
    codes = rounded(result.codes) if tensor.dtype == "float32" else result.codes.astype(tensor.storage)
    return [Value(codes, None if first.real is None else ste(codes, activate(first.real, op.activation))), *others]


def evaluate_float(
    graph: Graph, constants: Mapping[int, Array], inputs: Sequence[Array], wanted: Sequence[int]
) -> list[Array]:
    """The tensors `wanted` with nothing quantized, as calibration observes them. It needs no target."""

    def one_row(*row: Array) -> list[Array]:
        values = {**constants, **dict(zip(graph.inputs, row, strict=True))}
        for node in graph.nodes:
            outputs = node.op.references(*(values[i] for i in node.inputs))
            values.update(zip(node.outputs, (activate(y, node.op.activation) for y in outputs), strict=True))
        return [values[i] for i in wanted]

    return jax.vmap(one_row)(*inputs)
