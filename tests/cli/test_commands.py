"""`jqsim run`, `inspect` and `diff`, and the checks before a save."""

import itertools
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import runtimes
from cases import Trial
from files import classifier, dense
from oracles import assert_same

import jqsim as jq
from jqsim.cli import display


@pytest.fixture
def model(jqsim):
    """m.tflite, with 16 rows of codes in x.npy."""
    file = classifier()
    np.save("x.npy", file.rows[0][:, 0])
    return jq.load(file.save(Path("m.tflite")))


def test_run_writes_outputs_layers_and_accuracy(jqsim, model):
    x = np.load("x.npy")
    labels = np.asarray(model(x)).argmax(1)
    labels[:4] = (labels[:4] + 1) % 3
    np.savez("data.npz", x=x, y=labels)
    options = "--labels data.npz --output y.npz --tensor hidden --accumulator all"
    status, out, error = jqsim("run", "m.tflite", "data.npz", *options.split())
    assert (status, error, "Accuracy: 75.00% (12 of 16)" in out) == (0, "", True)
    found = np.load("y.npz")
    assert found.files == ["output0", "hidden", "hidden:accumulator", "logits:accumulator"]
    assert_same(found["output0"], model(x))
    assert_same(found["logits:accumulator"], model.accumulators(x)["logits"])


def test_run_quantizes_floats_by_the_targets_rule_and_says_what_saturated(jqsim):
    dense([0], (1, 1, 1), weight=1).save(Path("m.tflite"))
    np.save("x.npy", [0.5, 2.5, 127.4, 127.6, -np.inf])
    for target, codes in [("tflm", [1, 3, 127, 127, -128]), ("litert-xnnpack", [0, 2, 127, 127, -128])]:
        _, out, _ = jqsim("run", "m.tflite", "x.npy", "--target", target, "--output", "y.npz")
        assert np.load("y.npz")["output0"].ravel().tolist() == codes
        assert "2 of 5 values saturated (40.00%)" in out


def test_run_takes_several_inputs_in_either_form_and_a_sequence(jqsim):
    file = Trial("sub", "int8", 0)
    a, b = (x[:, 0] for x in file.rows)
    expected = jq.load(file.save(Path("m.tflite")))(a, b)
    np.save("a.npy", a), np.save("b.npy", np.asfortranarray(b).astype(">i4")), np.savez("ab.npz", input1=b, input0=a)
    for files in (["a.npy", "b.npy"], ["ab.npz"]):
        assert jqsim("run", "m.tflite", *files, "--output", "y.npz")[0] == 0
        assert_same(np.load("y.npz")["output0"], expected)
    Trial("read_variable", "int8", 0).save(Path("m.tflite"))
    np.save("x.npy", a[0, :, :9])
    jqsim("run", "m.tflite", "x.npy", "--sequence", "--output", "y.npz")
    assert_same(np.load("y.npz")["output0"][1:], a[0, :-1, :9])


def test_long_work_shows_a_bar(jqsim, model, monkeypatch):
    monkeypatch.setattr(display, "_BAR_DELAY", -1)
    np.save("x.npy", np.zeros((20000, 6), np.int8))
    assert "20000/20000" in jqsim("run", "m.tflite", "x.npy")[2]


def test_a_terminal_shows_the_bar_before_the_first_batch_has_compiled(monkeypatch, capsys):
    monkeypatch.setattr(display, "_BAR_DELAY", 0)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with display.progress("Rows", 5):
        for timer in (thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)):
            timer.join()
    assert "compiling" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("array", "arguments", "message"),
    [
        (np.zeros((2, 5), np.int8), "run m.tflite a.npy", "must have shape (rows, 6), not (2, 5)"),
        (np.zeros((6, 2), np.int8), "run m.tflite a.npy", "must have shape (rows, 6)"),
        (np.full((2, 6), np.nan), "run m.tflite a.npy", "NaN"),
        (np.zeros((0, 6)), "run m.tflite a.npy", "at least one row"),
        (np.zeros((2, 6), np.uint8), "run m.tflite a.npy", "takes int8 codes"),
        (np.full((2, 6), 128), "run m.tflite a.npy", "from 128 to 128"),
        (np.array([{}]), "run m.tflite a.npy", "Python objects"),
        (np.zeros(15), "run m.tflite x.npy --labels a.npy", "Give 16 class indices"),
        (np.full(16, 3), "run m.tflite x.npy --labels a.npy", "from 0 to 2"),
        (0, "run m.tflite m.tflite", "not a .npy or .npz"),
        (0, "run m.tflite none.npy", "Cannot read none.npy"),
        (0, "run m.tflite x.npy x.npy", "takes 1 input"),
        (0, "run m.tflite x.npy --output no/y.npz", "folder that exists"),
        (0, "run m.tflite x.npy --tensor hiden", "Did you mean 'hidden'"),
        (0, "run m.tflite x.npy --target xnnpack", "Unknown target"),
        (0, "diff m.tflite x.npy", "one of --targets"),
        (np.zeros((15, 3)), "diff m.tflite x.npy --observed a.npy", "needs 16 row(s)"),
        (np.full((16, 3), 0.5), "diff m.tflite x.npy --observed a.npy", "not int8 codes"),
    ],
)
def test_bad_input_gets_one_message(jqsim, model, array, arguments, message):
    np.save("a.npy", array)
    status, out, error = jqsim(*arguments.split())
    assert (status, out, error.count("\n"), message in error) == (2, "", 1, True), error


