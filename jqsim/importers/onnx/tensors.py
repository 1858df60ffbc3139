"""ONNX's types and stored tensors as NumPy's. Nothing has 64 bits, and every float is a float32."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from jqsim.engine.structure import MAX_TOTAL_ELEMENTS
from jqsim.errors import Error, cannot_read, require
from jqsim.importers.steps import check_shape, static

_DTYPES = {
    **dict.fromkeys(("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16"), "float32"),
    **dict.fromkeys(("INT32", "INT64"), "int32"),
    **dict.fromkeys(("UINT32", "UINT64"), "uint32"),
    **{name: name.lower() for name in ("INT8", "UINT8", "INT16", "UINT16", "BOOL")},
}
_TYPE_NAMES = {code: name for name, code in TensorProto.DataType.items()}


def dtype_for(code: int, what: str) -> np.dtype:
    name = _TYPE_NAMES.get(code, code)
    require(name in _DTYPES, f"{what} has the type {name}, which jqsim does not read. Export the model in float32.")
    return np.dtype(_DTYPES[name])


def numbers(value: Any, what: str, default: Any = None) -> Any:
    """A list of axes or the like, as Python numbers. Older opsets have an attribute where newer ones have an input."""
    if value is None:
        return default
    return value if isinstance(value, list | int | float) else static(value, what)


class TensorReader:
    """Call it to decode a tensor of the model in this folder. It limits their total size."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._elements = folder, 0

    def __call__(self, tensor: TensorProto) -> np.ndarray:
        what = f"The tensor {tensor.name!r}"
        dtype = dtype_for(tensor.data_type, what)
        check_shape(what, tensor.dims)
        self._elements += math.prod(tensor.dims)
        if self._elements > MAX_TOTAL_ELEMENTS:
            raise Error("The weights have more than 2**30 elements in all, which is the limit. Use a smaller model.")
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=self._external(tensor, what))
        try:
            return narrowed(numpy_helper.to_array(tensor), dtype)
        except (ValueError, TypeError):
            raise Error(f"{what} does not hold the data that its shape declares. Export the model again.") from None

    def _external(self, tensor: TensorProto, what: str) -> bytes:
        fields = {entry.key: str(entry.value) for entry in tensor.external_data}
        location, offset = fields.get("location", ""), fields.get("offset", "0")
        size = math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        if (
            "\0" in location
            or not offset.isdecimal()
            or len(offset) > 18
            or fields.get("length", str(size)) != str(size)
        ):
            raise Error(f"{what} has a damaged reference to its external data. Export the model again.")
        file = Path(os.path.realpath(self._folder / location))
        if not file.is_relative_to(os.path.realpath(self._folder)):
            raise Error(
                f"{what} has its data in {location!r}, which leads outside the model's folder. Copy the model and its "
                "data into one folder, as real files and not as links."
            )
        try:
            if file.stat().st_size < int(offset) + size or not file.is_file():
                raise Error(f"{what} is not in {location!r}, which is too short. Copy that file again.")
            return np.fromfile(file, np.uint8, size, offset=int(offset)).tobytes()
        except OSError as error:
            raise cannot_read(file, error, "It holds the model's weights, so copy it beside the model.") from None


def narrowed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Values that do not fit saturate. They are such things as the end of an open slice, or the fill of a mask."""
    if values.dtype.itemsize == 8:
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        values = np.where(np.isfinite(values), np.clip(values, limits.min, limits.max), values)
    return np.asarray(values, dtype)
