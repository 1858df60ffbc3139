"""Match a user's files of arrays to a model: its inputs, labels, and tensors dumped from a device."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jqsim.engine.execution import Feeds
from jqsim.engine.model import IntegerModel, contents, feed
from jqsim.engine.ports import Port
from jqsim.errors import Error, suggestion
from jqsim.formats.arrays import blocks, read_arrays, spool

_NOT_INPUTS = re.compile(r"labels?|y|outputs?\d*|golden", re.IGNORECASE)


class Inputs(NamedTuple):
    feeds: Feeds
    join: Callable[[np.ndarray], np.ndarray]  # This converts [rows, *a tensor's shape] to the user's layout.
    notes: list[str]

    @property
    def rows(self) -> int:
        return len(next(iter(self.feeds.values())))


def read_inputs(model: IntegerModel, paths: Sequence[Path]) -> Inputs:
    """Read one file for each input of the model, or one `.npz` that holds all of them."""
    ports, files, notes = model.inputs, [read_arrays(path) for path in paths], list[str]()
    if len(files) == len(ports):
        chosen = [
            (path, _pick(path, arrays, ports, i, True))
            for i, (path, arrays) in enumerate(zip(paths, files, strict=True))
        ]
    elif len(files) == 1 and "" not in files[0]:
        chosen = [(paths[0], _pick(paths[0], files[0], ports, i, False)) for i in range(len(ports))]
    else:
        raise Error(
            f"The model takes {len(ports)} input(s) and was given {len(paths)} file(s). Give one for each, or one .npz."
        )
    codes = []
    for port, (path, x) in zip(ports, chosen, strict=True):
        try:
            codes.append(_codes(port, _shaped(port, x), notes))
        except Error as error:
            raise Error(f"{path}: {error}") from None
    return Inputs(*feed(model, codes), notes)


def _pick(path: Path, arrays: dict[str, np.ndarray], ports: Sequence[Port], index: int, alone: bool) -> np.ndarray:
    """Find the array for input `index` in a file. `alone` says that the file was given for this input only."""
    names = [ports[index].name, f"input{index}"]
    if len(ports) == 1:
        names += ["inputs", "input", "x"]
    others = [name for name in arrays if not _NOT_INPUTS.fullmatch(name)]
    if alone and len(arrays) == 1:
        names += list(arrays)
    elif alone and len(others) == 1:
        names += others
    if not alone and len(arrays) == len(ports):
        names.append(f"arr_{index}")
    for name in names:
        if name in arrays:
            return arrays[name]
    raise Error(
        f"{path} has the arrays {list(arrays)}, and none is plainly input {index}. Name that one 'input{index}'."
    )


def _shaped(port: Port, x: np.ndarray) -> np.ndarray:
    """Reshape `x` for the port by adding or removing axes of length 1. Any other mismatch is refused."""
    if x.dtype.kind not in "biuf" or not x.size:
        raise Error(f"It holds {x.dtype} of shape {x.shape}. Give at least one row of numbers.")
    row = port.shape[1:] if port.shape[:1] == (1,) else port.shape
    core = [n for n in port.shape if n != 1]
    if x.shape == port.shape or (x.ndim and x.shape[1:] == row):
        return x
    if [n for n in x.shape if n != 1] == core:
        return x.reshape(port.shape)
    if x.ndim and [n for n in x.shape[1:] if n != 1] == core:
        return x.reshape(len(x), *row)
    need = ", ".join(["rows", *map(str, row)])
    raise Error(f"The input {port.name!r} must have shape ({need}), not {x.shape}. Reshape it.")


def _codes(port: Port, x: np.ndarray, notes: list[str]) -> np.ndarray:
    """Convert `x` to the port's codes, one block at a time, so that memory does not grow with the rows."""
    if x.dtype == port.dtype:
        return x
    rows, saturated = np.atleast_1d(x), 0
    codes, quantizes = spool(rows.shape, port.dtype), x.dtype.kind == "f" and port.dtype != "float32"
    for part in blocks(rows.shape):
        with np.errstate(over="ignore"):
            block = np.asarray(rows[part], np.float32 if port.scale else np.float64) if quantizes else rows[part]
            codes[part] = np.asarray(port.quantize(block)) if quantizes else block
            if quantizes and port.scale:
                error = np.abs(block / np.float32(port.scale) + port.zero_point - codes[part])
                saturated += int((error > 0.5001).sum())
        other_bytes = {x.dtype.name, port.dtype} == {"int8", "uint8"}
        if not quantizes and port.dtype != "float32" and (other_bytes or not np.array_equal(codes[part], block)):
            raise Error(
                f"The input {port.name!r} takes {port.dtype} codes, and these are {x.dtype} from {x.min()} to "
                f"{x.max()}. Save codes as {port.dtype}, or real values as floats, which are then quantized."
            )
    if quantizes and port.scale:
        notes.append(
            f"Quantized {port.name!r} to {port.dtype} with scale {port.scale:.6g} and zero point {port.zero_point}: "
            f"{saturated:,} of {x.size:,} values saturated ({saturated / x.size:.2%})."
        )
    return codes.reshape(x.shape)


