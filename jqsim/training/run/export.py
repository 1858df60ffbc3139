"""Write a run's files for the device, and check the model on the target's runtime."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from jqsim import formats
from jqsim.analysis import inspection, vela_estimate
from jqsim.analysis.comparison import retarget
from jqsim.engine.execution import Request, execute
from jqsim.engine.model import IntegerModel, contents, numbers
from jqsim.engine.ports import Port
from jqsim.errors import Error
from jqsim.formats.arrays import blocks, read_array, read_arrays, spool, write_npz
from jqsim.formats.port_types import with_port_types
from jqsim.formats.tflite.writer import beyond_tflite
from jqsim.formats.tosa.fitness import is_tosa
from jqsim.targets import is_custom
from jqsim.training.config.schema import ExportSection
from jqsim.training.data.front_end import FrontEnd
from jqsim.training.data.rows import Dataset, Rows
from jqsim.training.run.folder import RunFolder
from jqsim.training.run.runtime_check import BY_PROCESSOR, check_on_runtime, litert_target_here


def _converted(rows: Rows | np.ndarray, dtype: Any, convert: Any, index: np.ndarray | None = None) -> np.ndarray:
    """All rows, or those of `index`, after `convert`, which gets a block of them at a time."""
    result = spool(rows.shape if index is None else (len(index), *rows.shape[1:]), dtype)
    for block in blocks(result.shape):
        result[block] = convert(rows[block if index is None else index[block]])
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
    if data.front_end and (x := data.test.x).samples is not None:
        arrays["samples"] = _converted(x.samples, np.int16, np.asarray, x.index)
        folder.write(folder.front_end, formats.serialise(data.front_end.model, folder.front_end))
    folder.write(folder.test, lambda file: write_npz(file, arrays, compress=True))

    for path, content in files(folder, model).items():
        folder.write(path, content)

    preprocessing = {
        "task": data.task,
        "classes": list(data.classes),
        "columns": list(data.columns),
        **data.preprocessing,
        "bytes": data.train.x.stored.dtype == np.uint8,
        "input": _describe_port(model.inputs[0], data.test.x),
        "output": _describe_port(model.outputs[0], y),
    }
    folder.write_json(folder.preprocessing, preprocessing)
    return arrays["inputs"]


def check_file(model: IntegerModel, path: Path, test: Path) -> dict[str, Any]:
    """Run the model's file on its runtime, on the rows in `test`, and return the metrics that describe the file."""
    graph, constants = contents(model).graph, contents(model).constants
    family, fitting = model.target.name.partition("@")[0], litert_target_here()
    is_for_another_processor = family in BY_PROCESSOR and fitting not in (family, None) and not is_custom(model.target)
    checked = _check_under(fitting, model, path, test) if is_for_another_processor else _check(model, path, test)
    return {
        "weights": sum(graph.tensors[index].size for index in constants),
        "file_bytes": path.stat().st_size,
        **inspection.arena(model),
        "vela": vela_estimate.estimate(model),
        "target": model.target.name,
        "runtime": checked,
    }


def _check(model: IntegerModel, path: Path, test: Path) -> dict[str, Any]:
    graph = contents(model).graph
    # The arena has room for every tensor at once, and for an int32 accumulator of each.
    arena = 2**20 + sum(5 * tensor.size + 1024 for tensor in graph.tensors)
    return check_on_runtime(model.target.name, path, test, arena, bool(graph.states))


def _check_under(target: Any, model: IntegerModel, path: Path, test: Path) -> dict[str, Any]:
    """Compare the runtime with what jqsim computes for another target, which is the one that fits this machine."""
    model, graph = retarget(model, target), contents(model).graph
    inputs = {name: x for name, x in read_arrays(test).items() if name.startswith("input")}
    feeds = {index: x[:, None] for index, x in zip(graph.inputs, inputs.values(), strict=True)}
    outputs, _ = execute(Request(graph, graph.outputs), numbers(model), feeds, allocate=spool)
    with tempfile.TemporaryDirectory() as folder:
        with (expected := Path(folder, "test.npz")).open("wb") as file:
            write_npz(file, inputs | {f"output{n}": np.asarray(y[:, 0]) for n, y in enumerate(outputs)})
        return _check(model, path, expected) | {"under": model.target.name}


def _check_front_end(folder: RunFolder, front_end: FrontEnd, x: Rows) -> dict[str, Any]:
    """Run the front end's file on every frame of the test set, and compare with the model's features."""
    frames = front_end.frames(read_array(folder.test, "samples"))
    inputs, features = (
        _converted(frames, np.int16, np.asarray),
        _converted(x.stored, np.uint8, lambda y: y ^ 128, x.index),
    )
    arrays = {
        "inputs": inputs.reshape(-1, inputs.shape[-1]),
        "outputs": features.view(np.int8).reshape(-1, features.shape[-1]),
    }
    with tempfile.TemporaryDirectory() as name:
        with (expected := Path(name, "test.npz")).open("wb") as file:
            write_npz(file, arrays)
        return _check(front_end.model, folder.front_end, expected)


def check(folder: RunFolder, model: IntegerModel, data: Dataset, inputs: np.ndarray) -> dict[str, Any]:
    """The same for a run's file, with the metrics that only a run has."""
    metrics = check_file(model, folder.models[-1], folder.test)
    checked = metrics["runtime"]
    if data.front_end:
        checked["front_end"] = _check_front_end(folder, data.front_end, data.test.x)
        metrics["front_end"] = {
            "file_bytes": folder.front_end.stat().st_size,
            "arena_bytes": inspection.arena(data.front_end.model)["arena_bytes"],
        }
    on_tflm = model.target.name.startswith("tflm") and "skipped" not in checked
    return {
        **metrics,
        **({"overflows": model.out_of_range(inputs)} if is_custom(model.target) else {}),
        "tflite_micro": {key: value for key, value in checked.items() if key != "name"} if on_tflm else None,
    }
