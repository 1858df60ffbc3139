"""Sensor logs and images as people save them, from `jqsim train` to `jqsim run` and the header."""

import json
from pathlib import Path

import numpy as np
import pytest
from compiling import c_program
from PIL import Image

import jqsim as jq
from jqsim.training.config.reading import read_config
from jqsim.training.data import load_data

WALK_AND_RUN = "0.00,0.1,1.1,walk\n0.01,0.3,1.2,run\n0.02,0.2,1.0,walk\n0.03,0.5,1.3,run\n"
HEADER = "time,ax,ay,label\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes some files, and reads `train` as both the training and the test data."""
    monkeypatch.chdir(tmp_path)

    def run(files, keys="", train="log.csv", test=None):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(content)
        Path("c.toml").write_text(
            f"[model]\nname = 'mlp'\n[data]\ntrain = '{train}'\ntest = {test or repr(train)}\n{keys}"
        )
        return load_data(read_config(Path("c.toml")))

    return run


@pytest.mark.parametrize(
    ("content", "keys", "columns", "rows"),
    [
        (f"{HEADER}# 0.02,0.1,1.1,walk\n{WALK_AND_RUN}#0.04,0.1,1.1,walk\n", "", ("ax", "ay"), 4),
        ("label,ax\n#1,0.5\n#2,0.7\n# a remark, with a comma\n", "", ("ax",), 2),
        ('ax,note,label\n0.5,"two\nlines",a\n0.7,a 5" disk,b\n', "columns = 'ax'", ("ax",), 2),
        ("t_ms,seconds_elapsed,t_air,label\n0,0,21,a\n10,.01,20,b\n21,.02,23,a\n30,.03,22,b\n", "", ("t_air",), 4),
        ("date,time,temp\n2026-01-01,12:00:00,21.5\n2026-01-01,12:00:01,21.7\n", "task = 'autoencoder'", ("temp",), 2),
        ("Voltage (V)\n1.5\n1.7\n1.6\n", "task = 'autoencoder'", ("Voltage (V)",), 3),
        ("1,5\n1,7\n1,6\n", "task = 'autoencoder'\nheader = false\ndecimal = ','", ("1",), 3),
        ("x,target\n1,5\n2,7\n3,9\n", "task = 'regression'", ("x",), 3),
    ],
)
def test_a_log_is_read(load, content, keys, columns, rows):
    data = load({"log.csv": content}, keys)
    assert (data.columns, len(data.train.x)) == (columns, rows)


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("time,temp,pressure\ns,C,hPa\n0,21,1000\n1,22,1001\n", "task = 'autoencoder'", "line 2: column 'temp'"),
        ("time,x,target\n0,1,2\n1,3,4\nTotal,4,6\n", "task = 'regression'", "line 4: it starts with 'Total'"),
        (f"{HEADER}{WALK_AND_RUN}0.04,0.1,1.1,ru", "", "line 6: the file seems to be cut off"),
        ('ax,note,label\n0.5,"open,a\n0.7,"open,b\n0.9,,a\n', "columns = 'ax'", "line 2: a quotation mark"),
        ("ax,ay,label\n#N/A,1,a\n1,2,b\n1,2,b\n", "", "line 2: column 'ax'"),
    ],
)
def test_a_doubtful_line_is_named(load, content, keys, message):
    with pytest.raises(jq.Error, match=message):
        load({"log.csv": content}, keys)


def test_folders_that_are_splits_or_differ_only_in_case(load):
    with pytest.raises(jq.Error, match=r"holds splits.*data\.train"):
        load({f"d/{split}_set/{name}/0.csv": "x\n1\n" for split in ("training", "test") for name in "ab"}, train="d")
    files = {"e/a/0.csv": "x\n1\n", "e/A/0.csv": "x\n2\n"}
    with pytest.raises(jq.Error, match=r"nearly the name.*data\.classes"):
        load(files, train="e")
    data = load(files, "classes = ['a', 'A']\nnormalize = 'none'", train="e")
    assert sorted(zip(data.train.x[:].ravel(), data.train.y, strict=True)) == [(1, 0), (2, 1)]


