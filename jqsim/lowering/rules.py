"""The user's rules, which say what types the layers get."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jqsim.errors import Error, choose, suggestion

WEIGHTS = (*(f"int{bits}" for bits in range(8, 0, -1)), "ternary", "binary")
ACTIVATIONS = ("int16", *(f"int{bits}" for bits in range(8, 0, -1)))


@dataclasses.dataclass(frozen=True)
class Rule:
    """Widths for the layers whose whole path matches `pattern`. Where several rules set a field, the last one wins.

    Args:
        pattern: A regular expression. `print(qat)` lists the paths; the model's inputs are `input0` and so on.
        weights: "int8" down to "int2", "ternary", or "binary", which "int1" also stands for.
        activations: The type of the layer's output: "int16", or "int8" down to "int1".
        per_channel: Whether the weights have a scale for each channel. By default, wherever the target runs that.
        power_of_two: Whether the scales of the layer's weights and output are powers of two.
    """

    pattern: str = ".*"
    weights: str | None = None
    activations: str | None = None
    per_channel: bool | None = None
    power_of_two: bool | None = None

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern if isinstance(self.pattern, str) else None)  # type: ignore[arg-type, type-var]
        except (re.error, TypeError) as error:
            cause = error if isinstance(error, re.error) else "it is not a string"
            raise Error(
                f"The pattern {self.pattern!r} is no regular expression: {cause}. For all layers, use '.*'."
            ) from None
        for what, choices in (("weights", WEIGHTS), ("activations", ACTIVATIONS)):
            if getattr(self, what) is not None:
                choose(f"type of {what}", getattr(self, what), choices)
        for what in ("per_channel", "power_of_two"):
            if not isinstance(getattr(self, what), bool | None):
                raise Error(f"{what} must be True or False, not {getattr(self, what)!r}.")
        if not _settings(self):
            raise Error(f"The rule for {self.pattern!r} sets nothing. Give it weights or activations.")


def _settings(rule: Rule) -> dict[str, Any]:
    return {key: value for key, value in vars(rule).items() if key != "pattern" and value is not None}


def as_rules(rules: Any) -> tuple[Rule, ...]:
    """The user's `rules` argument as a tuple. It may also be None or a single rule."""
    if rules is None:
        return ()
    found = tuple(rules) if isinstance(rules, Iterable) else (rules,)
    if not all(isinstance(rule, Rule) for rule in found):
        raise Error("rules must be a list of jq.Rule, such as [jq.Rule('blocks/.*', weights='int4')].")
    return found


def settings(rules: Sequence[Rule], path: str) -> dict[str, Any]:
    """The fields that the rules set for one layer. A later rule overrides an earlier one."""
    return {key: value for rule in rules if re.fullmatch(rule.pattern, path) for key, value in _settings(rule).items()}


def check_all_match(
    rules: Sequence[Rule], paths: Sequence[str], weighted: Sequence[str], scaled: Sequence[str]
) -> None:
    """Refuse a rule that matches no layer, or none that it can change.

    Args:
        paths: The names of all inputs and layers.
        weighted: Those that have weights.
        scaled: Those whose output has a scale of its own.
    """
    for rule in rules:
        matched = [path for path in paths if re.fullmatch(rule.pattern, path)]
        if not matched:
            raise _matches_nothing(rule, paths)
        given = _settings(rule).keys()
        changes_weights = given - {"activations"} and set(matched) & set(weighted)
        changes_output = given & {"activations", "power_of_two"} and set(matched) & set(scaled)
        if not (changes_weights or changes_output):
            raise Error(
                f"The rule {rule.pattern!r} changes nothing: {matched[0]!r} has no such weights, or has its input's "
                "scale. Match the layer that computes the values."
            )


def _matches_nothing(rule: Rule, paths: Sequence[str]) -> Error:
    if any(re.fullmatch(f"(?:{rule.pattern})/.*", path) for path in paths):
        hint = f" For the layers inside it, write {rule.pattern + '/.*'!r}."
    else:
        hint = suggestion(rule.pattern, paths)
    listed = ", ".join(paths[:40]) + ("..." if len(paths) > 40 else "")
    return Error(f"The rule {rule.pattern!r} matches no layer's whole path.{hint} The paths are: {listed}.")
