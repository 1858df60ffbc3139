"""Check that TOSA's operators can reproduce the integers of a model's own target."""

import dataclasses

from jqsim import targets
from jqsim.engine.checks import check
from jqsim.engine.model import IntegerModel, contents
from jqsim.engine.program import bind
from jqsim.engine.setup import set_up
from jqsim.errors import Error
from jqsim.kernels.base import Kernel, lanes_of
from jqsim.kernels.binary import SimplifiedVelaAdd, StandardAdd, VelaAdd
from jqsim.kernels.softmax import Float64InterpolatedSoftmax, InterpolatedSoftmax
from jqsim.ops.activations import LeakyRelu
from jqsim.ops.curves import Curve, Rsqrt

_TABLES = Curve | Rsqrt | LeakyRelu  # For int8, each of these is written as a table, whatever its kernel.
# Each of these kernels takes the same steps as the TOSA kernel that it maps to, with other multipliers or knots.
_SAME_STEPS: dict[type, type] = {
    VelaAdd: StandardAdd,
    SimplifiedVelaAdd: StandardAdd,
    Float64InterpolatedSoftmax: InterpolatedSoftmax,
}


def is_tosa(target: targets.Target) -> bool:
    return target.name.startswith("tosa") and not targets.is_custom(target)


def under_tosa(model: IntegerModel) -> IntegerModel:
    """Move the model to the target `tosa`.

    Refuse it if it breaks that target's limits, or if TOSA cannot reproduce its integers.
    """
    if is_tosa(model.target):
        return model
    parts, tosa = contents(model), targets.target("tosa")
    graph, quants = parts.graph, parts.quants
    for target in (model.target, tosa):
        check(bind(graph, target), quants, parts.constants)
    own, nearest = (set_up(bind(graph, target), quants, tables=False) for target in (model.target, tosa))
    for node in graph.nodes:
        is_table = isinstance(node.op, _TABLES) and graph.tensors[node.output].dtype == "int8"
        if not (is_table or _expressible(own[node.output][0].kernel, nearest[node.output][0].kernel)):
            raise Error(
                f"TOSA cannot compute layer {graph.name(node)!r} ({node.op.kind}) as {model.target.name} does. "
                "Load, prepare or export the model for the target tosa, whose integers differ a little there."
            )
    return dataclasses.replace(model, target=tosa)


def _expressible(kernel: Kernel, tosa: Kernel) -> bool:
    """Return whether TOSA can compute as `kernel` does.

    TOSA rescales an int48 only by a 16-bit multiplier, and an int32 with single or double rounding.
    """
    own = kernel.arithmetic
    roundings = ("reduced",) if tosa.arithmetic.rounding == "reduced" else ("single", "double")
    plain_sums = not lanes_of(kernel) and (own.accumulator_bits or 32) >= 32 and not own.overflow
    return _SAME_STEPS.get(type(kernel), type(kernel)) is type(tosa) and own.rounding in roundings and plain_sums
