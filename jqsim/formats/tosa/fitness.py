"""Whether TOSA's operators can give the integers of a model's own target."""

import dataclasses

from jqsim import targets
from jqsim.engine.checks import check
from jqsim.engine.model import IntegerModel
from jqsim.engine.setup import set_up
from jqsim.errors import Error
from jqsim.targets.arithmetic import Arithmetic

_TABLES = ("logistic", "tanh", "hard_swish", "rsqrt", "leaky_relu")  # For int8, whatever the kernel.
_SAME_STEPS = {"advanced": "standard", "simplified": "standard", "float64_knots": "float32_knots"}


def is_tosa(target: targets.Target) -> bool:
    return target.name.startswith("tosa") and not targets.is_custom(target)


def under_tosa(model: IntegerModel) -> IntegerModel:
    """The model for the target `tosa`, whose limits it must keep. Refuses one whose own integers TOSA cannot give."""
    if is_tosa(model.target):
        return model
    graph, quants, tosa = model._graph, model._quants, targets.target("tosa")
    for target in (model.target, tosa):
        check(graph, target, quants, model._constants)
    own, nearest = (set_up(graph, target, quants, tables=False) for target in (model.target, tosa))
    for node in graph.nodes:
        is_table = node.op.kind in _TABLES and graph.tensors[node.output].dtype == "int8"
        if not (is_table or _expressible(own[node.output][0].rule, nearest[node.output][0].rule)):
            raise Error(
                f"TOSA cannot compute layer {graph.name(node)!r} ({node.op.kind}) as {model.target.name} does. "
                "Load, prepare or export the model for the target tosa, whose integers differ a little there."
            )
    return dataclasses.replace(model, target=tosa)


def _expressible(rule: Arithmetic, tosa: Arithmetic) -> bool:
    """An int48 takes a 16-bit multiplier only, and an int32 rounds once or twice."""
    roundings = ("reduced",) if tosa.rounding == "reduced" else ("single", "double")
    plain_sums = not rule.lanes and (rule.accumulator_bits or 32) >= 32 and not rule.overflow
    return _SAME_STEPS.get(rule.kernel, rule.kernel) == tosa.kernel and rule.rounding in roundings and plain_sums
