"""What a runtime works out from the scales before it runs: kernels, multipliers, tables and clamp bounds.

A frozen model does this once. In training the scales change, so the same code runs inside each step.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim import vela
from jqsim.engine.program import Program
from jqsim.errors import Error
from jqsim.ir.graph import Node
from jqsim.ir.op import ACTIVATIONS, Site
from jqsim.ir.tensor import Quant
from jqsim.kernels.arithmetic import Arithmetic
from jqsim.kernels.base import Kernel, Ratio
from jqsim.numerics import softfloat
from jqsim.numerics.arrays import is_traced
from jqsim.numerics.casts import round_float
from jqsim.numerics.fusion import once, rounded
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.scales import fix, fix_as_runtime, ratio

Bounds = tuple[Array | None, Array | None]


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["multipliers", "table", "bounds", "selected"], meta_fields=["kernel"]
)
@dataclasses.dataclass(frozen=True)
class Setup:
    """A kernel with all that it has prepared from one node's scales.

    Attributes:
        bounds: The bounds of the fused activation, as codes.
        selected: True if the current scales choose this kernel over its fallback. It is None if that is settled.
    """

    kernel: Kernel
    multipliers: Sequence[Multiplier]
    table: Any
    bounds: Bounds
    selected: Array | None

    @property
    def arithmetic(self) -> Arithmetic:
        return self.kernel.arithmetic


Setups = dict[int, list[Setup]]  # These are the setups that each node chooses from, by its first output.


def set_up(
    program: Program, quants: Mapping[int, Quant], nodes: Iterable[Node] | None = None, tables: bool = True
) -> Setups:
    """The setups of these nodes, or of all.

    If the scales are traced, a node has a setup for its kernel and one for each fallback. If not, it has only the one
    that they choose, and the caller may go without `tables`.
    """
    nodes = program.graph.all_nodes if nodes is None else tuple(nodes)
    if lacking := set(nodes).intersection(program.unsupported):
        use = min(map(program.describe, lacking))
        raise Error(f"The target {program.target.name} has no {use}. Choose another target.")
    if is_traced(quants):
        return _set_up(program, nodes, jax.lax.stop_gradient(quants), _traced_table, live=True)
    with jax.core.eval_context(), np.errstate(all="ignore"):
        table_of = (lambda kernel, site: kernel.table(site)) if tables else (lambda kernel, site: None)
        options = _set_up(program, nodes, jax.device_get(quants), table_of, live=False)
        chosen = {i: next(s for s in setups if s.selected is None or s.selected) for i, setups in options.items()}
    return {index: [dataclasses.replace(setup, selected=None)] for index, setup in chosen.items()}


def _set_up(
    program: Program,
    nodes: Sequence[Node],
    quants: Mapping[int, Quant],
    table_of: Callable[[Kernel, Site], Any],
    live: bool,
) -> Setups:
    uses = [(node, program.graph.site(node, quants), k) for node in nodes for k in program.kernel(node).choices]
    derived = _derive([(kernel.arithmetic, kernel.ratios(site)) for _, site, kernel in uses], live)
    setups: Setups = {node.output: [] for node in nodes}
    for (node, site, kernel), multipliers in zip(uses, derived, strict=True):
        selected = kernel.selected(site, multipliers) if kernel.otherwise else None
        prepared, bounds = kernel.prepare(site, multipliers), _bounds(kernel, site, live)
        setups[node.output].append(Setup(kernel, prepared, table_of(kernel, site), bounds, selected))
    return setups


@functools.partial(jax.jit, static_argnames=("product", "quotient"))
def _divide(terms: Array, product: str, quotient: str) -> list[Array]:
    a, b, c = map(softfloat.unpack, terms)
    real = ratio(a, b, c, product, quotient)
    return [*map(once, (*fix_as_runtime(real), *real))]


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
            parts = _divide_as_vela(joined, 16 if way == "reduced vela" else 0, *types)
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
    """`_divide` on blocks of one size, so that one compilation serves all models."""
    count, size = terms.shape[1], 256
    padded = np.pad(terms, [(0, 0), (0, -count % size)], constant_values=1)
    blocks = [_divide(padded[:, i : i + size], product, quotient) for i in range(0, count, size)]
    return [np.concatenate(part)[:count] for part in zip(*jax.device_get(blocks), strict=True)]


def _traced_table(kernel: Kernel, site: Site) -> Any:
    """The kernel's table from traced scales. One that needs NumPy or the C library is made through a callback."""
    if not kernel.table_on_host:
        return kernel.table(site)
    harmless = jax.tree.map(lambda x: np.full(x.shape, 2.0**-8).astype(x.dtype), (site.inputs, site.output))

    def on_host(inputs: Sequence[Quant], output: Quant) -> Any:
        inputs, output = jax.tree.map(np.asarray, (inputs, output))
        if not all(np.all(quant.scale < np.inf) for quant in (*inputs, output)):  # Training has diverged.
            inputs, output = harmless
        with np.errstate(all="ignore"):
            return kernel.table(dataclasses.replace(site, inputs=inputs, output=output))

    return jax.pure_callback(on_host, on_host(*harmless), site.inputs, site.output, vmap_method="sequential")


def _bounds(kernel: Kernel, site: Site, live: bool) -> Bounds:
    quant = kernel.activation_quant(site)

    def code(bound: float | None) -> Array | None:
        if bound is None or not site.result.scaled:
            return None
        if bound == 0:
            return quant.zero_point
        steps = softfloat.quotient32(jnp.float32(bound), quant.scale) if live else np.float32(bound) / quant.scale
        zero_point = quant.zero_point.astype(np.float32)
        if kernel.arithmetic.ties == "half_even":  # Such a runtime adds the zero point first.
            whole = round_float(steps + zero_point, "half_even")
        else:
            whole = round_float(steps, "half_away") + zero_point
        whole = whole.clip(-(2.0**30), 2.0**30).astype(np.int32)
        return once(whole) if live else whole

    low, high = ACTIVATIONS[site.op.activation]
    return code(low), code(high)


def for_running(setups: Setups) -> Setups:
    """The setups with only what kernels read as they run, so that targets which agree in that share compiled code."""
    return {i: [dataclasses.replace(s, kernel=s.kernel.for_running()) for s in own] for i, own in setups.items()}
