"""Write an IntegerModel as a `.tflite`: a new file, or the one that it came from with the model's numbers."""

import io
import warnings
import zipfile
import zlib

import jax
import numpy as np

from jqsim import targets
from jqsim.engine.model import IntegerModel
from jqsim.errors import Error
from jqsim.formats.tflite import tables
from jqsim.formats.tflite.encoding import encode
from jqsim.formats.tflite.flatbuffer import Table, pack, unpack_with_losses
from jqsim.formats.tflite.names import options_name
from jqsim.ir.tensor import Tensor
from jqsim.ops.conv_3d import Conv3d
from jqsim.ops.recurrent import Lstm
from jqsim.ops.weighted import FullyConnected, Weighted

SIGNATURE = "serving_default"
_MEMORY_PLAN = b"OfflineMemoryAllocation"  # Metadata with an entry for each tensor.


def beyond_tflite(model: IntegerModel) -> str:
    """Why no runtime would get this model's integers from a `.tflite`, and the way out; or else nothing."""
    graph = model._graph
    if targets.is_custom(model.target):
        return f"No runtime computes a .tflite as {model.target.name} does. Save the model as .jqsim."
    for tensor in (graph.tensors[index] for index in graph.activations if graph.tensors[index].narrow):
        return f"{tensor.name!r} is {tensor.narrow}, and a .tflite has no such activations. Save the model as .jqsim."
    for node in (node for node in graph.nodes if isinstance(node.op, Conv3d)):
        return f"Layer {graph.name(node)!r} is a 3-D convolution, which a .tflite has in float only. Save it as .tosa."
    return ""


def write(model: IntegerModel) -> bytes:
    """The file's bytes. The graph's tensors keep their indices."""
    model = jax.device_get(model)
    root = _new(model) if model._source is None else _revised(model, model._source)
    tables.record_target(root, model.target)
    _drop_unused_data(root)
    return _with_attachments(pack(root), model._source or b"")


def _new(model: IntegerModel) -> Table:
    root, graph = tables.empty_model(), model._graph
    axes = {node.inputs[1]: node.op.channel_axis for node in graph.nodes if isinstance(node.op, Weighted)}
    variables = {now for now, _ in graph.states}
    for i, tensor in enumerate(graph.tensors):
        values = None if i in variables else model._constants.get(i)
        tables.add_tensor(root, tensor, model._quants[i], values, axes.get(i, 0))
        root["Subgraphs"][0]["Tensors"][i]["IsVariable"] = i in variables
    for node in graph.nodes:
        name, version, operands, options = encode(node.op, node.inputs, site := graph.site(node, model._quants))
        indices = [
            operand
            if isinstance(operand, int)
            else tables.add_tensor(root, Tensor(f"{graph.name(node)}:{i}", np.shape(operand), "int32"), None, operand)
            for i, operand in enumerate(operands)
        ]
        table = None if options is None else Table(options_name(name), **options)
        operator = tables.add_operator(root, name, version, indices, [node.output], table)
        if isinstance(
            node.op, Lstm
        ):  # LiteRT wants five intermediates, and reads the hidden state's scale in the last.
            empty = [Tensor(f"{site.result.name}:step{i}", (0,), site.result.dtype) for i in range(5)]
            operator["Intermediates"] = tables.int32s([tables.add_tensor(root, x, site.output) for x in empty])
    root["Subgraphs"][0].update(Inputs=tables.int32s(graph.inputs), Outputs=tables.int32s(graph.outputs))
    inputs, outputs = (
        [Table("TensorMap", Name=f"{role}{i}", TensorIndex=index) for i, index in enumerate(indices)]
        for role, indices in (("input", graph.inputs), ("output", graph.outputs))
    )
    root["SignatureDefs"] = [Table("SignatureDef", SignatureKey=SIGNATURE, Inputs=inputs, Outputs=outputs)]
    return root


