"""Decode text files in the encodings that editors and spreadsheets save them in."""

import codecs
from pathlib import Path

from jqsim.errors import Error
from jqsim.text import printable

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding(start: bytes) -> str:
    """The encoding that a file's first bytes announce by a byte-order mark. Without a mark it is UTF-8."""
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")


def decode(data: bytes, path: Path) -> str:
    """A file's text, with every kind of line ending as a newline. `path` is only for the error message."""
    try:
        return data.decode(encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise Error(f"{printable(path)} is not UTF-8 text, from line {line} on. Save it as UTF-8.") from None
