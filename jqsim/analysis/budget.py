"""`jq.choose_rules`: the widths that keep a model nearest to float within a budget of flash and RAM."""

import dataclasses
import math
import numbers
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jqsim import formats
from jqsim.analysis.memory import arena
from jqsim.analysis.sensitivity import Sensitivity, Subject, measure, weights_as
from jqsim.engine.model import contents
from jqsim.errors import Error
from jqsim.ir.graph import Graph
from jqsim.ir.tensor import Tensor
from jqsim.lowering.rules import Rule, matches
from jqsim.ptq.teacher import Rows, exact_values, float_values, outputs_of, relative_error
from jqsim.quantization.damage import decibels
from jqsim.quantization.module import TrainableModel, float_state
from jqsim.quantization.state import float_constants
from jqsim.targets import Target


class Choice(NamedTuple):
    """Some rules, with the sizes of their saved file and of its arena, and its ratio of signal to error in dB.

    The arena's size is 0 if the budget has no RAM.
    """

    label: str
    rules: list[Rule]
    flash: int
    ram: int
    sqnr_db: float


class Budget(NamedTuple):
    flash: float
    ram: float

    def holds(self, flash: int, ram: int) -> bool:
        return flash <= self.flash and ram <= self.ram


class _Goal(NamedTuple):
    subject: Subject
    budget: Budget
    rows: Rows
    expected: list[Any]  # These are the float model's outputs for the rows.


def choose_rules(
    model: Any,
    calibration: Any,
    target: str | Target | None = None,
    *,
    flash: int | None = None,
    ram: int | None = None,
    rules: Sequence[Rule] = (),
    **options: Any,
) -> list[Rule]:
    """Return the rules for `jq.prepare` that keep the model nearest to float within a budget.

    It chooses int4 or int8 for each layer's weights, and int8 or int16 for activations. The other arguments are those
    of `jq.prepare`. Any `rules` come last in the result, so they override its choices.

    Args:
        flash: The most bytes that the saved `.tflite` may have.
        ram: The most bytes that TFLite Micro's tensor arena may need.
    """
    return search(Subject(model, calibration, target, rules, options), flash, ram)[0].rules


def search(subject: Subject, flash: int | None, ram: int | None) -> tuple[Choice, list[Choice], Sensitivity]:
    """The best choice that fits, all those that were measured on the exact integers, and the costs of the weights."""
    budget, usual = Budget(_limit("flash", flash), _limit("ram", ram)), subject.prepared()
    rows = subject.measured_rows(usual._plan)
    costs = measure(usual, rows, activations=False)
    constants = float_constants(usual._plan, float_state(usual).variables)
    expected = outputs_of(usual._plan, float_values(usual._plan, constants, rows, usual._plan.graph.outputs))
    tried: list[Choice] = []
    for label, rules, qat in _activation_choices(subject, usual, costs):
        family = _Family(_Goal(subject, budget, rows, expected), label, rules, qat)
        tried += family.choices(costs)
        if "int16" in label and not any(budget.holds(choice.flash, choice.ram) for choice in family.measured.values()):
            break  # More layers in int16 need still more room.
    fitting = [choice for choice in tried if budget.holds(choice.flash, choice.ram)]
    if not fitting:
        raise _refusal(budget, tried)
    return max(fitting, key=lambda choice: choice.sqnr_db), tried, costs


def _limit(name: str, value: Any) -> float:
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0):
        raise Error(f"{name} must be a positive number of bytes, such as 200_000, not {value!r}.")
    return math.inf if value is None else float(value)


