"""The pass that replaces the layers which a device's kernel library gets wrong. `engine/pitfalls.py` lists those."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jqsim import targets
from jqsim.engine import pitfalls
from jqsim.ir.composite import Part
from jqsim.ir.expressions import apply
from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import Layer, rewrite
from jqsim.lowering.rules import Rule, layer_names, settings
from jqsim.ops.activations import Relu, Relu6
from jqsim.ops.builder import Builder
from jqsim.ops.pooling import AveragePool
from jqsim.ops.weighted import Conv, TransposedConv
from jqsim.ops.windows import Pair
from jqsim.targets import Target


def work_around_faults(model: FloatModel, rules: Sequence[Rule], target: Target) -> FloatModel:
    """The new layers are parts of the old one, so that its rules hold for them and its result keeps its name."""
    replace = {"cmsis-nn": _for_cmsis_nn, "esp-nn": _for_esp_nn}.get(targets.library(target))
    if replace is None:
        return model
    asked = {model.graph.tensors[index].name: settings(rules, names) for index, names in layer_names(model).items()}

    def replace_layer(layer: Layer, _: Counter[Layer]) -> Layer:
        new = replace(layer, {"activations": "int16" if layer.wide else "int8", **asked[layer.name]})
        if new is not layer:
            new.part, new.wide = Part(layer.name, ""), layer.wide
        return new

    return rewrite(model, replace_layer)


def _for_cmsis_nn(layer: Layer, asked: Mapping[str, Any]) -> Layer:
    op, is_wide = layer.op, asked["activations"] == "int16"
    if isinstance(op, Conv) and is_wide:
        return _group_by_group(layer, op)
    if not isinstance(op, TransposedConv):
        return layer
    x, w, bias = (operand.shape for operand in layer.inputs)
    result = layer
    if not is_wide and (pitfalls.shifts_rows(op, x, w, bias) or not pitfalls.tiles(op, x, w)):
        result = _cropped_afterwards(layer, op)
    # The int8 codes of a ReLU's result start at 0, so the saturating cast does its work.
    is_free = op.activation == "relu" and not is_wide and not asked.get("power_of_two")
    if op.activation != "none" and not is_free:
        convolution = result if isinstance(result.op, TransposedConv) else result.inputs[0]
        convolution.op = dataclasses.replace(convolution.op or op, activation="none")
        convolution.part, result.part = Part(layer.name, "uncropped"), Part(layer.name, "unclamped")
        result = Builder(layer.origin).add(Relu() if op.activation == "relu" else Relu6(), result)
    return result


def _for_esp_nn(layer: Layer, asked: Mapping[str, Any]) -> Layer:
    op, build = layer.op, Builder(layer.origin)
    if isinstance(op, Conv) and op.dilation == (1, 1) and asked["activations"] != "int16":
        return _group_by_group(layer, op)
    if isinstance(op, AveragePool) and pitfalls.sums_past_int16(op, layer.shape):
        channels = layer.shape[3]
        padded = _part(layer, "padded", build.pad(layer.inputs[0], [(0, 0), (0, 0), (0, 0), (0, -channels % 4)]))
        return build.slice(_part(layer, "pooled", build.add(op, padded)), {3: range(channels)})
    return layer


def _part(whole: Layer, name: str, layer: Layer) -> Layer:
    layer.part, layer.wide = Part(whole.name, name), whole.wide
    return layer


def _with_zero_taps(w: Array, counts: Pair) -> Array:
    return jnp.pad(w, [(0, 0), (0, counts[0]), (0, counts[1]), (0, 0)])


def _cropped_afterwards(layer: Layer, op: TransposedConv) -> Layer:
    """A VALID transposed convolution, with a kernel that is no smaller than its stride, and then a slice."""
    (x, w, bias), build = layer.inputs, Builder(layer.origin)
    top, left = op.cropped(w.shape)
    missing = tuple(max(step - taps, 0) for step, taps in zip(op.stride, w.shape[1:3], strict=True))
    if any(missing):
        w = apply(_with_zero_taps, w, counts=missing)
    height, width = ((x.shape[1 + i] - 1) * op.stride[i] + w.shape[1 + i] for i in (0, 1))
    whole = build.add(dataclasses.replace(op, size=(height, width), padding="valid"), x, w, bias)
    kept = {1: range(top, top + op.size[0]), 2: range(left, left + op.size[1])}
    return build.slice(_part(layer, "uncropped", whole), kept)


def _rows(x: Any, start: int, count: int) -> Any:
    return x[start : start + count]


def _group_by_group(layer: Layer, op: Conv) -> Layer:
    """One convolution for each group of channels, and their concatenation."""
    (x, w, bias), build = layer.inputs, Builder(layer.origin)
    depth = w.shape[3]
    groups = x.shape[3] // depth
    if groups == 1:
        return layer
    results, count = [], w.shape[0] // groups
    for group in range(groups):
        channels = _part(layer, f"input{group}", build.slice(x, {3: range(group * depth, (group + 1) * depth)}))
        constants = (apply(_rows, constant, start=group * count, count=count) for constant in (w, bias))
        results.append(_part(layer, f"group{group}", build.add(op, channels, *constants)))
    return build.concatenate(results, 3)
