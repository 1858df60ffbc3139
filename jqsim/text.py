"""Show names that came from a user's files without letting them act on the terminal."""

import unicodedata

# Controls, such as escape and newline. Format characters, such as those that turn text round. Line and paragraph
# separators. Surrogates, which stand for the bytes of a file name that are not UTF-8.
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Zl", "Zp", "Cs")


def printable(text: object) -> str:
    r"""`text` on one line, with each control character spelled as Python would, such as `\n` or `\x1b`.

    The letters of every script stay as they are, and so does a text that has been through this function.
    """
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNSAFE_CATEGORIES else c for c in str(text))
