"""Rewrite `recorded.json`: python tests/record.py OLDER_PYTHON BUILD

OLDER_PYTHON has the releases named in `trials.OLDER`, and the `tflite` package. BUILD is what cmsis_nn/build.sh made of
the commits in `trials.BUILT_FROM`. Run this after changing a case or a target. It finds a seed that exposes each wrong
rule, and records what the older releases and that build compute.
"""

import json
import sys

import runtimes
import trials

import jqsim as jq

SEARCHED = 1500


def witness(target, row, rule, known, cases):
    candidates = [known] if known and tuple(known[:2]) in cases else []
    candidates += [[*cases[seed % len(cases)], seed // len(cases)] for seed in range(SEARCHED)]
    return next((use for use in candidates if trials.exposes(target, row, rule, *use)), None)


def main(older_python, build):
    witnesses, digests, before = {}, {}, trials.recorded()["witnesses"]
    for kind in trials.KINDS:
        for row, (target, cases) in trials.rows_reached(kind).items():
            for swap, rule in trials.swaps(row).items():
                label = trials.label(target, row, swap)
                if trials.has_no_effect(row, swap):
                    continue
                if use := witness(target, row, rule, before.get(label), cases):
                    witnesses[label] = use
                else:
                    print("Nothing exposes", label, flush=True)
        for name, types in trials.uses(kind):
            for older in trials.OLDER:
                results = []
                for seed in trials.seeds(name, types, witnesses, 10):
                    trial, data, model = trials.built(name, types, seed)
                    if trials.compute(jq.target(older), name, types, seed) is not None:
                        results.append(runtimes.run(older, data, trial.calls, bool(model._graph.states), older_python))
                if results:
                    digests[f"{older} | {name} | {types}"] = trials.digest(results)
        for target, name, types, seeds, calls in trials.on_cmsis_nn(kind):
            files = (trials.built(name, types, seed) for seed in seeds)
            path = f"{build}/{target.name}.so"
            results = [runtimes.run(path, data, t.calls[:calls], bool(m._graph.states)) for t, data, m in files]
            digests[f"{target.name} | {name} | {types}"] = trials.digest(results)
    parts = {
        "releases": trials.OLDER | dict.fromkeys(trials.BUILT, trials.BUILT_FROM),
        "witnesses": witnesses,
        "digests": digests,
    }
    blocks = {
        part: ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        for part, entries in parts.items()
    }
    trials.RECORDED.write_text(
        "{\n" + ",\n".join(f'"{part}": {{\n{text}\n}}' for part, text in blocks.items()) + "\n}\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
