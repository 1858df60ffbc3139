"""Find which targets explain the outputs that a device gave, and how strong that evidence is."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim import targets
from jqsim.analysis import telling
from jqsim.analysis.comparison import Advance, Spot, Tally, is_earlier, retarget, traces, worked
from jqsim.analysis.inspection import FORMAT_VERSION
from jqsim.engine import hazards
from jqsim.engine.execution import Feeds
from jqsim.engine.model import IntegerModel, contents, numbers
from jqsim.errors import Error

Observed = Mapping[int, np.ndarray]


class _Group(NamedTuple):
    """Targets that have the same kernels, multipliers and tables for this model, and how they compare with the dump."""

    models: list[IntegerModel]
    tally: Tally
    departure: Spot | None

    @property
    def names(self) -> list[str]:
        return [model.target.name for model in self.models]


def explain(
    model: IntegerModel, feeds: Feeds, observed: Observed, sequence: bool, advance: Advance
) -> tuple[dict[str, Any], Feeds | None]:
    """Try every target on the dump. Return the report, and inputs that tell the targets in doubt apart, if any do."""
    graph, refused, groups = contents(model).graph, {}, dict[Hashable, _Group]()
    order = [index for index in dict.fromkeys((*graph.activations, *graph.outputs)) if index in observed]
    candidates = []
    for name in dict.fromkeys([model.target.name, *targets.TARGETS]):
        try:
            candidate = retarget(model, name)
        except Error as error:
            refused[name] = str(error)
            advance(len(feeds[graph.inputs[0]]))
            continue
        if (key := _arithmetic(candidate)) in groups:
            advance(len(feeds[graph.inputs[0]]))
        else:
            groups[key] = _Group([], *_against(candidate, feeds, observed, order, sequence, advance))
        groups[key].models.append(candidate)
        candidates.append({"target": name, **vars(groups[key].tally)})
    if not candidates:
        raise Error(f"No target runs this model. {refused[model.target.name]}")

    nearest, *others = sorted(groups.values(), key=lambda group: group.tally.differing)
    close = [nearest, *(group for group in others if group.tally.differing < nearest.tally.differing + telling.FEW)]
    example, found = None, None
    if spot := nearest.departure:
        example = worked(nearest.models[:1], spot) | {"observed": observed[spot.tensor][spot.row][spot.place].item()}
    elif len(close) > 1:
        found = telling.search([group.models[0] for group in close], feeds, tuple(set(order) - set(graph.inputs)))
    report = {
        "format_version": FORMAT_VERSION,
        "tensors": [graph.tensors[index].name for index in order],
        "elements": sum(y.size for y in observed.values()),
        "candidates": candidates,
        "refused": refused,
        "explained_by": [candidate["target"] for candidate in candidates if not candidate["differing"]],
        "nearest": nearest.names[0],
        "example": example,
        "ambiguous": len(close) > 1 or len(nearest.names) > 1,
        "close": [{"targets": group.names, "differing": group.tally.differing} for group in close],
        "telling": found and _described(found, close),
        "known_faults": _known_faults([m for group in groups.values() for m in group.models]) if example else [],
    }
    return report, found.feeds if found and any(found.differing.values()) else None


def _arithmetic(model: IntegerModel) -> Hashable:
    arrays, structure = jax.tree.flatten(numbers(model).setups)
    return structure, *(np.asarray(array).tobytes() for array in arrays)


def _against(
    model: IntegerModel, feeds: Feeds, observed: Observed, order: Sequence[int], sequence: bool, advance: Advance
) -> tuple[Tally, Spot | None]:
    """Count the observed values that the model does not give, and find the earliest of them."""
    tally, rows, spot = Tally(), 0, None
    for trace in traces(model, feeds, sequence):
        count = len(trace[contents(model).graph.inputs[0]])
        for index in (i for i in order if i in trace):
            position = tally.add(trace[index], observed[index][rows : rows + count])
            if position and is_earlier(order, index, spot):
                spot = Spot.at(index, position, trace, rows)
        rows += count
        advance(count)
    return tally, spot


def _described(found: telling.Telling, close: Sequence[_Group]) -> dict[str, Any]:
    """The "groups" are the targets that still agree on the inputs that were found."""
    groups = defaultdict[int, list[str]](list)
    for number, group in enumerate(close):
        first_alike = next((other for other in range(number) if not found.differing[other, number]), number)
        groups[first_alike] += group.names
    rows = len(next(iter(found.feeds.values())))
    return {"rows": rows, "rows_tried": found.rows_tried, "groups": list(groups.values())}


def _known_faults(models: Sequence[IntegerModel]) -> list[str]:
    """The faults of vendors' code that this model meets. No target gives a faulty result, so none explains one."""
    found = []
    for parts in (contents(model) for model in models if targets.library(model.target)):
        findings = hazards.examine(parts.program, parts.quants, parts.constants)[1]
        found += [str(finding) for finding in findings if finding.code in hazards.NOT_REPRODUCED]
    return list(dict.fromkeys(found))
