"""`jqsim diff`: explain where two targets, or a target and a device, give different integers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jqsim import formats, targets
from jqsim.analysis import comparison
from jqsim.analysis.inputs import read_inputs, read_observed
from jqsim.cli.display import print_table, progress, shorten
from jqsim.engine.model import contents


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
    path: Path, signature: str | None, files: Sequence[Path], observed: Path, sequence: bool, as_json: bool
) -> int:
    """Print which targets give the outputs that a device gave, and return the exit status."""
    model = formats.load_unchecked(path, signature=signature)
    inputs = read_inputs(model, files)
    seen = read_observed(model, observed, inputs.rows)
    with progress("Rows, over all targets", inputs.rows * len({model.target.name, *targets.TARGETS})) as advance:
        report = comparison.explain(model, inputs.feeds, seen, sequence, advance)
    if as_json:
        print(json.dumps(report | {"notes": inputs.notes}))
        return int(not report["explained_by"])
    print(*inputs.notes, f"{report['elements']:,} observed values, of {len(report['tensors'])} tensor(s).\n", sep="\n")
    rows = [[tried["target"], f"{tried['differing']:,}", f"{tried['largest']:g}"] for tried in report["candidates"]]
    rows += [[name, "cannot run it", ""] for name in report["refused"]]
    print_table(("target", "differ", "by up to"), rows, left=1)
    if report["explained_by"]:
        print(f"\nExplained exactly by {', '.join(report['explained_by'])}.")
        return 0
    example = report["example"]
    print(f"\nNo target explains them. The nearest is {report['nearest']}, which departs here first.")
    _print_example(example)
    print(f"\nThe observed value is {example['observed']}.")
    graph = contents(model).graph
    if seen.keys() <= set(graph.outputs):
        print("The cause may lie in an earlier layer. To find it, add layers' outputs to the file, under their names.")
    if graph.states and not sequence:
        print("The model has state. If the device kept it from row to row, add --sequence.")
    return 1
