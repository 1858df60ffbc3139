"""Write a run's files for the device, and check the model on the target's runtime."""

from pathlib import Path
from typing import Any

import numpy as np

from jqsim import formats
from jqsim.analysis.inspection import inspect
from jqsim.engine.model import IntegerModel, contents
from jqsim.engine.ports import Port
from jqsim.errors import Error
from jqsim.formats.arrays import blocks, spool, write_npz
from jqsim.formats.port_types import with_port_types
from jqsim.formats.tflite.writer import beyond_tflite
from jqsim.formats.tosa.fitness import is_tosa
from jqsim.targets import is_custom
from jqsim.training.config.schema import ExportSection
from jqsim.training.data.rows import Dataset, Rows
from jqsim.training.run.folder import RunFolder
from jqsim.training.run.runtime_check import check_on_runtime


def _converted(rows: Rows | np.ndarray, dtype: Any, convert: Any) -> np.ndarray:
    """All rows after `convert`, which gets a block of them at a time."""
    result = spool(rows.shape, dtype)
    for block in blocks(rows.shape):
        result[block] = convert(rows[block])
    return result


def input_codes(model: IntegerModel, data: Dataset) -> np.ndarray:
    return _converted(data.test.x, model.inputs[0].dtype, model.inputs[0].quantize)


def _describe_port(port: Port, rows: Rows | np.ndarray) -> dict[str, Any]:
    """The model works on (raw - offset) / divisor. Each is one number, or one for each channel of the last axis."""
    offset, divisor = (rows.offset, rows.scale) if isinstance(rows, Rows) else (0, 1)
    return {
        "shape": list(port.shape),
        "dtype": port.dtype,
        "scale": port.scale,
        "zero_point": port.zero_point,
        "offset": np.ravel(np.float32(offset)).tolist(),
        "divisor": np.ravel(np.float32(divisor)).tolist(),
    }


def as_shipped(model: IntegerModel, keys: ExportSection) -> IntegerModel:
    """The model with the types at its ends that the config asks for."""
    try:
        return with_port_types(model, keys.input_type, keys.output_type)
    except Error as error:
        raise Error(f"[export]: {error}") from None


def files(folder: RunFolder, model: IntegerModel) -> dict[Path, bytes]:
    paths = [folder.native if beyond_tflite(model) else folder.tflite]
    if is_tosa(model.target):
        paths.append(folder.tosa)
    return {path: formats.serialise(model, path) for path in paths}


def with_type_of(new: Port, old: Port, outputs: np.ndarray) -> np.ndarray:
    """The same values as the `outputs` of the port `old`, in the type of the port `new`."""
    if new.dtype == old.dtype:
        return outputs
    return _converted(outputs, new.dtype, lambda codes: new.quantize(old.dequantize(codes)))


def write(folder: RunFolder, model: IntegerModel, data: Dataset, outputs: np.ndarray) -> np.ndarray:
    """Write the test set, the model and the preprocessing. Returns the input codes of the test set."""
    y = data.test.y
    arrays = {"inputs": input_codes(model, data), "outputs": outputs}
    if not isinstance(y, Rows):
        arrays["labels"] = y
    elif data.task == "regression":
        arrays["targets"] = _converted(y, np.float32, np.asarray)
    folder.write(folder.test, lambda file: write_npz(file, arrays, compress=True))

    for path, content in files(folder, model).items():
        folder.write(path, content)

    preprocessing = {
        "task": data.task,
        "classes": list(data.classes),
        "columns": list(data.columns),
        **data.preprocessing,
        "input": _describe_port(model.inputs[0], data.test.x),
        "output": _describe_port(model.outputs[0], y),
    }
    folder.write_json(folder.preprocessing, preprocessing)
    return arrays["inputs"]


def check_file(model: IntegerModel, path: Path, test: Path) -> dict[str, Any]:
    """Run the model's file on its runtime, on the rows in `test`, and return the metrics that describe the file."""
    graph, constants = contents(model).graph, contents(model).constants
    # The arena has room for every tensor at once, and for an int32 accumulator of each.
    arena = 2**20 + sum(5 * tensor.size + 1024 for tensor in graph.tensors)
    return {
        "weights": sum(graph.tensors[index].size for index in constants),
        "file_bytes": path.stat().st_size,
        "arena_bytes": inspect(model)["arena_bytes"],
        "target": model.target.name,
        "runtime": check_on_runtime(model.target.name, path, test, arena, bool(graph.states)),
    }


def check(folder: RunFolder, model: IntegerModel, inputs: np.ndarray) -> dict[str, Any]:
    """The same for a run's file, with the metrics that only a run has."""
    metrics = check_file(model, folder.models[-1], folder.test)
    checked = metrics["runtime"]
    on_tflm = model.target.name.startswith("tflm") and "skipped" not in checked
    return {
        **metrics,
        **({"overflows": model.out_of_range(inputs)} if is_custom(model.target) else {}),
        "tflite_micro": {key: value for key, value in checked.items() if key != "name"} if on_tflm else None,
    }
