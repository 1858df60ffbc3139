"""Spell values, arrays and names as C source."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np


def literal(x: Any) -> str:
    """A string, a float or an integer as C source."""
    if isinstance(x, str):
        return '"' + "".join(_character(byte) for byte in x.encode(errors="replace")) + '"'
    if not isinstance(x, float):
        return str(int(x))
    if np.isfinite(x):
        return f"{x:.9e}f"
    return f"({0.0 if np.isnan(x) else np.sign(x)}f / 0.0f)"


def _character(byte: int) -> str:
    """All but the plainest characters are written in octal, so that no name can end the string that holds it."""
    return chr(byte) if re.fullmatch(rb"[\w .,:+-]", bytes([byte])) else f"\\{byte:03o}"


def braced(values: Sequence[Any], indent: str) -> str:
    """An array's initialiser. Spaces inside a value are hidden while the text is wrapped, so no value is broken."""
    text = ", ".join(literal(x).replace(" ", "\0") for x in values)
    lines = textwrap.wrap(text, 116 - len(indent), break_long_words=False, break_on_hyphens=False)
    body = lines[0] if len(text) < 60 else "".join(f"\n{indent}  {line}" for line in lines) + f"\n{indent}"
    return "{" + body.replace("\0", " ") + "}"


def array(element: str, name: str, values: Sequence[Any]) -> str:
    return f"static JQSIM_UNUSED const {element} {name}[{len(values)}] = {braced(values, '')};"


def identifier(stem: str) -> str:
    name = "_".join(re.findall(r"[a-z0-9]+", stem.lower())) or "model"
    return f"model_{name}" if name[0].isdigit() else name


def c_type(dtype: str) -> str:
    return {"float32": "float", "bool": "uint8_t"}.get(dtype, f"{dtype}_t")


def matrix(name: str, dtype: str, rows: Any) -> str:
    """An array with one flat row for each of `rows`."""
    body = "".join(f"\n  {braced(np.ravel(row).tolist(), '  ')}," for row in rows)
    return f"static JQSIM_UNUSED const {c_type(dtype)} {name}[{len(rows)}][{rows[0].size}] = {{{body}\n}};"
