"""Refuse a program that the target does not run, or that jqsim cannot compute exactly for it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim import targets
from jqsim.engine.program import Program, bind
from jqsim.engine.setup import Setups, set_up
from jqsim.engine.structure import check_structure
from jqsim.errors import Error, require
from jqsim.ir.graph import Graph, Node
from jqsim.ir.op import Role, Site
from jqsim.ir.tensor import UNSCALED_TYPES, Quant, Tensor, same_quant
from jqsim.kernels.base import Kernel
from jqsim.kernels.floats import Estimate, estimate_with_margin
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.wide import Wide
from jqsim.ops.conversions import Dequantize, Quantize


class Finding(NamedTuple):
    """A problem with a layer. Its `level` says how jqsim reacts.

    An "error" is always refused. A "fault" draws a warning on loading and is refused on saving. A "warning" is given
    on saving, and only `jqsim inspect` shows a "note".
    """

    level: str
    code: str
    layer: str
    message: str

    def __str__(self) -> str:
        return f"Layer {self.layer!r} {self.message}"


def check(program: Program, quants: Mapping[int, Quant], constants: Mapping[int, Any]) -> None:
    check_structure(program.graph, constants)
    refuse(program, refusals(program, quants, constants)[0])


def refuse(program: Program, findings: Iterable[Finding]) -> None:
    """Raise one Error for the findings that are errors, if there are any."""
    if program.unsupported:
        raise Error(_lacking(program))
    errors = [finding for finding in findings if finding.level == "error"]
    if errors:
        more = f" {len(errors) - 1} more cannot run either; `jqsim inspect` lists them." if errors[1:] else ""
        raise Error(f"{errors[0]} Quantize the model again.{more}")


def _lacking(program: Program) -> str:
    uses = sorted({*map(program.describe, program.unsupported)})
    others = [name for name in targets.ALIASES if not bind(program.graph, targets.target(name)).unsupported]
    way_out = f"Choose the target {' or '.join(others)}" if others else "Export the model without them, fully quantized"
    return f"The target {program.target.name} has no exact form of: {', '.join(uses)}. {way_out}."


def refusals(
    program: Program, quants: Mapping[int, Quant], constants: Mapping[int, Any]
) -> tuple[list[Finding], Setups]:
    """Return a finding for each layer that cannot run, and the setups (without tables) of the nodes that can.

    The graph must already have passed `check_structure`.
    """
    graph, quants, found = program.graph, jax.device_get(dict(quants)), dict[int, Finding]()

    def sound() -> list[Node]:
        return [node for node in graph.all_nodes if found.keys().isdisjoint(node.results)]

    def check_each(test: Callable[[Node, Site], None]) -> None:
        for node in sound():
            for index in node.results:
                try:
                    with np.errstate(all="ignore"):
                        test(node, graph.site(node, quants, index))
                except Error as error:
                    message = f"({node.op.kind}) cannot run: {error}."
                    found[index] = Finding("error", "rejected", graph.tensors[index].name, message)

    for node in program.unsupported:
        message = f"is {program.describe(node)}, of which {program.target.name} has no exact form."
        found |= {i: Finding("error", "unsupported", graph.tensors[i].name, message) for i in node.results}
    # The tensors come first, as no multiplier can be derived from a scale that is not a positive number.
    check_each(lambda node, site: _check_tensors(site, program.kernel(node), [constants.get(i) for i in node.inputs]))
    setups = set_up(program, quants, sound(), tables=False)
    check_each(lambda node, site: _check_scales(graph, node, site, setups[node.output][0].kernel, quants))
    used = {index for node in graph.nodes for index in (*node.inputs, *node.outputs)}
    for index in (*graph.inputs, *graph.outputs):
        if not found or index not in used:  # A layer's finding may already be about a port that it uses.
            _check_port(graph.tensors[index], quants[index], constants.get(index))
    findings = [found[index] for node in graph.all_nodes for index in node.results if index in found]
    return findings, {node.output: setups[node.output] for node in sound()}


def _check_port(tensor: Tensor, quant: Quant, value: Any) -> None:
    """A layer asks less of its weights and its bias than a caller does of an input or an output."""
    try:
        require(not isinstance(value, Wide), f"{tensor.name!r} is a layer's 64-bit bias")
        _check_quant(tensor, quant)
    except Error as error:
        raise Error(f"An input or output cannot be used: {error}. Export the model again.") from None


def _check_quant(tensor: Tensor, quant: Quant) -> None:
    require(tensor.dtype in (*INT_TYPES, *UNSCALED_TYPES), f"{tensor.name!r} has the type {tensor.dtype}")
    if tensor.scaled:
        dtype = INT_TYPES[tensor.dtype if tensor.dtype in INT_TYPES else "int32"]
        require(quant.scale.ndim == 0, f"{tensor.name!r} must have one scale, not {quant.scale.size}")
        require(2.0**-126 <= quant.scale < np.inf, f"{tensor.name!r} has scale {quant.scale}")
        require(dtype.min <= quant.zero_point <= dtype.max, f"{tensor.name!r} has zero point {quant.zero_point}")


def _check_tensors(site: Site, kernel: Kernel, values: list[Any]) -> None:
    """Check a node's tensors. `values` holds each operand's value if it is a constant, and None if it is not."""
    op, operands = site.op, list(zip(site.operands, site.inputs, strict=True))
    for position, ((tensor, quant), value) in enumerate(zip(operands, values, strict=True)):
        role = op.role(position)
        is_wide = role is Role.BIAS and tensor.dtype == "int64"
        require(isinstance(value, Wide) == is_wide, f"its operand {tensor.name!r} must be a constant of its own")
        may_have_several_scales = role is Role.BIAS or (role is Role.WEIGHT and op.channel_axis is not None)
        if not may_have_several_scales:
            _check_quant(tensor, quant)
    _check_quant(site.result, site.output)
    if kernel.reads_scales:
        for tensor, quant in [*op.data(operands), (site.result, site.output)]:
            require(tensor.scaled or tensor.dtype in ("float32", "bool"), f"{tensor.name!r} has no scale")
            symmetric = tensor.dtype != "int16" or kernel.int16_offsets or quant.zero_point == 0
            require(symmetric, f"{tensor.name!r} is int16, so its zero point must be 0")
    op.check(site)


def _check_scales(graph: Graph, node: Node, site: Site, kernel: Kernel, quants: Mapping[int, Quant]) -> None:
    if isinstance(kernel, Estimate):
        _check_estimate(graph, node, quants)
    kernel.check(site)
    if kernel.arithmetic.one_scale and site.result.scaled:
        same = same_quant(*node.op.data(site.inputs), site.output)
        require(same, "its inputs and output must have one scale and zero point")
    if not node.op.fixed_output:
        limit = kernel.arithmetic.limit
        for a, b, c in kernel.ratios(site):
            largest = np.max(np.asarray(a, np.float64) * np.asarray(b, np.float64) / np.asarray(c, np.float64))
            require(largest < limit, f"its multiplier {largest:.3g} must be below {limit:,.0f}")


def _check_estimate(graph: Graph, node: Node, quants: Mapping[int, Quant]) -> None:
    """Accept an approximate float function only where the approximation cannot change a code.

    That holds between a DEQUANTIZE and a QUANTIZE, if no input code gives a result near a rounding tie.
    """
    why = "the target estimates this float function, in a way that depends on the processor, and litert-ref does not"
    source, readers = graph.producer(node.inputs[0]), [n for n in graph.nodes if node.output in n.inputs]
    if source is None or not isinstance(source.op, Dequantize) or node not in graph.nodes:
        raise Error(why)
    require(node.output not in graph.outputs and all(isinstance(reader.op, Quantize) for reader in readers), why)
    (scale, zero_point), dtype = quants[source.inputs[0]], INT_TYPES[graph.tensors[source.inputs[0]].dtype]
    x = (np.arange(dtype.min, dtype.max + 1) - int(zero_point)).astype(np.float32) * scale
    y, margin = estimate_with_margin(node.op, x.astype(np.float64))
    for reader in readers:
        (step, offset), limits = quants[reader.output], INT_TYPES[graph.tensors[reader.output].dtype]
        low, high = (np.rint((y + side * margin) / step + offset).clip(limits.min, limits.max) for side in (-1, 1))
        require(((low == high) | ~np.isfinite(y)).all(), why)
