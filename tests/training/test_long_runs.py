"""Runs that stop, by Ctrl-C, a kill, a full disk, a loss of NaN or the death of another process, and go on."""

import errno
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import filelock
import files
import jax
import numpy as np
import pytest
from flax import nnx
from oracles import assert_same, tflm

from jqsim.training.models.networks import Mlp
from jqsim.training.models.orbax import read_checkpoint
from jqsim.training.models.weights import load_weights
from jqsim.training.run import loop

SAVED = Path(__file__).parents[1] / "saved"
pytestmark = pytest.mark.usefixtures("runtimes_installed", "compiled_once")
MODEL = """from flax import nnx
def build(rngs):
    hidden = nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0.9, rngs=rngs), nnx.relu
    return nnx.Sequential(*hidden, nnx.Dropout(0.1, rngs=rngs), nnx.Linear(8, 3, rngs=rngs))
"""
# In training, the second layer gives NaN once an output passes 9.
DIVERGING_MODEL = """from flax import nnx
class Root(nnx.Linear):
    def __call__(self, x):
        y = super().__call__(x)
        return y if self.deterministic else y + 0 * (9 - abs(y)) ** 0.5
def build(rngs):
    root = Root(8, 3, rngs=rngs)
    root.deterministic = False
    return nnx.Sequential(nnx.Linear(3, 8, rngs=rngs), root)
"""
# A batch of 15 rows does not divide among two devices, so it has to be padded.
CONFIG = """[model]\nsource = "model.py:build"\n[data]\ntrain = "d.npz"\ntest = 0.25\n[augment]\nnoise = 0.01
[train]\nfloat_epochs = 12\nqat_epochs = 6\nbatch_size = 15\nfloat_learning_rate = 0.02\ncheckpoint_seconds = 0\n"""


@pytest.fixture
def project(tmp_path):
    x = np.random.default_rng(0).normal(size=(240, 3))
    np.savez(tmp_path / "d.npz", x=x, y=x.argmax(1))
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "c.toml").write_text(CONFIG)


