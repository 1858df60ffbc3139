"""Turn traced steps into layers, from the outputs back, so that a pattern can claim several steps."""

import sys
from collections import defaultdict
from typing import Any

from jqsim.capture import elementwise, layout, products, reductions
from jqsim.capture.context import Rule, Site
from jqsim.capture.tracing import Program
from jqsim.ir.draft import Builder, Layer
from jqsim.ir.expressions import Expr
from jqsim.ir.origin import Origin

# Tried in this order before the rule for a single primitive. Softmax ends in a division, so it comes first.
_PATTERNS: list[Rule] = [reductions.softmax, elementwise.named_chain]
_RULES: dict[str, Rule] = {**elementwise.RULES, **layout.RULES, **products.RULES, **reductions.RULES}

_USUAL_WAY_OUT = (
    "Apply it outside the model, or replace it. "
    "The activations that run are relu, relu6, leaky_relu, sigmoid, tanh, silu and hard_swish."
)
_WAYS_OUT = {
    (
        "rsqrt",
        "sqrt",
    ): "Normalise with fixed statistics, as BatchNorm does in evaluation mode, or outside the model.",
    ("log",): "Return logits or softmax probabilities, and take the logarithm in the loss.",
    ("scan", "while"): "Write the loop in Python, so that it unrolls.",
    ("scatter", "scatter-add", "dynamic_update_slice"): "Build the array with concatenate, or multiply by a mask.",
    ("cond",): "Choose the branch in Python.",
    ("argmax", "argmin", "sort", "top_k"): "Return the scores, and rank them outside the model.",
}


def lower(program: Program) -> tuple[list[Layer], list[Layer]]:
    """The input layers and the output layers."""
    layers = {value: Layer(None, [], value.shape, Origin()) for value in program.inputs}
    readers = defaultdict(list)
    for step in program.steps:
        for x in step.inputs:
            readers[x].append(step)

    def layer(value: Any) -> Any:
        if isinstance(value, Expr):
            return value
        if value not in layers:
            layers[value] = _lower(Site(value.step.origin, value.step, value, layer, readers))
        return layers[value]

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 10 * len(program.steps))
    try:
        for step in program.steps:  # In order, so that the earliest fault is the one reported.
            if step.name in products.RULES:
                layer(step.outputs[0])
        outputs = [*map(layer, program.outputs)]
    finally:
        sys.setrecursionlimit(limit)
    if any(isinstance(y, Expr) for y in outputs):
        raise Origin().refuse("an output does not depend on the input", "Leave that output out.")
    outputs = [Builder(y.origin).reshape(y, shape) for y, shape in zip(outputs, program.output_shapes, strict=True)]
    return [layers[value] for value in program.inputs], outputs


def _lower(site: Site) -> Any:
    for pattern in _PATTERNS:
        if (found := pattern(site)) is not None:
            return found
    name = site.step.name
    if name not in _RULES:
        way_out = next((way for names, way in _WAYS_OUT.items() if name in names), _USUAL_WAY_OUT)
        raise site.refuse(f"the target has no operator for `{name}`", way_out)
    return _RULES[name](site)
