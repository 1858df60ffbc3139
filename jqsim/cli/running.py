"""`jqsim run`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jqsim import formats
from jqsim.analysis.inputs import read_inputs, read_labels
from jqsim.cli.display import progress
from jqsim.engine.devices import all_devices
from jqsim.engine.execution import Request, execute
from jqsim.engine.model import find_accumulators, find_tensors, numbers, out_of_range, reset_state
from jqsim.errors import Error
from jqsim.formats.arrays import spool, write_npz
from jqsim.training.cluster import is_leader


def run(
    path: Path,
    files: Sequence[Path],
    target: str | None,
    output: Path | None,
    labels: Path | None,
    sequence: bool,
    tensors: Sequence[str],
    accumulators: Sequence[str],
    check_range: bool,
) -> int:
    """Run and print, and return the exit status."""
    model = formats.load(path, target)
    graph, inputs = model._graph, read_inputs(model, files)
    score = labels and read_labels(labels, model.outputs[0], inputs.rows)
    wanted = find_tensors(graph, None if "all" in tensors else tensors)
    summed = find_accumulators(graph, None if "all" in accumulators else accumulators)
    if output and is_leader():
        _check_output(output, [path, *files, *([labels] if labels else [])])
    with progress("Rows", inputs.rows) as advance:
        request, state = Request(graph, graph.outputs + wanted, summed), reset_state(model) if sequence else None
        found, _ = execute(request, numbers(model), inputs.feeds, state, advance, all_devices(), spool)
    if not is_leader():
        return 0
    names = [f"output{i}" for i in range(len(graph.outputs))] + [graph.tensors[i].name for i in wanted]
    names += [f"{graph.tensors[i].name}:accumulator" for i in summed]
    # An output keeps its name, even if some layer has it too.
    results = dict(zip(names, map(inputs.join, found), strict=True))
    results |= zip(names, map(inputs.join, found[: len(graph.outputs)]), strict=False)
    if output:
        formats.write_atomically(output, lambda file: write_npz(file, results))

    for note in inputs.notes:
        print(note)
    calls = " as one sequence" if sequence else ", each from a reset state" if graph.states else ""
    print(f"Ran {inputs.rows:,} row{'s' * (inputs.rows != 1)} on {model.target.name}{calls}.")
    for name, y in list(results.items())[: len(graph.outputs) if output else None]:
        print(f"{name}: {y.dtype} {y.shape}" + ("" if output else f"\n{np.array2string(y, threshold=200)}"))
    if score:
        right, count = score(found[0])
        print(f"Accuracy: {right / count:.2%} ({right:,} of {count:,})")
    if output:
        print(f"Wrote {output}.")
    outside = out_of_range(model, inputs.feeds, state) if check_range else {}
    for name, count in outside.items():
        print(f"Layer {name!r} has {count:,} value(s) outside the range in which {model.target.name} is defined.")
    if check_range and not outside:
        print(f"Every value is inside the range in which {model.target.name} is defined.")
    return int(bool(outside))


def _check_output(output: Path, sources: Sequence[Path]) -> None:
    """Before the work, so that none is lost."""
    if output.suffix.lower() != ".npz":
        raise Error(f"--output writes an .npz, with output0, output1 and so on. End {str(output)!r} in .npz.")
    if not output.absolute().parent.is_dir() or output.is_dir():
        raise Error(f"Cannot write {output}. Choose a file in a folder that exists.")
    if output.exists() and any(output.samefile(source) for source in sources):
        raise Error(f"{output} is one of the inputs. Choose another --output.")
