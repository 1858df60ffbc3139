"""The keyword arguments that a model was prepared with, so that a script can go on passing them."""

from collections.abc import Mapping
from typing import Any

from jqsim.errors import Error

# A prepared model is always in evaluation mode, so these have no effect on it, whatever their values are.
_MODES = ("train", "training", "is_training", "deterministic", "use_running_average", "rngs")

Keywords = tuple[tuple[str, Any], ...]


def remembered(kwargs: Mapping[str, Any]) -> Keywords:
    """Those of the arguments whose values can be compared."""
    return tuple((name, x) for name, x in kwargs.items() if isinstance(x, bool | int | float | str | None))


def check_keywords(given: Mapping[str, Any], prepared: Keywords) -> None:
    """Refuse an argument that would have made the float model compute something else."""
    for name in given.keys() - _MODES:
        if not set(remembered({name: given[name]})) & set(prepared):
            raise Error(
                f"This model's layers were fixed by jq.prepare, so it cannot take {name}={given[name]!r:.40} now. "
                "Give that to jq.prepare in `kwargs`, and leave it out here. Pass inputs by position."
            )
