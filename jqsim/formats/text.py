"""Decode text files in the encodings that editors and spreadsheets save them in."""

from pathlib import Path

from jqsim.errors import Error
from jqsim.text import printable

WINDOWS = "windows-1252"
_START_BYTES = 2**24  # A file's encoding is found from this much of it.
_NOT_ASCII = bytes(range(128, 256))


def encoding(data: bytes) -> str:
    """The encoding that a byte-order mark announces, or else UTF-8 if the bytes are that, or else Windows-1252."""
    from bs4 import UnicodeDammit  # Imported here, so that jqsim can be imported without it.

    # The library logs a complaint if it is given no bytes.
    return UnicodeDammit(data or b" ", user_encodings=["utf-8", WINDOWS]).original_encoding or "utf-8"


def encoding_of_file(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if len(start) == _START_BYTES:
        start = start.rstrip(_NOT_ASCII)  # It must not end in half a letter.
    return encoding(start)


def decode(data: bytes, path: Path) -> str:
    """A Unicode file's text, with every kind of line ending as a newline. `path` is only for the error message."""
    name = encoding(data)
    try:
        text = data.decode(name if name.startswith("utf") else "utf-8")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise Error(f"{printable(path)} is not UTF-8 text, from line {line} on. Save it as UTF-8.") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
