"""Refuse a graph that is malformed, that the target does not run, or that jqsim cannot compute exactly for it."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim import targets
from jqsim.engine.setup import row_for, rule_for, set_up
from jqsim.errors import Error
from jqsim.ir.graph import Graph, Node
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.wide import Wide
from jqsim.ops.base import MAX_ELEMENTS, Quant, Site, Tensor, require, same_quant
from jqsim.ops.conversions import Dequantize, Quantize
from jqsim.ops.recurrent import Lstm, Svdf
from jqsim.ops.weighted import FullyConnected, Weighted
from jqsim.targets import Target
from jqsim.targets.arithmetic import PLAIN

MAX_TOTAL_ELEMENTS = 2**30  # In all the tensors of one row together.
MAX_RANK = 8


class Finding(NamedTuple):
    """An "error" is refused. A "fault" is flagged on load and refused on save, a "warning" is flagged on save."""

    level: str
    code: str
    layer: str
    message: str

    def __str__(self) -> str:
        return f"Layer {self.layer!r} {self.message}"


def check(graph: Graph, target: Target, quants: Mapping[int, Quant], constants: Mapping[int, Any]) -> None:
    check_structure(graph, constants)
    refuse(graph, target, quants, refusals(graph, target, quants, constants))


def refuse(graph: Graph, target: Target, quants: Mapping[int, Quant], findings: Iterable[Finding]) -> None:
    """Raise one Error for the findings that are errors, if there are any."""
    found = [finding for finding in findings if finding.level == "error"]
    if lacking := [finding for finding in found if finding.code == "unsupported"]:
        raise Error(_lacking(graph, target, quants, {finding.layer for finding in lacking}))
    if found:
        more = f" {len(found) - 1} more cannot run either; `jqsim inspect` lists them." * (len(found) > 1)
        raise Error(f"{found[0]} Quantize the model again.{more}")


def check_size(tensor: Tensor) -> None:
    if len(tensor.shape) > MAX_RANK or min(tensor.shape, default=1) < 1 or tensor.size > MAX_ELEMENTS:
        raise Error(
            f"Tensor {tensor.name!r} has shape {tensor.shape}. The limit is from 1 to 2**28 elements, on at most "
            f"{MAX_RANK} axes. Export the model with fixed, smaller shapes."
        )


def check_structure(graph: Graph, constants: Collection[int]) -> None:
    """What holds for any target: sizes, the order of the layers, and their shapes."""
    for index in sorted({*graph.activations, *constants}):
        check_size(graph.tensors[index])
    if sum(graph.tensors[index].size for index in graph.activations) > MAX_TOTAL_ELEMENTS:
        raise Error("The layers' outputs have more than 2**30 elements in all, which is the limit. Use smaller shapes.")
    known = {*graph.inputs, *constants}
    for node in graph.nodes:
        op, declared = node.op, graph.tensors[node.output].shape
        try:
            require(known.issuperset(node.inputs), "it reads a tensor before any layer writes it, as in a cycle")
            require(node.output not in known, "it writes a tensor that already has a value")
            shape = op.shape(*(graph.tensors[i].shape for i in node.inputs))
            require(shape == declared, f"it gives shape {shape}, but its output is declared as {declared}")
            if isinstance(op, Weighted):
                fixed = node.inputs[2 if isinstance(op, FullyConnected) and op.general else 1 :]
                require(set(fixed) <= set(graph.weights(node)), "its weights and bias must be constants")
        except Error as error:
            raise Error(
                f"Layer {graph.name(node)!r} ({op.kind}) cannot run: {error}. Export the model again."
            ) from None
        known.update([node.output, *node.updates])
    ends = {*graph.outputs, *(later for _, later in graph.states)}
    if not graph.outputs or not 0 < len(graph.inputs) == len(set(graph.inputs) - set(constants)) or not ends <= known:
        raise Error("The model lacks an input, an output, or a layer that writes one. Export it again.")


def describe_use(graph: Graph, node: Node, target: Target, quants: Mapping[int, Quant]) -> str:
    """An operator with its types, and those of its traits by which the target's row goes."""
    site = graph.site(node, quants)
    types, row = node.op.types(site), row_for(node.op, site, target)
    return f"{types} {node.op.kind}" + (f" ({', '.join(row.traits)})" if row and row.traits else "")


def unsupported(graph: Graph, target: Target, quants: Mapping[int, Quant]) -> list[Node]:
    return [node for node in graph.nodes if rule_for(node.op, graph.site(node, quants), target) is None]


def _lacking(graph: Graph, target: Target, quants: Mapping[int, Quant], layers: Collection[str]) -> str:
    uses = sorted({describe_use(graph, node, target, quants) for node in graph.nodes if graph.name(node) in layers})
    others = [name for name in targets.ALIASES if not unsupported(graph, targets.target(name), quants)]
    way_out = f"Choose the target {' or '.join(others)}" if others else "Export the model without them, fully quantized"
    return f"The target {target.name} has no exact form of: {', '.join(uses)}. {way_out}."


