"""The one interpreter. Training and the frozen model both run `evaluate`, so they cannot disagree."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqsim.engine.clamping import Value, clamp, dequantized
from jqsim.engine.loops import run_in_order
from jqsim.engine.setup import Bounds, Setup, Setups
from jqsim.ir.graph import Graph, Node, Subgraph
from jqsim.ir.op import Op, Site, activate
from jqsim.ir.tensor import Quant, Tensor
from jqsim.kernels.base import Body, Call, Result
from jqsim.numerics.fusion import rounded
from jqsim.numerics.ste import ste
from jqsim.ops.loops import Loop, in_running_order
from jqsim.ops.weighted import Weighted


class Outcome(NamedTuple):
    values: list[Value]
    accumulators: list[Any]
    failures: dict[int, Array]  # This says, for each node that can stop a runtime, whether it would.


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


def evaluate_in_turn(
    graph: Graph,
    setups: Setups,
    quants: Mapping[int, Quant],
    constants: Mapping[int, Value],
    feeds: Mapping[int, Value],
    wanted: Sequence[int],
    state: tuple[Array, ...],
) -> tuple[Outcome, tuple[Array, ...]]:
    """Run the rows as successive calls, with gradients from one to the next. Also return the final state."""
    read, written = ([pair[side] for pair in graph.states] for side in (0, 1))

    def as_state(index: int, value: Value) -> Value:
        if constants[index].real is None:
            return Value(value.codes)
        exact = dequantized(value.codes, quants[index]) if graph.tensors[index].scaled else value.codes
        return Value(value.codes, exact if value.real is None else ste(exact, value.real))

    def call(before: list[Value], row: Mapping[int, Value]) -> tuple[list[Value], Outcome]:
        fed = jax.tree.map(lambda x: x[None], {**row, **dict(zip(read, before, strict=True))})
        outcome = jax.tree.map(lambda y: y[0], evaluate(graph, setups, quants, constants, fed, [*wanted, *written]))
        after = list(map(as_state, read, outcome.values[len(wanted) :]))
        return after, outcome._replace(values=outcome.values[: len(wanted)])

    last, outcome = lax.scan(call, list(map(as_state, read, map(Value, state))), dict(feeds))
    return outcome, tuple(value.codes for value in last)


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
        nodes: Sequence[Node | Loop], fed: Mapping[int, Value], wanted: Sequence[int], summed: Sequence[int]
    ) -> Outcome:
        overridden = dict[int, Value]()  # What was computed for the tensors that are fed.

        def run_node(node: Node, values: dict[int, Value]) -> tuple[Any, Array | None]:
            with jax.named_scope(f"layer{node.output}"):  # A profile of the compiled code shows this name.
                return compute(node, values)

        def compute(node: Node, values: dict[int, Value]) -> tuple[Any, Array | None]:
            operands, bodies = [values[i] for i in node.inputs], [functools.partial(run_body, b) for b in node.bodies]
            site, codes = graph.site(node, fixed), [value.codes for value in operands]
            if bodies:
                result, bounds = _run_kernel(site, setups[node.output], codes, bodies)
            else:
                tensors = tuple(dataclasses.replace(tensor, name="") for tensor in (*site.operands, site.result))
                result, bounds = _run_layer(node.op, tensors, site.inputs, site.output, setups[node.output], codes)
            if training and node.shortcut:
                first, *others = node.shortcut.inputs
                operands = [values[first], *(Value(None, dequantized(values[i].codes, fixed[i])) for i in others)]
            has_twin = training and node.output not in graph.passed_over
            reals = _surrogates(graph, node, operands, fixed) if has_twin else [None] * len(node.outputs)
            outputs = _finish(graph, node, result, bounds, quants[node.output], reals)
            for index, value in zip(node.outputs, outputs, strict=True):
                (overridden if index in fed else values)[index] = value
            return result.accumulator if node.output in summed else None, result.fails

        values = {**constants, **fed}
        found = run_in_order(nodes, values, run_node, wanted)
        return Outcome(
            [overridden[i] if i in overridden else values[i] for i in wanted],
            [found[i][0] for i in summed],
            {i: fails.any() for i, (_, fails) in found.items() if fails is not None},
        )

    def run_body(body: Subgraph, codes: Sequence[Array]) -> tuple[list[Array], Array]:
        outcome = run_nodes(body.nodes, dict(zip(body.inputs, map(Value, codes), strict=True)), body.outputs, ())
        return [value.codes for value in outcome.values], jnp.array([False, *outcome.failures.values()]).any()

    return jax.vmap(lambda fed: run_nodes(in_running_order(graph), fed, wanted, summed))(dict(feeds))


@jax.jit(static_argnames=("op", "tensors"))
def _run_layer(
    op: Op, tensors: tuple[Tensor, ...], inputs: list[Quant], output: Quant, setups: list[Setup], codes: list[Any]
) -> tuple[Result, Bounds]:
    """Under a `jit` of its own, a kernel is traced once for all equal layers, and differentiation passes over it."""
    return _run_kernel(Site(op, tensors[:-1], tensors[-1], inputs, output), setups, codes, ())


def _run_kernel(
    site: Site, setups: Sequence[Setup], codes: Sequence[Any], bodies: Sequence[Body]
) -> tuple[Result, Bounds]:
    """If the scales have yet to choose among the setups, all of them run, and the chosen one's result is kept."""
    setup, *fallbacks = setups
    prepared = {"multipliers": setup.multipliers, "table": setup.table, "packed": setup.packed}
    call = Call(**vars(site), **prepared, codes=codes, bodies=bodies)
    found = setup.kernel.run(call), setup.bounds
    if not fallbacks:
        return found
    choose = functools.partial(jnp.where, setup.selected)
    return jax.tree.map(choose, found, _run_kernel(site, fallbacks, codes, bodies))


