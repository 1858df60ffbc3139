"""Choose rules for a budget of flash and RAM, and keep the search's results in the form that `metrics.json` has."""

from typing import Any

from rich.progress import Progress

from jqsim.analysis.budget import search
from jqsim.analysis.sensitivity import Subject
from jqsim.lowering.rules import Rule
from jqsim.training.config.schema import RuleSection
from jqsim.training.report.measures import finite_decibels
from jqsim.training.run.progress import stage


def choose(subject: Subject, flash: int | None, ram: int | None, progress: Progress) -> dict[str, Any]:
    """The metrics' "budget". Its "rules" are only the chosen ones, which go before the user's own."""
    with stage(progress, "Choosing widths"):
        best, tried, costs = search(subject, flash, ram)
    chosen = best.rules[: len(best.rules) - len(subject.rules)]
    return {
        "flash": flash,
        "ram": ram,
        "rules": [RuleSection(**vars(rule)).model_dump(exclude_none=True) for rule in chosen],
        "choices": [
            {
                "label": choice.label,
                "file_bytes": choice.flash,
                "arena_bytes": choice.ram or None,
                "sqnr_db": finite_decibels(choice.sqnr_db),
                "chosen": choice is best,
            }
            for choice in tried
        ],
        "sensitivity": [
            {
                "name": name,
                "weights": cost.weight_count,
                **{f"{dtype}_db": finite_decibels(ratio) for dtype, ratio in cost.weights.items()},
            }
            for name, cost in costs.items()
            if cost.weights
        ],
    }


def chosen_rules(budget: dict[str, Any] | None) -> list[Rule]:
    return [Rule(**fields) for fields in budget["rules"]] if budget else []


def excess(budget: dict[str, Any] | None, file_bytes: int) -> str:
    """A sentence if the finished file is larger than the search measured, and so over the budget. Otherwise ""."""
    if not budget or not budget["flash"] or file_bytes <= budget["flash"]:
        return ""
    return (
        f"The file has {file_bytes:,} bytes, which is over the budget, because constants that the original "
        f"file stored once now differ. Lower the budget of flash by {file_bytes - budget['flash']:,} or more."
    )