def refusals(graph: Graph, target: Target, quants: Mapping[int, Quant], constants: Mapping[int, Any]) -> list[Finding]:
    """Each layer of a well-formed graph that cannot run on `target`."""
    quants, found = jax.device_get(dict(quants)), {}

    def attempt(node: Node, test: Any, *arguments: Any) -> None:
        try:
            with np.errstate(all="ignore"):
                test(*arguments)
        except Error as error:
            found[node.output] = Finding(
                "error", "rejected", graph.name(node), f"({node.op.kind}) cannot run: {error}."
            )

    for node in unsupported(graph, target, quants):
        message = f"is {describe_use(graph, node, target, quants)}, of which {target.name} has no exact form."
        found[node.output] = Finding("error", "unsupported", graph.name(node), message)
    for node in graph.nodes:
        if node.output not in found:
            attempt(node, _check_tensors, graph, node, target, quants, constants)
    sound = dataclasses.replace(graph, nodes=tuple(node for node in graph.nodes if node.output not in found))
    setups = set_up(sound, target, quants, tables=False)
    for node in sound.nodes:
        site = dataclasses.replace(graph.site(node, quants), rule=setups[node.output][0].rule)
        attempt(node, _check_scales, graph, node, site, quants)
    for index in {*graph.inputs, *graph.outputs} - {i for node in graph.nodes for i in (*node.inputs, node.output)}:
        _check_quant(graph.tensors[index], quants[index])
    return [found[node.output] for node in graph.nodes if node.output in found]


def _check_quant(tensor: Tensor, quant: Quant) -> None:
    require(tensor.dtype in (*INT_TYPES, "int64", "float32"), f"{tensor.name!r} has the type {tensor.dtype}")
    if tensor.scaled:
        dtype = INT_TYPES[tensor.dtype if tensor.dtype in INT_TYPES else "int32"]
        require(quant.scale.ndim == 0, f"{tensor.name!r} must have one scale, not {quant.scale.size}")
        require(2.0**-126 <= quant.scale < np.inf, f"{tensor.name!r} has scale {quant.scale}")
        require(dtype.min <= quant.zero_point <= dtype.max, f"{tensor.name!r} has zero point {quant.zero_point}")


def _check_tensors(
    graph: Graph, node: Node, target: Target, quants: Mapping[int, Quant], constants: Mapping[int, Any]
) -> None:
    op, site = node.op, graph.site(node, quants)
    rule = rule_for(op, site, target)
    for position, index in enumerate(node.inputs):
        is_bias = position in op.biases
        require(
            isinstance(constants.get(index), Wide) == (is_bias and graph.tensors[index].dtype == "int64"),
            f"its operand {graph.tensors[index].name!r} must be a constant of its own",
        )
        if not is_bias and not (isinstance(op, Weighted) and position == 1):
            _check_quant(graph.tensors[index], quants[index])
    _check_quant(site.result, site.output)
    if rule and rule.kernel not in (PLAIN.kernel, "estimate"):
        for tensor, quant in [*op.data([*zip(site.operands, site.inputs, strict=True)]), (site.result, site.output)]:
            require(tensor.scaled or tensor.dtype == "float32", f"{tensor.name!r} has no scale")
            symmetric = tensor.dtype != "int16" or op.int16_offsets or quant.zero_point == 0
            require(symmetric, f"{tensor.name!r} is int16, so its zero point must be 0")
    if isinstance(op, Weighted | Lstm | Svdf):  # Their scales are checked before any multiplier is derived from them.
        op.check(site)


def _check_scales(graph: Graph, node: Node, site: Site, quants: Mapping[int, Quant]) -> None:
    op = node.op
    if site.rule.kernel == "estimate":
        _check_estimate(graph, node, quants)
    if op.fuses_activation and site.rule.kernel == PLAIN.kernel:
        require(not site.result.scaled, "its output has a scale, which the runtime would ignore")
        return
    op.check(site)
    if site.rule.one_scale and site.result.scaled:
        require(
            same_quant(*op.data(site.inputs), site.output), "its inputs and output must have one scale and zero point"
        )
    if not op.fixed_output:
        for a, b, c in op.ratios(site):
            largest = np.max(np.asarray(a, np.float64) * np.asarray(b, np.float64) / np.asarray(c, np.float64))
            require(largest < site.rule.limit, f"its multiplier {largest:.3g} must be below {site.rule.limit:,.0f}")


def _check_estimate(graph: Graph, node: Node, quants: Mapping[int, Quant]) -> None:
    """Between a DEQUANTIZE and a QUANTIZE, an estimated root is exact if no code comes near a rounding tie."""
    sources = [n.inputs[0] for n in graph.nodes if isinstance(n.op, Dequantize) and n.output == node.inputs[0]]
    readers = [n for n in graph.nodes if node.output in n.inputs]
    enclosed = sources and node.output not in graph.outputs and all(isinstance(n.op, Quantize) for n in readers)
    why = "the target estimates float roots, in a way that depends on the processor"
    require(enclosed, why)
    scale, zero_point = quants[sources[0]]
    roots = np.sqrt(np.arange(INT_TYPES[graph.tensors[sources[0]].dtype].max + 1 - int(zero_point)) * np.float64(scale))
    for reader in readers:
        low, high = (np.rint(roots / quants[reader.output].scale * (1 + error)) for error in (-(2**-20), 2**-20))
        require((low == high).all(), why)
