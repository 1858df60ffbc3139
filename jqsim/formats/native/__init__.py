"""jqsim's own format, `.jqsim`, for models that no standard format can express.

A file is an `.npz` of plain arrays. The array "model" holds JSON with the format's version, the target and the graph.
Tensor `i` has the arrays "i/scale" and "i/zero_point", and "i/values" if it is a constant. A model that was loaded from
a `.tflite` keeps that file's bytes in "source". The JSON's "keyed", which the first release ignores, lists the ports
whose names are their keys in the signature.

A model is written in version 1 whenever that can hold it, so that the first release can still open it. The modules
that describe the versions need pydantic, so they are imported only when a file is read or written.
"""

import dataclasses
import io
import json
import math
import zipfile
import zlib
from collections.abc import Iterable
from typing import IO, Any

import jax
import numpy as np

from jqsim import targets
from jqsim.engine.model import IntegerModel, contents
from jqsim.engine.structure import check_size, check_structure
from jqsim.errors import Error, require
from jqsim.formats.arrays import DAMAGE, MOST_HEADER_BYTES, to_npz
from jqsim.ir.graph import Graph
from jqsim.ir.tensor import UNSCALED_TYPES, Quant
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.wide import wide

NEWEST_VERSION = 2
MOST_UNPACKED = 2**30  # The arrays that a model uses may unpack to this many bytes in all,
MOST_JSON = 2**26  # and the description of its graph to this many.
_TYPES = (*INT_TYPES, *UNSCALED_TYPES, "resource")
_DAMAGE = (*DAMAGE, LookupError, AttributeError, ArithmeticError, OSError, MemoryError, zipfile.BadZipFile, zlib.error)


def write(model: IntegerModel) -> bytes:
    from jqsim.formats.native import version1, version2

    parts = contents(model)
    quants, constants = jax.device_get((parts.quants, parts.constants))
    version = version1 if version1.can_hold(parts.graph) else version2
    graph = version.to_record(parts.graph).model_dump()
    header = {"format_version": version.VERSION, "target": model.target.name, "graph": graph}
    if keyed := [index for index, tensor in enumerate(parts.graph.tensors) if tensor.keyed]:
        header["keyed"] = keyed
    arrays = {"model": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    for index, quant in sorted(quants.items()):
        arrays[f"{index}/scale"] = np.asarray(quant.scale)
        arrays[f"{index}/zero_point"] = np.asarray(quant.zero_point)
        if index in constants:
            arrays[f"{index}/values"] = np.asarray(constants[index])
    if parts.source:
        arrays["source"] = np.frombuffer(parts.source, np.uint8)
    return to_npz(arrays)


def read(data: bytes | IO[bytes], target: targets.Target | None) -> IntegerModel:
    """A well-formed model. Whether its target can run it is for `check` to say."""
    try:
        with zipfile.ZipFile(io.BytesIO(data) if isinstance(data, bytes) else data) as archive:
            return _model(_Arrays(archive), target)
    except Error:
        raise
    except _DAMAGE:
        raise Error("The file is cut short or damaged. Copy or save it again.") from None


class _Arrays:
    """The arrays of an archive. Each is unpacked only when it is asked for, and only if its size is as it should be."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive, self.room = archive, MOST_UNPACKED
        self.members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}

    def __contains__(self, name: str) -> bool:
        return name in self.members

    def size(self, name: str) -> int:
        return self.members[name].file_size

    def read(self, name: str, dtype: Any, most_elements: int) -> Any:
        if self.size(name) > MOST_HEADER_BYTES + most_elements * np.dtype(dtype).itemsize:
            raise ValueError("an array is larger than its tensor")
        self.room -= self.size(name)
        require(self.room >= 0, "It unpacks to more than the limit of 1 GiB. Use a smaller model.")
        with self.archive.open(self.members[name]) as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
        if array.dtype != dtype:
            raise ValueError("an array has the wrong type")
        return array

    def shaped(self, name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
        array = self.read(name, dtype, math.prod(shape))
        if array.shape != shape:
            raise ValueError("an array has the wrong shape")
        return array


def _model(arrays: _Arrays, target: targets.Target | None) -> IntegerModel:
    from jqsim.formats.native import records, version1, version2

    require("model" in arrays, "This archive holds no jqsim model. Give a .tflite, or a .jqsim that jq.save wrote.")
    require(arrays.size("model") <= MOST_JSON, "Its graph unpacks to more than the limit of 64 MiB. Use fewer layers.")
    header = json.loads(arrays.read("model", np.uint8, MOST_JSON).tobytes())
    if header["format_version"] > NEWEST_VERSION:
        raise Error("A newer jqsim wrote this file. Upgrade jqsim.")
    version = {version1.VERSION: version1, version2.VERSION: version2}[header["format_version"]]
    graph = version.from_record(records.validated(version.RECORD, header["graph"]))
    quants, keyed = _quants(graph, arrays), set(header.get("keyed", ()))
    tensors = [
        dataclasses.replace(tensor, per_channel=index in quants and quants[index].scale.ndim > 0, keyed=index in keyed)
        for index, tensor in enumerate(graph.tensors)
    ]
    graph = dataclasses.replace(graph, tensors=tuple(tensors))
    constants = _constants(graph, arrays, quants)
    check_structure(graph, constants)
    source = arrays.read("source", np.uint8, arrays.size("source")).tobytes() if "source" in arrays else None
    target = target or targets.target(header["target"])
    return IntegerModel(graph, target, jax.device_put(quants), jax.device_put(constants), source)


def _quants(graph: Graph, arrays: _Arrays) -> dict[int, Quant]:
    """The scales of the tensors that the graph uses."""
    users: list[Any] = [graph, *graph.all_nodes, *(body for node in graph.all_nodes for body in node.bodies)]
    used = {index for user in users for index in (*user.inputs, *user.outputs)}
    quants = {}
    for index in sorted(used.union(*graph.states)):
        tensor = graph.tensors[index]
        if tensor.dtype not in _TYPES:
            raise ValueError("a tensor that is used has an unknown type")
        check_size(tensor)
        scale = arrays.read(f"{index}/scale", np.float32, max(tensor.shape, default=1))
        quants[index] = Quant(scale, arrays.shaped(f"{index}/zero_point", np.int32, ()))
    return quants


def _constants(graph: Graph, arrays: _Arrays, used: Iterable[int]) -> dict[int, Any]:
    biases = {node.inputs[position] for node in graph.all_nodes for position in node.op.biases}
    constants = {}
    for index in used:
        if f"{index}/values" not in arrays:
            continue
        tensor = graph.tensors[index]
        is_wide = tensor.dtype == "int64" and index in biases
        values = arrays.shaped(f"{index}/values", np.int64 if is_wide else tensor.storage, tensor.shape)
        if (tensor.narrow or tensor.dtype == "int4") and not tensor.int_type.holds(values):
            raise ValueError("a constant has values outside its type")
        constants[index] = wide(values) if is_wide else values
    return constants
