"""Access by name to the `tflite` schema package, which is imported only when a file is read or written."""

import functools
import importlib
from typing import Any

FILE_IDENTIFIER = b"TFL3"
SCHEMA_VERSION = 3
# jqsim's own metadata entry: JSON with "format_version" and "target".
METADATA_NAME = "jqsim"
METADATA_VERSION = 1


def member(name: str) -> Any:
    return getattr(importlib.import_module("tflite"), name)


def enum_value(enum: str, name: str) -> int:
    return getattr(member(enum), name.upper())


@functools.cache
def _enum_names(enum: str) -> dict[int, str]:
    return {value: name for name, value in vars(member(enum)).items() if not name.startswith("_")}


def enum_name(enum: str, value: int) -> str:
    return _enum_names(enum).get(value, f"{enum} {value}")


def table(builder: Any, name: str, **fields: Any) -> int:
    """Write a table whose vectors and strings are in `builder` already. Fields that are None are left out."""
    member(f"{name}Start")(builder)
    for field, value in fields.items():
        if value is not None:
            member(f"{name}Add{field}")(builder, value)
    return member(f"{name}End")(builder)