def _activation_choices(
    subject: Subject, usual: TrainableModel, costs: Sensitivity
) -> Iterator[tuple[str, list[Rule], TrainableModel]]:
    """The activations' widths to try, from the narrowest on.

    A tensor has 16 bits only if the layers on both its sides have. So these are runs of layers up to the outputs, where
    tensors are small.
    """
    graph, later = usual._plan.graph, list(costs)[len(costs) // 2 :]
    others = {
        "int16 in the later half": [Rule(re.escape(name), activations="int16") for name in later],
        "int16 activations": [Rule(activations="int16")],
    }
    if any(graph.tensors[index].dtype == "int16" for index in graph.activations):
        others = {"int8 activations": [Rule(activations="int8")], "int16 activations": others["int16 activations"]}
    yield "the usual activations", [], usual
    for label, rules in {} if subject.is_file else others.items():
        try:
            qat = subject.prepared(rules)
            subject.as_saved(qat)
        except Error:  # The target lacks one of the layers in that type, or the file cannot have its port types.
            continue
        if qat._plan.graph != graph:
            yield label, rules, qat


class _Family:
    """The models with one choice of activations. A member is given by the names of its layers that have int4 weights.

    Attributes:
        measured: The members that have been prepared, saved and run.
    """

    def __init__(self, goal: _Goal, label: str, rules: list[Rule], qat: TrainableModel) -> None:
        self._subject, self._budget, self._rows, self._expected = goal
        self._label, self._rules = label, rules
        self._plan, self._saved = qat._plan, contents(self._subject.as_saved(qat))
        self.measured: dict[frozenset[str], Choice] = {}
        self._widest = self._measure(frozenset(), qat)

    def choices(self, costs: Sensitivity) -> list[Choice]:
        """Measure the members that may be best. If none fits, those include the smallest."""
        budget = self._budget
        if budget.holds(self._widest.flash, self._widest.ram):
            return [self._widest]
        graph = self._plan.graph
        fixed = [rule for rule in self._subject.rules if rule.weights]
        forms = {}  # For each layer that the target stores in fewer bytes at int4: its weights now and then.
        for node in graph.nodes:
            name = graph.name(node)
            if name in costs and costs[name].weights and not any(matches(rule, [name]) for rule in fixed):
                now, narrow = graph.tensors[node.inputs[1]], weights_as(self._plan, node, "int4")
                if narrow.bytes < now.bytes:
                    forms[name] = now, narrow
        # TFLite Micro unpacks int4 weights into its arena, so a large layer may have to keep int8.
        room = max(budget.ram, self._widest.ram)
        forms = {name: pair for name, pair in forms.items() if self._ram([pair]) <= room}
        smallest = self._measure(frozenset(forms))
        savings = {name: _stored(now) - _stored(narrow) for name, (now, narrow) in forms.items()}
        errors = {name: _power(costs[name].weights["int4"]) - _power(costs[name].weights["int8"]) for name in forms}
        spare = budget.flash - smallest.flash
        # Padding also takes room, so the file may come out a little larger than planned.
        while spare > 0 and budget.holds(smallest.flash, smallest.ram):
            choice = self._measure(frozenset(forms) - _knapsack(savings, errors, spare))
            if choice.flash <= budget.flash:
                break
            spare -= max(choice.flash - budget.flash, spare / 8)
        return list(self.measured.values())

    def _ram(self, changes: Collection[tuple[Tensor, Tensor]]) -> int:
        narrowed = {now.name: narrow for now, narrow in changes}
        tensors = tuple(narrowed.get(tensor.name, tensor) for tensor in self._saved.graph.tensors)
        return self._arena(dataclasses.replace(self._saved.graph, tensors=tensors))

    def _arena(self, graph: Graph) -> int:
        """Without a budget of RAM, the model need not be one that TFLite Micro runs."""
        return 0 if math.isinf(self._budget.ram) else arena(graph, self._saved.source).bytes

    def _measure(self, narrow: frozenset[str], qat: TrainableModel | None = None) -> Choice:
        if narrow not in self.measured:
            in_order = [name for name in map(self._plan.graph.name, self._plan.graph.nodes) if name in narrow]
            rules = [*self._rules, *(Rule(re.escape(name), weights="int4") for name in in_order)]
            qat = qat or self._subject.prepared(rules)
            plan, model, outputs = qat._plan, self._subject.as_saved(qat), qat._plan.graph.outputs
            found = outputs_of(plan, exact_values(plan, qat._state(), self._rows, outputs, outputs))
            self.measured[narrow] = Choice(
                f"{self._label}, {len(narrow) or 'no'} layer(s) with int4 weights",
                [*rules, *self._subject.rules],
                len(formats.serialise(model, Path("model.tflite"))),
                self._arena(contents(model).graph),
                float(decibels(1, relative_error(self._expected, found))),
            )
        return self.measured[narrow]


def _stored(weights: Tensor) -> int:
    """A scale and its zero point take 12 bytes, here and in the bias. Only a dense layer's count can change."""
    return weights.bytes + 24 * (weights.shape[0] if weights.per_channel else 1)


def _power(sqnr_db: float) -> float:
    return 10 ** (-sqnr_db / 10)


def _knapsack(sizes: dict[str, int], values: dict[str, float], room: float) -> frozenset[str]:
    """The names whose values have the greatest sum, of those whose sizes fit in the room together."""
    unit = max(room / 4096, 1)  # Of all the sets whose sizes round to one number of these, only the best is kept.
    best: dict[int, tuple[float, int, frozenset[str]]] = {0: (0, 0, frozenset())}
    for name, size in sizes.items():
        for value, used, names in list(best.values()):
            key = int((used + size) / unit)
            if used + size <= room and (key not in best or value + values[name] > best[key][0]):
                best[key] = value + values[name], used + size, names | {name}
    return max(best.values(), key=lambda entry: entry[0])[2]


def _refusal(budget: Budget, tried: Sequence[Choice]) -> Error:
    within_ram = [choice.flash for choice in tried if choice.ram <= budget.ram]
    if not within_ram:
        least = min(tried, key=lambda choice: (choice.ram, choice.flash))
        needs = f"{least.ram:,} bytes of RAM, and the budget has {budget.ram:,.0f}"
    else:
        condition = "" if math.isinf(budget.ram) else " within that RAM"
        needs = f"{min(within_ram):,} bytes of flash{condition}, and the budget has {budget.flash:,.0f}"
    return Error(f"No choice of widths fits: the model needs at least {needs}. Raise it, or use a smaller model.")
