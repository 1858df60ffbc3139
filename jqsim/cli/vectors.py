"""`jqsim vectors`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jqsim import formats, targets
from jqsim.analysis.inputs import read_inputs
from jqsim.cli.display import print_table, progress
from jqsim.errors import Error
from jqsim.vectors import REPORT, write_layers, write_plan
from jqsim.vectors.plan import read_plan


def vectors(source: Path, inputs: Sequence[Path], out: Path, seed: int | None, target: str | None) -> None:
    if (out / REPORT).exists() and source.exists() and source.samefile(out / REPORT):
        raise Error(f"{source} is where the report goes. Rename it, or choose another --out.")
    if not inputs:
        plan, chosen = read_plan(source), targets.target("cmsis-nn" if target is None else target)
        with progress("Cases", len(plan)) as advance:
            report = write_plan(plan, out, chosen, seed or 0, advance)
        print_table(["case", "exposes", "does not expose"], map(_row, report["cases"]), left=3)
        for case in report["cases"]:
            if case["note"]:
                print(f"{case['name']}: {case['note']}.")
        print(f"Wrote {len(plan)} case(s) for {chosen.name} under {out}, and {out / REPORT}.")
        return
    if seed is not None:
        raise Error("A model's vectors come from its inputs alone. Leave --seed out.")
    model = formats.load(source, target)
    given = read_inputs(model, inputs)
    report = write_layers(model, given.feeds, out)
    for note in given.notes:
        print(note)
    print_table(
        ["folder", "arrays"], ([layer["folder"], " ".join(layer["arrays"])] for layer in report["layers"]), left=2
    )
    print(f"Wrote {len(report['layers'])} layer(s) on {given.rows:,} row(s) for {model.target.name} under {out}.")


def _row(case: dict[str, Any]) -> list[str]:
    counts = case["wrong_rules"]
    exposed, missed = (" ".join(name for name in counts if bool(counts[name]) == shown) for shown in (True, False))
    return [case["name"], exposed, missed]
