"""The user's rules, which say what types the layers get and what training may change."""

import dataclasses
import numbers
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from jqsim.errors import Error, choose, suggestion
from jqsim.ir.float_model import FloatModel
from jqsim.ir.keys import output_keys

WEIGHTS = (*(f"int{bits}" for bits in range(8, 0, -1)), "ternary", "binary")
ACTIVATIONS = ("int16", *(f"int{bits}" for bits in range(8, 0, -1)))
# With scales in these bounds, every product and ratio of them is a normal float32.
ACTIVATION_SCALES = (2.0**-40, 2.0**40)

Names = Mapping[int, Sequence[str]]  # For each input and layer, the names by which a rule can match it.


@dataclasses.dataclass(frozen=True)
class Rule:
    """Settings for the layers whose whole path matches `pattern`. Where several rules set a field, the last one wins.

    Args:
        pattern: A regular expression. `print(qat)` lists the paths; the model's inputs are `input0` and so on.
        weights: "int8" down to "int2", "ternary", or "binary", which "int1" also stands for.
        activations: The type of the layer's output: "int16", or "int8" down to "int1".
        per_channel: Whether the weights have a scale for each channel. By default, wherever the target runs that.
        power_of_two: Whether the scales of the layer's weights and output are powers of two.
        frozen: Whether the layer keeps its integer weights and biases, whatever the optimiser does.
        scale: The scale of the layer's output, which is then neither calibrated nor learned. To pin the scale of its
            weights, match "path:weights".
        zero_point: The zero point of the layer's output.
        keep_zeros: Whether the weights that are zero now stay zero, as those of a pruned model should.
    """

    pattern: str = ".*"
    weights: str | None = None
    activations: str | None = None
    per_channel: bool | None = None
    power_of_two: bool | None = None
    frozen: bool | None = None
    scale: float | None = None
    zero_point: int | None = None
    keep_zeros: bool | None = None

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
        for what in ("per_channel", "power_of_two", "frozen", "keep_zeros"):
            if not isinstance(getattr(self, what), bool | None):
                raise Error(f"{what} must be True or False, not {getattr(self, what)!r}.")
        least, most = ACTIVATION_SCALES
        if self.scale is not None and not (_is_number(self.scale, numbers.Real) and least <= self.scale <= most):
            raise Error(f"scale must be a number from 2**-40 to 2**40, such as 1 / 255, not {self.scale!r}.")
        if self.zero_point is not None and not _is_number(self.zero_point, numbers.Integral):
            raise Error(f"zero_point must be an integer, such as -128, not {self.zero_point!r}.")
        if not _settings(self):
            raise Error(f"The rule for {self.pattern!r} sets nothing. Give it weights, activations or another field.")

    def __repr__(self) -> str:
        fields = (f"{key}={value!r}" for key, value in _settings(self).items())
        return f"jq.Rule({self.pattern!r}, {', '.join(fields)})"


def _is_number(x: Any, kind: type) -> bool:
    return isinstance(x, kind) and not isinstance(x, bool)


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


def layer_names(model: FloatModel) -> dict[int, list[str]]:
    """A composite's name stands for its parts. An output also has its key for a name, unless a layer has that."""
    graph = model.graph
    names = {i: [model.parts[i].layer if i in model.parts else graph.tensors[i].name] for i in graph.activations}
    taken = {found[0] for found in names.values()}
    for index, key in zip(graph.outputs, output_keys(model.output_tree), strict=True):
        if key and key not in taken:
            names[index].append(key)
    return names


def matches(rule: Rule, names: Iterable[str]) -> bool:
    return any(re.fullmatch(rule.pattern, name) for name in names)


def settings(rules: Sequence[Rule], names: Sequence[str]) -> dict[str, Any]:
    """The fields that the rules set for one layer. A later rule overrides an earlier one."""
    return {key: value for rule in rules if matches(rule, names) for key, value in _settings(rule).items()}


def sets_only(rules: Sequence[Rule], fields: Collection[str]) -> bool:
    return all(field in fields for rule in rules for field in _settings(rule))


def check_widths(rules: Sequence[Rule], names: Names, weighted: Collection[int], scaled: Collection[int]) -> None:
    """Refuse a rule that sets widths and matches no layer, or none that it can change.

    Args:
        weighted: The layers that have weights.
        scaled: Those whose output has a scale of its own.
    """
    for rule in rules:
        given = _settings(rule).keys() & {"weights", "activations", "per_channel", "power_of_two"}
        if not given:
            continue
        matched = _matched(rule, names)
        changes_weights = given - {"activations"} and set(matched) & set(weighted)
        changes_output = given & {"activations", "power_of_two"} and set(matched) & set(scaled)
        if not (changes_weights or changes_output):
            raise Error(
                f"The rule {rule.pattern!r} changes nothing: {names[matched[0]][0]!r} has no such weights, or has its "
                "input's scale. Match the layer that computes the values."
            )


def check_reach(rule: Rule, field: str, names: Names, among: Collection[int], lacks: str) -> None:
    """If the rule sets this field, refuse it unless it matches one of the layers `among`. The others lack `lacks`."""
    if getattr(rule, field) is not None and set(matched := _matched(rule, names)).isdisjoint(among):
        raise Error(
            f"The rule {rule.pattern!r} sets {field}, but {names[matched[0]][0]!r} has no {lacks}. Match another layer."
        )


def _matched(rule: Rule, names: Names) -> list[int]:
    """The layers that a rule matches. It is refused if there are none."""
    if matched := [index for index, found in names.items() if matches(rule, found)]:
        return matched
    paths = list(dict.fromkeys(name for found in names.values() for name in found))
    if any(re.fullmatch(f"(?:{rule.pattern})/.*", path) for path in paths):
        hint = f" For the layers inside it, write {rule.pattern + '/.*'!r}."
    else:
        hint = suggestion(rule.pattern, paths)
    listed = ", ".join(paths[:40]) + ("..." if len(paths) > 40 else "")
    raise Error(f"The rule {rule.pattern!r} matches no layer's whole path.{hint} The paths are: {listed}.")
