"""Every operator, type and target, on random files of one operator, against the runtime or its recorded outputs."""

import dataclasses
import itertools
import os

import devices
import pytest
import readback
import runtimes
import shapes
import trials
from oracles import assert_same, assert_tosa_gives

import jqsim as jq
from jqsim import targets
from jqsim.engine.execution import Request, execute
from jqsim.engine.model import numbers, out_of_range
from jqsim.formats.tosa.fitness import under_tosa

pytestmark = pytest.mark.usefixtures("runtimes_installed")


@pytest.fixture(scope="module", params=trials.KINDS)
def kind(request):
    """The tests of one operator run one after another, and so share its compiled code."""
    return request.param


def assert_tosa_agrees(target, outputs, *use):
    """Where the reference model finds a value undefined, so must jqsim; smaller inputs are then compared."""
    trial, _, model = trials.built(*use)
    model, graph = dataclasses.replace(model, target=target), model._graph
    try:
        assert_tosa_gives(model, trial.calls, outputs, (target.name, use))
    except runtimes.Rejected as error:
        feeds = dict(zip(graph.inputs, trial.rows, strict=True))
        assert "UNPREDICTABLE" in str(error) and out_of_range(under_tosa(model), feeds), (target.name, use)
        feeds = {index: x >> 2 for index, x in feeds.items()}
        if not out_of_range(under_tosa(model), feeds):
            outputs, _ = execute(Request(graph, graph.outputs), numbers(model), feeds)
            assert_tosa_gives(model, list(zip(*feeds.values(), strict=True)), outputs, (target.name, use))


def assert_vela_agrees(target, *use):
    """Gives how many numbers were found. A layer that Vela leaves to the CPU, or that is refused, has none."""
    _, data, model = trials.built(*use)
    found = trials.findings(jq.target(target), *use)
    if found.keys() & {"unsupported", "rejected"} or (compiled := readback.Compiled.of(data, target)).on_cpu:
        return 0
    checks = list(readback.checks(compiled, model, target))
    assert all(checks) or "vela_multiplier" in found, (target, use)
    return len(checks)


def assert_runtime_agrees(target, outputs, *use):
    trial, data, model = trials.built(*use)
    for found, expected in zip(
        outputs, runtimes.run(target, data, trial.calls, bool(model._graph.states)), strict=True
    ):
        assert_same(found, expected.reshape(found.shape), f"{target} {use}")


def as_on_this_processor(target, name, types, seeds):
    """XNNPACK's int4 sums wrap at 28 bits on some processors and at 32 on others. One must explain every seed."""
    row = trials.row_of(target, name, types)
    wide = trials.swapped(target, row, row.kernel.but(accumulator_bits=32))
    try:
        for seed, outputs in accepted(target, name, types, seeds).items():
            assert_runtime_agrees(target.name, outputs, name, types, seed)
    except AssertionError:
        return accepted(wide, name, types, seeds)
    return accepted(target, name, types, seeds)


def accepted(target, name, types, seeds):
    """The seeds whose scales jqsim accepts, with its outputs. It must accept most, or the test would show little."""
    row = trials.row_of(target, name, types)
    found = {seed: trials.compute(target, name, types, seed) for seed in seeds} if row and row.kernel else {}
    kept = {seed: outputs for seed, outputs in found.items() if outputs is not None}
    bare_estimate = found and row.kernel.name == "estimate" and name.endswith("float")
    if bare_estimate or (name, types) == ("concatenate unequal", "int8"):
        return kept
    assert len(kept) > len(found) / 2 or not found, (name, types)
    return kept


def test_no_integer_differs(kind):
    recorded, compared = trials.recorded(), 0
    for target in trials.RUNTIMES:
        for name, types in trials.telling_uses(kind, target):
            older, what = target.name in trials.OLDER, f"{target.name} | {name} | {types}"
            seeds = trials.seeds(
                name, types, recorded["witnesses"], len(trials.FIRST_SEEDS) if older else trials.TRIALS
            )
            results = accepted(target, name, types, seeds)
            compared += len(results)
            if older:
                assert (trials.digest(results.values()) if results else None) == recorded["digests"].get(what), what
                continue
            if results and trials.row_of(target, name, types).kernel.arithmetic.accumulator_bits == 28:
                results = as_on_this_processor(target, name, types, seeds)
            for seed, outputs in results.items():
                assert_runtime_agrees(target.name, outputs, name, types, seed)
    assert compared


def test_the_recorded_devices(kind):
    """Where the runtime on the device differs from that of the nearest other target, that target must fail."""
    compared = 0
    for target, nearest in (map(jq.target, pair) for pair in devices.NEAREST.items()):
        for label, use in devices.uses(kind, target):
            if entry := devices.recorded()[label]:
                seeds, digest, exposing = entry
                assert trials.digest(trials.compute(target, *use(seed)) for seed in seeds) == digest, label
                compared += 1
                for seed in exposing:
                    right, wrong = (trials.compute(t, *use(seed)) for t in (target, nearest))
                    assert seed in seeds and trials.digest([wrong]) != trials.digest([right]), label
    # These are the same on every build of TFLite Micro, and LiteRT on Arm lacks them or is not reproduced.
    assert compared or kind in (*trials.SIGNAL, "circular_buffer", "l2_pool", "sin", "cos")


@pytest.mark.oldest
@pytest.mark.parametrize("operator", trials.UNTRAINABLE)
def test_state_branches_and_loops_on_the_oldest_jax_too(operator):
    """`test_fine_tuning.py` runs all the other operators there."""
    target = jq.target("tflm")
    name, types = next(iter(trials.uses(operator, [target])))
    for seed, outputs in accepted(target, name, types, range(3)).items():
        assert_runtime_agrees(target.name, outputs, name, types, seed)


