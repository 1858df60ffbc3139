"""What each runtime computes, as data. No operator asks for a target's name."""

import dataclasses

from jqsim.errors import Error, choose
from jqsim.targets import tflm
from jqsim.targets.arithmetic import Arithmetic


@dataclasses.dataclass(frozen=True)
class Target:
    """The arithmetic of one release of one runtime. Get one from `jq.target`; `name` is its pinned name."""

    name: str
    _rules: tuple[tuple[tuple[str, str], Arithmetic], ...] = dataclasses.field(repr=False)


_TARGETS = {name: Target(name, tuple(rules.items())) for name, rules in {"tflm@2026-10-23": tflm.RULES}.items()}
_ALIASES = {"tflm": "tflm@2026-10-23"}


def target(name: str | Target | None = "tflm") -> Target:
    """The target of that name.

    >>> import jqsim as jq
    >>> jq.target("tflm")
    Target(name='tflm@2026-10-23')
    """
    if isinstance(name, Target):
        return name
    name = choose("target", "tflm" if name is None else name, [*_ALIASES, *_TARGETS])
    return _TARGETS[_ALIASES.get(name, name)]


def arithmetic(target: Target, kind: str, dtype: str) -> Arithmetic:
    """How `target` rescales in an operator of this kind on activations of this type."""
    rule = dict(target._rules).get((kind, dtype))
    if rule is None:
        raise Error(f"The target {target.name} has no {dtype} {kind}. Choose another type or target.")
    return rule
