"""`jq.sensitivity` and `jq.choose_rules`."""

import itertools
import re

import numpy as np
import pytest
from float_models import decibels, outputs_of, rows
from hypothesis import given
from hypothesis import strategies as st

import jqsim as jq
from jqsim.analysis import budget
from jqsim.analysis.memory import arena
from jqsim.engine.model import contents
from jqsim.formats.tflite.writer import write

X = rows((48,), 64)
WEIGHTS = {name: {"w": rows((48,), 48, seed)} for seed, name in enumerate(["loud.one", "quiet"], 1)}
WEIGHTS["quiet"]["w"] /= 10


def network(weights, x):
    return x @ weights["loud.one"]["w"] + x @ weights["quiet"]["w"]


def frozen(rules):
    return jq.prepare(network, X, variables=WEIGHTS, rules=rules).freeze()


def nearness(model):
    return decibels(outputs_of(model, X)[0], network(WEIGHTS, X))


def test_sensitivity_predicts_what_a_rule_costs():
    costs = jq.sensitivity(network, X, variables=WEIGHTS)
    assert costs["loud.one"].weights["int4"] == pytest.approx(
        nearness(frozen([jq.Rule("loud.*", weights="int4")])), abs=0.5
    )
    assert costs["quiet"].weights["int4"] == pytest.approx(costs["loud.one"].weights["int4"] + 20, abs=1)
    assert all(cost.activations["int16"] > cost.activations["int8"] + 15 for cost in costs.values())
    assert re.search(r"quiet +2,304( +\d+\.\d){4}", str(costs)) and not costs["add"].weights


def test_the_rules_fit_beat_uniform_ones_and_can_be_pasted():
    narrow = frozen([jq.Rule(weights="int4")])
    flash = len(write(frozen([jq.Rule("loud.*", weights="int4")]))) + 32  # This has room for one layer at int8.
    rules = jq.choose_rules(network, X, variables=WEIGHTS, flash=flash)
    assert eval(str(rules)) == rules == [jq.Rule("quiet", weights="int4")]
    assert len(write(frozen(rules))) <= flash < len(write(frozen([])))
    assert nearness(frozen(rules)) > nearness(narrow) + 10

    with pytest.raises(jq.Error, match=f"at least {len(write(narrow)):,} bytes of flash"):
        jq.choose_rules(network, X, variables=WEIGHTS, flash=1000)
    least = arena(contents(frozen([])).graph).bytes
    with pytest.raises(jq.Error, match=f"at least {least:,} bytes of RAM"):
        jq.choose_rules(network, X, variables=WEIGHTS, ram=100)
    with pytest.raises(jq.Error, match="flash within that RAM"):  # TFLite Micro unpacks int4 weights into its arena.
        jq.choose_rules(network, X, variables=WEIGHTS, flash=flash, ram=least)
    with pytest.raises(jq.Error, match="positive number of bytes"):
        jq.choose_rules(network, X, variables=WEIGHTS, flash="200k")


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 50)), max_size=7), st.integers(1, 150))
def test_the_knapsack_is_optimal(items, room):
    sizes, values = ({str(i): item[side] for i, item in enumerate(items)} for side in (0, 1))
    subsets = (subset for count in range(len(items) + 1) for subset in itertools.combinations(sizes, count))
    best = max(sum(map(values.get, subset)) for subset in subsets if sum(map(sizes.get, subset)) <= room)
    chosen = budget._knapsack(sizes, values, room)
    assert sum(map(values.get, chosen)) == best and np.sum([sizes[name] for name in chosen]) <= room
