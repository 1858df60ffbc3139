"""A `.tflite` as a tree of plain tables, and back. Every field of the `tflite` schema package is carried through.

That package and `flatbuffers` are imported only when a file is read or written.
"""

import functools
import importlib
import struct
from typing import Any

import numpy as np

from jqsim.errors import Error

FILE_IDENTIFIER = b"TFL3"
ALIGNMENT = 16  # Optimised kernels load constant data with aligned vector instructions.

_EMPTY_TABLE = struct.pack("<HHi", 4, 4, 4)
_UNIONS = {"Details": "QuantizationDetails", "ArraySegments": "SparseIndexVector", "ArrayIndices": "SparseIndexVector"}


class Table(dict[str, Any]):
    """Fields under the schema's names. A vector of numbers is a NumPy array, and one of tables a list."""

    def __init__(self, name: str, /, **fields: Any) -> None:
        super().__init__(fields)
        self.name = name


def _member(name: str) -> Any:
    return getattr(importlib.import_module("tflite"), name)


def enum_value(enum: str, name: str) -> int:
    return getattr(_member(enum), name)


@functools.cache
def _enum_names(enum: str) -> dict[int, str]:
    return {value: name for name, value in vars(_member(enum)).items() if not name.startswith("_")}


def enum_name(enum: str, value: int) -> str:
    return _enum_names(enum).get(value, f"{enum} {value}")


@functools.cache
def _fields(name: str) -> list[str]:
    module, prefix = importlib.import_module(f"tflite.{name}"), f"{name}Add"
    return [member.removeprefix(prefix) for member in vars(module) if member.startswith(prefix)]


def _view(name: str, data: bytes, position: int) -> Any:
    view = _member(name)()
    view.Init(data, position)
    return view


def defaults(name: str) -> Table:
    return _Unpacker(_EMPTY_TABLE).table(_view(name, _EMPTY_TABLE, 4))


class _Unpacker:
    def __init__(self, data: bytes) -> None:
        # Offsets may point to one table many times over, so a small file could ask for endless work.
        self.data, self.budget = data, 2 * len(data) + 1024

    def spend(self, amount: int) -> None:
        self.budget -= amount
        if self.budget < 0:
            raise IndexError

    def table(self, view: Any) -> Table:
        self.spend(8)
        name = type(view).__name__
        return Table(name, **{field: self.field(view, field) for field in _fields(name)})

    def field(self, view: Any, field: str) -> Any:
        read = getattr(view, field)
        if hasattr(view, f"{field}Length"):
            if getattr(view, f"{field}IsNone")():
                return None
            if hasattr(view, f"{field}AsNumpy"):
                return getattr(view, f"{field}AsNumpy")()
            return [self.table(read(i)) for i in range(getattr(view, f"{field}Length")())]
        value = read()
        if hasattr(value, "Pos"):  # A member of a union.
            name = enum_name(_UNIONS.get(field, field), getattr(view, f"{field}Type")())
            return self.table(_view(name, self.data, value.Pos)) if name.isidentifier() and name != "NONE" else None
        if isinstance(value, bytes):
            self.spend(len(value) // 16)
        return self.table(value) if hasattr(value, "Init") else value


def unpack(data: bytes) -> Table:
    if data.startswith(b"version https://git-lfs"):
        raise Error("This is a Git LFS pointer, not a model. Fetch the file with `git lfs pull`.")
    if data[4:8] == b"TOSA":
        raise Error(
            "This is a TOSA file, which jqsim writes but does not read. Give the .tflite, with the target tosa."
        )
    if data[4:8] != FILE_IDENTIFIER:
        raise Error(f"This is {'not a .tflite file' if data else 'an empty file'}. Give a TensorFlow Lite model.")
    try:
        return _Unpacker(data).table(_member("Model").GetRootAs(data, 0))
    except (struct.error, LookupError, ValueError, TypeError):  # The schema package checks no offset.
        raise Error("The file is cut short or damaged. Copy or export it again.") from None


def pack(model: Table) -> bytes:
    import flatbuffers

    builder = flatbuffers.Builder(1024)
    builder.Finish(_write(builder, model), FILE_IDENTIFIER)
    return bytes(builder.Output())


def _write(builder: Any, value: Any) -> Any:
    if isinstance(value, Table):
        fields = {field: _write(builder, part) for field, part in value.items() if part is not None}
        if "BuiltinOptions" in fields:
            fields["BuiltinOptionsType"] = enum_value("BuiltinOptions", value["BuiltinOptions"].name)
        _member(f"{value.name}Start")(builder)
        for field, part in fields.items():
            _member(f"{value.name}Add{field}")(builder, part)
        return _member(f"{value.name}End")(builder)
    if isinstance(value, np.ndarray):
        if value.dtype == np.uint8:
            builder.Prep(ALIGNMENT, value.size)
        return builder.CreateNumpyVector(value.ravel())
    if isinstance(value, list):
        offsets = [_write(builder, part) for part in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    return builder.CreateString(value) if isinstance(value, str | bytes) else value
