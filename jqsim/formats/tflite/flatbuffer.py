"""Unpack a `.tflite` into a tree of plain tables, and pack such a tree, keeping every field of the schema."""

import struct
from typing import Any

import numpy as np

from jqsim.errors import Error
from jqsim.formats.tflite import schema

FILE_IDENTIFIER = b"TFL3"
ALIGNMENT = 16  # Optimised kernels load constant data with aligned vector instructions.

_NUMBERS = {
    "bool": struct.Struct("<?"),
    "int8": struct.Struct("<b"),
    "uint8": struct.Struct("<B"),
    "int16": struct.Struct("<h"),
    "uint16": struct.Struct("<H"),
    "int32": struct.Struct("<i"),
    "uint32": struct.Struct("<I"),
    "int64": struct.Struct("<q"),
    "uint64": struct.Struct("<Q"),
    "float32": struct.Struct("<f"),
    "float64": struct.Struct("<d"),
}


class Table(dict[str, Any]):
    """Fields under the schema's names. A vector of numbers is a NumPy array, and a vector of tables is a list."""

    def __init__(self, name: str, /, **fields: Any) -> None:
        super().__init__(fields)
        self.name = name


def defaults(name: str) -> Table:
    """A table in which the file has set no field."""
    return Table(name, **{key: field.default for key, field in schema.fields(name).items()})


class _Unpacker:
    """Reads tables from bytes that may be damaged. Any offset that leaves the file raises an exception."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        # Many offsets may point to one table, so a small file could ask for endless work. The budget prevents that.
        self.budget = 2 * len(data) + 1024
        self.unknown: set[str] = set()  # The tables and unions in which the file has more than the schema knows.

    def spend(self, amount: int) -> None:
        self.budget -= amount
        if self.budget < 0:
            raise ValueError("the file refers to far more data than it holds")

    def number(self, dtype: str, position: int) -> Any:
        if position < 0:
            raise ValueError("an offset points before the start of the file")
        return _NUMBERS[dtype].unpack_from(self.data, position)[0]

    def follow(self, position: int) -> int:
        """Where the offset that is stored at `position` points."""
        return position + self.number("uint32", position)

    def vector(self, dtype: str, position: int) -> np.ndarray:
        values = np.frombuffer(
            self.data, np.dtype(dtype).newbyteorder("<"), self.number("uint32", position), position + 4
        )
        self.spend(values.nbytes // 16)
        return values

    def table(self, name: str, position: int) -> Table:
        """A table starts with the distance to its vtable, which gives each field's offset, or 0 if it is absent."""
        self.spend(8)
        vtable = position - self.number("int32", position)
        stored_slots = (self.number("uint16", vtable) - 4) // 2
        if stored_slots > schema.slot_count(name) and self.number("uint16", vtable + 2 + 2 * stored_slots):
            self.unknown.add(name)
        table = Table(name)
        for key, field in schema.fields(name).items():
            offset = self.number("uint16", vtable + 4 + 2 * field.slot) if field.slot < stored_slots else 0
            if not offset:
                table[key] = field.default
            elif field.type in _NUMBERS:
                table[key] = self.number(field.type, position + offset)
            elif schema.is_union(field.type):
                table[key] = self.member(field.type, table[f"{key}Type"], self.follow(position + offset))
            else:
                table[key] = self.referenced(field.type, self.follow(position + offset))
        return table

    def member(self, union: str, tag: int, position: int) -> Table | None:
        name = schema.enum_name(union, tag)
        if schema.is_table(name):
            return self.table(name, position)
        if name != "NONE":
            self.unknown.add(union)
        return None

    def referenced(self, field_type: str, position: int) -> Any:
        """A string, a table or a vector."""
        if field_type == "string":
            return self.vector("uint8", position).tobytes()
        if not field_type.startswith("["):
            return self.table(field_type, position)
        element = field_type[1:-1]
        if element in _NUMBERS:
            return self.vector(element, position)
        return [self.table(element, self.follow(position + 4 + 4 * i)) for i in range(self.number("uint32", position))]


def unpack(data: bytes) -> Table:
    """The file's root table."""
    return unpack_with_losses(data)[0]


def unpack_with_losses(data: bytes) -> tuple[Table, list[str]]:
    """The file's root table, and the names of the tables in which it has fields that are newer than the schema."""
    if data.startswith(b"version https://git-lfs"):
        raise Error("This is a Git LFS pointer, not a model. Fetch the file with `git lfs pull`.")
    if data[4:8] == b"TOSA":
        raise Error(
            "This is a TOSA file, which jqsim writes but does not read. Give the .tflite, with the target tosa."
        )
    if data[4:8] != FILE_IDENTIFIER:
        raise Error(f"This is {'not a .tflite file' if data else 'an empty file'}. Give a TensorFlow Lite model.")
    unpacker = _Unpacker(data)
    try:
        root = unpacker.table("Model", unpacker.follow(0))
    except (struct.error, ValueError):
        raise Error("The file is cut short or damaged. Copy or export it again.") from None
    for code in root["OperatorCodes"] or ():
        # Old files have only the 8-bit field, which newer ones cap at 127. The runtimes take the larger of the two.
        code["BuiltinCode"] = max(code["BuiltinCode"], code["DeprecatedBuiltinCode"])
    return root, sorted(unpacker.unknown)


def pack(model: Table) -> bytes:
    import flatbuffers  # Imported here, so that jqsim can be imported without it.

    builder = flatbuffers.Builder(1024)
    builder.Finish(_write_table(builder, model), FILE_IDENTIFIER)
    return bytes(builder.Output())


def _write_table(builder: Any, table: Table) -> int:
    """Write what a table refers to, then the table itself, and return its offset."""
    fields = schema.fields(table.name)
    values = {key: _write(builder, fields[key].type, value) for key, value in table.items() if value is not None}
    for key in list(values):
        if schema.is_union(fields[key].type):
            values[f"{key}Type"] = schema.enum_value(fields[key].type, table[key].name)
    builder.StartObject(schema.slot_count(table.name))
    for key, value in values.items():
        field = fields[key]
        if field.type in _NUMBERS:
            getattr(builder, f"Prepend{field.type.title()}Slot")(field.slot, value, field.default)
        else:
            builder.PrependUOffsetTRelativeSlot(field.slot, value, 0)
    return builder.EndObject()


def _write(builder: Any, field_type: str, value: Any) -> Any:
    """What goes into a field's slot: a number itself, or the offset at which anything else was written."""
    if field_type in _NUMBERS:
        return value
    if field_type == "string":
        return builder.CreateString(value)
    if not field_type.startswith("["):
        return _write_table(builder, value)
    element = field_type[1:-1]
    if element in _NUMBERS:
        array = np.asarray(value, element).ravel()
        if element == "uint8":
            builder.Prep(ALIGNMENT, array.size)
        return builder.CreateNumpyVector(array)
    offsets = [_write_table(builder, table) for table in value]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()
