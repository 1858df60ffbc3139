"""Put what TensorFlow spells in its own way into the form that a Flax model would have. No result changes."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jqsim.formats.tflite.flatbuffer import Table
from jqsim.formats.tflite.schema import enum_name, enum_value
from jqsim.importers.tflite.graph import Graph, Operator
from jqsim.ir.tensor import Shape

Shapes = Mapping[str, Shape]  # As the file declares them.
Constants = Mapping[str, np.ndarray]

_RESHAPES = "RESHAPE", "EXPAND_DIMS", "SQUEEZE"


def rewrite(graph: Graph, shapes: Shapes, constants: Constants) -> Graph:
    """Each function gives the operators that replace one, or nothing. What is then unused is dropped."""
    operators: list[Operator] = []
    for operator in graph.operators:
        operators += (
            _dilated_convolution(graph, operator, shapes)
            or _plain_variance(graph, operator, constants)
            or _centred_first(graph, operator)
            or [operator]
        )
    return Graph(operators, graph.inputs, graph.outputs).giving(graph.outputs)


def _dilated_convolution(graph: Graph, last: Operator, shapes: Shapes) -> list[Operator]:
    """TensorFlow dilates a convolution by moving the pixels of each phase to a row of their own, and back after it."""
    if last.kind != "BATCH_TO_SPACE_ND":
        return []
    result, block, crops = last.inputs
    squeeze = graph.made_by(result, *_RESHAPES)
    conv = graph.producer(squeeze.inputs[0] if squeeze else result)
    if not conv or conv.kind not in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        return []
    x, kernel, bias = (*conv.inputs, "")[:3]
    expand = graph.made_by(x, *_RESHAPES)
    first = graph.made_by(expand.inputs[0] if expand else x, "SPACE_TO_BATCH_ND")
    steps = [conv.options[key] for key in ("StrideH", "StrideW", "DilationHFactor", "DilationWFactor")]
    if not first or set(steps) != {1} or conv.options["Padding"] != enum_value("Padding", "VALID"):
        return []
    source, first_block, paddings = first.inputs
    axis = _added_axis(shapes[first.outputs[0]], shapes[x]) if expand else 0
    if block != first_block or bool(expand) != bool(squeeze) or axis is None:
        return []
    if squeeze and shapes[result][1:] != tuple(np.delete(shapes[conv.outputs[0]], axis)[1:]):
        return []
    options = Table(conv.options.name, **conv.options, AddedAxis=axis)
    return [
        Operator(
            "dilated convolution", conv.layer, (source, kernel, bias, block, paddings, crops), last.outputs, options
        )
    ]


def _added_axis(before: Shape, after: Shape) -> int | None:
    """Where a sequence got the axis of length 1 that makes it an image."""
    return next((axis for axis in (1, 2) if after[1:] == (*before[1:axis], 1, *before[axis:])), None)


def _plain_variance(graph: Graph, last: Operator, constants: Constants) -> list[Operator]:
    """Keras takes the square of `mean(x - mean(x))` off a variance. That is zero but for rounding."""
    if last.kind != "SUB":
        return []
    variance, correction = last.inputs
    square = graph.made_by(correction, "SQUARE")
    outer = square and graph.made_by(square.inputs[0], "MEAN")
    centred = outer and graph.made_by(outer.inputs[0], "SUB")
    inner = centred and graph.made_by(centred.inputs[-1], "MEAN")
    mean = graph.made_by(variance, "MEAN")
    if not (outer and centred and inner and mean) or inner.inputs[0] != centred.inputs[0]:
        return []
    axes: list[Any] = [constants.get(operator.inputs[-1]) for operator in (inner, outer, mean)]
    keeps_axes = all(operator.options["KeepDims"] for operator in (inner, outer, mean))
    if not keeps_axes or any(x is None or not np.array_equal(x, axes[0]) for x in axes):
        return []
    is_positive = graph.made_by(mean.inputs[0], "SQUARE", "SQUARED_DIFFERENCE")
    harmless = ("NONE", "RELU") if is_positive else ("NONE",)
    if enum_name("ActivationFunctionType", last.options["FusedActivationFunction"]) not in harmless:
        return []
    return [dataclasses.replace(mean, outputs=last.outputs)]


def _centred_first(graph: Graph, last: Operator) -> list[Operator]:
    """Write a norm's `x * factor + (offset - mean * factor)` as `(x - mean) * factor + offset`."""
    if last.kind not in ("ADD", "SUB"):
        return []
    matches = (
        (x, factor, mean, offset)
        for first, second in ([last.inputs] if last.kind == "SUB" else [last.inputs, last.inputs[::-1]])
        for x, factor in _factors(graph, first)
        if _follows_from_root(graph, factor)
        for mean, offset in _subtracted(graph, second, factor, is_negative=last.kind == "SUB")
    )
    for x, factor, mean, offset in matches:
        centred, scaled = (f"{last.outputs[0]}, {part}" for part in ("centred", "scaled"))
        difference = Operator("SUB", last.layer, (x, mean), (centred,))
        if not offset:
            return [difference, dataclasses.replace(last, kind="MUL", inputs=(centred, factor))]
        product = Operator("MUL", last.layer, (centred, factor), (scaled,))
        return [difference, product, dataclasses.replace(last, kind="ADD", inputs=(scaled, offset))]
    return []


def _factors(graph: Graph, name: str) -> list[tuple[str, ...]]:
    """The two factors of a product, in both orders."""
    product = graph.made_by(name, "MUL")
    return [product.inputs, product.inputs[::-1]] if product else []


def _follows_from_root(graph: Graph, factor: str) -> bool:
    return any(graph.made_by(name, "RSQRT") for name in (factor, *(pair[0] for pair in _factors(graph, factor))))


def _subtracted(graph: Graph, term: str, factor: str, is_negative: bool) -> Iterator[tuple[str, str]]:
    """The ways to read a term of a sum as `offset - mean * factor`. The offset may be ""."""
    candidates = [(term, "", is_negative)]
    if not is_negative and (outer := graph.made_by(term, "ADD", "SUB", "NEG")):
        if outer.kind == "NEG":
            candidates.append((outer.inputs[0], "", True))
        else:
            a, b = outer.inputs
            candidates += [(b, a, True)] if outer.kind == "SUB" else [(a, b, False), (b, a, False)]
    for product, offset, has_minus in candidates:
        for mean in (other for other, shared in _factors(graph, product) if shared == factor):
            if has_minus:
                yield mean, offset
            elif negated := graph.made_by(mean, "NEG"):
                yield negated.inputs[0], offset
