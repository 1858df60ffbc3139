"""Turn a Flax model or a JAX function into a FloatModel, by tracing it and translating the jaxpr."""

from collections.abc import Sequence

import jax

from jqsim.capture.comparison import Comparison
from jqsim.capture.inputs import trace_with_input_types
from jqsim.capture.source import Source
from jqsim.capture.translation import translate
from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import assemble


def capture(
    source: Source, rows: Sequence[jax.ShapeDtypeStruct], keys: Sequence[str] = ()
) -> tuple[FloatModel, Comparison]:
    """The float model, and a function that checks its outputs against those of the user's own function.

    Args:
        rows: For each input, the shape and the type of one row of the user's data.
        keys: For each input, its key in a dict, or "".
    """
    source, trace = trace_with_input_types(source, rows)
    draft = translate(trace)
    for layer, key in zip(draft.inputs, keys, strict=False):
        layer.name = key
    model = FloatModel(
        **assemble(draft),
        variables=source.variables,
        trainable=source.trainable,
        output_tree=trace.output_tree,
        statistics=source.statistics,
        keyed_inputs=tuple(index for index, key in enumerate(keys) if key),
    )
    return model, Comparison(source, tolerance=1e-1 if trace.half_precision else 1e-3)