def read_labels(path: Path, port: Port, rows: int) -> Callable[[np.ndarray], tuple[int, int]]:
    """Read labels, and return a function that counts the first output's correct predictions and all its predictions."""
    arrays = read_arrays(path)
    names = list(arrays) if len(arrays) == 1 else ["labels", "y"]
    name = next((name for name in names if name in arrays), None)
    if name is None:
        raise Error(f"{path} has the arrays {list(arrays)}. Name the labels 'labels' or 'y'.")
    labels, indices = np.asarray(arrays[name]), port.scale is None and port.dtype != "float32"
    width = 1 if indices or not port.shape else port.shape[-1]
    count = rows * int(np.prod(port.shape)) // width
    if width > 1 and labels.size == count * width and labels.shape[-1] == width and labels.dtype.kind in "biuf":
        one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(-1) == 1).all()
        labels = labels.argmax(-1) if one_hot else labels
    if labels.dtype.kind not in "biuf" or labels.size != count:
        raise Error(f"{path} holds {labels.dtype} of shape {labels.shape}. Give {count:,} class indices.")
    labels, classes = labels.ravel(), 2**31 if indices else max(width, 2)
    if (bad := ~((labels >= 0) & (labels < classes) & (labels == np.floor(labels.astype(np.float64))))).any():
        raise Error(
            f"{path}: label {bad.argmax()} is {labels[bad.argmax()]}. Give class indices from 0 to {classes - 1}."
        )

    def score(outputs: np.ndarray) -> tuple[int, int]:
        if not indices:  # A single score is read as a logit if it can be negative, and otherwise as a probability.
            threshold = 0 if port.scale and port.zero_point > np.iinfo(port.dtype).min else 0.5
            outputs = outputs.argmax(-1) if width > 1 else np.asarray(port.dequantize(outputs)) > threshold
        return int((outputs.ravel() == labels).sum()), count

    return score


def read_observed(model: IntegerModel, path: Path, rows: int) -> dict[int, np.ndarray]:
    """Read tensors that were dumped from a device, and return them by tensor index as [rows, *shape].

    An array is named after its tensor, or `output0` and so on.
    """
    graph, arrays = contents(model).graph, read_arrays(path)
    known = {graph.tensors[i].name: i for i in graph.activations}
    known |= {f"output{n}": i for n, i in enumerate(graph.outputs)}
    if len(graph.outputs) == 1:
        aliases = ["outputs", "output", "golden"]
        if len(arrays) == 1:
            aliases += list(arrays)
        for alias in aliases:
            known.setdefault(alias, graph.outputs[0])
    observed = {}
    for name, y in arrays.items():
        if name not in known:
            if re.fullmatch(r"labels?|[xy]|inputs?\d*|.*:accumulator", name):
                continue
            raise Error(
                f"{path}: the model has no output or layer {name!r}.{suggestion(name, known)} "
                "Name outputs 'output0' and so on."
            )
        tensor = graph.tensors[known[name]]
        if y.dtype.kind not in "biuf" or y.size != rows * tensor.size:
            raise Error(
                f"{path} holds {y.dtype} of shape {y.shape} for {tensor.name!r}. "
                f"It needs {rows:,} row(s) of shape {tensor.shape}."
            )
        with np.errstate(all="ignore"):
            codes: np.ndarray = np.asarray(y).astype(tensor.storage)
        if tensor.dtype != "float32" and not np.array_equal(codes, y):
            raise Error(f"{path}: the values for {tensor.name!r} are not {tensor.dtype} codes. Dump the raw codes.")
        observed[known[name]] = codes.reshape(rows, *tensor.shape)
    if not observed.keys() - set(graph.inputs):
        raise Error(f"{path} has the arrays {list(arrays)}, and no output. Name outputs 'output0' and so on.")
    return observed
