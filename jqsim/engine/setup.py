"""What a runtime works out from the scales before it runs: kernels, multipliers, tables and clamp bounds.

A frozen model does this once. In training, scales are live, so the same code runs inside each step.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim import targets, vela
from jqsim.errors import Error
from jqsim.ir.graph import Graph, Node
from jqsim.numerics import softfloat
from jqsim.numerics.arrays import is_traced
from jqsim.numerics.casts import round_float
from jqsim.numerics.fusion import once, rounded
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.scales import fix, ratio
from jqsim.ops.base import ACTIVATIONS, Op, Quant, Ratio, Site
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.weighted import Weighted
from jqsim.targets import Target
from jqsim.targets.arithmetic import Arithmetic, Row

Bounds = tuple[Array | None, Array | None]


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["multipliers", "table", "bounds", "suits"], meta_fields=["rule"]
)
@dataclasses.dataclass(frozen=True)
class Setup:
    rule: Arithmetic
    multipliers: Sequence[Multiplier]
    table: Any
    bounds: Bounds  # The activation's, as codes.
    suits: Array | None  # With traced scales: whether the runtime takes this setup, and not the node's next.


Setups = dict[int, list[Setup]]  # For each node, by its output.


def row_for(op: Op, site: Site, target: Target) -> Row | None:
    tensors = op.data(site.operands)
    if isinstance(op, Weighted | BatchMatmul) and tensors[1].dtype != "uint8":  # Such weights may name any axis.
        tensors = tensors[:1]
    traits = {**op.traits(site), "stray axis": any(tensor.stray_axis for tensor in (*tensors, site.result))}
    return targets.find_row(target, op.kind, op.types(site), [name for name, holds in traits.items() if holds])


def rule_for(op: Op, site: Site, target: Target) -> Arithmetic | None:
    row = row_for(op, site, target)
    return row.arithmetic if row else None


def _sites(graph: Graph, node: Node, target: Target, quants: Mapping[int, Quant]) -> list[Site]:
    """The node under each arithmetic that the target may choose for it."""
    site, sites = graph.site(node, quants), []
    rule = rule_for(node.op, site, target)
    if rule is None:
        raise Error(f"The target {target.name} has no {node.op.types(site)} {node.op.kind}. Choose another target.")
    while rule:
        sites.append(dataclasses.replace(site, rule=rule))
        rule = rule.otherwise
    return sites


def set_up(graph: Graph, target: Target, quants: Mapping[int, Quant], tables: bool = True) -> Setups:
    """Each node's setups. Where the scales are not traced, it has one, of NumPy arrays, and `tables` may be skipped."""
    if is_traced(quants):
        return _set_up(graph, target, jax.lax.stop_gradient(quants), _tabulate_on_host, live=True)
    with jax.core.eval_context(), np.errstate(all="ignore"):
        options = _set_up(
            graph, target, jax.device_get(quants), lambda op, site: op.tabulate(site) if tables else None, live=False
        )
        chosen = {i: next(s for s in setups if s.suits is None or s.suits) for i, setups in options.items()}
    return {index: [dataclasses.replace(setup, suits=None)] for index, setup in chosen.items()}


def _set_up(
    graph: Graph, target: Target, quants: Mapping[int, Quant], tabulate: Callable[[Op, Site], Any], live: bool
) -> Setups:
    uses = [(node, site) for node in graph.nodes for site in _sites(graph, node, target, quants)]
    wanted = [(site.rule, node.op.ratios(site) if site.result.scaled else ()) for node, site in uses]
    setups: Setups = {node.output: [] for node in graph.nodes}
    for (node, site), multipliers in zip(uses, _derive(wanted, live), strict=True):
        table = tabulate(node.op, site)
        suits = node.op.suits(site, multipliers) if site.rule.otherwise else None
        applied = node.op.applied(site, multipliers) if site.result.scaled else multipliers
        setups[node.output].append(Setup(site.rule, applied, table, _bounds(node.op, site, live), suits))
    return setups


@functools.partial(jax.jit, static_argnames=("product", "quotient"))
def _divide(terms: Array, product: str, quotient: str) -> list[Array]:
    a, b, c = map(softfloat.unpack, terms)
    real = ratio(a, b, c, product, quotient)
    multiplier, shift = fix(real, 31)
    tiny = shift > 62  # The runtimes flush such a scale to zero.
    return [*map(once, (jnp.where(tiny, 0, multiplier), jnp.where(tiny, 31, shift), *real))]


