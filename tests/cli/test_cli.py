"""`jqsim init` and `jqsim train`: whole runs, sweeps, and the mistakes that a config can hold."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from oracles import assert_same, tflm

import jqsim as jq
from jqsim.training.config.reading import read_config
from jqsim.training.report.summary import verdict
from jqsim.training.run.runtime_check import check_on_runtime

pytestmark = pytest.mark.usefixtures("compiled_once")
# The exact step is slow to compile, so only the test of the starter project takes it.
OWN = """[model]
source = "model.py:build"
[data]
train = "train.npz"
test = "test.npz"
[train]
float_epochs = 2
qat_epochs = 0
"""


@pytest.fixture
def project(tmp_path):
    folder, random = tmp_path / "project", np.random.default_rng(0)
    folder.mkdir()
    for name in ("train", "test"):
        x = random.normal(size=(70, 3))
        np.savez(folder / f"{name}.npz", x=x, y=x.argmax(1))
    (folder / "model.py").write_text("from flax import nnx\ndef build(rngs):\n    return nnx.Linear(3, 3, rngs=rngs)\n")
    (folder / "own.toml").write_text(OWN)
    return folder


@pytest.mark.optimized
def test_the_starter_project_trains_and_ships_exactly(jqsim):
    assert jqsim("init", "new")[0] == 0
    status, out, _ = jqsim("train", "new/config.toml")
    run = Path("runs/config")
    metrics, test = json.loads((run / "metrics.json").read_text()), np.load(run / "test.npz")
    assert status == 0
    assert min(metrics[f"{phase}_accuracy"] for phase in ("float", "ptq", "qat")) >= 0.97
    assert f"{(run / 'model.tflite').stat().st_size:,} bytes" in out
    assert f"{metrics['qat_accuracy']:.2%}" in (run / "report.html").read_text()
    assert read_config(run / "resolved.toml") == read_config(Path("new/config.toml"))
    checkpoint = ocp.PyTreeCheckpointer().restore((run / "checkpoints/qat").absolute())
    assert (checkpoint["format_version"], checkpoint["state"]["weights/head/kernel"].shape) == (1, (48, 10))
    assert_same(jq.load(run / "model.tflite")(test["inputs"]), test["outputs"])
    (outputs,) = tflm((run / "model.tflite").read_bytes(), [test["inputs"]])
    assert_same(outputs, test["outputs"])
    assert (outputs.argmax(1) == test["labels"]).mean() == metrics["qat_accuracy"]
    assert "0 of 4,500 outputs differ" in out

    np.savez("wrong.npz", inputs=test["inputs"][:3], outputs=test["outputs"][:3] ^ 1)
    assert check_on_runtime("tflm", run / "model.tflite", Path("wrong.npz"), 2**20)["differing"] == 30
    assert "could not run" in verdict(check_on_runtime("tflm", run / "model.tflite", Path("wrong.npz"), 64))


def test_a_run_of_the_built_in_gru(jqsim, runtimes_installed):
    x = np.random.default_rng(0).normal(size=(64, 3, 2))
    np.savez("rows.npz", x=x, y=x[:, 0].argmax(1))
    data = '[data]\ntrain = "rows.npz"\ntest = "rows.npz"\n[train]\nqat_epochs = 0\n'
    Path("gru.toml").write_text(f'[model]\nname = "gru"\nwidth = 4\n{data}float_epochs = 1\n')
    status, out, _ = jqsim("train", "gru.toml")
    layers = json.loads(Path("runs/gru/metrics.json").read_text())["layers"]
    assert (status, "0 of 128 outputs differ" in out) == (0, True)
    assert sum(layer["macs"] for layer in layers if layer["operator"] == "fully_connected") == 3 * 6 * 12 + 8


def test_init_never_overwrites(jqsim):
    Path("model.py").write_text("mine")
    status, _, error = jqsim("init", ".")
    assert (status, "already has model.py" in error) == (2, True)
    assert (Path("model.py").read_text(), Path("config.toml").exists()) == ("mine", False)


def test_a_missing_runtime_is_skipped_and_a_difference_gives_status_1(jqsim, project, monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    status, out, _ = jqsim("train", project / "own.toml", "--out", "here", "--set", "quantization.method=mse")
    assert (status, "was not run on TFLite Micro" in out) == (0, True)
    assert 'method = "mse"' in Path("here/resolved.toml").read_text()
    status, _, error = jqsim("train", project / "own.toml", "--out", "here")
    assert (status, "already holds model.tflite" in error) == (2, True)
    assert Path("here/checkpoints/float-resume.npz").exists()

    differing = {"name": "TFLite Micro", "version": "0", "differing": 2, "outputs": 9}
    monkeypatch.setattr("jqsim.training.run.export.check_on_runtime", lambda *_: differing)
    status, out, _ = jqsim("train", project / "own.toml", "--out", "here", "--overwrite", "--set=train.float_epochs=0")
    assert (status, "2 of 9 outputs differ" in out) == (1, True)
    assert not Path("here/checkpoints/float-resume.npz").exists()


def test_a_sweep_shares_float_training_and_resumes(jqsim, project, monkeypatch):
    monkeypatch.setattr("jax.clear_caches", lambda: None)  # These runs, and later tests, can share compiled code.
    rules = '[quantization]\nrules = [{ weights = "int4" }]\n'
    sweep = "[sweep]\nseeds = [0, 1]\nquantization.multiplier_bits = [2]\n"
    variants = '[sweep.variants]\nplain = {}\ntiny = { quantization.rules.0.weights = "ternary" }\n'
    (project / "own.toml").write_text(OWN + rules + sweep + variants)
    assert jqsim("train", project / "own.toml", "--out", "s")[0] == 0
    runs = sorted(Path("s").glob("*/seed?"))
    metrics = [json.loads((run / "metrics.json").read_text()) for run in runs]
    assert len(runs) == 4 and len(list(Path("s/float").iterdir())) == 2
    assert metrics[0]["losses"]["float"] == metrics[2]["losses"]["float"] != metrics[1]["losses"]["float"]
    assert "ternary" in repr(jq.load(runs[2] / "model.jqsim")) and "ternary" not in repr(
        jq.load(runs[0] / "model.jqsim")
    )
    row, found = json.loads(Path("s/results.json").read_text())["rows"][1], [m["qat_accuracy"] for m in metrics[2:]]
    assert (row["qat_mean"], row["qat_spread"]) == pytest.approx((np.mean(found), np.std(found, ddof=1)))
    assert Path("s/results.png").read_bytes().startswith(b"\x89PNG")

    (runs[3] / "report.html").unlink()
    status, out, _ = jqsim("train", project / "own.toml", "--out", "s")
    assert (status, [str(run) in out for run in runs]) == (0, [False, False, False, True])
    for setting, message in (("train.qat_epochs=1", "a run of another config"), ("sweep.seeds=[]", "must be a list")):
        status, _, error = jqsim("train", project / "own.toml", "--out", "s", "--set", setting)
        assert (status, message in error) == (2, True)


@pytest.mark.parametrize(
    ("file", "content", "settings", "message"),
    [
        ("own.toml", "[model", [], "not valid TOML"),
        ("own.toml", "", [], "add a [model] section"),
        ("own.toml", "format_version = 2\n" + OWN, [], "newer jqsim"),
        ("own.toml", OWN + "batchsize = 3", [], "Did you mean 'batch_size'"),
        ("own.toml", "seed = 1\n" + OWN, [], "It belongs under [train]"),
        ("own.toml", OWN, ["data.task=regresion"], "Did you mean 'regression'"),
        ("own.toml", OWN, ['train.seed="1"'], "Leave out the quotes"),
        ("own.toml", OWN, ["data.test=20"], "a fraction of the training data"),
        ("own.toml", OWN, ["data.window=3"], "data.window does not apply"),
        ("own.toml", OWN, ["augment.flip=true"], "augment.flip needs rows"),
        ("own.toml", OWN, ["distributed.processes=2"], "need --coordinator"),
        ("own.toml", OWN, ["model.weights=gone"], "there is no"),
        pytest.param("own.toml", "a = " + "[" * 9999, [], "nests more than 32", id="brackets"),
        pytest.param("own.toml", "a." * 99999 + "a = 1", [], "nests more than 32", id="dots"),
        pytest.param("own.toml", "#" * 2**20 + "\n", [], "larger than 1 MiB", id="size"),
        ("model.py", "from flax import nnx\nbuild = lambda rngs: nnx.Linear(5, 3, rngs=rngs)", [], "(3,)"),
        ("own.toml", OWN, ["train.batch_size=0"], "train.batch_size: it must be greater than or equal to 1"),
        ("own.toml", OWN, ["quantization.target=tfml"], "Did you mean 'tflm'"),
        ("own.toml", OWN, ["seed=1"], "section.key=value"),
        ("own.toml", OWN, ["model.name=mlp"], "give either"),
        ("own.toml", OWN, ["data.test=gone.npz"], "gone.npz: No such file"),
        ("own.toml", OWN, ["model.source=model.py:make"], "must define make(rngs)"),
        ("own.toml", OWN.replace('source = "model.py:build"', 'name = "resnet"'), [], "(height, width)"),
        (
            "own.toml",
            '[model]\nname = "mlp"\n[data]\nname = "fashion-mnist"\ndirectory = "."',
            [],
            "apt-get install",
        ),
        ("model.py", "\n1 / 0", [], "line 2 raised ZeroDivisionError"),
        (
            "model.py",
            "from flax import nnx\nbuild = lambda rngs: nnx.Sequential(lambda x: x.sort())",
            [],
            "cannot run in integers",
        ),
        (
            "model.py",
            "from flax import nnx\nbuild = lambda rngs: nnx.Linear(3, 2, rngs=rngs)",
            [],
            "3 logits",
        ),
        ("test.npz", "x,y", [], "not a .npy or .npz"),
        ("test.npz", {"images": np.ones((2, 3))}, [], "must hold arrays x and y"),
        ("test.npz", {"x": np.ones((2, 3)), "y": [0, -1]}, [], "row 1 of y is -1"),
        ("test.npz", {"x": np.ones((2, 3)), "y": np.ones((2, 2))}, [], "one class index"),
        ("test.npz", {"x": np.full((2, 3), np.nan), "y": [0, 1]}, [], "row 0 of x has NaN"),
        ("test.npz", {"x": np.ones((2, 4)), "y": [0, 1]}, [], "Make them the same"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(jqsim, project, file, content, settings, message):
    if isinstance(content, dict):
        np.savez(project / file, **content)
    else:
        (project / file).write_text(content)
    status, _, error = jqsim("train", project / "own.toml", *(f"--set={s}" for s in settings))
    assert (status, Path("runs").exists()) == (2, False)
    assert error.startswith("jqsim: ")
    assert message in error


def test_a_config_saved_on_windows(project):
    (project / "windows.toml").write_bytes(b"\xef\xbb\xbf" + OWN.replace("\n", "\r\n").encode())
    assert read_config(project / "windows.toml") == read_config(project / "own.toml")


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout


def test_help_does_not_import_jax():
    script = "import sys; sys.modules['jax'] = None; sys.argv = ['jqsim', '--help']; import jqsim.cli; jqsim.cli.main()"
    assert "train" in python(script)


def test_the_library_imports_on_a_bare_host():
    absent = ["flatbuffers", "tflite", "pydantic", "typer", "matplotlib", "sklearn", "tensorflow"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from jqsim import *; print(prepare.__name__)"
    assert python(script) == "prepare\n"