def test_every_row_is_reached_and_every_wrong_rule_is_exposed(kind):
    """The test above holds the right rule to the runtime on these very seeds, so it would fail on the wrong one."""
    reached = trials.rows_reached(kind)
    for target in trials.RUNTIMES:
        here = {trials.row_of(target, *use) for use in trials.uses(kind)}
        for row in target._rows:
            if row.kind == kind and row.kernel and targets.look_up(target, kind, row.types, row.traits) == row:
                assert row in here, target
    for row, (target, _) in reached.items():
        for swap, rule in trials.swaps(row).items():
            if not trials.has_no_effect(row, swap):
                label = trials.label(target, row, swap)
                assert trials.exposes(target, row, rule, *trials.recorded()["witnesses"][label]), label


def test_arm_targets(kind, arm_tools_installed):
    recorded, compared = trials.recorded()["digests"], 0
    for target, name, types, seeds, calls in trials.on_cmsis_nn(kind):
        results = [[y[:calls] for y in trials.compute(target, name, types, seed)] for seed in seeds]
        assert trials.digest(results) == recorded[f"{target.name} | {name} | {types}"], (target.name, name, types)
        compared += 1
    for target in map(jq.target, ("tosa", "tosa-single")):
        for name, types in trials.arm_uses(kind, target):
            for seed, outputs in accepted(target, name, types, trials.seeds(name, types, {})).items():
                assert_tosa_agrees(target, outputs, name, types, seed)
                compared += 1
    for turn, target in enumerate(("ethos-u55", "ethos-u85")):
        seeds = trials.first_seeds(max(trials.TRIALS, 2))[turn::2]  # Vela derives most numbers alike for the two.
        for name, types in trials.telling_uses(kind, jq.target(target)):
            row, found = trials.row_of(jq.target(target), name, types), 0
            if row and row.kernel and row.kernel.name != "plain" and types != "float32":
                found = sum(assert_vela_agrees(target, name, types, seed) for seed in seeds)
                on_cpu = (target, kind) == ("ethos-u55", "transposed_conv")  # At these strides.
                assert found or row.kernel.arithmetic.scaling != "vela" or on_cpu, (target, name, types)
    assert compared or not any(trials.uses(kind, [jq.target("tosa")]))


def test_another_targets_model_is_exported_to_tosa_exactly_or_refused(kind, arm_tools_installed):
    uses, exported = list(trials.uses(kind, [jq.target("tosa")])), 0
    for (name, types), target, seed in itertools.product(uses, trials.RUNTIMES[1::3], (2, 3)):
        try:
            under_tosa(dataclasses.replace(trials.built(name, types, seed)[2], target=target))
        except jq.Error:
            continue
        assert_tosa_agrees(target, trials.compute(target, name, types, seed), name, types, seed)
        exported += 1
    # TOSA's own average and resize round in ways that neither of those targets does.
    assert bool(exported) == (bool(uses) and kind not in ("average_pool", "resize_bilinear"))


@pytest.mark.parametrize("family", shapes.KINDS)
def test_random_shapes_and_options(family, arm_tools_installed):
    types = sorted({types for _, types in trials.uses(family) if types.startswith(("int8", "uint8", "int16"))})
    compared, signed = 0, [name for name in types if name.startswith("int")]
    for draw in range(int(os.environ.get("JQSIM_SHAPES", "2"))):
        fill = shapes.draw(family, draw)
        seeds = range(3 * draw, 3 * draw + 3)
        for seed, target in itertools.product(seeds, ("tflm", "litert-ref", "litert-xnnpack")):
            use = family, types[-1 - draw % len(types)], seed, fill
            if (outputs := trials.compute(jq.target(target), *use)) is not None:
                assert_runtime_agrees(target, outputs, *use)
                compared += 1
        for seed in seeds:
            use = family, signed[-1 - draw % len(signed)], seed, fill
            if (outputs := trials.compute(jq.target("tosa"), *use)) is not None:
                assert_tosa_agrees(jq.target("tosa"), outputs, *use)
            assert_vela_agrees(("ethos-u55", "ethos-u85")[seed % 2], *use)
    assert compared


def test_every_operator_has_cases():
    assert {row.kind for target in targets.TARGETS.values() for row in target._rows} == {*trials.KINDS, "conv_3d"}


def test_names():
    pinned = {"tflm": "tflm@2026-10-23", "litert-ref": "litert-ref@2.4", "litert-xnnpack": "litert-xnnpack@2.4"}
    pinned |= {name: f"{name}@2026-07-15" for name in ("cmsis-nn", "cmsis-nn-single")}
    pinned |= {"tosa": "tosa@1.0", "tosa-single": "tosa-single@1.0", "ethos-u85": "ethos-u85@5.2"}
    pinned |= {"ethos-u55": "ethos-u55@5.2", "ethos-u65": "ethos-u55@5.2"}
    pinned |= {"tflm-single": "tflm-single@2026-10-23", "cmsis-nn-tflm-single": "cmsis-nn-tflm-single@2026-07-15"}
    pinned |= {name: f"{name}@2.4" for name in ("litert-arm64", "litert-cortex-a53")} | {"esp-nn": "esp-nn@1.4"}
    assert {name: jq.target(name).name for name in pinned} == pinned
    with pytest.raises(jq.Error, match="Did you mean 'litert-ref'"):
        jq.target("litert_ref")
