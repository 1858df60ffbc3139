"""`jqsim diff`: explain where two targets, or a target and a device, give different integers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jqsim import formats, targets
from jqsim.analysis import comparison, observation
from jqsim.analysis.inputs import read_inputs, read_observed
from jqsim.cli.display import print_table, progress, say, shorten
from jqsim.engine.model import contents
from jqsim.errors import Error
from jqsim.formats.arrays import to_npz


def between_targets(
    path: Path, signature: str | None, files: Sequence[Path], names: Sequence[str], sequence: bool, as_json: bool
) -> int:
    """Print the comparison, and return the exit status. Both targets get inputs that the first one quantized."""
    first = formats.load(path, names[0], signature=signature)
    second, inputs = comparison.retarget(first, names[1]), read_inputs(first, files)
    with progress("Rows", inputs.rows) as advance:
        report = comparison.compare(first, second, inputs.feeds, sequence, advance)
    if as_json:
        print(json.dumps(report | {"notes": inputs.notes}))
    else:
        print(*inputs.notes, f"{' against '.join(report['targets'])}, on {report['rows']:,} row(s).", sep="\n")
        _print_comparison(report)
    return int(report["first_layer"] is not None)


def _print_comparison(report: dict[str, Any]) -> None:
    if report["first_layer"] is None:
        print("No integer differs, in any layer.")
        return
    print(f"The first layer that differs is {report['first_layer']!r}.\n")
    keys = ("elements", "differing", "largest", "own_differing", "own_largest", "inherited_differing")
    rows = [
        [shorten(layer["name"]), layer["operator"], *(f"{layer[key]:,.9g}" for key in keys)]
        for layer in report["layers"]
    ]
    print_table(("layer", "operator", "elements", "differ", "by up to", "own", "by up to", "inherited"), rows, left=2)
    print("\nOwn: differs even from the same operands. Inherited: differs only because its operands do.")
    for output in report["outputs"]:
        share = f"{output['differing']:,} of {output['elements']:,} ({output['differing'] / output['elements']:.1%})"
        print(f"Output {output['name']!r}: {share} differ, by up to {output['largest']:g}.")
    if report["example"]:
        _print_example(report["example"])


def _print_example(example: dict[str, Any]) -> None:
    """Show how each target computes one element, step by step."""
    given = f", from input {' and '.join(map(str, example['inputs']))}" if example["inputs"] else ""
    print(
        f"\nLayer {example['layer']!r} ({example['operator']}), row {example['row']}, "
        f"element {example['index']}{given}:\n"
    )
    if example["operator"] in ("if", "while"):
        for result in example["results"]:
            print(f"{result['target']} gives {result['result']}.")
        print("The layers inside a loop or a branch are not compared one by one. `jqsim inspect` gives their rules.")
        return
    results = [{**result, "zero_point": example["zero_point"]} for result in example["results"]]
    labels = {
        "kernel": "kernel",
        "derivation": "scale derived in",
        "accumulator": "accumulator",
        "multiplier": "multiplier",
        "shift": "shift",
        "unrounded": "accumulator * multiplier / 2**shift",
        "rounding": "rounding",
        "zero_point": "zero point",
        "result": "result",
    }
    rows = []
    for key, label in labels.items():
        values = [result[key] for result in results]
        if any(value is not None for value in values):
            rows.append([label, *values])
    print_table(["", *(result["target"] for result in results)], rows, left=1)


def against_observed(
    path: Path,
    signature: str | None,
    files: Sequence[Path],
    observed: Path,
    telling: Path | None,
    sequence: bool,
    as_json: bool,
) -> int:
    """Print which targets give the outputs that a device gave, and return the exit status.

    Inputs that would settle any doubt between them are written to `telling`.
    """
    if telling:
        _check_destination(telling, [path, *files, observed])
    model = formats.load_unchecked(path, signature=signature)
    inputs = read_inputs(model, files)
    seen = read_observed(model, observed, inputs.rows)
    with progress("Rows, over all targets", inputs.rows * len({model.target.name, *targets.TARGETS})) as advance:
        report, better = observation.explain(model, inputs.feeds, seen, sequence, advance)
    graph = contents(model).graph
    if telling and better:
        arrays = {f"input{position}": np.asarray(better[index]) for position, index in enumerate(graph.inputs)}
        formats.write_atomically(telling, to_npz(arrays))
    if as_json:
        print(json.dumps(report | {"notes": inputs.notes}))
        return int(not report["explained_by"])
    print(*inputs.notes, f"{report['elements']:,} observed values, of {len(report['tensors'])} tensor(s).\n", sep="\n")
    rows = [[tried["target"], f"{tried['differing']:,}", f"{tried['largest']:g}"] for tried in report["candidates"]]
    rows += [[name, "cannot run it", ""] for name in report["refused"]]
    print_table(("target", "differ", "by up to"), rows, left=1)
    if report["explained_by"]:
        print(f"\nExplained exactly by {', '.join(report['explained_by'])}.")
        _print_doubts(report)
        if report["telling"]:
            _print_offer(report["telling"], telling, bool(graph.states))
        elif telling:
            say(f"No other input would tell more, so {telling} was not written.")
        return 0
    example = report["example"]
    print(f"\nNo target explains them. The nearest is {report['nearest']}, which departs here first.")
    _print_example(example)
    print(f"\nThe observed value is {example['observed']}.")
    if report["ambiguous"]:
        count = sum(len(group["targets"]) for group in report["close"]) - 1
        print(f"{count} other target(s) come about as near, so the dump is no evidence for {report['nearest']}.")
    for fault in report["known_faults"]:
        say(f"A known fault may be the cause. {fault}")
    if seen.keys() <= set(graph.outputs):
        print("The cause may lie in an earlier layer. To find it, add layers' outputs to the file, under their names.")
    if graph.states and not sequence:
        print("The model has state. If the device kept it from row to row, add --sequence.")
    return 1


def _check_destination(path: Path, read: Sequence[Path]) -> None:
    if path.suffix.lower() != ".npz" or path.resolve() in map(Path.resolve, read):
        raise Error(f"--write-inputs takes the name of an .npz that the command does not read, not {str(path)!r}.")
    formats.check_writable(path)


def _print_doubts(report: dict[str, Any]) -> None:
    """Say which targets the dump cannot tell apart, and which it only just rules out."""
    if sum(not group["differing"] for group in report["close"]) > 1:
        print(f"That is ambiguous: the dump does not tell these {len(report['explained_by'])} targets apart.")
    elif len(report["explained_by"]) > 1:
        print("These targets compute this model alike, so no input can tell them apart.")
    for group in report["close"]:
        if group["differing"]:
            share = f"{group['differing']} of the {report['elements']:,} values"
            print(f"Only {share} tell this from {', '.join(group['targets'])}, which is weak evidence.")


def _print_offer(found: dict[str, Any], written: Path | None, has_state: bool) -> None:
    """Say what the search for better inputs found."""
    search = f"\nA search of {found['rows_tried']:,} other inputs found"
    if not found["rows"]:
        print(f"{search} none on which they differ. To learn more, dump inner layers too, under their names.")
        return
    print(f"{search} {found['rows']} that sort them into these groups:")
    print(*(f"  - {', '.join(names)}" for names in found["groups"]), sep="\n")
    how = "Run each on the device from a reset state" if has_state else "Run them on the device"
    where = f"They are in {written}." if written else "Add --write-inputs FILE.npz to get them."
    say(f"{where} {how}, and give this command that dump.")
