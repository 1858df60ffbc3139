"""`jqsim vectors`: write test vectors for the cases of a plan, or for the layers of a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jqsim import formats, targets
from jqsim.analysis.inputs import read_inputs
from jqsim.cli.display import print_table, progress, say
from jqsim.errors import Error
from jqsim.text import printable
from jqsim.vectors import REPORT, write_layers, write_plan
from jqsim.vectors.plan import read_plan


def vectors(
    source: Path, inputs: Sequence[Path], out: Path, seed: int | None, target: str | None, signature: str | None
) -> None:
    if (out / REPORT).exists() and source.exists() and source.samefile(out / REPORT):
        raise Error(f"{printable(source)} is where the report goes. Rename it, or choose another --out.")
    if not inputs and signature is not None:
        raise Error("--signature is for a model, and a model needs inputs. Give them, or leave --signature out.")
    if not inputs:
        _write_plan(source, out, seed or 0, "cmsis-nn" if target is None else target)
    elif seed is not None:
        raise Error("A model's vectors come from its inputs alone. Leave --seed out.")
    else:
        _write_model(source, inputs, out, target, signature)


def _write_plan(path: Path, out: Path, seed: int, target_name: str) -> None:
    plan, target = read_plan(path), targets.target(target_name)
    with progress("Cases", len(plan)) as advance:
        report = write_plan(plan, out, target, seed, advance)
    print_table(["case", "exposes", "does not expose"], map(_case_row, report["cases"]), left=3)
    for case in report["cases"]:
        if case["note"]:
            say(f"{case['name']}: {case['note']}.")
    say(f"Wrote {len(plan)} case(s) for {target.name} under {out}, and {out / REPORT}.")


def _case_row(case: dict[str, Any]) -> list[str]:
    """The case's name, the wrong rules that change its outputs, and those that do not."""
    exposed = [rule for rule, differing in case["wrong_rules"].items() if differing]
    missed = [rule for rule, differing in case["wrong_rules"].items() if not differing]
    return [case["name"], " ".join(exposed), " ".join(missed)]


def _write_model(path: Path, files: Sequence[Path], out: Path, target: str | None, signature: str | None) -> None:
    model = formats.load(path, target, signature=signature)
    inputs = read_inputs(model, files)
    layers = write_layers(model, inputs.feeds, out)["layers"]
    for note in inputs.notes:
        print(note)
    print_table(["folder", "arrays"], [[layer["folder"], " ".join(layer["arrays"])] for layer in layers], left=2)
    say(f"Wrote {len(layers)} layer(s) on {inputs.rows:,} row(s) for {model.target.name} under {out}.")
