"""What the refusals of several parts of training have in common."""

import contextlib
from collections.abc import Iterator

from jqsim.errors import Error
from jqsim.text import printable


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """For code whose refusals are one line each, so that any control character in them is part of a user's name."""
    try:
        yield
    except Error as error:
        raise Error(printable(error)) from None


def cannot_read(path: object, error: OSError, if_missing: str = "Paths are relative to the config.") -> Error:
    """The refusal for a file or folder that could not be read, with advice that fits the cause."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        advice = if_missing
    elif isinstance(error, IsADirectoryError):
        advice = "Name a file in it."
    elif isinstance(error, PermissionError):
        advice = "Change its permissions, or those of its folder."
    else:
        advice = "Check the path and the disk."
    return Error(f"Cannot read {printable(path)}: {error.strerror}. {advice}")
