"""Turn a Flax model or a JAX function into a FloatModel, by tracing it and translating the jaxpr."""

from collections.abc import Sequence

import jax

from jqsim.capture.comparison import Comparison
from jqsim.capture.inputs import trace_with_input_types
from jqsim.capture.source import Source
from jqsim.capture.translation import translate
from jqsim.ir.float_model import FloatModel
from jqsim.ir.rewriter import assemble


def capture(source: Source, rows: Sequence[jax.ShapeDtypeStruct]) -> tuple[FloatModel, Comparison]:
    """The float model, and a function that checks its outputs against those of the user's own function.

    Args:
        rows: For each input, the shape and the type of one row of the user's data.
    """
    trace = trace_with_input_types(source, rows)
    model = FloatModel(
        **assemble(translate(trace)),
        variables=source.variables,
        trainable=source.trainable,
        output_tree=trace.output_tree,
        statistics=source.statistics,
    )
    return model, Comparison(source, tolerance=1e-1 if trace.half_precision else 1e-3)
