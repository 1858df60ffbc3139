"""A model's layers and findings, as plain data."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jqsim.analysis import memory
from jqsim.engine.hazards import ExaminedLayer, examine, width
from jqsim.engine.model import IntegerModel, contents
from jqsim.engine.setup import Setup
from jqsim.errors import Error
from jqsim.formats.tflite.obstacles import Obstacle, missing_kernel
from jqsim.formats.tflite.outline import Outline, OutlinedLayer
from jqsim.formats.tflite.signatures import Signature
from jqsim.formats.tflite.tables import packed_bytes
from jqsim.formats.tflite.writer import beyond_tflite
from jqsim.ir.graph import Graph, Node
from jqsim.ir.tensor import Quant, Tensor
from jqsim.kernels.base import lanes_of
from jqsim.targets import Target

FORMAT_VERSION = 1  # This is the version of the JSON that `inspect` and `diff` print.
_NO_ARENA = {"arena_bytes": None, "arena": None}


def inspect(model: IntegerModel, signatures: Sequence[Signature] = ()) -> dict[str, Any]:
    parts = contents(model)
    graph = parts.graph
    layers, findings = examine(parts.program, parts.quants, parts.constants)
    enclosing = dict(_enclosing(graph, graph.nodes, []))
    described = [_layer(layer) | enclosing.get(layer.node.output, {}) for layer in layers]
    weights = {
        node.inputs[position] for node, _, _, constants, *_ in layers for position in _stored(node.op, constants)
    }
    lacking = {
        graph.tensors[index].name: missing_kernel(parts.program, node)
        for node in parts.program.unsupported
        for index in node.results
    }
    return {
        **_heading(model.target, signatures),
        "inputs": [_tensor(graph.tensors[i], parts.quants[i]) for i in graph.inputs],
        "outputs": [_tensor(graph.tensors[i], parts.quants[i]) for i in graph.outputs],
        "layers": described,
        "macs": sum(layer["macs"] for layer in described),
        "weight_bytes": sum(packed_bytes(graph.tensors[i]) for i in weights),
        "state_bytes": sum(graph.tensors[i].bytes for i, _ in graph.states),
        **arena(model),
        "findings": [
            _refusal(lacking[finding.layer]._replace(layer=finding.layer))
            if finding.code == "unsupported"
            else finding._asdict()
            for finding in findings
        ],
    }


def inspect_outline(outline: Outline, signatures: Sequence[Signature] = ()) -> dict[str, Any]:
    """The same report for a file that jqsim cannot run, with nothing about its arithmetic."""
    file, layers = outline.file, outline.layers()
    operands = {index for layer in layers for index in layer.inputs}
    sizes = {index: outline.stored_bytes(index) for index in operands}
    states = [index for index, table in enumerate(file.stored) if table["IsVariable"]]

    def described(layer: OutlinedLayer) -> dict[str, Any]:
        output = file.tensors[layer.output]
        return {
            "name": output.name,
            "operator": layer.operator,
            "activation": layer.activation,
            "inputs": [_tensor(*outline.tensor(index)) for index in layer.inputs],
            "output": _tensor(*outline.tensor(layer.output)),
            **dict.fromkeys(("kernel", "rounding", "derivation")),
            "multipliers": [],
            "shifts": [],
            "macs": layer.macs,
            "weight_bytes": sum(sizes[index] for index in layer.inputs),
            "output_bytes": packed_bytes(output),
            **dict.fromkeys(("accumulator_bits", "accumulator_range", "accumulator_limit")),
            **({"inside": layer.inside} if layer.inside else {}),
        }

    return {
        **_heading(outline.target, signatures),
        "inputs": [_tensor(*outline.tensor(index)) for index in outline.main.inputs],
        "outputs": [_tensor(*outline.tensor(index)) for index in outline.main.outputs],
        "layers": [described(layer) for layer in layers],
        "macs": sum(layer.macs for layer in layers),
        "weight_bytes": sum(sizes.values()),
        "state_bytes": sum(packed_bytes(file.tensors[index]) for index in states),
        **_NO_ARENA,
        "findings": [_refusal(obstacle) for obstacle in outline.obstacles],
    }


def arena(model: IntegerModel) -> dict[str, Any]:
    """The entries on TFLite Micro's arena. They are None for a model that it cannot load."""
    if beyond_tflite(model):
        return _NO_ARENA
    try:
        found = memory.arena(contents(model).graph, contents(model).source)
    except Error:
        return _NO_ARENA
    layers = [layer._asdict() for layer in found.layers]
    peak = max(layers, key=lambda layer: layer["activation_bytes"] + layer["scratch_bytes"], default=None)
    parts = {"persistent_bytes": found.persistent_bytes, "layers": layers, "peak": peak}
    return {"arena_bytes": found.bytes, "arena": parts}


