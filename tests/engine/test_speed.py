"""What only makes a frozen model faster must change no integer."""

import dataclasses

import jax
import numpy as np
import pytest
import reference
from files import classifier, dense
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same, tflm

import jqsim as jq
from jqsim.engine import execution, schedule
from jqsim.engine.model import contents, numbers
from jqsim.numerics.multiplier import Multiplier
from jqsim.numerics.rescale import RUNTIME_ROUNDINGS

LARGEST = 2**29 - 1
apply = jax.jit(Multiplier.__call__)


@pytest.mark.oldest
@pytest.mark.parametrize("rule", RUNTIME_ROUNDINGS)
@given(
    st.sampled_from([0, 2**30, 3 << 29, 2**31 - 1]) | st.integers(2**30, 2**31 - 1),
    st.sampled_from([31, 32, 33, 59, 60, 61, 62]) | st.integers(31, 62),
    st.integers(0, LARGEST),
)
def test_the_high_word_gives_each_rule_at_ties_and_extremes(rule, multiplier, shift, near):
    tie = ((2 * (near * multiplier >> shift) + 1) << (shift - 1)) // max(multiplier, 1)
    x = [
        sign * min(max(at + step, 0), LARGEST) for at in (0, tie, LARGEST) for step in range(-2, 3) for sign in (1, -1)
    ]
    scale = Multiplier(np.int32(multiplier), np.int32(shift), rule).up_to(LARGEST)
    assert scale.high_word
    assert apply(scale, np.int32(x)).tolist() == [reference.rescale(v, multiplier, shift, rule) for v in x]


@pytest.mark.parametrize(
    ("ratio", "largest", "shortened"),
    [(0.375, 300, True), (1.5, 80, False), (2e-7, LARGEST, True), (2e-7, LARGEST + 2, False), (5e-8, 2**31 - 1, False)],
)
def test_a_layer_rescales_by_the_high_word_only_where_that_is_exact(ratio, largest, shortened, tmp_path):
    ties = np.rint((np.arange(-120, 120) + 0.5) / np.float64(np.float32(ratio)))
    sums = np.r_[ties - 1, ties, ties + 1, -largest, largest].clip(-largest, largest).astype(np.int32)
    file = dense(sums, (1, ratio, 1), conv=True)
    model, x = jq.load(file.save(tmp_path / "m.tflite")), file.rows[0][0]
    ((setup,),) = numbers(model).setups.values()
    assert bool(setup.multipliers[0].high_word) == shortened
    (expected,) = tflm(file.bytes(), [x])
    assert_same(model(x), expected)
    if ratio == 0.375:
        wrong = dataclasses.replace(model, target=model.target.replace(rounding="single"))
        assert (wrong(x) != expected).any()


@pytest.fixture
def model_and_rows(tmp_path):
    model = jq.load(classifier().save(tmp_path / "m.tflite"))
    return model, np.random.default_rng(0).integers(-128, 128, (1100, *model.inputs[0].shape[1:]), np.int8)


@pytest.mark.oldest
def test_every_schedule_gives_the_runtimes_integers(model_and_rows, monkeypatch, tmp_path):
    """The rows make one chunk, a share for each core, shallow blocks, and deep blocks with a ragged end."""
    (model, x), plans = model_and_rows, set()
    graph, (expected,) = contents(model).graph, tflm((tmp_path / "m.tflite").read_bytes(), [x])
    monkeypatch.setattr(schedule, "CHUNK_ELEMENTS", 48 * max(graph.tensors[i].size for i in graph.activations))
    monkeypatch.setattr(schedule, "_CALL_ELEMENTS", 1)
    for count in (1, 3, 37, 1099):
        plans.add(schedule.schedule(graph, graph.outputs, count, None, serial=False, optimize=True)[:2])
        assert_same(model(x[:count]), expected[:count])
    assert len(plans) == 4


@pytest.mark.oldest
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's code skips the optimizer")
def test_a_few_rows_skip_the_optimizer_until_they_have_done_enough_work(model_and_rows, monkeypatch):
    (model, x), chosen = model_and_rows, []
    graph = contents(model).graph
    monkeypatch.setattr(schedule, "_computed", type(schedule._computed)())
    monkeypatch.setattr(schedule, "QUICK_ELEMENTS", 2 * sum(graph.tensors[i].size for i in graph.activations))
    compiled = execution.compiled
    monkeypatch.setattr(execution, "compiled", lambda options: chosen.append(options) or compiled(options))
    outputs = [model(x[:1]) for _ in range(4)]
    assert [options == schedule.QUICK for options in chosen] == [True, True, False, False]
    assert_same(outputs[0], outputs[3])


def test_a_model_gives_the_same_inside_jit_as_a_constant_and_as_an_argument(model_and_rows):
    model, x = model_and_rows
    assert_same(jax.jit(lambda x: model(x))(x), model(x))
    assert_same(jax.jit(lambda model, x: model(x))(model, x), model(x))
