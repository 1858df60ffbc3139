"""`jqsim quantize`, and `jqsim train` on a float file."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from files import classifier
from float_files import Subgraph, decibels, on_litert
from onnx_files import Graph
from oracles import tflm
from PIL import Image

import jqsim as jq
from jqsim.training.run import budgeting, loop, post_training

pytestmark = pytest.mark.usefixtures("compiled_once", "runtimes_installed")
HOSTILE = "<b>[red]\x1b[2J"


@pytest.fixture
def tokens(jqsim):
    """A model of integer and float inputs, whose ports are not in the order of the alphabet, and rows for it."""
    g = Subgraph()
    words = g.GATHER(g.weight(4, 6), g.input(1, dtype="int32"), name="net/words/GatherV2")
    hidden = g.FULLY_CONNECTED(g.input(1, 3), g.weight(6, 3), g.weight(6), name="net/dense/BiasAdd")
    g.save(Path("net.tflite"), g.ADD(words, hidden), hidden, keys=[["word", "level"], ["sum", HOSTILE]])
    np.savez("rows.npz", level=g.rows[1].astype(np.float64), word=g.rows[0].astype(np.int64), labels=np.zeros(64))
    return g.rows


def test_a_float_file_becomes_a_checked_one(jqsim, tokens, monkeypatch):
    status, out, error = jqsim("quantize", "net.tflite", "rows.npz", "--output", "out.tflite", "--no-refine")
    assert (status, "0 of 768 outputs differ" in out, "Warning" in out) == (0, True, False), error
    model, good = jq.load("out.tflite"), Path("out.tflite").read_bytes()
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["word", "level", "sum", HOSTILE]
    (codes,) = tflm(good, [port.quantize(x) for port, x in zip(model.inputs, tokens, strict=True)])
    nearness = decibels(on_litert(Path("net.tflite").read_bytes(), *tokens)[0], model.outputs[0].dequantize(codes))
    page = Path("out.report.html").read_text(encoding="utf-8")
    assert nearness > 30 and f"{nearness:.1f} dB" in out and f"{nearness:.1f} dB" in page
    assert ">words<" in page and "<b>[red]" not in page and "\x1b" not in page + out and "<b>[red]" in out

    # Files go to the inputs that they are named after. An outlier draws a warning.
    # A file that fails its check replaces nothing.
    np.save("word.npy", tokens[0])
    np.save("level.npy", tokens[1] * np.where(np.arange(64) == 5, 1e4, 1)[:, None])
    differing = {"name": "TFLite Micro", "version": "0", "differing": 2, "outputs": 9}
    monkeypatch.setattr("jqsim.training.run.export.check_on_runtime", lambda *_: differing)
    status, out, _ = jqsim("quantize", "net.tflite", "level.npy", "word.npy", "--output", "out.tflite", "--no-refine")
    assert (status, "row 5 of the calibration data" in out, "qat." in out) == (1, True, False)
    assert Path("out.tflite").read_bytes() == good != Path("out.failed.tflite").read_bytes()
    assert "row 5" in Path("out.failed.report.html").read_text(encoding="utf-8")


def test_refusals_leave_every_file_as_it_was(jqsim, tokens):
    words, levels = tokens
    Path("old.tflite").write_text("old")
    Path("link.tflite").symlink_to("net.tflite")
    for arrays, arguments, cause in [
        ({}, ["--output", "link.tflite"], "is one of the inputs"),
        ({}, ["--output", "old.h"], "End 'old.h' in .tflite"),
        ({}, ["--output", "nowhere/old.tflite"], "Make its folder"),
        ({}, ["--activations", "int4"], "int8, int16"),
        ({}, ["--weights", "int9"], "Unknown type of weights"),
        ({}, ["--flash", "200,000"], "--flash: give a positive number of bytes"),
        ({}, ["--ram", "0k"], "--ram: give a positive number of bytes"),
        ({"word": words[:7], "level": levels[:7]}, ["--refine"], "at least 8 rows"),
        ({"word": words + 0.5}, [], "Row 0 has the value"),
        ({"word": words.astype(np.int64) + 2**40}, [], "takes int32"),
        ({"level": np.where(np.arange(64)[:, None] == 7, np.nan, levels)}, [], "Row 7 has the value nan"),
        ({"level": levels[:9]}, [], "[64, 9] rows"),
        ({"level": levels[:, :2]}, [], "must have shape (rows, 3)"),
    ]:
        np.savez("bad.npz", **{"word": words, "level": levels} | arrays)
        before = {path: path.read_bytes() for path in Path().iterdir()}
        status, _, error = jqsim("quantize", "net.tflite", "bad.npz", "--output", "old.tflite", *arguments)
        assert (status, cause in error) == (2, True), error
        assert {path: path.read_bytes() for path in Path().iterdir()} == before


def figures(label, text):
    return [float(figure.replace(",", "")) for figure in re.findall(rf"{label}.*?  +([0-9.,]+)", text)]


def test_a_budget_gets_rules_and_a_refined_file_that_fits(jqsim):
    g = Subgraph()
    hidden = g.FULLY_CONNECTED(g.input(1, 64), g.weight(16, 64), g.weight(16), name=f"net/{HOSTILE}/BiasAdd")
    g.save(Path("net.tflite"), g.FULLY_CONNECTED(hidden, g.weight(64, 16), g.weight(64)))
    random = np.random.default_rng(0)
    x, unseen = np.float32(random.normal(size=(2, 128, 4)) @ random.normal(size=(4, 64)))
    np.save("x.npy", x)
    command = "quantize", "net.tflite", "x.npy", "--output=out.tflite", "--activations=int8"
    status, _, error = jqsim(*command, "--flash=0.5KiB")
    assert (status, "the budget has 512" in error, Path("out.tflite").exists()) == (2, True, False), error
    least = int(re.search(r"at least ([\d,]+) bytes", error)[1].replace(",", ""))

    status, out, error = jqsim(*command, f"--flash={least}", "--ram=20k")
    assert (status, "0 of 8,192 outputs differ" in out, "of 20,000 bytes" in out) == (0, True, True), out + error
    assert Path("out.tflite").stat().st_size == least
    exec(re.search(r"^rules = .*?^]", out, re.DOTALL | re.MULTILINE)[0], pasted := {"jq": jq})
    assert [rule.weights or rule.activations for rule in pasted["rules"]] == ["int4", "int4", "int8"]
    # The figure for the held-out rows must hold for new ones, and against the float file itself.
    model, (before, after) = jq.load("out.tflite"), figures("refining,", out)
    found = model.outputs[0].dequantize(model(model.inputs[0].quantize(unseen)))
    assert (
        before + 6
        < after
        == pytest.approx(decibels(on_litert(Path("net.tflite").read_bytes(), unseen)[0], found), abs=4)
    )
    page = Path("out.report.html").read_text(encoding="utf-8")
    assert all(part in page for part in ("<svg", "budget of flash", "refined, on held-out rows", "<h2>Sensitivity"))
    assert "<b>[red]" not in page and "\x1b" not in page + out


def test_a_quantized_file_gets_narrower_weights_from_the_command_and_from_a_config(jqsim):
    classifier().save(Path("m.tflite"))
    old, random = jq.load("m.tflite"), np.random.default_rng(0)
    codes = np.int8(random.normal(size=(256, 6)) * 30)
    np.savez("d.npz", x=codes, y=(np.argmax(old(codes), 1) + 1) % 3)
    command = "quantize", "m.tflite", "d.npz", "--output=out.tflite"
    assert "give --weights int4" in jqsim(*command)[2]
    assert "Leave out --activations" in jqsim(*command, "--activations=int16")[2]
    status, out, error = jqsim(*command, "--weights=int4", "--no-refine")
    assert (status, "0 of 768 outputs differ" in out, "refining" in out) == (0, True, False), out + error
    new = jq.load("out.tflite")
    assert new.inputs == old.inputs and "int4" in str(new)
    measured = decibels(*(model.outputs[0].dequantize(model(codes)) for model in (old, new)))
    assert figures("Signal to error", out) == [pytest.approx(measured, abs=2)]  # The old file rounds its layers too.

    # Every label is wrong, so only a model that learns from the file alone goes on agreeing with it.
    rules = '[quantization]\nrules = [{ weights = "int4" }]\n[train]\nqat_learning_rate = 0.01\nqat_epochs = 20'
    Path("c.toml").write_text(f'[model]\nfile = "m.tflite"\n[data]\ntrain = "d.npz"\ntest = 0.25\n{rules}')
    status, out, error = jqsim("train", "c.toml", "--set=train.distillation=1")
    metrics, new = json.loads(Path("runs/c/metrics.json").read_text()), jq.load("runs/c/model.tflite")
    assert (status, "int4" in str(new)) == (0, True), out + error
    assert (np.argmax(new(codes), 1) == np.argmax(old(codes), 1)).mean() > 0.9
    assert 0 < metrics["losses"]["qat"][-1] < metrics["losses"]["qat"][0] < 0.1


@pytest.fixture
def pictures(jqsim):
    """A channels-first classifier that ends in a softmax, and folders of red and of blue images."""
    g = Graph(1, 3, 4, 5)
    g.save("net.onnx", g.Softmax(g.Flatten(g.Conv("x", g.weight(2, 3, 4, 5), np.zeros(2), name="/head/Conv"))))
    for name, channel in (("blue", 2), ("red", 0)):
        Path("images", name).mkdir(parents=True)
        for number in range(20):
            pixels = g.random.integers(100, size=(4, 5, 3)) + 150 * (np.arange(3) == channel)
            Image.fromarray(pixels.astype(np.uint8)).save(f"images/{name}/{number}.png")
    keys = "float_epochs = 10\nfloat_learning_rate = 0.05\nqat_epochs = 4\nbatch_size = 15"
    Path("c.toml").write_text(f'[model]\nfile = "net.onnx"\n[data]\ntrain = "images"\ntest = 0.25\n[train]\n{keys}')


def test_training_starts_from_a_float_file_and_resumes(jqsim, pictures, monkeypatch):
    keys = 'refine = true\nflash = "1MB"\nrules = [{ weights = "int4" }, { activations = "int8" }]'
    Path("c.toml").write_text(f"{Path('c.toml').read_text()}\ndistillation = 0.25\n[quantization]\n{keys}")
    batches = loop._batches
    assert jqsim("train", "c.toml", "--out=whole")[0] == 0

    def interrupted(data, config, phase, *rest):
        for count, batch in enumerate(batches(data, config, phase, *rest)):
            if (phase, count) == ("qat", 4):
                raise KeyboardInterrupt
            yield batch

    with monkeypatch.context() as patch:
        patch.setattr(loop, "_batches", interrupted)
        assert jqsim("train", "c.toml")[0] == 130
    monkeypatch.delattr(budgeting, "search")  # Their results are stored, so neither may run again.
    monkeypatch.delattr(post_training, "refine_and_measure")
    assert "flash = 1000000" in jqsim("train", "c.toml", "--resume", "--set=quantization.flash=2MB")[2]
    assert "train.float_epochs = 10" in jqsim("train", "c.toml", "--resume", "--set=train.float_epochs=3")[2]
    status, out, error = jqsim("train", "c.toml", "--resume")
    assert (status, "0 of 20 outputs differ" in out, "channels first" in out) == (0, True, True), error
    metrics = json.loads(Path("runs/c/metrics.json").read_text())
    assert [layer["operator"] for layer in metrics["layers"] if layer["operator"] != "reshape"] == ["conv", "softmax"]
    assert Path("runs/c/model.tflite").read_bytes() == Path("whole/model.tflite").read_bytes()
    whole = json.loads(Path("whole/metrics.json").read_text())
    assert all(metrics[key] == whole[key] and whole[key] for key in ("losses", "budget", "refining"))
    assert "rules = []" in out and "Size against error" in Path("runs/c/report.html").read_text(encoding="utf-8")
    # If two probabilities were taken for logits, the loss could not fall below 0.31.
    assert metrics["qat_accuracy"] == 1 and max(losses[-1] for losses in metrics["losses"].values()) < 0.1
    assert jq.load("runs/c/model.tflite").inputs[0].shape == (1, 4, 5, 3)


def test_data_that_does_not_fit_a_float_file(jqsim, pictures):
    assert "data.image_size" in jqsim("train", "c.toml", "--set=data.image_size=[5, 4]")[2]
    assert "must give 60 values" in jqsim("train", "c.toml", "--set=data.task=autoencoder")[2]
    np.save("x.npy", np.zeros((8, 4, 5, 3)))
    assert "np.moveaxis(x, -1, 1)" in jqsim("quantize", "net.onnx", "x.npy", "--output", "out.tflite")[2]
    assert not Path("runs").exists()
