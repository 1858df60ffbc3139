"""Run folders and paths: two runs in one folder, odd characters in names, and advice that fits a refusal."""

import contextlib
import errno
import io
import json
import os
import sys
from pathlib import Path

import filelock
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from oracles import assert_same
from safetensors.numpy import save

import jqsim as jq
from jqsim.training.config.reading import read_config, read_keys
from jqsim.training.models import orbax
from jqsim.training.models.weights import load_weights
from jqsim.training.run import checkpoints, stages
from jqsim.training.run.folder import RunFolder
from jqsim.training.sweep import grid, results

pytestmark = pytest.mark.usefixtures("compiled_once")
MODEL = "from flax import nnx\ndef build(rngs):\n    return nnx.Linear(3, 3, rngs=rngs)\n"
CONFIG = """[model]\nsource = "model.py:build"\n[data]\ntrain = "log.csv"\ntest = 0.25
[train]\nfloat_epochs = 0\nqat_epochs = 0\n"""
CLASSES = ["кот", "red\x1b[31m", "turn\u202e"]


def write_project(folder):
    folder.mkdir(exist_ok=True)
    x = np.random.default_rng(0).normal(size=(24, 3))
    lines = ["a\x07,b,в,label", *(f"{a},{b},{c},{CLASSES[i % 3]}" for i, (a, b, c) in enumerate(x))]
    (folder / "log.csv").write_text("\n".join(lines), encoding="utf-8")
    (folder / "model.py").write_text(MODEL)
    (folder / "c.toml").write_text(CONFIG)


@pytest.fixture
def project(jqsim, tmp_path):
    write_project(tmp_path)


def test_a_run_with_odd_names_finishes_while_another_is_loading(jqsim, tmp_path, monkeypatch):
    """The project's name has glob characters, a newline, an escape code and a byte that is not UTF-8."""
    name = "project [v2] *\n\x1b[2J\udcff"
    write_project(home := tmp_path / name)
    monkeypatch.setenv("HOME", str(home))
    assert "whose path is not UTF-8" in jqsim("train", "~/c.toml")[2]
    write_project(tmp_path / "[1]")
    arguments = (
        "train",
        "~/c.toml",
        "--out=~/run",
        "--set=data.train=~/log.csv",
        f"--set=model.source={tmp_path}/[1]/model.py:build",
    )
    load_data = stages.load_data
    terminal = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)

    def load_slowly(config):
        monkeypatch.setattr(stages, "load_data", load_data)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal)
            status, _, error = jqsim(*arguments, "--set=train.seed=1")
        assert status == 0, error
        return load_data(config)

    monkeypatch.setattr(stages, "load_data", load_slowly)
    status, _, error = jqsim(*arguments)
    assert (status, "Another run wrote to" in error, error.count("\n"), "\x1b" in error) == (2, True, 1, False)
    metrics = json.loads((home / "run/metrics.json").read_bytes())
    assert (metrics["seed"], read_config(home / "run/resolved.toml").train.seed) == (1, 1)
    assert sorted(metrics["classes"]) == sorted(CLASSES)
    assert "nothing to resume" in jqsim(*arguments, "--set=train.seed=1", "--resume")[1]

    shown, page = terminal.buffer.getvalue().decode("cp1252"), (home / "run/report.html").read_text(encoding="utf-8")
    assert r"Columns: a\x07, b" in shown and r"*\n\x1b[2J\udcff/run/report.html" in shown and "кот" in page
    for text in (shown, page):
        assert r"red\x1b[31m" in text and r"turn\u202e" in text and not {"\x1b", "\x07", "\u202e"} & {*text}
    assert orbax.read_checkpoint(home / "run/checkpoints/float")["float/state/kernel"].shape == (3, 3)


@pytest.mark.parametrize("mode", ["new", "resume", "overwrite"])
@pytest.mark.parametrize("earlier", [False, True], ids=["starts later", "started earlier"])
def test_a_folder_that_changes_before_it_is_claimed_is_refused(project, mode, earlier):
    config = read_config(Path("c.toml"))
    first = RunFolder(Path("run"), "new")
    if earlier:
        first.create(config.to_toml())
        with pytest.raises(jq.Error, match="Another process is training in run"):
            RunFolder(Path("run"), mode).needs_training(config)
        first.close()
    with contextlib.closing(second := RunFolder(Path("run"), mode)):
        assert second.needs_training(config)
        if not earlier:
            first.create(config.to_toml())
        first.write(first.metrics, b"the first run's")
        first.close()
        with pytest.raises(jq.Error, match="Another run wrote to run"):
            second.create("")
    assert first.metrics.read_bytes() == b"the first run's" and read_config(first.config) == config


@pytest.mark.parametrize("locked", ["s", "s/base/seed0"])
def test_a_sweep_touches_nothing_in_a_folder_that_is_in_use(jqsim, project, locked):
    (run := Path("s/base/seed0")).joinpath("checkpoints").mkdir(parents=True)
    files = {run / "sweep.toml": CONFIG + "batch_size = 7", run / "checkpoints/float-resume.npz": "theirs"}
    for path, text in files.items():
        path.write_text(text)
    with filelock.FileLock(f"{locked}/.lock"):
        status, _, error = jqsim("train", "c.toml", "--out=s", "--set=sweep.seeds=[0]")
    assert (status, f"Another process is training in {locked}." in error) == (2, True)
    assert {path: path.read_text() for path in files} == files


