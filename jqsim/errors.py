"""The one exception that jqsim raises for input it refuses."""

import difflib
import errno
from collections.abc import Iterable

from jqsim.text import printable

_WRITE_ADVICE: dict[int | None, str] = {
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Choose a folder that you may write in, or change its permissions."),
    errno.EROFS: "Choose a folder on a disk that can be written.",
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Make room, or choose another disk."),
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or choose a disk that takes larger files.",
    errno.ENOENT: "Make its folder first, or choose a folder that exists.",
    errno.EISDIR: "A folder has that name. Move it away, or choose another name.",
    **dict.fromkeys(
        (errno.ENOTDIR, errno.EEXIST), "A file is where a folder must be. Move it away, or choose another path."
    ),
    errno.ENAMETOOLONG: "Choose a shorter name.",
}


class Error(ValueError):
    """A refusal. The message names the cause and the way out."""


def choose(what: str, value: object, choices: Iterable[str]) -> str:
    """Return `value` if it is one of `choices`; otherwise refuse it and list them."""
    names = list(choices)
    if isinstance(value, str) and value in names:
        return value
    raise Error(f"Unknown {what} {value!r}.{suggestion(str(value), names)} Choose from: {printable(', '.join(names))}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest spelling, or nothing."""
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def require(condition: object, message: str) -> None:
    """Raise an Error with this message unless the condition holds."""
    if not condition:
        raise Error(message)


def cannot_write(path: object, error: OSError) -> Error:
    """The refusal for a file or folder that could not be written, with advice that fits the cause."""
    advice = _WRITE_ADVICE.get(error.errno, "Check the disk, or choose another path.")
    return Error(f"Cannot write {printable(path)}: {error.strerror or error}. {advice}")


def cannot_read(path: object, error: OSError, if_missing: str = "Check the path.") -> Error:
    """The refusal for a file or folder that could not be read, with advice that fits the cause."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        advice = if_missing
    elif isinstance(error, IsADirectoryError):
        advice = "Name a file in it."
    elif isinstance(error, PermissionError):
        advice = "Change its permissions, or those of its folder."
    else:
        advice = "Check the path and the disk."
    return Error(f"Cannot read {printable(path)}: {error.strerror or error}. {advice}")
