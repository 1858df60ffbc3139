"""The records that every version of the format shares: a tensor, and an operator's fields."""

import dataclasses
import functools
import json
import math
import operator
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, create_model

from jqsim.ir.op import ACTIVATIONS, Op
from jqsim.ir.tensor import Tensor
from jqsim.numerics.dtypes import NARROW_TYPES


class StoredRecord(BaseModel):
    """The names and the order of a record's fields are part of the format."""

    model_config = ConfigDict(extra="forbid")


R = TypeVar("R", bound=StoredRecord)


def validated(record: type[R], parsed: Any) -> R:
    """Parsed JSON as a record. Nothing is coerced, and anything amiss raises a ValueError."""
    return record.model_validate_json(json.dumps(parsed), strict=True)


class TensorRecord(StoredRecord):
    """Whether a tensor has a scale for each channel is not stored here, since the shape of its scale says so."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "int8"  # A tensor that the model does not use may have any type that a `.tflite` has.
    scaled: bool = True
    stray_axis: bool = False
    narrow: Literal[("", *NARROW_TYPES)] = ""  # type: ignore[valid-type]

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorRecord":
        return cls(
            name=tensor.name,
            shape=tensor.shape,
            dtype=tensor.dtype,
            scaled=tensor.scaled,
            stray_axis=tensor.stray_axis,
            narrow=tensor.narrow,
        )

    def tensor(self) -> Tensor:
        return Tensor(
            name=self.name,
            shape=self.shape,
            dtype=self.dtype,
            scaled=self.scaled,
            stray_axis=self.stray_axis,
            narrow=self.narrow,
        )


def to_json(value: Any) -> Any:
    """The value of an operator's field, in the types that JSON has."""
    if isinstance(value, range):
        return [value.start, value.stop, value.step]
    if isinstance(value, tuple | list):
        return [to_json(part) for part in value]
    return value.item() if isinstance(value, np.generic) else value


def make_op(op: type[Op], fields: Mapping[str, Any]) -> Op:
    """An operator from its fields as parsed JSON, which are checked against the types that its class declares."""
    return op(**dict(validated(_fields_record(op), fields)))  # type: ignore[arg-type]


def _not_nan(value: float) -> float:
    if math.isnan(value):
        raise ValueError("it is not a number")
    return value


_STORED_TYPES: dict[Any, Any] = {
    range: Annotated[tuple[int, int, int], AfterValidator(lambda parts: range(*parts))],
    float: Annotated[float, AfterValidator(_not_nan)],
}
_CHOICES: dict[str, Any] = {"activation": tuple(ACTIVATIONS), "padding": ("same", "valid")}


def _stored_type(declared: Any) -> Any:
    """A field's type, with each type inside it replaced by the one that validates its stored form."""
    parts = tuple(_stored_type(part) for part in typing.get_args(declared))
    if typing.get_origin(declared) is tuple:
        return types.GenericAlias(tuple, parts)
    if typing.get_origin(declared) in (types.UnionType, typing.Union):
        return functools.reduce(operator.or_, parts)
    return _STORED_TYPES.get(declared, declared)


@functools.cache
def _fields_record(op: type[Op]) -> type[StoredRecord]:
    hints, fields = typing.get_type_hints(op), dict[str, Any]()
    for field in dataclasses.fields(op):
        stored = Literal[_CHOICES[field.name]] if field.name in _CHOICES else _stored_type(hints[field.name])
        fields[field.name] = stored, ... if field.default is dataclasses.MISSING else field.default
    return create_model(f"{op.__name__}Fields", __base__=StoredRecord, **fields)
