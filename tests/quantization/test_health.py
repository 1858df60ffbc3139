"""The health check names what has ruined a model, and `qat.noise` measures it."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from float_models import decibels, rows

import jqsim as jq

X = rows((8,), 256)
W = {"a": rows((8,), 8, 1) / 3, "b": rows((4,), 8, 2) / 3}


def mlp(w, x):
    return jax.nn.relu(x @ w["a"]) @ w["b"]


def with_value(x, where, value):
    x = x.copy()
    x[where] = value
    return x


def warning_from(model, x, variables=W, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")  # Other libraries warn too, at times that depend on the tests before.
        warnings.simplefilter("always", UserWarning)
        jq.prepare(model, x, variables=variables, **options)
    assert [found.category for found in caught] in ([], [jq.QuantizationWarning])
    assert all(found.filename == __file__ for found in caught)
    return "".join(str(found.message) for found in caught)


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_an_outlier_is_named_by_its_row_and_the_advice_works(method):
    x = with_value(X, (201, 3), 9999)
    text = warning_from(mlp, x, method=method)
    assert "at fault is 'input0'" in text and "row 201 " in text and "9999" in text and "percentile=99.5." in text
    assert not warning_from(mlp, x, method="percentile", percentile=99.5)
    qat = jq.prepare(mlp, x, variables=W, method="percentile", percentile=99.5)
    assert decibels(qat(X), mlp(W, X)) > 24


def test_outliers_are_found_in_a_stream_of_batches():
    batches = [with_value(X, (7, 0), -5000) if i in (9, 10) else X for i in range(12)]
    batches[9] = batches[9] * 1.01
    assert f"row {9 * 256 + 7} of the calibration data" in warning_from(mlp, iter(batches))


UNITS = np.float32([1, 1, 1000, 1, 1, 1, 1, 1])
CAUSES = {
    "zeros": (np.zeros_like(X), W, {}, "'input0' is constant"),
    "one row repeated": (X[[0] * 256], W, {}, "'input0' is constant"),
    "units": (X * UNITS, {**W, "a": W["a"] / UNITS[:, None]}, {}, "columns are in unlike units.*column 2 reaches"),
    "a hidden channel": (
        X,
        {"a": W["a"] * UNITS, "b": W["b"] / UNITS[:, None]},
        {},
        "layer at fault is 'a'.*channel 2",
    ),
    "an output channel": (X, {**W, "b": W["b"] * UNITS[:4]}, {}, "in channels 0, 1 and 3.*layer at fault is 'b'"),
    "an offset": (X + 2000, {**W, "a": W["a"] - W["a"].mean(0)}, {}, "'input0'.*Subtract the mean"),
    "a percentile": (X, W, {"method": "percentile", "percentile": 60}, "clips it to.*Raise the percentile"),
    "a pin": (X, W, {"rules": [jq.Rule("input0", scale=1 / 255, zero_point=-128)]}, r"pins its range to \[0, 1\]"),
    "a head of zeros": (X, {**W, "b": 0 * W["b"]}, {}, "'b' is the same on every calibration row.*will clip"),
}


@pytest.mark.parametrize("name", CAUSES)
def test_the_cause_is_named(name):
    x, variables, options, expected = CAUSES[name]
    assert re.search(expected, warning_from(mlp, x, variables, **options))


def heads(w, x):
    return 640 * jax.nn.sigmoid(x @ w["a"]), jax.nn.sigmoid(x @ w["b"])


def test_boxes_that_drown_the_scores():
    text = warning_from(lambda w, x: jnp.concatenate(heads(w, x), 1), X)
    assert "channels 8, 9, 10 and 11" in text and "separate outputs" in text
    text = warning_from(lambda w, x: jnp.concatenate(heads(w, x), 1).reshape(-1, 6, 2), X)
    assert "along axis 1, is mostly error in channels 4 and 5" in text
    assert not warning_from(heads, X)
    for found, expected in zip(jq.prepare(heads, X, variables=W)(X), heads(W, X), strict=True):
        assert decibels(found, expected) > 40


def test_narrow_widths_are_no_surprise_but_hide_no_outlier():
    rules = [jq.Rule(".*", weights="binary"), jq.Rule("a", activations="int2")]
    assert not warning_from(mlp, X, rules=rules)
    assert "row 5 " in warning_from(mlp, with_value(X, (5, 0), 1e4), rules=rules)


def test_an_outlier_is_noticed_behind_a_softmax_that_is_nearly_uniform():
    x = with_value(X, (9, 0), 9999)
    assert "row 9 " in warning_from(lambda w, x: jax.nn.softmax(mlp(w, x) / 10), x)


def test_rare_classes_and_quiet_channels_are_no_fault():
    def model(w, x):
        probabilities = jax.nn.softmax(x @ w["b"] - np.float32([0, 0, 0, 9]))
        return probabilities, jax.nn.relu(x @ w["a"] - np.float32(UNITS > 1) * 2)

    assert not warning_from(model, X)


def test_a_closure_that_hides_the_weights():
    with pytest.warns(UserWarning, match='No weight of this model will train.*kwargs={"train": False}'):
        jq.prepare(lambda x: mlp(W, x), X)
    with pytest.warns(UserWarning, match="No weight of this model will train"):
        jq.prepare(lambda unused, x: mlp(W, x), X, variables=W)
    assert not warning_from(lambda x: mlp(W, x), X, None, rules=[jq.Rule(frozen=True)])


def test_noise_by_layer():
    variables = {**W, "b": W["b"] * np.float32([1, 0.1, 1, 1])}
    qat, x = jq.prepare(mlp, X, variables=variables), with_value(X, (slice(16), 0), 10)
    noise, expected = qat.noise(x), mlp(variables, x)
    assert list(noise) == ["input0", "a", "b"] and noise["input0"].clipped == 16 / x.size
    assert noise["b"].sqnr_db == pytest.approx(decibels(qat(x), expected), abs=0.01)
    by_channel = [decibels(qat(X)[:, i], mlp(variables, X)[:, i]) for i in range(4)]
    last = qat.noise(X)["b"]
    assert (last.worst_channel, last.worst_channel_db) == (1, pytest.approx(min(by_channel), abs=0.01))
    assert str(noise).splitlines()[2].split()[:3] == ["input0", f"{noise['input0'].sqnr_db:.1f}", "0.78%"]
    with pytest.raises(jq.Error, match="at least one row"):
        qat.noise(X[:0])
