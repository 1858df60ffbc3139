"""What a config controls, and what a run says of a ruined model."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from oracles import assert_same, tflm
from PIL import Image
from safetensors.numpy import save_file

import jqsim as jq
from jqsim.ptq.refining import Gain
from jqsim.quantization.health import RUINED
from jqsim.training.config.reading import read_config, read_keys, validate
from jqsim.training.data import load_data
from jqsim.training.data.byte_grid import byte_grid
from jqsim.training.data.rows import Rows
from jqsim.training.models.building import build_model
from jqsim.training.report import findings
from jqsim.training.report.measures import Measures
from jqsim.training.report.summary import rules_in_toml
from jqsim.training.run import stages
from jqsim.training.run.folder import RunFolder
from jqsim.training.run.held import held_values
from jqsim.training.sweep import grid, runs

SAVED = Path(__file__).parents[1] / "saved"
pytestmark = pytest.mark.usefixtures("compiled_once")
BACKBONE = """from flax import nnx
def build(rngs):
    backbone = nnx.Linear(4, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs), nnx.relu
    return nnx.Sequential(*backbone, nnx.Linear(6, 4, rngs=rngs))
"""
CONTROLS = """[model]\nsource = "model.py:build"\nweights = "w.safetensors"
[data]\ntrain = "d.npz"\ntest = 0.25\nnormalize = "bytes"
[quantization]\nrules = [{ pattern = "layers/0", frozen = true }, { pattern = "layers/3", keep_zeros = true }]
[train]\nfloat_epochs = 5\nqat_epochs = 5\nbatch_size = 16\nqat_learning_rate = 0.01
[export]\ninput_type = "uint8"\noutput_type = "float32"
"""
ZERO_HEAD = """from flax import nnx
def build(rngs):
    return nnx.Linear(2, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)
