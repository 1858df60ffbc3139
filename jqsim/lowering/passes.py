"""The order of the lowering passes.

A stored state holds its scales by position, so it fits only the layers that it was trained with. A pass that changes
the layers of models that worked before therefore starts a new version of lowering, and older versions leave it out.
"""

import dataclasses
from collections.abc import Callable, Sequence

from jqsim.errors import Error
from jqsim.ir.float_model import FloatModel
from jqsim.ir.verifier import verify
from jqsim.lowering.builtins import Kinds, with_builtins
from jqsim.lowering.copying import use_copying_operators
from jqsim.lowering.expansion import expand_composites
from jqsim.lowering.folding import fold_affines, fuse_activations, lower_affines, merge_rearrangements
from jqsim.lowering.input_masks import select_masks
from jqsim.lowering.interpolation import use_bilinear_resizes
from jqsim.lowering.last_steps import use_final_carries
from jqsim.lowering.masks import refuse_infinite_offsets, saturate_masks, zero_hidden_probabilities
from jqsim.lowering.pooling import pools_to_means
from jqsim.lowering.precision import widen, widen_curves_by_rules
from jqsim.lowering.rearrangements import share_input_transposes, shorten_rearrangements
from jqsim.lowering.rules import Rule
from jqsim.lowering.separation import separate_outputs, separate_scales
from jqsim.lowering.sharing import share_weights
from jqsim.lowering.shuffles import use_block_operators
from jqsim.lowering.widths import assign_widths
from jqsim.lowering.workarounds import work_around_faults
from jqsim.targets import Target

Pass = Callable[..., FloatModel]

NEWEST = 2
_SINCE_VERSION: dict[Pass, int] = {select_masks: 2, saturate_masks: 2, pools_to_means: 2, share_weights: 2}
# These passes also take the kinds of operator that they may use.
_TO_BUILTINS = (use_bilinear_resizes, use_copying_operators, use_block_operators)
_SINCE_VERSION |= dict.fromkeys((shorten_rearrangements, share_input_transposes, work_around_faults, *_TO_BUILTINS), 2)

_BEFORE_RULES: tuple[Pass, ...] = (
    select_masks,
    saturate_masks,
    zero_hidden_probabilities,
    refuse_infinite_offsets,
    use_final_carries,
    use_bilinear_resizes,
    fold_affines,
    lower_affines,
    merge_rearrangements,
    fuse_activations,
    merge_rearrangements,
    shorten_rearrangements,
    use_copying_operators,
    shorten_rearrangements,
    use_block_operators,
    share_input_transposes,
    pools_to_means,
    work_around_faults,
    separate_scales,
    separate_outputs,
    widen,
)


def as_version(lowering: object) -> int:
    """The user's `lowering` argument, where None stands for the newest version."""
    if lowering is None:
        return NEWEST
    if not isinstance(lowering, int) or not 1 <= lowering <= NEWEST:
        raise Error(f"lowering must be a version from 1 to {NEWEST}, not {lowering!r}. Leave it out for the newest.")
    return lowering


def lower(model: FloatModel, rules: Sequence[Rule], target: Target, version: int = NEWEST) -> FloatModel:
    """Take any source's model to operators that the target runs, with the integer types that the rules ask for."""
    return with_builtins(lambda kinds, target: _lower(model, rules, target, version, kinds), target)


def _lower(model: FloatModel, rules: Sequence[Rule], target: Target, version: int, kinds: Kinds) -> FloatModel:
    def expansion(model: FloatModel) -> FloatModel:
        return expand_composites(widen_curves_by_rules(model, rules))

    def widths(model: FloatModel) -> FloatModel:
        return assign_widths(model, rules, target, avoids_faults=version >= 2)

    verify(model, "The source")
    arguments: dict[Pass, tuple[object, ...]] = {work_around_faults: (rules, target)}
    arguments |= dict.fromkeys(_TO_BUILTINS, (kinds,))
    passes: tuple[Pass, ...] = (*_BEFORE_RULES, expansion, widths, share_weights)
    for run in passes:
        since = _SINCE_VERSION.get(run, 1)
        if since <= version:
            before, model = model, verify(run(model, *arguments.get(run, ())), run.__name__)
            if since > model.lowering and model.graph != before.graph:
                model = dataclasses.replace(model, lowering=since)
    return model