@pytest.mark.parametrize("name", ["project [v2]", "a\\b", "c:", "a.__lock", "\udcff"], ids=ascii)
def test_weights_open_under_any_name(tmp_path, name):
    (folder := tmp_path / name).mkdir()
    trained = nnx.Linear(3, 3, rngs=nnx.Rngs(1))
    orbax.write_checkpoint(folder / "float", trained, {})
    (folder / "w.safetensors").write_bytes(save({key: np.asarray(getattr(trained, key)) for key in ("kernel", "bias")}))
    for file in ("float", "w.safetensors"):
        load_weights(net := nnx.Linear(3, 3, rngs=nnx.Rngs(0)), folder / file)
        assert_same(net.kernel[...], trained.kernel[...])
    if "[" in name:
        assert_same(ocp.PyTreeCheckpointer().restore(folder / "float")["state"]["kernel"], trained.kernel[...])


def test_a_tilde_is_the_home_folder_in_every_key(project, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    keys = [f"data.{split}{suffix}" for split in ("train", "test", "validation") for suffix in ("", "_labels")]
    settings = [*(f"{key}=~/x" for key in keys), "model.source=~/x:build", 'sweep.model={weights=["~/x"]}']
    (cell,) = grid.expand(Path("c.toml"), read_keys(Path("c.toml"), settings))
    assert cell.configs[0].to_toml().count('= "/home/me/x') == 8


@pytest.mark.parametrize(
    "sweep",
    [{"seeds": [*range(30_000)]}, {"train": {"seed": [*range(101)], "batch_size": [*range(100)]}}],
    ids=["seeds", "product"],
)
def test_a_sweep_past_its_limit_is_refused_from_its_lengths(sweep):
    sweep = {"variants": {"wrong": {"no_such_key": 1}}, "repeated": [0, 0], **sweep}
    with pytest.raises(jq.Error, match="more than 10,000 runs"):
        grid.expand(Path("c.toml"), {"sweep": sweep})


def test_cells_with_any_names_get_folders_of_their_own_and_a_table(project, tmp_path):
    names = ["один", "два", "a\n\x1b", "A?", "plain"]
    cells = grid.expand(Path("c.toml"), read_keys(Path("c.toml"), []) | {"sweep": {"variants": {n: {} for n in names}}})
    assert len({cell.folder.lower() for cell in cells}) == 5 and cells[-1].folder == "plain"
    metrics = {f"{stage}_accuracy": 0.5 for stage in results.STAGES} | {"runtime": {"differing": 0}}
    results.write(tmp_path, [results.summarise(cell, [metrics]) for cell in cells])
    assert "один" in Path("results.csv").read_text(encoding="utf-8")


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize(("code", "advice"), [(errno.EACCES, "permissions"), (errno.EROFS, "can be written")])
def test_a_folder_that_cannot_be_written_is_not_told_to_make_room(tmp_path, monkeypatch, code, advice):
    folder = RunFolder(tmp_path, "new")
    for owner, name, action in [
        (os, "fsync", lambda: folder.write(folder.report, b"")),
        (Path, "mkdir", lambda: folder.write(folder.resume_file("qat"), b"")),
        (Path, "mkdir", folder.claim),
    ]:
        with monkeypatch.context() as patch, pytest.raises(jq.Error, match=advice) as refusal:
            patch.setattr(owner, name, failing(code))
            action()
        assert "room" not in str(refusal.value)


def test_a_checkpoint_that_may_not_be_read_is_not_called_damaged(tmp_path, monkeypatch):
    (path := tmp_path / "qat-resume.npz").touch()
    monkeypatch.setattr(Path, "open", failing(errno.EACCES))
    with pytest.raises(jq.Error, match=r"Permission denied\. Change its permissions"):
        checkpoints.read_snapshot(path)


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        (["c.toml", "--set=train.seed=one"], "not 'one'."),
        (["c.toml", "--set=augment.flip=yes"], "Write true or false."),
        (["c.toml", "--set=data.train=2024"], "Put it in quotes."),
        (
            ["c.toml", "--set=data.train=a\nb.csv"],
            r"a\nb.csv: No such file or directory. Paths are relative to the config.",
        ),
        (["c.toml", "--set=data.\x1b=1"], "bands."),
        (["c.toml", "--set=data.task=regression"], "Correct it, or remove the line."),
        (["c.toml", "--set=sweep.seeds=[0]", "--overwrite"], "To start again, choose another --out."),
        (["c.toml", "--set=sweep.seeds=[0]", "--out=log.csv"], "Move it away, or choose another path."),
        (["c.toml", "--set=sweep.seeds=[0]", "--out", "x" * 300], "Choose a shorter name."),
        (["."], "Name a file in it."),
        (["model.py"], "Correct that line."),
    ],
)
def test_advice_fits_the_cause(jqsim, project, arguments, ending):
    Path("model.py").write_text(MODEL + "# A backslash, \\, on a line that is not at fault.")
    status, _, error = jqsim("train", *arguments)
    assert (status, error.endswith(ending + "\n"), "\x1b" in error) == (2, True, False), error