def _heading(target: Target, signatures: Sequence[Signature]) -> dict[str, Any]:
    has_choice = len(signatures) > 1 or any(signature.subgraph for signature in signatures)
    return {
        "format_version": FORMAT_VERSION,
        "target": target.name,
        **({"signatures": [_signature(signature) for signature in signatures]} if has_choice else {}),
    }


def _refusal(obstacle: Obstacle) -> dict[str, Any]:
    return {"level": "error", **obstacle._asdict()}


def _signature(signature: Signature) -> dict[str, Any]:
    """The rest of the report is about the signature that is "shown". The keys are in the order of the ports."""
    inputs, outputs = (sorted(keys, key=keys.__getitem__) for keys in (signature.inputs, signature.outputs))
    return {"name": signature.name, "shown": signature.subgraph == 0, "inputs": inputs, "outputs": outputs}


def _enclosing(graph: Graph, nodes: Iterable[Node], outer: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """For each node inside a loop or a branch, an entry with the names of the layers around it, outermost first."""
    for node in nodes:
        if outer:
            yield node.output, {"inside": outer}
        for body in node.bodies:
            yield from _enclosing(graph, body.nodes, [*outer, graph.name(node)])


def _stored(op: Any, constants: Any) -> list[int]:
    """Return the positions of the constants that the file stores, which excludes zeros in place of a missing bias."""
    return [position for position in constants if position not in op.biases or getattr(op, "biased", True)]


def _tensor(tensor: Tensor, quant: Quant) -> dict[str, Any]:
    scale = np.ma.masked_invalid(np.asarray(quant.scale))  # JSON has no NaN, so that becomes null.
    numbers = (scale.tolist(), int(quant.zero_point)) if tensor.scaled else (None, None)
    return {
        "name": tensor.name,
        "shape": list(tensor.shape),
        "dtype": tensor.dtype,
        **({"narrow": tensor.narrow} if tensor.narrow else {}),
        "scale": numbers[0],
        "zero_point": numbers[1],
    }


def arithmetic(setup: Setup) -> dict[str, Any]:
    """Describe a layer's kernel, and how its last multiplier is derived and rounded."""
    rule, lanes, last = setup.arithmetic, lanes_of(setup.kernel), setup.multipliers[-1] if setup.multipliers else None
    derivation = rule.quotient if rule.product == rule.quotient else f"{rule.product} product"
    return {
        "kernel": setup.kernel.name + (f", {lanes} lanes" if lanes else ""),
        "rounding": last and {"short": "single"}.get(last.rule, last.rule),
        "derivation": last and derivation,
    }


def _layer(layer: ExaminedLayer) -> dict[str, Any]:
    node, _, site, constants, setup, sums = layer
    multipliers = setup.multipliers if setup else ()
    return {
        "name": site.result.name,
        "operator": node.op.kind,
        "activation": node.op.activation,
        "inputs": [*map(_tensor, site.operands, site.inputs)],
        "output": _tensor(site.result, site.output),
        **(arithmetic(setup) if setup else dict.fromkeys(("kernel", "rounding", "derivation"))),
        "multipliers": [value for m in multipliers for value in np.ravel(m.multiplier).tolist()],
        "shifts": [value for m in multipliers for value in np.ravel(m.shift).tolist()],
        "macs": node.op.macs(site),
        "weight_bytes": sum(packed_bytes(site.operands[i]) for i in _stored(node.op, constants)),
        "output_bytes": packed_bytes(site.result),
        "accumulator_bits": sums and width(sums),
        "accumulator_range": sums and [sums.low, sums.high],
        "accumulator_limit": sums and sums.bits,
    }
