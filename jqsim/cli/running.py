"""`jqsim run`: compute a model's outputs exactly as its target would."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jqsim import formats
from jqsim.analysis.inputs import read_inputs, read_labels
from jqsim.analysis.preprocessing import Units, beside, read_preprocessing
from jqsim.cli import predictions
from jqsim.cli.display import progress, say
from jqsim.engine.devices import all_devices
from jqsim.engine.execution import Request, execute
from jqsim.engine.model import (
    IntegerModel,
    contents,
    find_accumulators,
    find_tensors,
    numbers,
    out_of_range,
    reset_state,
    warn_of_inner_layers,
)
from jqsim.engine.ports import Port
from jqsim.errors import Error
from jqsim.formats.arrays import blocks, spool, write_npz
from jqsim.text import printable
from jqsim.training.cluster import is_leader
from jqsim.training.data.inference import is_raw


def run(
    path: Path,
    files: Sequence[Path],
    target: str | None,
    signature: str | None,
    raw: bool,
    output: Path | None,
    labels: Path | None,
    sequence: bool,
    tensors: Sequence[str],
    accumulators: Sequence[str],
    check_range: bool,
) -> int:
    """Run the model, print or write its results, and return the exit status."""
    model, recipe = formats.load(path, target, signature=signature), None
    are_data_files = all(map(is_raw, files))
    if raw := raw or are_data_files:
        otherwise = "give arrays of the model's inputs" if are_data_files else "leave --raw out"
        recipe = read_preprocessing(path, model, f"Put the one from the model's run beside it, or {otherwise}.")
    graph, hint = contents(model).graph, "" if raw else _hint_of_raw(path, files)
    data = predictions.read(path, model, recipe, files) if recipe and are_data_files else None
    try:
        inputs = data.inputs if data else read_inputs(model, files, recipe.input if recipe else None)
        score = labels and read_labels(labels, model.outputs[0], inputs.rows, recipe.classes if recipe else ())
    except Error as error:
        raise Error(f"{error} {hint}".rstrip()) from None
    wanted = find_tensors(graph, None if "all" in tensors else tensors)
    summed = find_accumulators(graph, None if "all" in accumulators else accumulators)
    if "all" in (*tensors, *accumulators):
        warn_of_inner_layers(graph)
    if output and is_leader():
        _check_output(output, [path, *files, *([labels] if labels else [])])
    state = reset_state(model) if sequence else None
    with progress("Rows", inputs.rows) as advance:
        request = Request(graph, graph.outputs + wanted, summed)
        arrays, _ = execute(request, numbers(model), inputs.feeds, state, advance, all_devices(), spool)
    if not is_leader():
        return 0

    output_names = [f"output{i}" for i in range(len(graph.outputs))]
    other_names = [graph.tensors[i].name for i in wanted] + [f"{graph.tensors[i].name}:accumulator" for i in summed]
    results: dict[str, np.ndarray] = {}
    for name, array in zip(output_names + other_names, arrays, strict=True):
        if name not in results:  # An output keeps its name, even if a layer has that name too.
            results[name] = inputs.join(array)
    if recipe and not recipe.classes:
        output_names.append("output0:raw")
        results["output0:raw"] = _in_raw_units(results["output0"], model.outputs[0], recipe.output)
    if output:
        formats.write_atomically(output, lambda file: write_npz(file, results))

    if raw:
        say(f"Applied {beside(path)}.")
    say(*inputs.notes)
    if hint:
        say(hint)
    calls = ""
    if sequence:
        calls = " as one sequence"
    elif graph.states:
        calls = ", each from a reset state"
    print(f"Ran {inputs.rows:,} row{'' if inputs.rows == 1 else 's'} on {model.target.name}{calls}.")
    keys = {f"output{n}": f" {graph.tensors[i].name!r}" for n, i in enumerate(graph.outputs) if graph.tensors[i].keyed}
    shown = output_names if output else list(results)
    if data and recipe and recipe.classes:
        found = arrays[0].reshape(inputs.rows, -1)[:, : len(recipe.classes)].argmax(1)
        say(*([] if output else predictions.describe(data, recipe, found)))
        shown = shown if output else [name for name in results if name not in output_names]
        if data.truth is not None and not score:
            _print_accuracy(int((found == data.truth).sum()), inputs.rows)
    for name in shown:
        say(f"{name}{keys.get(name, '')}: {results[name].dtype} {results[name].shape}")
        if not output:
            print(np.array2string(results[name], threshold=200))
    if score:
        _print_accuracy(*score(arrays[0]))
    if output:
        say(f"Wrote {output}.")
    if not check_range:
        return 0
    outside = out_of_range(model, inputs.feeds, state)
    _print_range_check(model, outside)
    return 1 if outside else 0


def _print_accuracy(right: int, count: int) -> None:
    print(f"Accuracy: {right / count:.2%} ({right:,} of {count:,})")


def _hint_of_raw(path: Path, files: Sequence[Path]) -> str:
    """A message that names `--raw`, if the model has a run's preprocessing and the inputs could be raw values."""
    is_test_set = os.path.realpath(files[0]) == os.path.realpath(path.with_name("test.npz"))  # That one holds codes.
    if is_test_set or not os.path.isfile(beside(path)):
        return ""
    return f"{printable(beside(path))} was not applied. If the inputs are raw values, as in training's data, add --raw."


def _in_raw_units(codes: np.ndarray, port: Port, units: Units) -> np.ndarray:
    rows = codes.reshape(-1, math.prod(port.shape))
    values = spool(rows.shape, np.float32)
    for part in blocks(rows.shape):
        values[part] = units.to_raw(np.asarray(port.dequantize(rows[part])))
    return values.reshape(codes.shape)


def _print_range_check(model: IntegerModel, outside: dict[str, int]) -> None:
    for name, count in outside.items():
        print(f"Layer {name!r} has {count:,} value(s) outside the range in which {model.target.name} is defined.")
    if not outside:
        print(f"Every value is inside the range in which {model.target.name} is defined.")


def _check_output(output: Path, sources: Sequence[Path]) -> None:
    """Check the output's path before the model runs, so that a mistake in it wastes no work."""
    if output.suffix.lower() != ".npz":
        raise Error(f"--output writes an .npz, with output0, output1 and so on. End {str(output)!r} in .npz.")
    formats.check_writable(output)
    if output.exists() and any(output.samefile(source) for source in sources):
        raise Error(f"{printable(output)} is one of the inputs. Choose another --output.")
