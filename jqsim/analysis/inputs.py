"""Match a user's files of arrays to a model: its inputs, labels, and tensors dumped from a device."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jqsim.analysis.preprocessing import Units
from jqsim.engine.execution import Feeds
from jqsim.engine.model import IntegerModel, contents, feed
from jqsim.engine.ports import Port
from jqsim.errors import Error, suggestion
from jqsim.formats.arrays import array_names, blocks, read_array, spool
from jqsim.formats.tflite import signatures
from jqsim.importers import steps
from jqsim.ir.tensor import Shape
from jqsim.text import printable

_NOT_INPUTS = re.compile(r"labels?|y|outputs?\d*|golden", re.IGNORECASE)


class Inputs(NamedTuple):
    feeds: Feeds
    join: Callable[[np.ndarray], np.ndarray]  # This converts [rows, *a tensor's shape] to the user's layout.
    notes: list[str]

    @property
    def rows(self) -> int:
        return len(next(iter(self.feeds.values())))


def read_inputs(model: IntegerModel, paths: Sequence[Path], units: Units | None = None) -> Inputs:
    """Read one file for each input of the model, or one `.npz` that holds all of them.

    With `units`, the first input holds raw values, whatever their type.
    """
    ports, notes, codes = model.inputs, list[str](), []
    keys = [pair for signature in signatures.of_model(model) for pair in signature.inputs.items()]
    names = [[port.name, *(key for key, position in keys if position == index)] for index, port in enumerate(ports)]
    for index, (port, (path, x)) in enumerate(zip(ports, _arrays(paths, names), strict=True)):
        try:
            x = _shaped(port.name, port.shape, x)
            codes.append(_codes(port, _from_raw(port, x, units) if units and index == 0 else x, notes))
        except Error as error:
            raise Error(f"{printable(path)}: {error}") from None
    return Inputs(*feed(model, codes), notes)


def from_raw_rows(model: IntegerModel, rows: np.ndarray, units: Units) -> Inputs:
    """The input of a model that has one, from raw values as [rows, *its shape]."""
    port, notes = model.inputs[0], list[str]()
    values = _from_raw(port, rows[:, 0] if port.shape[:1] == (1,) else rows, units)
    return Inputs(*feed(model, [_codes(port, values, notes)]), notes)


def read_calibration(ports: Sequence[steps.Port], paths: Sequence[Path]) -> tuple[list[np.ndarray], list[str]]:
    """Read the inputs of a float model from such files. Return each as rows in the type that it takes, and notes."""
    arrays, notes = [], list[str]()
    if sorted(path.stem for path in paths) == sorted(port.name for port in ports):  # A shell sorts *.npy by name.
        paths = [next(path for path in paths if path.stem == port.name) for port in ports]
    for port, (path, x) in zip(ports, _arrays(paths, [[port.name] for port in ports]), strict=True):
        try:
            row = _row_shape(port, x)
            arrays.append(_values(port, _shaped(port.name, (1, *row), x).reshape(-1, *row), notes))
        except Error as error:
            raise Error(f"{printable(path)}: {error}") from None
    if len({len(x) for x in arrays}) > 1:
        raise Error(f"The inputs have {[len(x) for x in arrays]} rows. Give each the same number.")
    return arrays, notes


def _arrays(paths: Sequence[Path], names: Sequence[Sequence[str]]) -> Iterator[tuple[Path, np.ndarray]]:
    """The file and the array for each input, given the names by which each is known."""
    stored, alone = [array_names(path) for path in paths], len(paths) == len(names)
    if not alone and (len(paths) != 1 or "" in stored[0]):
        raise Error(
            f"The model takes {len(names)} input(s) and was given {len(paths)} file(s). Give one for each, or one .npz."
        )
    for index, (name, *keys) in enumerate(names):
        path, present = (paths[index], stored[index]) if alone else (paths[0], stored[0])
        yield path, read_array(path, _pick(path, present, [name, f"input{index}", *keys], index, len(names), alone))


def _pick(path: Path, stored: list[str], own_names: list[str], index: int, count: int, alone: bool) -> str:
    """The name of the array for input `index` of `count`. `alone` says that the file was given for this input only."""
    names = list(own_names)
    if count == 1:
        names += ["inputs", "input", "x"]
    others = [name for name in stored if not _NOT_INPUTS.fullmatch(name)]
    if alone and len(stored) == 1:
        names += stored
    elif alone and len(others) == 1:
        names += others
    if not alone and len(stored) == count:
        names.append(f"arr_{index}")
    for name in names:
        if name in stored:
            return name
    raise Error(
        f"{printable(path)} has the arrays {stored}, and none is plainly input {index}, {own_names[0]!r}. "
        f"Name that one 'input{index}'."
    )


def _from_raw(port: Port, x: np.ndarray, units: Units) -> np.ndarray:
    """Raw values as the floats that the model was trained on. Indices stay as they are."""
    if port.scale is None and port.dtype != "float32":
        return x
    rows = x.reshape(-1, math.prod(port.shape))
    values = spool(rows.shape, np.float32)
    for part in blocks(rows.shape):
        values[part] = units.from_raw(rows[part])
    return values.reshape(x.shape)


def _shaped(name: str, shape: Shape, x: np.ndarray) -> np.ndarray:
    """Reshape `x` for an input by adding or removing axes of length 1. Any other mismatch is refused."""
    if x.dtype.kind not in "biuf" or not x.size:
        raise Error(f"It holds {x.dtype} of shape {x.shape}. Give at least one row of numbers.")
    row = shape[1:] if shape[:1] == (1,) else shape
    core = [n for n in shape if n != 1]
    if x.shape == shape or (x.ndim and x.shape[1:] == row):
        return x
    if [n for n in x.shape if n != 1] == core:
        return x.reshape(shape)
    if x.ndim and [n for n in x.shape[1:] if n != 1] == core:
        return x.reshape(len(x), *row)
    need, advice = ", ".join(["rows", *map(str, row)]), "Reshape it."
    if x.ndim > 2 and (x.shape[-1], *x.shape[1:-1]) == row:
        advice = "The model has its channels first, so save np.moveaxis(x, -1, 1)."
    elif x.ndim > 2 and (*x.shape[2:], x.shape[1]) == row:
        advice = "The model has its channels last, so save np.moveaxis(x, 1, -1)."
    raise Error(f"The input {name!r} must have shape ({need}), not {x.shape}. {advice}")


def _row_shape(port: steps.Port, x: np.ndarray) -> Shape:
    """The shape of one row. The data sets the length of each axis that the file leaves open."""
    declared = port.shape[1:]
    if None not in declared:
        return tuple(size for size in declared if size is not None)
    if x.ndim != len(port.shape):
        need = ", ".join(["rows", *("any" if size is None else str(size) for size in declared)])
        raise Error(f"The input {port.name!r} must have shape ({need}), not {x.shape}. Reshape it.")
    return tuple(given if size is None else size for size, given in zip(declared, x.shape[1:], strict=True))


def _values(port: steps.Port, x: np.ndarray, notes: list[str]) -> np.ndarray:
    """Convert rows to the type of a float model's input, one block at a time. No integer may change."""
    dtype = np.dtype(np.float32) if port.dtype.kind == "f" else port.dtype
    values = x if x.dtype == dtype else spool(x.shape, dtype)
    for part in blocks(x.shape):
        with np.errstate(over="ignore", invalid="ignore"):
            block = np.asarray(x[part]).astype(dtype)
        fits = np.isfinite(block) if dtype.kind == "f" else block == x[part]
        if not fits.all():
            row = part.start + np.argwhere(~fits)[0, 0]
            raise Error(
                f"Row {row} has the value {x[part][~fits][0]}, and the input {port.name!r} takes "
                f"{'finite ' if dtype.kind == 'f' else ''}{dtype}. Correct or drop such rows."
            )
        if values is not x:
            values[part] = block
    if dtype.kind == "f" and x.dtype.kind in "iu":
        notes.append(
            f"{port.name!r} takes floats, so its {x.dtype} data is read as the numbers from {x.min()} to {x.max()}. "
            "If the model was trained on scaled values, give those."
        )
    return values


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


