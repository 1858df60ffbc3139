"""`jqsim run --raw`, which applies a run's preprocessing."""

import json
from pathlib import Path

import numpy as np
import pytest
from files import classifier
from oracles import assert_same

import jqsim as jq

CODES = classifier().rows[0][:, 0]
OFFSET, DIVISOR = np.arange(6) * 1000 + 500, np.arange(1, 7) * 100
RAW = CODES * np.arange(1, 7) * 3 + OFFSET  # The input's scale is 0.03, so these whole numbers stand for CODES.


def write_recipe(task="classification", classes=("ant", "bee", "cat"), **changes):
    recipe = {
        "format_version": 1,
        "task": task,
        "classes": classes,
        "columns": [],
        "input": {"scale": float(np.float32(0.03)), "offset": OFFSET.tolist(), "divisor": DIVISOR.tolist()} | changes,
        "output": {"offset": [10, 20, 30], "divisor": [256]},
    }
    Path("preprocessing.json").write_text(json.dumps(recipe))


@pytest.fixture
def expected(jqsim):
    """The outputs of model.tflite on RAW."""
    write_recipe()
    return np.asarray(jq.load(classifier().save(Path("model.tflite")))(CODES))


@pytest.mark.parametrize("dtype", ["float64", "int16"])
def test_raw_rows_are_right_with_the_option_and_draw_a_message_without(jqsim, expected, dtype):
    np.savez("raw.npz", x=RAW.astype(dtype), y=expected.argmax(1))
    status, out, _ = jqsim("run", "model.tflite", "raw.npz", "--labels", "raw.npz", "--raw", "--output", "y.npz")
    assert (status, "(16 of 16)" in out, np.load("y.npz").files) == (0, True, ["output0"])
    assert_same(np.load("y.npz")["output0"], expected)
    assert "preprocessing.json was not applied. If" in "".join(jqsim("run", "model.tflite", "raw.npz")[1:])
    np.save("names.npy", ["ant"] * 16)
    assert "add --raw" in jqsim("run", "model.tflite", "raw.npz", "--labels", "names.npy")[2]
    np.savez("test.npz", inputs=CODES)
    assert "--raw" not in jqsim("run", "model.tflite", "test.npz")[1]


def test_a_model_that_was_saved_with_other_port_types_takes_the_same_rows(jqsim, expected):
    np.save("raw.npy", RAW)
    assert jqsim("export", "model.tflite", "float.tflite", "--input-type", "float32")[0] == 0
    assert jqsim("run", "float.tflite", "raw.npy", "--raw", "--output", "y.npz")[0] == 0
    assert_same(np.load("y.npz")["output0"], expected)


@pytest.mark.parametrize(
    ("classes", "dtype"), [(["ant", "bee", "cat"], "U"), (["1", "2", "3"], "f"), (["7", "0", "x"], "S")]
)
def test_labels_are_those_of_the_training_data(jqsim, expected, classes, dtype):
    write_recipe(classes=classes)
    np.savez("raw.npz", x=RAW, y=np.array(classes).astype(dtype)[expected.argmax(1)])
    assert "(16 of 16)" in jqsim("run", "model.tflite", "raw.npz", "--labels", "raw.npz", "--raw")[1]
    np.save("y.npy", np.zeros(16).astype(dtype))
    assert "Give one of the run's classes" in jqsim("run", "model.tflite", "raw.npz", "--labels", "y.npy", "--raw")[2]


def test_a_regression_gives_its_targets_units_too(jqsim, expected):
    write_recipe("regression", [])
    np.save("raw.npy", RAW)
    assert jqsim("run", "model.tflite", "raw.npy", "--raw", "--output", "y.npz")[0] == 0
    assert_same(np.load("y.npz")["output0:raw"], np.float32(expected + np.array([138, 148, 158])))


@pytest.mark.parametrize(
    "changes",
    [{"scale": 0.5}, {"divisor": [0]}, {"offset": [1, 2, 3, 4]}, {"offset": [None]}, {"offset": "1,5"}],
    ids=str,
)
def test_the_preprocessing_of_another_model_is_refused(jqsim, expected, changes):
    write_recipe(**changes)
    np.save("raw.npy", RAW)
    status, _, error = jqsim("run", "model.tflite", "raw.npy", "--raw")
    assert (status, "is damaged, or is not that of model.tflite" in error) == (2, True)
