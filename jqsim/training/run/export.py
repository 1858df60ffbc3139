"""What a run writes for the device, and its check on the target's runtime."""

from typing import Any

import numpy as np

from jqsim import formats
from jqsim.engine.model import IntegerModel
from jqsim.engine.ports import Port
from jqsim.formats.arrays import blocks, spool, write_npz
from jqsim.formats.tflite.writer import beyond_tflite
from jqsim.formats.tosa.fitness import is_tosa
from jqsim.targets import is_custom
from jqsim.training.data.rows import Dataset, Rows
from jqsim.training.run.folder import RunFolder
from jqsim.training.run.runtime_check import check_on_runtime


def _converted(rows: Rows, dtype: Any, convert: Any) -> np.ndarray:
    result = spool(rows.shape, dtype)
    for part in blocks(rows.shape):
        result[part] = convert(rows[part])
    return result


def input_codes(model: IntegerModel, data: Dataset) -> np.ndarray:
    return _converted(data.test.x, model.inputs[0].dtype, model.inputs[0].quantize)


def _port(port: Port, rows: Rows | np.ndarray) -> dict[str, Any]:
    """The model works on (raw - offset) / divisor, for each channel of the last axis or for all."""
    offset, divisor = (rows.offset, rows.scale) if isinstance(rows, Rows) else (0, 1)
    described = {"shape": list(port.shape), "dtype": port.dtype, "scale": port.scale, "zero_point": port.zero_point}
    return described | {key: np.ravel(np.float32(x)).tolist() for key, x in (("offset", offset), ("divisor", divisor))}


def write(folder: RunFolder, model: IntegerModel, data: Dataset, outputs: np.ndarray) -> np.ndarray:
    """The model, the test set and the preprocessing. Gives the test set's input codes."""
    arrays, y = {"inputs": input_codes(model, data), "outputs": outputs}, data.test.y
    if data.task != "autoencoder":
        arrays |= {"targets": _converted(y, np.float32, np.asarray)} if isinstance(y, Rows) else {"labels": y}
    folder.write(folder.test, lambda file: write_npz(file, arrays, compress=True))
    for path in [folder.native if beyond_tflite(model) else folder.model] + [folder.tosa] * is_tosa(model.target):
        folder.write(path, formats.serialise(model, path))
    preprocessing = {
        "task": data.task,
        "classes": list(data.classes),
        "columns": list(data.columns),
        **data.reading,
        "input": _port(model.inputs[0], data.test.x),
        "output": _port(model.outputs[0], y),
    }
    folder.write_json(folder.preprocessing, preprocessing)
    return arrays["inputs"]


def check(folder: RunFolder, model: IntegerModel, inputs: np.ndarray) -> dict[str, Any]:
    """The metrics of the written file."""
    # Room for every tensor at once, and for an int32 accumulator of each.
    arena = 2**20 + sum(5 * tensor.size + 1024 for tensor in model._graph.tensors)
    checked = check_on_runtime(model.target.name, folder.models[-1], folder.test, arena)
    on_tflm = model.target.name.startswith("tflm") and "skipped" not in checked
    return {
        "weights": sum(model._graph.tensors[index].size for index in model._constants),
        "file_bytes": folder.models[-1].stat().st_size,
        "target": model.target.name,
        "runtime": checked,
        **({"overflows": model.out_of_range(inputs)} if is_custom(model.target) else {}),
        "tflite_micro": {key: value for key, value in checked.items() if key != "name"} if on_tflm else None,
    }