def _self_contained(source: bytes) -> Table:
    """The file's tables, with the data that followed the flatbuffer moved into it, since packing changes offsets."""
    root, losses = unpack_with_losses(source)
    if losses:
        warnings.warn(
            f"The model's file has fields that are newer than jqsim's schema, in {', '.join(losses)}. "
            "The saved file lacks them. Upgrade jqsim to keep them.",
            stacklevel=2,
        )
    contents = (tables.buffer_data(buffer, source) for buffer in root["Buffers"])
    root["Buffers"] = [Table("Buffer", Data=data if data.size else None) for data in contents]
    for subgraph in root["Subgraphs"]:
        for operator in subgraph["Operators"] or ():
            start, size = operator["LargeCustomOptionsOffset"], operator["LargeCustomOptionsSize"]
            if start > 1:
                options = np.frombuffer(source, np.uint8)[start : start + size]
                operator.update(CustomOptions=options, LargeCustomOptionsOffset=0, LargeCustomOptionsSize=0)
    return root


def _revised(model: IntegerModel, source: bytes) -> Table:
    root, graph = _self_contained(source), model._graph
    tensors = root["Subgraphs"][0]["Tensors"]
    scales = {i: np.ravel(q.scale) for i, q in model._quants.items() if i < len(tensors) and graph.tensors[i].scaled}
    moved = {i for i in scales if not np.array_equal(scales[i], tensors[i]["Quantization"]["Scale"], equal_nan=True)}
    # Training derives a bias's scale from two others. While those stand, so does whatever the file declared.
    moved -= {n.inputs[2] for n in graph.nodes if isinstance(n.op, Weighted) and moved.isdisjoint(n.inputs[:2])}
    for index in moved:
        zero_points = np.full(scales[index].size, model._quants[index].zero_point, np.int64)
        tensors[index]["Quantization"].update(Scale=scales[index], ZeroPoint=zero_points, Min=None, Max=None)
    for index, stored in enumerate(tensors):
        if index in model._constants and not stored["IsVariable"]:
            data = tables.encode_values(model._constants[index], graph.tensors[index].dtype)
            if not np.array_equal(data, root["Buffers"][stored["Buffer"]]["Data"]):
                stored["Buffer"] = tables.add_buffer(root, data)  # Other tensors may share the old one.
    _add_missing_biases(root, model)
    return root


def _add_missing_biases(root: Table, model: IntegerModel) -> None:
    """With no bias, LiteRT's default kernels sum a 16x8 fully connected layer in 32 bits."""
    graph, operators = model._graph, root["Subgraphs"][0]["Operators"] or ()
    for node in graph.nodes:
        if isinstance(node.op, FullyConnected) and not node.op.biased and graph.tensors[node.output].dtype == "int16":
            (x, weights, bias), operator = (
                node.inputs,
                next(o for o in operators if node.output in tables.integers(o["Outputs"])),
            )
            added = tables.add_tensor(root, graph.tensors[bias], model._quants[bias], model._constants[bias])
            operator["Inputs"] = tables.int32s([x, weights, added])
            root["Metadata"] = [entry for entry in root["Metadata"] or () if entry["Name"] != _MEMORY_PLAN]


def _drop_unused_data(root: Table) -> None:
    users = [*root["Metadata"], *(tensor for subgraph in root["Subgraphs"] for tensor in subgraph["Tensors"] or ())]
    used = {user["Buffer"] for user in users} | set(tables.integers(root.get("MetadataBuffer")))
    root["Buffers"] = [buffer if i in used else Table("Buffer") for i, buffer in enumerate(root["Buffers"])]
    while len(root["Buffers"]) - 1 > max(used):
        root["Buffers"].pop()


def _with_attachments(data: bytes, source: bytes) -> bytes:
    """Files that go with a model's metadata, such as labels, follow the flatbuffer as a zip archive."""
    if not zipfile.is_zipfile(io.BytesIO(source)):
        return data
    file = io.BytesIO(data)
    try:
        with zipfile.ZipFile(io.BytesIO(source)) as old, zipfile.ZipFile(file, "a") as new:
            for entry in old.infolist():
                new.writestr(entry, old.read(entry))
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise Error(f"The files attached to the model's metadata are damaged ({error}). Attach them again.") from None
    return file.getvalue()
