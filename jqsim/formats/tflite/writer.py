"""Write an IntegerModel as a `.tflite`: a new file, or the one that it came from with the model's numbers."""

import io
import zipfile
import zlib

import jax

from jqsim import targets
from jqsim.engine.model import IntegerModel, contents
from jqsim.errors import Error
from jqsim.formats.tflite import tables
from jqsim.formats.tflite.building import build
from jqsim.formats.tflite.flatbuffer import Table, pack
from jqsim.formats.tflite.revising import revise
from jqsim.ops.conv_3d import Conv3d

MOST_ATTACHED = 2**30  # The files that are attached to a model may unpack to this many bytes.


def beyond_tflite(model: IntegerModel) -> str:
    """Why no runtime would get this model's integers from a `.tflite`, and the way out. Empty if a runtime would."""
    graph = contents(model).graph
    if targets.is_custom(model.target):
        return f"No runtime computes a .tflite as {model.target.name} does. Save the model as .jqsim."
    for index in graph.activations:
        tensor = graph.tensors[index]
        if tensor.narrow:
            return (
                f"{tensor.name!r} is {tensor.narrow}, and a .tflite has no such activations. Save the model as .jqsim."
            )
    for node in graph.all_nodes:
        if isinstance(node.op, Conv3d):
            return (
                f"Layer {graph.name(node)!r} is a 3-D convolution, which a .tflite has in float only. Save it as .tosa."
            )
    return ""


def write(model: IntegerModel) -> bytes:
    parts = contents(model)
    quants, constants = jax.device_get((parts.quants, parts.constants))
    if parts.source is None:
        root = build(parts.graph, quants, constants)
    else:
        root = revise(parts.source, parts.graph, quants, constants)
    tables.record_target(root, model.target)
    _drop_unused_data(root)
    return with_attachments(pack(root), parts.source or b"")


def _drop_unused_data(root: Table) -> None:
    """Empty the buffers that nothing refers to, and remove those at the end. The others keep their indices."""
    users = [*root["Metadata"], *(tensor for subgraph in root["Subgraphs"] for tensor in subgraph["Tensors"] or ())]
    used = {user["Buffer"] for user in users} | set(tables.integers(root.get("MetadataBuffer")))
    kept = root["Buffers"][: max(used) + 1]
    root["Buffers"] = [buffer if i in used else Table("Buffer") for i, buffer in enumerate(kept)]


def with_attachments(data: bytes, source: bytes) -> bytes:
    """Copy the files that go with a model's metadata, such as labels. They follow the flatbuffer as a zip archive."""
    if not zipfile.is_zipfile(io.BytesIO(source)):
        return data
    file = io.BytesIO(data)
    try:
        with zipfile.ZipFile(io.BytesIO(source)) as old, zipfile.ZipFile(file, "a") as new:
            if sum(entry.file_size for entry in old.infolist()) > MOST_ATTACHED:
                raise Error("The files attached to the model unpack to over 1 GiB, the limit. Attach smaller ones.")
            for entry in old.infolist():
                new.writestr(entry, old.read(entry))
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise Error(f"The files attached to the model's metadata are damaged ({error}). Attach them again.") from None
    return file.getvalue()
