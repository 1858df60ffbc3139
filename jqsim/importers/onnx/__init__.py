"""Read an ONNX file. This package is imported only for such a file, since it needs the extra `onnx`."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import inliner

from jqsim.errors import Error
from jqsim.importers import layouts
from jqsim.importers.onnx.graph import GraphReader
from jqsim.importers.onnx.tensors import TensorReader, dtype_for
from jqsim.importers.onnx.weights import find_weights
from jqsim.importers.steps import Description, Port, Step, Weight
from jqsim.text import printable

_OLDEST_OPSET = 7  # Before it, operators did not broadcast as NumPy's do.


def read(data: bytes, folder: Path) -> tuple[Description, dict[str, Weight]]:
    """The model in these bytes. Its external data, if it has any, is in `folder`."""
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = onnx.ModelProto()
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if not opset or not model.graph.output:
        raise Error("This is no ONNX or .tflite model, or it is damaged or cut short. Export or copy it again.")
    if opset < _OLDEST_OPSET:
        raise Error(
            f"The model has opset {opset}, and jqsim reads {_OLDEST_OPSET} and later. Export it with a later one, or "
            "convert it with onnx.version_converter."
        )
    try:
        graph = (inliner.inline_local_functions(model) if model.functions else model).graph
        return _describe(graph, GraphReader(opset, TensorReader(folder)))
    except Error:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, onnx.checker.ValidationError) as error:
        raise Error(f"The model is malformed ({printable(error)}). Export it again.") from error


def _describe(graph: onnx.GraphProto, reader: GraphReader) -> tuple[Description, dict[str, Weight]]:
    steps, outputs = reader.steps(graph), tuple(y.name for y in graph.output)
    steps += [Step(name, "output", layouts.plain, (name,), (name,)) for name in outputs]
    weights = find_weights(steps, reader.arrays)
    constants = {name: values for name, values in reader.arrays.items() if name not in weights}
    inputs = tuple(_port(x) for x in graph.input if x.name not in reader.arrays)
    return Description(inputs, outputs, tuple(steps), constants), weights


def _port(declared: onnx.ValueInfoProto) -> Port:
    what, tensor = f"The input {declared.name!r}", declared.type.tensor_type
    if not tensor.HasField("shape"):
        raise Error(f"{what} is not a tensor with a declared number of axes. Export the model with one.")
    shape = tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None for axis in tensor.shape.dim
    )
    return Port(declared.name, shape, dtype_for(tensor.elem_type, what))
