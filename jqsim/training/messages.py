"""What the refusals of several parts of training have in common."""

import contextlib
from collections.abc import Iterator

from jqsim.errors import Error
from jqsim.text import printable

IF_MISSING = "Paths are relative to the config."


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """For code whose refusals are one line each, so that any control character in them is part of a user's name."""
    try:
        yield
    except Error as error:
        raise Error(printable(error)) from None