def _class_indices(path: Path, labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Labels as the training data had them, as positions in `classes`.

    Text is a class's name. So is a number if every class is named by one, and otherwise it is a position already.
    """
    positions: dict[object, int]
    if labels.dtype.kind in "US":
        labels = np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
        positions = {name: index for index, name in enumerate(classes)}
    elif labels.dtype.kind in "biuf" and all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) for name in classes):
        positions = {float(name): index for index, name in enumerate(classes)}
    else:
        return labels
    given = labels.ravel().tolist()
    for row, label in enumerate(given):
        if label not in positions:
            raise Error(f"{printable(path)}: label {row} is {label!r}. Give one of the run's classes: {list(classes)}.")
    return np.array([positions[label] for label in given], int)


def read_labels(
    path: Path, port: Port, rows: int, class_names: Sequence[str] = ()
) -> Callable[[np.ndarray], tuple[int, int]]:
    """Read labels, and return a function that counts the first output's correct predictions and all its predictions."""
    stored = array_names(path)
    name = next((name for name in (stored if len(stored) == 1 else ["labels", "y"]) if name in stored), None)
    if name is None:
        raise Error(f"{printable(path)} has the arrays {stored}. Name the labels 'labels' or 'y'.")
    labels, indices = np.asarray(read_array(path, name)), port.scale is None and port.dtype != "float32"
    width = 1 if indices or not port.shape else port.shape[-1]
    count = rows * int(np.prod(port.shape)) // width
    if width > 1 and labels.size == count * width and labels.shape[-1] == width and labels.dtype.kind in "biuf":
        one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(-1) == 1).all()
        labels = labels.argmax(-1) if one_hot else labels
    elif class_names and labels.size == count:
        labels = _class_indices(path, labels, class_names)
    if labels.dtype.kind not in "biuf" or labels.size != count:
        raise Error(f"{printable(path)} holds {labels.dtype} of shape {labels.shape}. Give {count:,} class indices.")
    labels, classes = labels.ravel(), 2**31 if indices else max(width, 2)
    if (bad := ~((labels >= 0) & (labels < classes) & (labels == np.floor(labels.astype(np.float64))))).any():
        raise Error(
            f"{printable(path)}: label {bad.argmax()} is {labels[bad.argmax()]}. "
            f"Give class indices from 0 to {classes - 1}."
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
    graph, stored = contents(model).graph, array_names(path)
    known = {graph.tensors[i].name: i for i in graph.activations}
    known |= {f"output{n}": i for n, i in enumerate(graph.outputs)}
    if len(graph.outputs) == 1:
        aliases = ["outputs", "output", "golden"]
        if len(stored) == 1:
            aliases += stored
        for alias in aliases:
            known.setdefault(alias, graph.outputs[0])
    observed = {}
    for name in stored:
        if name not in known:
            if re.fullmatch(r"labels?|[xy]|inputs?\d*|.*:(accumulator|raw)", name):
                continue
            raise Error(
                f"{printable(path)}: the model has no output or layer {name!r}.{suggestion(name, known)} "
                "Name outputs 'output0' and so on."
            )
        tensor, y = graph.tensors[known[name]], read_array(path, name)
        if y.dtype.kind not in "biuf" or y.size != rows * tensor.size:
            raise Error(
                f"{printable(path)} holds {y.dtype} of shape {y.shape} for {tensor.name!r}. "
                f"It needs {rows:,} row(s) of shape {tensor.shape}."
            )
        with np.errstate(all="ignore"):
            codes: np.ndarray = np.asarray(y).astype(tensor.storage)
        if tensor.dtype != "float32" and not np.array_equal(codes, y):
            raise Error(
                f"{printable(path)}: the values for {tensor.name!r} are not {tensor.dtype} codes. Dump the raw codes."
            )
        observed[known[name]] = codes.reshape(rows, *tensor.shape)
    if not observed.keys() - set(graph.inputs):
        raise Error(f"{printable(path)} has the arrays {stored}, and no output. Name outputs 'output0' and so on.")
    return observed
