"""The pass that replaces each composite by the stock operators of its expansion."""

import dataclasses
from collections import Counter

import jqsim.ops.composites  # noqa: F401  Importing it registers the expansions.
from jqsim.ir.composite import Composite
from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import Layer, rewrite
from jqsim.ops.builder import before_rearranging
from jqsim.ops.expansion import EXPANSIONS, PartBuilder


def expand_composites(model: FloatModel) -> FloatModel:
    """Expand each composite. The last operator that computes something takes over its name and its activation."""
    return rewrite(model, _expand)


def _expand(layer: Layer, _: Counter[Layer]) -> Layer:
    if not isinstance(layer.op, Composite):
        return layer
    result = EXPANSIONS[type(layer.op)](PartBuilder(layer.origin, layer.name, layer.wide), layer.op, *layer.inputs)
    last = before_rearranging(result)
    assert last.op and last.part
    last.part = dataclasses.replace(last.part, name="")
    last.wide = layer.wide
    last.bound = None  # The result is calibrated, like that of any other layer.
    if layer.op.activation != "none":
        assert last.op.fuses_activation
        last.op = dataclasses.replace(last.op, activation=layer.op.activation)
    return result