@jax.jit(static_argnames="op", inline=True)
def _references(op: Op, operands: list[Array]) -> Sequence[Array]:
    return op.references(*operands)


def _is_real(tensor: Tensor) -> bool:
    """In training, every tensor that has a scale, and every float one, also has a real value."""
    return tensor.scaled or tensor.dtype == "float32"


@jax.jit(static_argnames="op", inline=True)
def _references_from_codes(op: Op, x: Value, quant: Quant, others: list[Array]) -> Sequence[Array]:
    """As `_references`, but the backward pass keeps only the codes of `x`, which are a quarter of its floats."""

    @jax.checkpoint
    def references(x: Value, quant: Quant, others: list[Array]) -> Sequence[Array]:
        return op.references(ste(dequantized(x.codes, quant), x.real), *others)

    return references(x, quant, others)


def _surrogates(graph: Graph, node: Node, operands: Sequence[Value], quants: Mapping[int, Quant]) -> list[Array | None]:
    """The float functions of a node's operands that supply the gradients of its outputs."""
    results, op = [graph.tensors[index] for index in node.outputs], (node.shortcut or node).op
    if not _is_real(results[0]):
        return [None] * len(results)
    reals = [value.codes if value.real is None else value.real for value in operands]
    if isinstance(op, Weighted) and graph.tensors[node.inputs[0]].scaled and operands[0].real is not None:
        outputs = _references_from_codes(op, operands[0], quants[node.inputs[0]], reals[1:])
    else:
        outputs = _references(op, reals)
    return [y.astype(jnp.float32) if _is_real(tensor) else None for y, tensor in zip(outputs, results, strict=True)]


def _finish(
    graph: Graph, node: Node, result: Result, bounds: Bounds, quant: Quant, surrogates: Sequence[Array | None]
) -> list[Value]:
    """A node's outputs, from what its kernel gave."""
    op, tensor, outputs = node.op, graph.tensors[node.output], [result.codes, *result.others]
    first, *others = map(Value, outputs, surrogates)
    if node.bodies or (op.selects and op.activation == "none"):
        return [first, *others]
    if tensor.scaled:
        return [clamp(result, bounds, quant, tensor.int_type, first.real), *others]
    if tensor.dtype == "uint64":
        return [first, *others]
    codes = rounded(result.codes) if tensor.dtype == "float32" else result.codes.astype(tensor.storage)
    return [Value(codes, None if first.real is None else ste(codes, activate(first.real, op.activation))), *others]


def evaluate_float(
    graph: Graph,
    constants: Mapping[int, Array],
    inputs: Sequence[Array],
    wanted: Sequence[int],
    adjust: Callable[[int, Array], Array] = lambda index, value: value,
) -> list[Array]:
    """The tensors `wanted` with nothing quantized. Each input and each result passes through `adjust`."""

    def run_node(node: Node, values: dict[int, Array]) -> None:
        outputs = _references(node.op, [values[i] for i in node.inputs])
        for index, y in zip(node.outputs, outputs, strict=True):
            tensor, y = graph.tensors[index], activate(y, node.op.activation)
            values[index] = adjust(index, y.astype(jnp.int32) if tensor.dtype == "int32" and not tensor.scaled else y)

    def one_row(*row: Array) -> list[Array]:
        values = {**constants, **{i: adjust(i, x) for i, x in zip(graph.inputs, row, strict=True)}}
        run_in_order(in_running_order(graph), values, run_node, wanted)
        return [values[i] for i in wanted]

    return jax.vmap(one_row)(*inputs)
