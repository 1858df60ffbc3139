"""Turn a trace into layers. The work goes from the outputs back, so that a pattern can claim several equations."""

import sys
from collections import defaultdict
from typing import Any

from jqsim.capture import (
    advice,
    complex_numbers,
    elementwise,
    formulas,
    layout,
    lookups,
    norms,
    products,
    reductions,
    scans,
    truth,
)
from jqsim.capture.context import Context, Translator
from jqsim.capture.inputs import needed_as_integers
from jqsim.capture.tracing import Trace
from jqsim.errors import Error
from jqsim.ir.expressions import Expr
from jqsim.ir.origin import Origin
from jqsim.ir.rewriter import Draft, Layer
from jqsim.numerics.arrays import is_float
from jqsim.ops.builder import Builder

# A pattern returns None where it does not apply. These are tried in order, before the translator of a single primitive.
_PATTERNS: list[Translator] = [
    truth.without_nan,
    reductions.softmax,
    reductions.log_sum_exp,
    norms.layer_norm,
    lookups.table_lookup,
    lookups.wrapped_index,
    lookups.pick_steps,
    lookups.rotated_index,
    lookups.counted_index,
    complex_numbers.rotated_part,
    elementwise.named_chain,
    formulas.curve,
]
_TRANSLATORS: dict[str, Translator] = {
    **elementwise.TRANSLATORS,
    **layout.TRANSLATORS,
    **products.TRANSLATORS,
    **reductions.TRANSLATORS,
    **truth.TRANSLATORS,
    scans.LOOP_PART: scans.translate,
}


def translate(trace: Trace) -> Draft:
    """The layers that compute the trace's outputs."""
    layers = {x: Layer(None, [], x.shape, Origin(), x.dtype.name) for x in trace.inputs}
    readers = defaultdict(list)
    for equation in trace.equations:
        for x in equation.inputs:
            readers[x].append(equation)

    integers, reals = needed_as_integers(trace.equations), dict[Any, Any]()

    def real_for(x: Any) -> Any:
        """Integers that only enter arithmetic, such as a mask that is summed, become real numbers."""
        if x not in reals:
            reals[x] = Builder(Origin()).as_real(layer_for(x))
        return reals[x]

    def layer_for(x: Any) -> Any:
        if isinstance(x, Expr):
            return x
        if x not in layers:
            takes_integers = x in integers or x.dtype == bool or x.equation.name in ("gather", scans.LOOP_PART)
            translate = layer_for if takes_integers else real_for
            layers[x] = _translate(Context(x.equation.origin, x.equation, x, translate, readers, x in integers))
        return layers[x]

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 10 * len(trace.equations))
    try:
        # No pattern claims a product. Translating those in running order makes the earliest fault the one reported.
        for equation in trace.equations:
            if equation.name in products.TRANSLATORS:
                layer_for(equation.outputs[0])
        outputs = [layer_for(y) for y in trace.outputs]
    finally:
        sys.setrecursionlimit(limit)
    if any(isinstance(y, Expr) for y in outputs):
        raise Origin().refuse("an output does not depend on the input", "Leave that output out.")
    if not all(map(is_float, trace.outputs)):
        raise Error("The model returns integers or truth values. Return only the floats that it computes.")
    outputs = [Builder(y.origin).reshape(y, shape) for y, shape in zip(outputs, trace.output_shapes, strict=True)]
    return Draft([layers[x] for x in trace.inputs], outputs)


def _translate(context: Context) -> Any:
    for pattern in _PATTERNS:
        if (found := pattern(context)) is not None:
            return found
    name = context.equation.name
    if name not in _TRANSLATORS:
        raise context.refuse(f"the target has no operator for `{name}`", advice.for_primitive(name))
    return _TRANSLATORS[name](context)