def test_labels_from_file_names_and_whole_files_or_subjects_held_out(load):
    files = {f"d/{name}.{n}.csv": "x,who\n" + f"{n},s{n % 2}\n" * 5 for name in ("wave", "idle") for n in range(4)}
    by_file = load(files, "columns = 'x'\nsplit_by = 'file'", "d", 0.25)
    assert by_file.classes == ("idle", "wave") and np.bincount(by_file.test.y).tolist() == [5, 5]
    assert len({by_file.place(row).split()[-1] for row in by_file.test.x.index}) == 2
    by_subject = load(files, "group = 'who'\nsplit_by = 'group'\nnormalize = 'none'", "d", 0.5)
    assert {*by_subject.train.x[:].ravel() % 2} ^ {*by_subject.test.x[:].ravel() % 2} == {0, 1}
    assert load(files, "columns = 'x'\nlabel_pattern = '(\\d)'", "d").classes == ("0", "1", "2", "3")


def test_a_turned_tiff_is_read_upright(load):
    upright, exif = np.arange(12, dtype=np.uint8).reshape(3, 4), Image.Exif()
    exif[274] = 6
    for name in ("d/a", "d/b"):
        Path(name).mkdir(parents=True)
    Image.fromarray(np.rot90(upright)).save("d/a/0.tif", exif=exif)
    Image.fromarray(upright).save("d/b/0.tga")
    assert (load({}, "normalize = 'none'", "d").train.x[:][..., 0] == upright).all()


def test_a_log_is_run_and_quantized_in_c_as_it_was_trained(jqsim, load, runtimes_installed):
    random, labels = np.random.default_rng(0), np.repeat(["idle", "shake", "idle"], 80)
    values = random.normal([900, 0], [9, 0.01], (240, 2)) + np.outer(labels == "shake", [90, 0.1])
    lines = [
        f"{n};{a:.1f};{b:.4f};{label}".replace(".", ",")
        for n, ((a, b), label) in enumerate(zip(values, labels, strict=True))
    ]
    load(
        {"log.csv": "\n".join(["id;ax;ay;state", *lines, ""])},
        "label = 'state'\nwindow = 8\nstride = 4\n[train]\nqat_epochs = 0\nfloat_epochs = 30",
    )
    assert jqsim("train", "c.toml", "--out", "r")[0] == 0
    metrics, out = (
        json.loads(Path("r/metrics.json").read_text()),
        jqsim("run", "r/model.tflite", "log.csv", "--output", "y.npz")[1],
    )
    assert f"Accuracy: {metrics['qat_accuracy']:.2%} (57 of 57)" in out
    assert (np.load("y.npz")["output0"] == np.load("r/test.npz")["outputs"]).all()
    Path("new.csv").write_text("\n".join(["id;ax;ay", *(line.rpartition(";")[0] for line in lines[40:120]), ""]))
    out = jqsim("run", "r/model.tflite", "new.csv")[1]
    assert "  lines 2 to 4" in out and " to 81: shake" in out and "Accuracy" not in out

    assert jqsim("export", "r/model.tflite", "net.h")[0] == 0
    port, recipe = jq.load("r/model.tflite").inputs[0], json.loads(Path("r/preprocessing.json").read_text())["input"]
    offset, divisor = np.float32(recipe["offset"]), np.float32(recipe["divisor"])
    ties = np.float32(np.arange(-300.5, 299).reshape(-1, 1) * port.scale * divisor + offset)
    raw = np.concatenate([ties, np.nextafter(ties, 0), np.float32([[1e30, -np.inf]] * 8)])
    raw.tofile("raw")
    body = """int main() {
      float raw[NET_WINDOW * 2]; int8_t codes[NET_INPUT0_SIZE]; FILE* file = fopen("raw", "rb");
      while (fread(raw, sizeof raw, 1, file)) {
        net_quantize_input(raw, codes);
        fwrite(codes, 1, sizeof codes, stdout);
      }
      return NET_STRIDE != 4;
    }"""
    assert c_program("net.h", body) == np.asarray(port.quantize((raw - offset) / divisor)).tobytes()
