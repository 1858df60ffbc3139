"""The order of the lowering passes."""

from collections.abc import Sequence

from jqsim.ir.float_model import FloatModel
from jqsim.ir.verifier import verify
from jqsim.lowering.expansion import expand_composites
from jqsim.lowering.folding import fold_affines, fuse_activations, lower_affines, merge_rearrangements
from jqsim.lowering.rules import Rule
from jqsim.lowering.separation import separate_outputs, separate_scales
from jqsim.lowering.widths import assign_widths
from jqsim.targets import Target

_PASSES = (
    fold_affines,
    lower_affines,
    merge_rearrangements,
    fuse_activations,
    merge_rearrangements,
    separate_scales,
    separate_outputs,
    expand_composites,
)


def lower(model: FloatModel, rules: Sequence[Rule], target: Target) -> FloatModel:
    """Take any source's model to operators that the target runs, with the integer types that the rules ask for."""
    verify(model, "The source")
    for run in _PASSES:
        model = verify(run(model), run.__name__)
    return verify(assign_widths(model, rules, target), assign_widths.__name__)
