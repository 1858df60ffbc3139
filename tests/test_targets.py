"""Every operator, type and target, on random files of one operator, against the runtime or its recorded outputs."""

import itertools
import os

import pytest
import runtimes
import shapes
import trials
from oracles import assert_same

import jqsim as jq
from jqsim import targets

pytestmark = pytest.mark.usefixtures("runtimes_installed")


def assert_runtime_agrees(target, outputs, *use):
    trial, data, model = trials.built(*use)
    for found, expected in zip(
        outputs, runtimes.run(target, data, trial.calls, bool(model._graph.states)), strict=True
    ):
        assert_same(found, expected.reshape(found.shape), f"{target} {use}")


def accepted(target, name, types, seeds):
    """The seeds whose scales jqsim accepts, with its outputs. It must accept most, or the test would show little."""
    row = trials.row_of(target, name, types)
    found = {seed: trials.compute(target, name, types, seed) for seed in seeds} if row and row.arithmetic else {}
    kept = {seed: outputs for seed, outputs in found.items() if outputs is not None}
    assert len(kept) > len(found) / 2 or not found or (name, types) == ("concatenate unequal", "int8"), (name, types)
    return kept


@pytest.mark.parametrize("kind", trials.KINDS)
def test_no_integer_differs(kind):
    recorded, compared = trials.recorded(), 0
    for name, types in trials.uses(kind):
        for target in targets.TARGETS.values():
            older, what = target.name in trials.OLDER, f"{target.name} | {name} | {types}"
            seeds = trials.seeds(name, types, recorded["witnesses"], 10 if older else trials.TRIALS)
            results = accepted(target, name, types, seeds)
            compared += len(results)
            if older:
                assert (trials.digest(results.values()) if results else None) == recorded["digests"].get(what), what
                continue
            for seed, outputs in results.items():
                assert_runtime_agrees(target.name, outputs, name, types, seed)
    assert compared


@pytest.mark.parametrize("kind", trials.KINDS)
def test_every_row_is_reached_and_every_wrong_rule_is_exposed(kind):
    """The test above holds the right rule to the runtime on these very seeds, so it would fail on the wrong one."""
    reached = trials.rows_reached(kind)
    for target in targets.TARGETS.values():
        here = {trials.row_of(target, *use) for use in trials.uses(kind)}
        for row in target._rows:
            if row.kind == kind and row.arithmetic and targets.find_row(target, kind, row.types, row.traits) == row:
                assert row in here, target
    for row, (target, _) in reached.items():
        for swap, rule in trials.swaps(row).items():
            if not trials.has_no_effect(row, swap):
                label = trials.label(target, row, swap)
                assert trials.exposes(target, row, rule, *trials.recorded()["witnesses"][label]), label


@pytest.mark.parametrize("kind", shapes.KINDS)
def test_random_shapes_and_options(kind):
    types = sorted({types for _, types in trials.uses(kind) if types.startswith(("int8", "uint8", "int16"))})
    compared = 0
    for draw in range(int(os.environ.get("JQSIM_SHAPES", "2"))):
        fill = shapes.draw(kind, draw)
        for seed, target in itertools.product(range(4 * draw, 4 * draw + 4), targets.ALIASES):
            use = kind, types[-1 - draw % len(types)], seed, fill
            if (outputs := trials.compute(jq.target(target), *use)) is not None:
                assert_runtime_agrees(target, outputs, *use)
                compared += 1
    assert compared


def test_every_operator_has_cases():
    assert {row.kind for target in targets.TARGETS.values() for row in target._rows} == set(trials.KINDS)


def test_names():
    pinned = {"tflm": "tflm@2026-10-23", "litert-ref": "litert-ref@2.4", "litert-xnnpack": "litert-xnnpack@2.4"}
    assert {name: jq.target(name).name for name in pinned} == pinned
    with pytest.raises(jq.Error, match="Did you mean 'litert-ref'"):
        jq.target("litert_ref")
