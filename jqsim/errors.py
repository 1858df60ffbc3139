"""The one exception that jqsim raises for input it refuses."""

import difflib
from collections.abc import Iterable


class Error(ValueError):
    """A refusal. The message names the cause and the way out."""


def choose(what: str, value: object, choices: Iterable[str]) -> str:
    """Return `value` if it is one of `choices`; otherwise refuse it and list them."""
    names = list(choices)
    if isinstance(value, str) and value in names:
        return value
    raise Error(f"Unknown {what} {value!r}.{suggestion(str(value), names)} Choose from: {', '.join(names)}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest spelling, or nothing."""
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def require(condition: object, message: str) -> None:
    """Raise an Error with this message unless the condition holds."""
    if not condition:
        raise Error(message)
