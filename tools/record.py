"""Bring `tests/saved/recorded.json` up to date for some kinds of operator, after a change to their cases or rows.

    PYTHONPATH=tests/support python tools/record.py OLDER_PYTHON KIND...

For each wrong rule, it finds a seed that exposes it. It also records what the older releases of the runtimes compute.
OLDER_PYTHON must have those releases, which `trials.OLDER` names, and the `tflite` package. The answers of CMSIS-NN are
kept as they are, and docs/results.md says where they came from.
"""

import json
import sys
from collections.abc import Sequence
from typing import Any

import runtimes
import trials

import jqsim as jq
from jqsim.engine.model import contents
from jqsim.kernels.base import Kernel
from jqsim.targets.rows import Row

SEARCHED = 1500  # This many files are tried for each wrong rule.


def witness(target: jq.Target, row: Row, wrong: Kernel, known: Any, cases: Sequence[tuple[str, str]]) -> Any:
    """A case, its types and a seed on which the wrong kernel differs from the row's. A known one is tried first."""
    candidates = [known] if known and tuple(known[:2]) in cases else []
    candidates += [[*cases[seed % len(cases)], seed // len(cases)] for seed in range(SEARCHED)]
    return next((use for use in candidates if trials.exposes(target, row, wrong, *use)), None)


def find_witnesses(kind: str, witnesses: dict[str, Any]) -> None:
    known = {label: witnesses.pop(label) for label in list(witnesses) if label.split(" | ")[1] == kind}
    for row, (target, cases) in trials.rows_reached(kind).items():
        for swap, wrong in trials.swaps(row).items():
            label = trials.label(target, row, swap)
            if trials.has_no_effect(row, swap):
                continue
            if use := witness(target, row, wrong, known.get(label), cases):
                witnesses[label] = use
            else:
                print("Nothing exposes", label, flush=True)


def record_older_releases(kind: str, older_python: str, witnesses: dict[str, Any], digests: dict[str, str]) -> None:
    for name, types in trials.uses(kind):
        for older in trials.OLDER:
            results = []
            for seed in trials.seeds(name, types, witnesses, len(trials.FIRST_SEEDS)):
                trial, data, model = trials.built(name, types, seed)
                if trials.compute(jq.target(older), name, types, seed) is not None:
                    sequence = bool(contents(model).graph.states)
                    results.append(runtimes.run(older, data, trial.calls, sequence, older_python))
            if results:
                digests[f"{older} | {name} | {types}"] = trials.digest(results)


def main(older_python: str, *kinds: str) -> None:
    recorded = trials.recorded()
    for kind in kinds:
        find_witnesses(kind, recorded["witnesses"])
        record_older_releases(kind, older_python, recorded["witnesses"], recorded["digests"])
    parts = []
    for part, entries in recorded.items():  # One entry to a line keeps the differences between versions small.
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        parts.append(f'"{part}": {{\n{lines}\n}}')
    trials.RECORDED.write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