def test_inspect_gives_the_numbers_of_each_layer(jqsim, model):
    status, out, _ = jqsim("inspect", "m.tflite", "--json")
    report = json.loads(out)
    hidden, scale = report["layers"][0], jq.effective_scale(*np.float32([0.03, 0.004, 0.02]))
    assert (status, report["findings"], report["macs"], report["weight_bytes"]) == (0, [], 81, 81 + 48)
    assert (hidden["multipliers"], hidden["shifts"]) == ([int(scale.multiplier)], [int(scale.shift)])
    assert hidden["output"] == {
        "name": "hidden",
        "shape": [1, 9],
        "dtype": "int8",
        "scale": np.float32(0.02),
        "zero_point": -128,
    }
    # The extremes of a linear function are at corners, so the proven range is met exactly.
    sums = model.accumulators(np.int8([*itertools.product((-128, 127), repeat=6)]))["hidden"]
    assert hidden["accumulator_range"] == [sums.min(), sums.max()]
    assert 2 ** (hidden["accumulator_bits"] - 2) <= np.abs(sums).max() < 2 ** (hidden["accumulator_bits"] - 1)
    text = jqsim("inspect", "m.tflite")[1]
    assert all(word in text for word in ("fully_connected+relu", str(int(scale.multiplier)), "No problems found"))


def rescaled(file, index, scales):
    file.main["Tensors"][index]["Quantization"].update(Scale=np.float32(scales), ZeroPoint=np.zeros(len(scales), int))
    return file


FLAGGED = [
    (dense([2**31 - 9999], (1, 2**-25, 1), weight=127), "tflm", "warning", ["overflow"]),
    (dense([2**29], (1, 4, 1)), "tflm", "warning", ["overflow"]),
    (dense([-(2**31) + 1], (1, 2**-25, 1)), "tflm", "warning", ["saturated_bias"]),
    (rescaled(dense([0, 0], (1, 1, 1)), 0, [0, 1]), "litert-xnnpack", "warning", ["zero_scale"]),
    (rescaled(dense([0], (1, 1, 1)), 1, [2]), "tflm", "warning", ["bias_scale"]),
    (dense([0], (1, 256, 1)), "litert-xnnpack", "error", ["rejected"]),
    (rescaled(Trial("add", "int8", 0), 2, [1e-12]), "tflm", "error", ["rejected"]),
    (Trial("conv", "uint8", 1), "tflm", "error", ["unsupported"]),
    (Trial("depthwise_conv int32 bias", "int16*int8", 1), "tflm", "error", ["unsupported", "int32_bias"]),
    (Trial("depthwise_conv", "int16*int4", 1), "litert-ref", "error", ["unsupported", "int4_depthwise"]),
    (Trial("transposed_conv int32 bias", "int16*int8", 1), "litert-ref", "fault", ["int32_bias"]),
    (Trial("relu6 rescaled", "int8", 1), "tflm", "fault", ["relu6_scales"]),
    (Trial("concatenate unequal", "int16", 0), "tflm", "fault", ["concatenation_scales"]),
]


@pytest.mark.parametrize(("file", "target", "level", "codes"), FLAGGED, ids=[codes[-1] for *_, codes in FLAGGED])
def test_hazards_are_flagged_by_inspect_on_load_and_before_a_save(jqsim, file, target, level, codes):
    status, out, _ = jqsim("inspect", file.save(Path("m.tflite")), "--target", target, "--json")
    findings = json.loads(out)["findings"]
    assert (status, findings[0]["level"], [finding["code"] for finding in findings]) == (1, level, codes)
    assert f"({codes[-1]}): Layer" in jqsim("inspect", "m.tflite", "--target", target)[1]
    if level == "error":
        with pytest.raises(jq.Error):
            jq.load("m.tflite", target)
    elif level == "fault":
        with pytest.warns(UserWarning, match="m.tflite: Layer"):
            model = jq.load("m.tflite", target)
        with pytest.raises(jq.Error, match="does not write"):
            jq.save(model, "out.tflite")
    else:
        with pytest.warns(UserWarning, match="Layer 'layer'"):
            jq.save(jq.load("m.tflite", target), "out.tflite")
    assert Path("out.tflite").exists() == (level == "warning")


@pytest.mark.usefixtures("runtimes_installed")
def test_saving_gives_a_16x8_layer_the_bias_that_keeps_litert_from_overflowing(jqsim):
    file = dense(None, (1, 2**-18, 1), weight=127, x=32767, depth=1024, dtype="int16")
    with pytest.warns(UserWarning, match="no bias"):
        jq.save(jq.load(file.save(Path("m.tflite"))), "out.tflite")
    assert runtimes.run("litert-xnnpack", Path("out.tflite").read_bytes(), file.calls)[0].item() == 16256
    assert [jqsim("inspect", name)[0] for name in ("m.tflite", "out.tflite")] == [1, 0]