def _derive(wanted: Sequence[tuple[Arithmetic, Sequence[Ratio]]], live: bool) -> list[list[Multiplier]]:
    """The multipliers for each list of ratios. One long division serves all that are derived alike."""
    xp: Any = jnp if live else np
    batches, derived = defaultdict(list), [list[Multiplier]() for _ in wanted]
    for (rule, ratios), found in zip(wanted, derived, strict=True):
        for terms in ratios:
            stacked = xp.stack(xp.broadcast_arrays(*(xp.asarray(term, np.float32) for term in terms)))
            way = "reduced vela" if (rule.scaling, rule.rounding) == ("vela", "reduced") else rule.scaling
            batches[way, rule.product, rule.quotient].append((rule, stacked, found))
    for (way, *types), entries in batches.items():
        joined = xp.concatenate([terms.reshape(3, -1) for _, terms, _ in entries], 1)
        if way == "tflite":
            parts = _divide(joined, *types) if live else _divide_in_blocks(joined, *types)
        else:
            parts = _divide_as_vela(joined, 16 * (way == "reduced vela"), *types)
        ends = np.cumsum([terms.size // 3 for _, terms, _ in entries])[:-1]
        for (rule, terms, found), *fields in zip(entries, *(xp.split(p, ends) for p in parts), strict=True):
            multiplier, shift, *real = (field.reshape(terms.shape[1:]) for field in fields)
            if rule.multiplier_bits:
                found.append(Multiplier(*fix(softfloat.Real(*real), rule.multiplier_bits), rule.rounding, wraps=False))
            else:
                exact = softfloat.Real(*real) if rule.rounding == "float64" else None
                found.append(Multiplier(multiplier, shift, rule.rounding, exact))
    return derived


def _divide_as_vela(terms: Any, dropped: int, product: str, quotient: str) -> list[Array]:
    """A multiplier that will lose `dropped` bits may shift that many more before it counts as 0."""
    (a, b, c), xp = terms, jnp if is_traced(terms) else np
    if (product, quotient) == ("float32", "float64"):
        a, b = rounded(a * b) if xp is jnp else a * b, xp.ones_like(b)
    multiplier, shift = vela.elementwise_mul_scale(a, b * 2**dropped, c, use_double=quotient == "float64")
    parts = [multiplier, xp.where(multiplier == 0, 31, shift + dropped)]
    return [*map(once, parts)] if xp is jnp else parts


def _divide_in_blocks(terms: np.ndarray, product: str, quotient: str) -> list[np.ndarray]:
    """Blocks of one size need one compilation for all models."""
    count, size = terms.shape[1], 256
    padded = np.pad(terms, [(0, 0), (0, -count % size)], constant_values=1)
    blocks = [_divide(padded[:, i : i + size], product, quotient) for i in range(0, count, size)]
    return [np.concatenate(part)[:count] for part in zip(*jax.device_get(blocks), strict=True)]


def _tabulate_on_host(op: Op, site: Site) -> Any:
    def tabulate(inputs: Sequence[Quant], output: Quant) -> Any:
        inputs, output = jax.tree.map(np.asarray, (inputs, output))
        if not all(np.all(quant.scale < np.inf) for quant in (*inputs, output)):  # Training has diverged.
            inputs, output = usual
        with np.errstate(all="ignore"):
            return op.tabulate(dataclasses.replace(site, inputs=inputs, output=output))

    usual = jax.tree.map(lambda x: np.full(x.shape, 2.0**-8).astype(x.dtype), (site.inputs, site.output))
    example = tabulate(*usual)
    if example is None:
        return None
    return jax.pure_callback(tabulate, example, site.inputs, site.output, vmap_method="sequential")


def _bounds(op: Op, site: Site, live: bool) -> Bounds:
    quant = op.activation_quant(site)

    def code(bound: float | None) -> Array | None:
        if bound is None or not site.result.scaled:
            return None
        if bound == 0:
            return quant.zero_point
        steps = softfloat.quotient32(jnp.float32(bound), quant.scale) if live else np.float32(bound) / quant.scale
        zero_point = quant.zero_point.astype(np.float32)
        if site.rule.ties == "half_even":  # Such a runtime adds the zero point first.
            whole = round_float(steps + zero_point, "half_even")
        else:
            whole = round_float(steps, "half_away") + zero_point
        whole = whole.clip(-(2.0**30), 2.0**30).astype(np.int32)
        return once(whole) if live else whole

    low, high = ACTIVATIONS[op.activation]
    return code(low), code(high)


def for_kernels(setups: Setups) -> Setups:
    """Setups with no more of the rule than kernels read, so that targets which agree there share compiled code."""
    fields = "product", "quotient", "scaling", "limit", "span", "otherwise", "library", "one_scale", "strict"
    spent = dict.fromkeys(fields)
    return {i: [dataclasses.replace(s, rule=s.rule.but(**spent)) for s in options] for i, options in setups.items()}
