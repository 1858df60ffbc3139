"""Rewrite jqsim's table of the `.tflite` schema from the installed LiteRT: python tools/tflite_schema.py

Run it after changing the pinned version of ai-edge-litert. It asks LiteRT's generated Python module for the facts of
the format: each table's fields with their slots, types and defaults, and the members of each enum and union.
"""

import importlib.metadata
import inspect
import json
import re
from pathlib import Path
from typing import Any
from unittest import mock

from ai_edge_litert import schema_py_generated as generated

TABLE = Path(__file__).parents[1] / "jqsim/formats/tflite/schema.json"


def reference_type(table: str, field: str) -> str:
    """The type of a field that is stored by offset, found by reading the field from a stand-in for a buffer."""
    view = getattr(generated, table)()
    view._tab = buffer = mock.Mock(Pos=0, Bytes=b"")
    buffer.Offset.return_value = 4
    buffer.Vector.return_value = buffer.Indirect.return_value = 0
    if hasattr(view, f"{field}AsNumpy"):
        getattr(view, f"{field}AsNumpy")()
        return f"[{buffer.GetVectorAsNumpy.call_args.args[0].name}]"
    if hasattr(view, f"{field}Length"):
        return f"[{type(getattr(view, field)(0)).__name__}]"
    value = getattr(view, field)()
    if buffer.String.called:
        return "string"
    if buffer.Union.called:  # Only the code that unpacks a union says which one it is.
        source = inspect.getsource(getattr(generated, f"{table}T")._UnPack)
        (union,) = re.findall(rf"(\w+)Creator\(.*\.{field}\(\)\)", source)
        return union
    return type(value).__name__


def slots(table: str) -> list[list[Any] | None]:
    """For each slot of a table: its field's name, type and, for a number, default. A retired slot is None."""
    builder = mock.Mock()
    getattr(generated, f"{table}Start")(builder)
    found: list[list[Any] | None] = [None] * builder.StartObject.call_args.args[0]
    for name, add in vars(generated).items():
        if not name.startswith(f"{table}Add"):
            continue
        field = name.removeprefix(f"{table}Add")
        add(builder, 0)
        method, (slot, _, default), _ = builder.method_calls[-1]
        stored_as = method.removeprefix("Prepend").removesuffix("Slot")
        if stored_as == "UOffsetTRelative":
            found[slot] = [field, reference_type(table, field)]
        else:
            found[slot] = [field, stored_as.lower(), bool(default) if stored_as == "Bool" else default]
    return found


def text() -> str:
    """The schema as JSON, with one line for each enum and table. A union is the enum of its members' tables."""
    classes = {name: value for name, value in vars(generated).items() if inspect.isclass(value)}
    members = {
        name: {key: value for key, value in vars(found).items() if type(value) is int and not key.startswith("_")}
        for name, found in classes.items()
    }
    sections = {
        "enums": {name: values for name, values in members.items() if values},
        "tables": {name: slots(name) for name in classes if hasattr(generated, f"{name}Start")},
    }
    parts = [f'"generated_from": "ai-edge-litert {importlib.metadata.version("ai-edge-litert")}"']
    for title, entries in sections.items():
        lines = [f'"{name}": {json.dumps(entries[name], separators=(",", ":"))}' for name in sorted(entries)]
        parts.append(f'"{title}": {{\n' + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(parts) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(text())
