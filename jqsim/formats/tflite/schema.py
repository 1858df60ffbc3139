"""The tables, enums and unions of the `.tflite` format, read from `schema.json`.

`tools/tflite_schema.py` generates that file, so that jqsim needs no runtime's package to read or write a model.
"""

import functools
import importlib.resources
import json
from typing import Any, NamedTuple


class SchemaField(NamedTuple):
    """A field of a table.

    Its `type` is a NumPy type's name, "string", or the name of a table or a union. In brackets it is a vector.
    """

    slot: int
    type: str
    default: Any = None  # Only a number has a default.


@functools.cache
def _schema() -> dict[str, Any]:
    return json.loads(importlib.resources.files(__package__).joinpath("schema.json").read_bytes())


@functools.cache
def fields(table: str) -> dict[str, SchemaField]:
    """A table's fields by name, in the order of their slots."""
    return {entry[0]: SchemaField(slot, *entry[1:]) for slot, entry in enumerate(_schema()["tables"][table]) if entry}


def slot_count(table: str) -> int:
    return len(_schema()["tables"][table])


def is_table(name: str) -> bool:
    return name in _schema()["tables"]


def is_union(field_type: str) -> bool:
    """Whether a field holds one of several tables. A second field, whose name ends in "Type", says which."""
    return field_type in _schema()["enums"]


def enum_value(enum: str, name: str) -> int:
    return _schema()["enums"][enum][name]


@functools.cache
def _enum_names(enum: str) -> dict[int, str]:
    return {value: name for name, value in _schema()["enums"][enum].items()}


def enum_name(enum: str, value: int) -> str:
    """The name of an enum's member. A value that the schema lacks gets a name that can be shown in a message."""
    return _enum_names(enum).get(value, f"{enum} {value}")