@pytest.fixture
def parting(jqsim):
    """A layer on which the targets part at two of three elements, and a LEAKY_RELU on which they agree."""
    file = dense([4, 5, 1], (1, 0.25, 1))
    file.add("LEAKY_RELU", file.outputs, file.tensor((1, 3), "int8", (1, 0), name="after"), Alpha=0.5)
    file.save(Path("m.tflite"))
    np.save("x.npy", np.zeros((2, 1), np.int8))


def test_diff_tells_a_layers_own_difference_from_the_inherited(jqsim, parting):
    status, out, _ = jqsim("diff", "m.tflite", "x.npy", "--targets", "tflm", "litert-xnnpack", "--json")
    report = json.loads(out)
    counts = [[layer[f"{part}differing"] for part in ("", "own_", "inherited_")] for layer in report["layers"]]
    assert (status, report["first_layer"], counts) == (1, "layer", [[4, 4, 0], [4, 0, 4]])
    example, keys = report["example"], ("accumulator", "multiplier", "shift", "unrounded", "rounding", "result")
    assert (example["layer"], example["row"], example["index"]) == ("layer", 0, [0, 1])
    worked = [[result[key] for key in keys] for result in example["results"]]
    assert worked == [[5, 2**30, 32, 1.25, "double", 2], [5, 2**30, 32, 1.25, "float32", 1]]
    assert (
        "first layer that differs is 'layer'"
        in jqsim("diff", "m.tflite", "x.npy", "--targets", "tflm", "litert-ref")[1]
    )
    status, out, _ = jqsim("diff", "m.tflite", "x.npy", "--targets", "tflm", "tflm@2026-10-09")
    assert (status, "No integer differs" in out) == (0, True)


def test_diff_finds_the_target_that_explains_a_dump_or_where_the_nearest_departs(jqsim, parting):
    np.save("y.npy", np.int8([1, 2, 1] * 2))
    status, out, _ = jqsim("diff", "m.tflite", "x.npy", "--observed", "y.npy")
    assert (status, "Explained exactly by tflm@2026-10-23, tflm@2026-10-09, cmsis-nn@" in out) == (0, True)
    np.savez("y.npz", output0=[[1, 1, 0], [1, 1, 9]], layer=[[1, 1, 0], [1, 1, 9]])
    status, out, _ = jqsim("diff", "m.tflite", "x.npy", "--observed", "y.npz", "--json")
    report = json.loads(out)
    assert (status, report["explained_by"], report["nearest"]) == (1, [], "litert-ref@2.4")
    assert [report["example"][key] for key in ("layer", "row", "index", "observed")] == ["layer", 1, [0, 2], 9]
    assert "The observed value is 9." in jqsim("diff", "m.tflite", "x.npy", "--observed", "y.npz")[1]


def test_diff_of_a_sequence(jqsim):
    file = Trial("read_variable", "int8", 0)
    np.save("x.npy", file.rows[0][:, 0])
    np.save("y.npy", jq.load(file.save(Path("m.tflite"))).sequence(file.rows[0][:, 0])[0])
    status, out, _ = jqsim("diff", "m.tflite", "x.npy", "--observed", "y.npy")
    assert (status, "add --sequence" in out) == (1, True)
    assert jqsim("diff", "m.tflite", "x.npy", "--observed", "y.npy", "--sequence")[0] == 0


def test_any_tensor_with_a_scale_for_each_channel_that_is_not_a_weight_is_refused(jqsim, model):
    for index, shape, is_output in [(1, 9, True), (2, 9, True), (0, 6, False), (3, 9, False), (7, 3, False)]:
        file = rescaled(classifier(), index, np.full(shape, 0.004))
        file.outputs += [index] * is_output
        with pytest.raises(jq.Error, match=r"a scale for each channel|must have one scale"):
            jq.load(file.save(Path("m.tflite")))
        status, out, error = jqsim("inspect", "m.tflite")
        assert status and "No problems" not in out and "scale" in out + error
        for command in ("run m.tflite x.npy", "diff m.tflite x.npy --observed x.npy", "export m.tflite m.tosa"):
            assert jqsim(*command.split())[0] == 2


@pytest.mark.parametrize(
    ("file", "output", "message"),
    [
        (dense([0], (1, 1, 1), dtype="int16"), 1, "a layer's 64-bit bias"),
        (rescaled(dense([0], (1, 1, 1)), 0, [0]), 0, "has scale 0"),
    ],
)
def test_a_constant_that_only_its_layer_can_use_is_refused_as_an_output(jqsim, file, output, message):
    file.outputs = [output]
    with pytest.raises(jq.Error, match=message):
        jq.load(file.save(Path("m.tflite")))
    assert message in jqsim("inspect", "m.tflite")[2]