"""


def test_a_frozen_backbone_and_a_pruned_head_on_bytes_with_other_port_types(jqsim, runtimes_installed):
    x = np.random.default_rng(0).integers(10, 240, (128, 4), np.uint8)
    np.savez("d.npz", x=x, y=x.argmax(1))
    Path("model.py").write_text(BACKBONE)
    Path("c.toml").write_text(CONTROLS)
    exec(BACKBONE, code := {})
    state = nnx.to_flat_state(nnx.state(code["build"](nnx.Rngs(1))))
    start = {"/".join(map(str, path)): np.array(variable[...]) for path, variable in state}
    start["layers/3/kernel"][::2] = 0
    save_file(start, "w.safetensors")

    status, _, error = jqsim("train", "c.toml", "--set=export.input_type=int16")
    assert (status, "cannot be int16" in error, Path("runs").exists()) == (2, True, False), error
    status, out, error = jqsim("train", "c.toml", "--out=r")
    assert (status, "0 of 128 outputs differ" in out, "Warning" in out) == (0, True, False), out + error

    for phase, prefix in (("float", ""), ("qat", "weights/")):
        with np.load(f"r/checkpoints/{phase}-resume.npz") as stored:
            found = {key.split("/", 2)[2]: stored[key] for key in stored if key.startswith(("state/p", "state/r"))}
        for name, before in start.items():
            assert np.array_equal(found[prefix + name], before) != name.startswith("layers/3"), (phase, name)
        assert_same(found[f"{prefix}layers/3/kernel"] == 0, start["layers/3/kernel"] == 0)

    model, test = jq.load("r/model.tflite"), np.load("r/test.npz")
    port, recipe = model.inputs[0], json.loads(Path("r/preprocessing.json").read_text())
    assert (port.dtype, port.scale, port.zero_point) == ("uint8", np.float32(1 / 255), 0)
    assert (recipe["input"]["dtype"], recipe["output"]["dtype"]) == ("uint8", "float32")
    assert_same(test["inputs"], x[load_data(read_config(Path("c.toml"))).test.x.index])
    assert_same(tflm(Path("r/model.tflite").read_bytes(), [test["inputs"]])[0], test["outputs"])
    assert jqsim("export", "r/model.tflite", "net.h", "r/test.npz")[0] == 0
    assert "AddDequantize" in Path("net.h").read_text()


def test_a_linen_models_frozen_layer_is_held_under_its_own_names(tmp_path):
    (tmp_path / "m.py").write_text("from flax.linen import *\nnet = Sequential([Dense(3), relu, Dense(2)])")
    np.savez(tmp_path / "d.npz", x=np.eye(2), y=[0, 1])
    keys = {"model": {"source": "m.py:net"}, "data": {"train": "d.npz", "test": "d.npz"}}
    config = validate(tmp_path / "c.toml", keys)
    net = build_model(config.model, (2,), 2, 0)
    lowered, _ = stages._check_model(net, load_data(config), config)
    held = held_values(net, lowered, [jq.Rule(".*layers_0", frozen=True)])
    assert {*held} == {"/".join(path) for path, _ in nnx.to_flat_state(nnx.state(net)) if "layers_0" in path}
    assert len(held) == 2


@pytest.mark.parametrize(
    ("dtype", "top", "offset", "divisor", "expected"),
    [
        (np.uint8, 255, 0, 255, (np.float32(1 / 255), -128)),
        (np.float32, 255, 0, 255, (np.float32(1 / 255), -128)),
        (np.uint8, 255, 0, 1, (1, -128)),
        (np.uint8, 255, [72.9], [90], (np.float32(1 / 90), -55)),
        (np.uint8, 255, [72.9, 73.2], [90, 90.01], (np.float32(1 / 90), -55)),
        (np.uint8, 255, [72.5], [90], None),
        (np.uint8, 255, [72.9, 80], [90, 90], None),
        (np.uint8, 255, [73, 73], [90, 70], None),
        (np.int16, 1023, 0, 255, None),
        (np.float32, 0.5, 0, 255, None),
        (np.int32, 255, 0, 1, None),
    ],
)
def test_the_input_is_pinned_where_each_byte_is_its_code(dtype, top, offset, divisor, expected):
    stored = np.repeat([*range(255), top], 2).reshape(-1, 2).astype(dtype)
    rows = Rows(stored, np.arange(256), (2,), np.float32(offset), np.float32(divisor))
    assert byte_grid(rows) == expected
    if expected:
        assert_same(np.rint(rows[:] / np.float32(expected[0])) + expected[1], np.float32(stored) - 128)


@pytest.mark.parametrize(
    ("keys", "pinned"),
    [
        ({"rules": [{"weights": "int4"}]}, True),
        ({"rules": [{"pattern": "input0", "scale": 0.01}]}, False),
        ({"rules": [{"pattern": "input0", "zero_point": 0}]}, False),
        ({"rules": [{"activations": "int16"}]}, False),
        ({"rules": [{"activations": "int4"}]}, False),
        ({"rules": [{"power_of_two": True}]}, False),
        ({"lowering": 1}, False),
    ],
    ids=str,
)
def test_a_users_rule_for_an_image_wins(tmp_path, keys, pinned):
    for name in "ab":
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.new("L", (2, 2), ord(name)).save(tmp_path / "images" / name / "1.png")
    sections = {"model": {"name": "mlp"}, "data": {"train": "images", "test": "images"}, "quantization": keys}
    data = load_data(config := validate(tmp_path / "c.toml", sections))
    net = nnx.Sequential(lambda x: x.reshape(-1, 4), nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    rules = stages._byte_rules(config, data, stages._check_model(net, data, config)[1])
    assert rules == [jq.Rule("input0", scale=float(np.float32(1 / 255)), zero_point=-128)] * pinned
    assert data.place(1) == f"the image {tmp_path}/images/b/1.png"


def test_a_head_that_starts_at_zero_clips_and_the_run_says_so(jqsim, recwarn):
    x = np.random.default_rng(0).uniform(size=(160, 2))
    np.savez("d.npz", x=x, y=10 * x.sum(1))
    Path("model.py").write_text(ZERO_HEAD)
    keys = "float_epochs = 0\nqat_epochs = 30\nqat_learning_rate = 0.03\nbatch_size = 16"
    data = 'train = "d.npz"\ntest = 0.25\ntask = "regression"'
    Path("c.toml").write_text(f'[model]\nsource = "model.py:build"\n[data]\n{data}\n[train]\n{keys}')
    status, out, error = jqsim("train", "c.toml", "--out=r")
    at_first, at_last = json.loads(Path("r/metrics.json").read_text())["warnings"]
    assert "start at zero" in at_first and "jq.Rule" not in at_first and "stop short of their targets" in at_last
    assert (status, out.count(f"Warning: {at_first}"), out.count(f"Warning: {at_last}"), error) == (0, 1, 1, "")
    assert out.index("may have ruined") > out.index("RMS error") and jq.QuantizationWarning not in [
        w.category for w in recwarn
    ]
    assert Path("r/report.html").read_text().count("<b>Warning:</b>") == 2


@pytest.fixture
def log(tmp_path):
    """Two CSV files, whose line 9 in the second has an outlier."""
    x = np.random.default_rng(0).normal(size=(256, 3))
    x[128 + 6, 1] = 9999
    (tmp_path / "logs").mkdir()
    for name, part in zip("ab", np.split(x, 2), strict=True):
        np.savetxt(tmp_path / f"logs/{name}.csv", part, "%.3f", ",", header="A title\nax,ay,az", comments="")
    keys = {"train": "logs", "test": "logs", "task": "autoencoder", "normalize": "none"}
    return lambda **more: load_data(validate(tmp_path / "c.toml", {"model": {"name": "mlp"}, "data": keys | more}))


def test_a_warning_names_the_line_of_an_outlier_and_the_columns(log, tmp_path):
    data, rows, found = log(), np.random.default_rng(0).permutation(256), []
    clean = data.train.x[rows].clip(-3, 3)
    for x in (data.train.x[rows], clean * [1, 1e4, 1]):
        with findings.caught_warnings() as caught:
            jq.prepare(lambda x: x * np.float32([1, 1e-4, 1]), x)
        found += [findings.in_config_terms(text, data, rows) for text in caught]
    assert f"line 9 of {tmp_path}/logs/b.csv gives" in found[0] and "quantization.method='percentile'" in found[0]
    assert "column 'ay' reaches" in found[1] and "columns 'ax' and 'az'" in found[1] and "data.normalize" in found[1]
    assert not any("qat." in text for text in found)
    assert log(window=4).place(130) == f"the window from line 5 of {tmp_path}/logs/b.csv"


def test_a_trained_model_that_clips_inside_or_is_far_from_float(log):
    data = log()
    x = data.train.x[:].clip(-3, 3)
    qat = jq.prepare(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), x)
    plan, model = qat._plan, qat.freeze()
    (noise,) = [layer for name, layer in qat.noise(8 * x).items() if name != "input0"]
    healthy, ruined = np.float32([x, np.zeros_like(x)])

    def warnings(noise, outputs):
        return findings.after_training(qat, model.outputs[0], Measures([], noise, [], [], [x], [outputs]), data, ruined)

    assert warnings({}, healthy) == []
    assert "far from its own graph run in float" in warnings({}, ruined)[0]
    assert "clips: after training" in warnings({plan.graph.outputs[0]: noise}, ruined)[0]

    # A warning from before refining is dropped only if refining changed the model, and it now measures well.
    early, gain = [f"{RUINED}.", "The calibration data is constant."], Gain(8, 3, 30)
    assert findings.after_refining(early, qat, gain, [x]) == early[1:]
    assert findings.after_refining(early, qat, Gain(8, 3, 3), [x]) == early
    assert "Refining did not mend that" in findings.after_refining(early, qat, gain, [8 * x])[0]


def test_a_budget_may_change_until_it_is_met_and_its_rules_can_be_pasted(jqsim):
    shutil.copytree(SAVED / "run1", ".", dirs_exist_ok=True)
    folder = RunFolder(Path("run"), "resume")
    config = folder.fitted(read_config(Path("config.toml"), ["quantization.flash=64KiB"]))
    assert (config.quantization.flash, folder.changed_keys(config)) == (65536, ["quantization.flash = None"])
    folder.remove([folder.resume_file("qat"), folder.metrics])
    assert not folder.changed_keys(config)
    rules = [{"pattern": re.escape('a.b/"é"'), "weights": "int4"}]
    assert tomllib.loads("\n".join(rules_in_toml(rules))) == {"rules": rules}


def test_a_stored_run_or_sweep_keeps_its_version_of_lowering(jqsim):
    shutil.copytree(SAVED / "run1", ".", dirs_exist_ok=True)
    config = read_config(Path("config.toml"))
    versions = [RunFolder(Path("run"), mode).fitted(config).quantization.lowering for mode in ("resume", "overwrite")]
    assert versions == [1, 2] and "lowering = 2" in config.to_toml()
    error = jqsim("train", "config.toml", "--out=run", "--resume", "--set=quantization.lowering=2")[2]
    assert "was started with quantization.lowering = 1" in error

    cells = grid.expand(Path("config.toml"), read_keys(Path("config.toml"), ["sweep.seeds=[0, 1]"]))
    shutil.copytree("run", run := Path("s/base/seed0"))
    (run / "sweep.toml").write_text(config.to_toml().replace("lowering = 2\n", ""))
    (cell,) = runs._with_stored_lowering(cells, Path("s"))
    assert [config.quantization.lowering for config in cell.configs] == [1, 1]
    assert runs._unfinished_folder(run, cell.configs[0]).mode == "resume"
