"""What a runtime works out from the scales before it runs: kernels, multipliers, tables and clamp bounds.

A frozen model does this once. In training the scales change, so the same code runs inside each step.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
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
from jqsim.ir.tensor import Quant, Shape
from jqsim.kernels.arithmetic import Arithmetic
from jqsim.kernels.base import Kernel, Ratio
from jqsim.numerics import softfloat
from jqsim.numerics.arrays import is_traced
from jqsim.numerics.casts import round_float
from jqsim.numerics.fusion import once, rounded
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.packing import join, split, take
from jqsim.numerics.ratios import float32_ratio, float32_ratio_on_host
from jqsim.numerics.scales import fix, fix_as_runtime

Bounds = tuple[Array | None, Array | None]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["multipliers", "table", "bounds", "selected", "packed"],
    meta_fields=["kernel"],
)
@dataclasses.dataclass(frozen=True)
class Setup:
    """A kernel with all that it has prepared from one node's scales.

    Attributes:
        bounds: The bounds of the fused activation, as codes.
        selected: True if the current scales choose this kernel over its fallback. It is None if that is settled.
        packed: In a frozen model, what the kernel's `pack` gave.
    """

    kernel: Kernel
    multipliers: Sequence[Multiplier]
    table: Any
    bounds: Bounds
    selected: Array | None
    packed: Any = None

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
        return _set_up(program, nodes, jax.lax.stop_gradient(quants), tables=True, live=True)
    with jax.core.eval_context(), np.errstate(all="ignore"):
        options = _set_up(program, nodes, jax.device_get(quants), tables, live=False)
        chosen = {i: next(s for s in setups if s.selected is None or s.selected) for i, setups in options.items()}
    return {index: [dataclasses.replace(setup, selected=None)] for index, setup in chosen.items()}


def _set_up(
    program: Program,
    nodes: Sequence[Node],
    quants: Mapping[int, Quant],
    tables: bool,
    live: bool,
) -> Setups:
    uses = [(node, program.graph.site(node, quants), k) for node in nodes for k in program.kernel(node).choices]
    derived = _derive([(kernel.arithmetic, kernel.ratios(site)) for _, site, kernel in uses], live)
    setups: Setups = {node.output: [] for node in nodes}
    all_bounds = _bounds([(kernel, site) for _, site, kernel in uses], live)
    jobs = [(kernel, site, multipliers) for (_, site, kernel), multipliers in zip(uses, derived, strict=True)]
    if live:
        prepared = _prepare_together(jobs)
    else:
        prepared = [(k.prepare(site, found), k.table(site) if tables else None) for k, site, found in jobs]
    for (node, *_), (kernel, site, multipliers), own, bounds in zip(uses, jobs, prepared, all_bounds, strict=True):
        selected = kernel.selected(site, multipliers) if kernel.otherwise else None
        setups[node.output].append(Setup(kernel, own[0], own[1], bounds, selected))
    return setups


def _prepare_together(jobs: Sequence[tuple[Kernel, Site, Sequence[Multiplier]]]) -> list[Any]:
    """Each kernel's prepared multipliers and its table, from traced scales. Equal layers share one computation.

    The results are stored, or XLA would compute them again inside each loop that reads them.
    """
    results: list[Any] = [(multipliers, None) for _, _, multipliers in jobs]
    alike = defaultdict[Any, list[int]](list)
    for number, (kernel, site, _) in enumerate(jobs):
        if (type(kernel).prepare, type(kernel).table) != (Kernel.prepare, Kernel.table):
            tensors = tuple(dataclasses.replace(tensor, name="") for tensor in (*site.operands, site.result))
            if type(kernel).prepare is Kernel.prepare:  # No table depends on a shape.
                tensors = tuple(dataclasses.replace(tensor, shape=()) for tensor in tensors)
            alike[kernel, site.op, tensors].append(number)
    for numbers in alike.values():
        kernel, site, _ = jobs[numbers[0]]
        prepare = functools.partial(_prepare_traced, kernel, site)
        arguments = [(jobs[i][1].inputs, jobs[i][1].output, jobs[i][2]) for i in numbers]
        if len(numbers) == 1:
            results[numbers[0]] = jax.tree.map(_stored, prepare(*arguments[0]))
            continue
        leaves, structure = jax.tree.flatten(jax.vmap(prepare)(*jax.tree.map(lambda *x: jnp.stack(x), *arguments)))
        pieces = [split(_stored(leaf).ravel(), [leaf.shape[1:]] * len(numbers)) for leaf in leaves]
        for position, number in enumerate(numbers):
            results[number] = jax.tree.unflatten(structure, [piece[position] for piece in pieces])
    return results


def _stored(x: Any) -> Any:
    return once(x) if is_traced(x) and jnp.issubdtype(x.dtype, jnp.integer) else x


def _prepare_traced(kernel: Kernel, site: Site, inputs: Sequence[Quant], output: Quant, multipliers: Any) -> Any:
    site = dataclasses.replace(site, inputs=inputs, output=output)
    return kernel.prepare(site, multipliers), _traced_table(kernel, site)


@jax.jit(static_argnames=("product", "quotient"))
def _divide(terms: Array, product: str, quotient: str) -> list[Array]:
    real = float32_ratio(terms[0], terms[1], terms[2], product, quotient)
    return [*once(fix_as_runtime(real)), *once(real)]


def _flat_terms(ratios: Sequence[Ratio], live: bool) -> tuple[Any, list[Shape]]:
    """The three terms of all the ratios, broadcast and joined into the rows of one matrix, and each ratio's shape."""
    shapes = [np.broadcast_shapes(*map(np.shape, terms)) for terms in ratios]
    # Many ratios read the same scale. So each term is stored once, and one lookup makes the matrix.
    distinct = sorted({id(term): term for terms in ratios for term in terms}.values(), key=is_traced)
    known = [np.asarray(term, np.float32).ravel() for term in distinct if not is_traced(term)]
    pool: Any = np.concatenate([np.zeros(0, np.float32), *known])
    if live:
        pool = join([jnp.asarray(pool), *distinct[len(known) :]])
    positions = split(np.arange(len(pool), dtype=np.int32), [np.shape(term) for term in distinct])
    places = dict(zip(map(id, distinct), positions, strict=True))
    columns = [np.reshape(np.broadcast_arrays(*(places[id(term)] for term in terms)), (3, -1)) for terms in ratios]
    indices = np.concatenate(columns, 1)
    return take(pool, indices) if live else pool[indices], shapes


