"""jqsim's own format, for models that no standard one can express: an `.npz` of plain arrays and one of JSON.

The JSON names each operator's class and options. So those names are part of the format, and a change to one needs a
migration here.
"""

import dataclasses
import io
import json
import math
import types
import typing
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jqsim import targets
from jqsim.engine.model import IntegerModel
from jqsim.engine.structure import MAX_TOTAL_ELEMENTS, check_structure
from jqsim.errors import Error, require
from jqsim.formats.arrays import DAMAGE, to_npz
from jqsim.ir.graph import Graph
from jqsim.ir.op import ACTIVATIONS, Op
from jqsim.ir.tensor import Quant
from jqsim.numerics.dtypes import INT_TYPES, NARROW_TYPES
from jqsim.numerics.wide import wide
from jqsim.ops import conv_3d
from jqsim.ops.movement import Splitting

FORMAT_VERSION = 1
_WORDS = {
    "activation": ACTIVATIONS,
    "padding": ("same", "valid"),
    "dtype": (*INT_TYPES, "int64", "float32", "resource"),
    "narrow": ("", *NARROW_TYPES),
}


def write(model: IntegerModel) -> bytes:
    quants, constants = jax.device_get((model._quants, model._constants))
    header = {"format_version": FORMAT_VERSION, "target": model.target.name, "graph": _to_version1(model._graph)}
    arrays = {"model": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    for index, quant in sorted(quants.items()):
        arrays |= {f"{index}/scale": np.asarray(quant.scale), f"{index}/zero_point": np.asarray(quant.zero_point)}
        if index in constants:
            arrays[f"{index}/values"] = np.asarray(constants[index])
    return to_npz(arrays | ({"source": np.frombuffer(model._source, np.uint8)} if model._source else {}))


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
    except (
        *DAMAGE,
        LookupError,
        AttributeError,
        ArithmeticError,
        OSError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ):
        raise Error("The file is cut short or damaged. Copy or save it again.") from None


def _model(arrays: dict[str, np.ndarray], target: targets.Target | None) -> IntegerModel:
    header = json.loads(arrays.pop("model").tobytes())
    if header["format_version"] > FORMAT_VERSION:
        raise Error("A newer jqsim wrote this file. Upgrade jqsim.")
    graph, quants, constants = (
        _typed(_from_version1(header["graph"], arrays), Graph),
        dict[int, Any](),
        dict[int, Any](),
    )
    biases = {node.inputs[position] for node in graph.nodes for position in node.op.biases}
    for index, tensor in enumerate(graph.tensors):
        if f"{index}/scale" in arrays:
            scale, zero_point = (
                _array(arrays[f"{index}/scale"], np.float32),
                _array(arrays[f"{index}/zero_point"], np.int32, ()),
            )
            quants[index] = Quant(scale, zero_point)
        if f"{index}/values" in arrays:
            is_wide = tensor.dtype == "int64" and index in biases
            values = _array(arrays[f"{index}/values"], np.int64 if is_wide else tensor.storage, tensor.shape)
            if (tensor.narrow or tensor.dtype == "int4") and not tensor.int_type.holds(values):
                raise ValueError
            constants[index] = wide(values) if is_wide else values
    used = [*graph.activations, *graph.outputs, *(i for node in graph.nodes for i in (*node.inputs, *node.outputs))]
    if not quants.keys() >= {*used, *(i for pair in graph.states for i in pair)}:
        raise ValueError
    check_structure(graph, constants)
    source = arrays["source"].tobytes() if "source" in arrays else None
    target = target or targets.target(header["target"])
    return IntegerModel(graph, target, jax.device_put(quants), jax.device_put(constants), source)


def _to_version1(graph: Graph) -> Any:
    plain, nodes = _plain(graph), []
    for node, stored in zip(graph.nodes, plain["nodes"], strict=True):
        ops = [stored["op"] | ({"axis": 0, "batch_dims": 0} if node.op.kind == "gather_nd" else {})]
        if isinstance(node.op, Splitting):
            pieces = node.op.pieces(graph.tensors[node.inputs[0]].shape)
            ops = [_plain(piece) | {"class": type(node.op).__name__} for piece in pieces]
        for op, output in zip(ops, node.results, strict=True):
            nodes.append(
                {"op": op, "inputs": stored["inputs"], "output": output, "updates": stored["outputs"][len(ops) :]}
            )
    for tensor in plain["tensors"]:
        del tensor["per_channel"]
    return plain | {"nodes": nodes}


def _from_version1(plain: Any, arrays: dict[str, np.ndarray]) -> Any:
    for index, tensor in enumerate(plain["tensors"]):
        tensor["per_channel"] = np.ndim(arrays.get(f"{index}/scale", 0)) > 0
    nodes: list[Any] = []
    for node in plain["nodes"]:
        op, outputs = node["op"], [node["output"], *node["updates"]]
        if op["class"] == "GatherNd":
            del op["axis"], op["batch_dims"]
        if op["class"] in ("Split", "SplitV", "Unpack"):
            ranges, shape = op.pop("ranges"), plain["tensors"][node["inputs"][0]]["shape"]
            cut = [axis for axis, size in enumerate(shape) if ranges[axis][:2] != [0, size]]
            op["axis"] = [*op.pop("dropped"), *cut, 0][0]
            start, stop, _ = ranges[op["axis"]]
            if start:
                earlier = nodes.pop()
                op, outputs = earlier["op"], earlier["outputs"] + outputs
            if op["class"] != "Unpack":
                op["sizes"] = [*op.get("sizes", []), stop - start]
        nodes.append({"op": op, "inputs": node["inputs"], "outputs": outputs})
    return plain | {"nodes": nodes}


def _array(x: np.ndarray, dtype: Any, shape: tuple[int, ...] | None = None) -> Any:
    if x.dtype != dtype or shape not in (None, x.shape):
        raise ValueError
    return x


def _classes(base: type = Op) -> Iterator[type]:
    """Every operator. The readers have imported them all, but for the one that no `.tflite` holds."""
    for kind in {*base.__subclasses__(), *[conv_3d.Conv3d] * (base is Op)}:
        yield kind
        yield from _classes(kind)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"class": type(value).__name__, **fields} if isinstance(value, Op) else fields
    if isinstance(value, range):
        return [value.start, value.stop, value.step]
    return (
        [*map(_plain, value)]
        if isinstance(value, tuple | list)
        else np.asarray(value).item()
        if isinstance(value, np.generic)
        else value
    )


def _typed(value: Any, kind: Any, field: str = "") -> Any:
    """JSON as the type that a field declares. Anything else raises one of Python's own errors."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Op:
        kind = {op.__name__: op for op in _classes() if hasattr(op, "kind")}[value.pop("class")]
    if dataclasses.is_dataclass(kind):
        hints: Any = typing.get_type_hints(kind)
        return kind(**{name: _typed(part, hints[name], name) for name, part in value.items()})  # type: ignore[operator]
    if origin is types.UnionType:
        return None if value is None else _typed(value, parts[0])
    if origin is tuple:
        kinds = parts[:1] * len(value) if parts[-1] is ... else parts
        return tuple(_typed(*pair) for pair in zip(value, kinds, strict=True))
    if kind is range:
        return range(*_typed(value, tuple[int, int, int]))
    number = kind is float and type(value) in (int, float) and not math.isnan(value)
    if not (number or type(value) is kind) or value not in _WORDS.get(field, [value]):
        raise ValueError
    return value
