"""Record in `tests/saved/devices.json` what a target's runtime computes, for one that does not run in the tests.

    PYTHONPATH=tests/support python tools/record_devices.py TARGET PYTHON [KIND...]

TARGET is a key of `devices.NEAREST`. PYTHON must import that runtime as `ai_edge_litert` or `tflite_micro`, and have
the `tflite` package. It may be an emulated one. Each entry has some seeds, a digest of the runtime's outputs for them,
and those of the seeds on which the nearest other target is wrong. jqsim only chooses the seeds. The KIND "models"
stands for the published models in JQSIM_CORPUS, whose entries are a digest of all their layers.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import devices
import jax
import published
import runtimes
import trials
from oracles import with_outputs

import jqsim as jq
from jqsim.engine.hazards import NOT_REPRODUCED
from jqsim.engine.model import contents
from jqsim.engine.program import bind

SEARCHED = 400  # This many files are tried for one that tells the two targets apart.
Use = Callable[[int], tuple[Any, ...]]


def is_comparable(target: jq.Target, use: tuple[Any, ...]) -> bool:
    """Whether jqsim accepts the file, and knows of no fault that the target leaves out."""
    return trials.compute(target, *use) is not None and not trials.findings(target, *use).keys() & {*NOT_REPRODUCED}


def kernels(target: jq.Target, use: tuple[Any, ...]) -> list[Any]:
    rows = bind(contents(trials.built(*use)[2]).graph, target).rows.values()
    return [row and row.kernel and row.kernel.but(library="") for row in rows]


def exposing_seed(target: jq.Target, nearest: jq.Target, use: Use) -> list[int]:
    if kernels(target, use(0)) == kernels(nearest, use(0)):
        return []
    for seed in range(SEARCHED):
        right, wrong = (trials.compute(t, *use(seed)) for t in (target, nearest))
        if right and wrong and trials.digest([right]) != trials.digest([wrong]) and is_comparable(target, use(seed)):
            return [seed]
    return []


def entry(target: jq.Target, python: str, use: Use) -> list[Any] | None:
    exposing = exposing_seed(target, jq.target(devices.NEAREST[target.name]), use)
    usual = trials.seeds(*use(0)[:2], {})
    seeds, results = [seed for seed in sorted({*usual, *exposing}) if is_comparable(target, use(seed))], []
    for seed in seeds:
        trial, data, model = trials.built(*use(seed))
        results.append(runtimes.run(target.name, data, trial.calls, bool(contents(model).graph.states), python))
    return [seeds, trials.digest(results), exposing] if seeds else None


def published_models(target: jq.Target, python: str) -> dict[str, str]:
    corpus, found = Path(os.environ["JQSIM_CORPUS"]), {}
    for name in published.on_litert(corpus):
        model = jq.load(path := corpus / "models" / f"{name}.tflite", target)
        calls = [[row[None]] for row in published.inputs(corpus, name, model.inputs[0])]
        data = with_outputs(path.read_bytes(), published.exact_layers(model))
        sequence = bool(contents(model).graph.states)
        found[f"{target.name} | {name}"] = trials.digest([runtimes.run(target.name, data, calls, sequence, python)])
    return found


def main(name: str, python: str, *kinds: str) -> None:
    jax.config.update("jax_disable_most_optimizations", True)  # Most programs run only a few times.
    target, found = jq.target(name), dict[str, Any]()
    for kind in kinds or trials.KINDS:
        if kind == "models":
            found |= published_models(target, python)
        else:
            found |= {label: entry(target, python, use) for label, use in devices.uses(kind, target)}
    entries = sorted((devices.recorded() | found).items())
    lines = ",\n".join(f"  {json.dumps(label)}: {json.dumps(value)}" for label, value in entries)
    devices.RECORDED.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
