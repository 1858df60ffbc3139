"""Refuse a graph that is malformed, or that a runtime would abort on or silently get wrong."""

from collections.abc import Mapping

import jax
import numpy as np

from jqsim.errors import Error
from jqsim.graph.structure import Graph, Node
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.ops.base import Quant, require
from jqsim.ops.weighted import Weighted

MAX_ELEMENTS = 2**28  # In one tensor, for one row.


def check(graph: Graph, quants: Mapping[int, Quant], constants: Mapping[int, jax.Array]) -> None:
    quants = jax.device_get(dict(quants))
    known = {*graph.inputs, *constants}
    for index in sorted({*graph.activations, *constants}):
        tensor = graph.tensors[index]
        if min(tensor.shape, default=1) < 1 or tensor.size > MAX_ELEMENTS:
            raise Error(
                f"Tensor {tensor.name!r} has shape {tensor.shape}. A tensor must have from 1 to 2**28 elements."
            )
    for node in graph.nodes:
        try:
            require(known.issuperset(node.inputs), "it reads a tensor that nothing has written yet")
            require(node.output not in known, "it writes a tensor that already has a value")
            _check_node(graph, node, quants, constants)
        except Error as error:
            raise Error(
                f"Layer {graph.name(node)!r} ({node.op.kind}) cannot run: {error}. Quantize the model again."
            ) from None
        known.add(node.output)
    if not graph.inputs or not graph.outputs or not set(graph.outputs) <= set(graph.activations):
        raise Error("The model lacks an input, an output, or a layer that writes one. Export it again.")


def _check_node(graph: Graph, node: Node, quants: Mapping[int, Quant], constants: Mapping[int, jax.Array]) -> None:
    op, declared = node.op, graph.tensors[node.output].shape
    inputs, output = [quants[i] for i in node.inputs], quants[node.output]
    shape = op.shape(*(graph.tensors[i].shape for i in node.inputs))
    require(shape == declared, f"it gives shape {shape}, but its output is declared as {declared}")
    ordinary = node.inputs
    if isinstance(op, Weighted):
        ordinary = node.inputs[:1]
        _check_weights(graph, node, inputs[1], constants)
    for index in (*ordinary, node.output):
        _check_activation(graph, index, quants[index])
    if op.shares_quant:
        require(all(q == output for q in inputs), "its inputs and output must have one scale and zero point")
    if op.fixed_output:
        scale, zero_point = op.fixed_output
        require(output == op.fixed_output, f"its output must have scale {scale} and zero point {zero_point}")
    for a, b, c in op.ratios(inputs, output):
        largest = np.max(np.asarray(a, np.float64) * np.asarray(b, np.float64) / np.asarray(c, np.float64))
        require(op.fixed_output or largest < 2**30, f"its multiplier {largest:.3g} must be below 2**30")
    op.check(inputs, output)


def _check_activation(graph: Graph, index: int, quant: Quant) -> None:
    tensor, int8 = graph.tensors[index], INT_TYPES["int8"]
    require(tensor.dtype == int8.name, f"{tensor.name!r} is {tensor.dtype}, where int8 is needed")
    require(quant.scale.ndim == 0, f"{tensor.name!r} must have one scale, not {quant.scale.size}")
    require(2.0**-126 <= quant.scale < np.inf, f"{tensor.name!r} has scale {quant.scale}")
    require(int8.min <= quant.zero_point <= int8.max, f"{tensor.name!r} has zero point {quant.zero_point}")


def _check_weights(graph: Graph, node: Node, quant: Quant, constants: Mapping[int, jax.Array]) -> None:
    _, weights, bias = (graph.tensors[i] for i in node.inputs)
    require(set(node.inputs[1:]) <= constants.keys(), "its weights and bias must be constants")
    require((weights.dtype, bias.dtype) == ("int8", "int32"), "it needs int8 weights and an int32 bias")
    require(
        quant.scale.shape in ((), bias.shape),
        f"its weights have {quant.scale.size} scales for {bias.size} channels",
    )
    require(np.all((quant.scale >= 0) & (quant.scale < np.inf)), "a weight scale is negative or not finite")
    require(quant.zero_point == 0, "its weights' zero point must be 0")