@pytest.fixture
def start(tmp_path):
    """Starts jqsim in a child process, which compiles as this process does."""
    children = []

    def start(*arguments, devices):
        environment = os.environ | {
            "JAX_NUM_CPU_DEVICES": str(devices),
            "JAX_DISABLE_MOST_OPTIMIZATIONS": str(jax.config.values["jax_disable_most_optimizations"]),
        }
        command = [sys.executable, "-m", "jqsim", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        children.append(subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


def wait_for(path, child):
    while not Path(path).exists():
        assert child.poll() is None, child.communicate()
        time.sleep(0.01)


def raising(function, error, call):
    """A stand-in for `function` that raises `error` on the call with that number."""
    calls = itertools.count(1)

    def wrapper(*arguments):
        if next(calls) == call:
            raise error
        return function(*arguments)

    return wrapper


def test_a_run_stopped_in_every_way_ends_byte_for_byte_the_same(jqsim, project, start, monkeypatch):
    assert jqsim("train", "c.toml", "--out", "whole")[0] == 0
    for owner, name, error, call, status, message in [
        (os, "fsync", OSError(errno.ENOSPC, "No space left on device"), 2, 2, "No space left on device. Make room"),
        (loop, "augmented", KeyboardInterrupt(), 20, 130, "--resume to go on"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, raising(getattr(owner, name), error, call))
            found = jqsim("train", "c.toml", "--resume")
        assert (found[0], message in found[2]) == (status, True), found
    for arguments, message in [
        (["--out", "runs/c"], "add --resume"),
        (["--resume", "--set=train.seed=1"], "train.seed = 0"),
    ]:
        assert message in jqsim("train", "c.toml", *arguments)[2]

    child = start("train", "c.toml", "--resume", devices=2)
    wait_for("runs/c/checkpoints/qat-resume.npz", child)
    time.sleep(moment := random.uniform(0, 0.3))
    child.kill()
    assert child.wait() == -9
    status = jqsim("train", "c.toml", "--resume")[0]
    assert status == 0 and Path("runs/c/model.tflite").read_bytes() == Path("whole/model.tflite").read_bytes(), moment
    whole, resumed = (json.loads(Path(run, "metrics.json").read_text()) for run in ("whole", "runs/c"))
    assert (
        whole["losses"] == resumed["losses"] and resumed["seed"] == 0 and resumed["versions"]["jax"] == jax.__version__
    )

    before = Path("runs/c/model.tflite").stat().st_mtime_ns
    assert "nothing to resume" in jqsim("train", "c.toml", "--resume")[1]
    assert "add --overwrite" in jqsim("train", "c.toml", "--out", "runs/c")[2]
    assert Path("runs/c/model.tflite").stat().st_mtime_ns == before and os.listdir("runs") == ["c"]
    Path("runs/c/metrics.json").unlink()
    with filelock.FileLock("runs/c/.lock"):
        assert "Another process is training" in jqsim("train", "c.toml", "--resume")[2]

    # The checkpoints name the tensors that their scales belong to, and a resume refuses scales in another order.
    arrays = dict(np.load("runs/c/checkpoints/qat-resume.npz"))
    names = json.loads(arrays["scale_tensors"].tobytes())
    assert names == {
        "activations": [["input0"], ["layers/0"], ["layers/4"]],
        "weights": [["layers/0:weights", 8], ["layers/4:weights", 3]],
    }
    assert_same(read_checkpoint(Path("runs/c/checkpoints/qat"))["qat/scale_tensors"], arrays["scale_tensors"])
    names["activations"].reverse()
    arrays["scale_tensors"] = np.frombuffer(json.dumps(names).encode(), np.uint8)
    np.savez("runs/c/checkpoints/qat-resume.npz", **arrays)
    assert "holds for 'layers/4' would go to 'input0'" in jqsim("train", "c.toml", "--resume")[2]

    np.savez("d.npz", x=np.eye(3)[np.arange(240) % 3], y=np.arange(240) % 3)
    assert "The training data has changed" in jqsim("train", "c.toml", "--resume")[2]


def test_nan_stops_the_run_and_names_the_layer(jqsim, project):
    Path("model.py").write_text(DIVERGING_MODEL)
    status, _, error = jqsim("train", "c.toml", "--set=train.float_learning_rate=0.1")
    assert (status, "NaN" in error, "layer 'layers/1'" in error) == (2, True, True), error
    with np.load("runs/c/checkpoints/float-resume.npz") as kept:
        assert json.loads(str(kept["position"]))["step"] > 0
        assert all(np.isfinite(kept[name]).all() for name in kept if name.startswith("state/"))


def cluster(index, port):
    return "--coordinator", f"127.0.0.1:{port}", "--processes", 2, "--process-index", index


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_two_processes_train_and_one_outlives_the_other_with_a_message(project, start, tmp_path):
    def both():
        port = free_port()
        return [start("train", "c.toml", "--resume", *cluster(index, port), devices=1) for index in (0, 1)]

    first, second = both()
    wait_for(tmp_path / "runs/c/checkpoints/float-resume.npz", first)
    second.kill()
    assert "a process of this run has stopped" in first.communicate(timeout=120)[1] and first.returncode
    children = both()
    (out, error), (other, _) = (child.communicate(timeout=300) for child in children)
    assert [child.returncode for child in children] == [0, 0], error
    assert "0 of 177 outputs differ" in out and "accuracy" not in other
    assert json.loads((tmp_path / "runs/c/metrics.json").read_text())["qat_accuracy"] > 0.9


def test_two_processes_of_two_devices_give_the_runtimes_integers(start, tmp_path):
    data, x = files.classifier().bytes(), np.random.default_rng(0).integers(-128, 128, (4999, 6), np.int8)
    (tmp_path / "m.tflite").write_bytes(data)
    np.save(tmp_path / "x.npy", x)
    port = free_port()
    children = [
        start("run", "m.tflite", "x.npy", "--output", f"y{i}.npz", *cluster(i, port), devices=2) for i in (0, 1)
    ]
    assert [(child.communicate(timeout=300), child.returncode)[1] for child in children] == [0, 0]
    assert_same(np.load(tmp_path / "y0.npz")["output0"], tflm(data, [x])[0])
    assert not (tmp_path / "y1.npz").exists()


def test_an_orbax_checkpoint_of_format_version_1_serves_as_weights():
    checkpoints = SAVED / "run1/run/checkpoints"
    load_weights(net := Mlp((2,), 2, nnx.Rngs(1), 4, 1), checkpoints / "float")
    assert_same(net.head.kernel[...], np.load(checkpoints / "float-resume.npz")["state/params/head/kernel"])
