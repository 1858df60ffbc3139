"""jqsim's own format, `.jqsim`, for models that no standard format can express.

A file is an `.npz` of plain arrays. The array "model" holds JSON with the format's version, the target and the graph.
Tensor `i` has the arrays "i/scale" and "i/zero_point", and "i/values" if it is a constant. A model that was loaded from
a `.tflite` keeps that file's bytes in "source".

A model is written in version 1 whenever that can hold it, so that the first release can still open it. The modules
that describe the versions need pydantic, so they are imported only when a file is read or written.
"""

import dataclasses
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jqsim import targets
from jqsim.engine.model import IntegerModel, contents
from jqsim.engine.structure import MAX_TOTAL_ELEMENTS, check_structure
from jqsim.errors import Error, require
from jqsim.formats.arrays import DAMAGE, to_npz
from jqsim.ir.graph import Graph
from jqsim.ir.tensor import Quant
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.numerics.wide import wide

NEWEST_VERSION = 2
_TYPES = (*INT_TYPES, "int64", "float32", "resource")
_DAMAGE = (*DAMAGE, LookupError, AttributeError, ArithmeticError, OSError, MemoryError, zipfile.BadZipFile, zlib.error)


def write(model: IntegerModel) -> bytes:
    from jqsim.formats.native import version1, version2

    parts = contents(model)
    quants, constants = jax.device_get((parts.quants, parts.constants))
    version = version1 if version1.can_hold(parts.graph) else version2
    graph = version.to_record(parts.graph).model_dump()
    header = {"format_version": version.VERSION, "target": model.target.name, "graph": graph}
    arrays = {"model": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    for index, quant in sorted(quants.items()):
        arrays[f"{index}/scale"] = np.asarray(quant.scale)
        arrays[f"{index}/zero_point"] = np.asarray(quant.zero_point)
        if index in constants:
            arrays[f"{index}/values"] = np.asarray(constants[index])
    if parts.source:
        arrays["source"] = np.frombuffer(parts.source, np.uint8)
    return to_npz(arrays)


def read(data: bytes, target: targets.Target | None) -> IntegerModel:
    """A well-formed model. Whether its target can run it is for `check` to say."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
            if "model" not in archive:
                raise Error("This archive holds no jqsim model. Give a .tflite, or a .jqsim that jq.save wrote.")
            unpacked = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist())
            require(unpacked <= MAX_TOTAL_ELEMENTS, "It unpacks to more than the limit of 1 GiB. Use a smaller model.")
            return _model(dict(archive), target)
    except Error:
        raise
    except _DAMAGE:
        raise Error("The file is cut short or damaged. Copy or save it again.") from None


def _model(arrays: Mapping[str, np.ndarray], target: targets.Target | None) -> IntegerModel:
    from jqsim.formats.native import records, version1, version2

    header = json.loads(arrays["model"].tobytes())
    if header["format_version"] > NEWEST_VERSION:
        raise Error("A newer jqsim wrote this file. Upgrade jqsim.")
    version = {version1.VERSION: version1, version2.VERSION: version2}[header["format_version"]]
    graph = version.from_record(records.validated(version.RECORD, header["graph"]))
    quants = _quants(graph, arrays)
    tensors = [
        dataclasses.replace(tensor, per_channel=index in quants and quants[index].scale.ndim > 0)
        for index, tensor in enumerate(graph.tensors)
    ]
    graph = dataclasses.replace(graph, tensors=tuple(tensors))
    constants = _constants(graph, arrays)
    check_structure(graph, constants)
    source = arrays["source"].tobytes() if "source" in arrays else None
    target = target or targets.target(header["target"])
    return IntegerModel(graph, target, jax.device_put(quants), jax.device_put(constants), source)


def _quants(graph: Graph, arrays: Mapping[str, np.ndarray]) -> dict[int, Quant]:
    quants = {
        index: Quant(_array(arrays[f"{index}/scale"], np.float32), _array(arrays[f"{index}/zero_point"], np.int32, ()))
        for index in range(len(graph.tensors))
        if f"{index}/scale" in arrays
    }
    users: list[Any] = [graph, *graph.all_nodes, *(body for node in graph.all_nodes for body in node.bodies)]
    used = {index for user in users for index in (*user.inputs, *user.outputs)}
    for index in used.union(*graph.states):
        if index not in quants or graph.tensors[index].dtype not in _TYPES:
            raise ValueError("a tensor that is used has no scale, or an unknown type")
    return quants


def _constants(graph: Graph, arrays: Mapping[str, np.ndarray]) -> dict[int, Any]:
    biases = {node.inputs[position] for node in graph.all_nodes for position in node.op.biases}
    constants = {}
    for index, tensor in enumerate(graph.tensors):
        if f"{index}/values" not in arrays:
            continue
        is_wide = tensor.dtype == "int64" and index in biases
        values = _array(arrays[f"{index}/values"], np.int64 if is_wide else tensor.storage, tensor.shape)
        if (tensor.narrow or tensor.dtype == "int4") and not tensor.int_type.holds(values):
            raise ValueError("a constant has values outside its type")
        constants[index] = wide(values) if is_wide else values
    return constants


def _array(x: np.ndarray, dtype: Any, shape: tuple[int, ...] | None = None) -> Any:
    if x.dtype != dtype or shape not in (None, x.shape):
        raise ValueError("an array has the wrong type or shape")
    return x