def _derive_alike(rule: Arithmetic, ratios: Sequence[Ratio], live: bool) -> list[Multiplier]:
    """The multipliers for ratios that are all derived by one rule, in a few array operations."""
    terms, shapes = _flat_terms(ratios, live)
    fields: list[Any]
    if rule.scaling == "vela":
        fields = _divide_as_vela(terms, 16 if rule.rounding == "reduced" else 0, rule.product, rule.quotient)
    else:
        fields = (_divide if live else _divide_on_host)(terms, rule.product, rule.quotient)
    if rule.multiplier_bits:
        fields = list(fix(softfloat.Real(*fields[2:]), rule.multiplier_bits))
    elif rule.rounding != "float64":  # Only that rule reads the ratio itself.
        fields = fields[:2]
    return [
        Multiplier(multiplier, shift, rule.rounding, softfloat.Real(*real) if real else None, not rule.multiplier_bits)
        for multiplier, shift, *real in zip(*(split(field, shapes) for field in fields), strict=True)
    ]


def _derive(wanted: Sequence[tuple[Arithmetic, Sequence[Ratio]]], live: bool) -> list[list[Multiplier]]:
    """The multipliers for each list of ratios."""
    batches = defaultdict[Arithmetic, list[Ratio]](list)
    for rule, ratios in wanted:
        batches[rule].extend(ratios)
    derived = {rule: iter(_derive_alike(rule, ratios, live)) for rule, ratios in batches.items() if ratios}
    return [[next(derived[rule]) for _ in ratios] for rule, ratios in wanted]


def _divide_as_vela(terms: Any, dropped: int, product: str, quotient: str) -> list[Array]:
    """A multiplier that will lose `dropped` bits may shift that many more before it counts as 0."""
    (a, b, c), xp = terms, jnp if is_traced(terms) else np
    if (product, quotient) == ("float32", "float64"):
        a, b = rounded(a * b) if xp is jnp else a * b, xp.ones_like(b)
    multiplier, shift = vela.elementwise_mul_scale(a, b * 2**dropped, c, use_double=quotient == "float64")
    parts = [multiplier, xp.where(multiplier == 0, 31, shift + dropped)]
    return [*map(once, parts)] if xp is jnp else parts


def _divide_on_host(terms: np.ndarray, product: str, quotient: str) -> list[Array]:
    real = float32_ratio_on_host(terms, product, quotient)
    return [*fix_as_runtime(real), *real]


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


def _bounds(uses: Sequence[tuple[Kernel, Site]], live: bool) -> list[Bounds]:
    """The bounds of each use's fused activation, as codes. All that need a division share one."""
    codes: dict[
        tuple[int, int], Any
    ] = {}  # The key is the number of the use, and 0 for its low bound or 1 for its high.
    pending = {}
    for number, (kernel, site) in enumerate(uses):
        for side, bound in enumerate(ACTIVATIONS[site.op.activation] if site.result.scaled else ()):
            if bound == 0:
                codes[number, side] = kernel.activation_quant(site).zero_point
            elif bound is not None:
                pending[number, side] = bound, *kernel.activation_quant(site), kernel.arithmetic.ties == "half_even"
    if pending:
        xp: Any = jnp if live else np
        reals, scales, zero_points, to_even = zip(*pending.values(), strict=True)
        bounds, offsets = xp.asarray(reals, np.float32), xp.stack(zero_points).astype(np.float32)
        steps = softfloat.quotient32(bounds, xp.stack(scales)) if live else bounds / xp.stack(scales)
        # A runtime whose ties go to even adds the zero point before it rounds.
        even, away = round_float(steps + offsets, "half_even"), round_float(steps, "half_away") + offsets
        whole = xp.where(np.array(to_even), even, away).clip(-(2.0**30), 2.0**30).astype(np.int32)
        codes.update(zip(pending, split(once(whole) if live else whole, [()] * len(pending)), strict=True))
    return [(codes.get((number, 0)), codes.get((number, 1))) for number in range(len(uses))]


def for_running(setups: Setups) -> Setups:
    """The setups with only what kernels read as they run, so that targets which agree in that share compiled code."""
    return {i: [dataclasses.replace(s, kernel=s.kernel.for_running()) for s in own] for i, own in setups.items()}
