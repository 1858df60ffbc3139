"""What the first release stored must still open, and give the same integers.

tools/record_release.py made the files in saved/release1 with that release. They are never recorded again.
"""

import ast
import json
import re
import runpy
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jqsim as jq

SAVED = Path(__file__).with_name("saved")
RELEASE = SAVED / "release1"
WITH_SOURCE = ["arithmetic.jqsim", "layout.jqsim", "stateful.jqsim"]  # Each embeds the .tflite that it came from.
MODELS = [*WITH_SOURCE, "prepared.jqsim", "narrow.jqsim", "rescaled-relu6.tflite"]
JQSIM_FILES = sorted(path.name for path in RELEASE.glob("*.jqsim"))


def read_jqsim(path):
    """The JSON header and the other arrays of a `.jqsim` file, read without jqsim."""
    arrays = dict(np.load(path))
    return json.loads(arrays.pop("model").tobytes()), arrays


def assert_same_array(found, expected, name):
    np.testing.assert_array_equal(np.asarray(found), expected, err_msg=name, strict=True)


def assert_saves_as(model, expected_path, tmp_path, with_source=True, scale_ulps=0):
    """The model has that file's layers and names, and its very scales, zero points and integers."""
    jq.save(model, tmp_path / "again.jqsim")
    header, arrays = read_jqsim(tmp_path / "again.jqsim")
    expected_header, expected_arrays = read_jqsim(expected_path)
    if not with_source:
        del arrays["source"], expected_arrays["source"]
    assert header == expected_header
    assert arrays.keys() == expected_arrays.keys()
    for name, expected in expected_arrays.items():
        if scale_ulps and name.endswith("/scale"):
            np.testing.assert_array_max_ulp(arrays[name], expected, scale_ulps)
        else:
            assert_same_array(arrays[name], expected, name)


def assert_gives_recorded_outputs(model, name):
    recorded = np.load((RELEASE / name).with_suffix(".npz"))
    outputs, _ = model.sequence(*(recorded[f"input{i}"] for i in range(len(model.inputs))))
    assert len(recorded) == len(model.inputs) + len(model.outputs)
    for i, codes in enumerate(jax.tree.leaves(outputs)):
        assert_same_array(codes, recorded[f"output{i}"], model.outputs[i].name)


def test_the_stored_models_hold_every_operator_that_the_release_could_save():
    """It had 60. The last is in rescaled-relu6.tflite."""
    graphs = [read_jqsim(RELEASE / name)[0]["graph"] for name in MODELS if name.endswith(".jqsim")]
    assert len({node["op"]["class"] for graph in graphs for node in graph["nodes"]}) == 59


@pytest.mark.filterwarnings("ignore:.*RELU6 that changes scale")
@pytest.mark.parametrize("name", MODELS)
def test_a_stored_model_gives_the_same_integers(name):
    assert_gives_recorded_outputs(jq.load(RELEASE / name), name)


@pytest.mark.parametrize("name", WITH_SOURCE)
def test_a_stored_model_does_not_need_its_embedded_tflite(name, tmp_path):
    arrays = dict(np.load(RELEASE / name))
    del arrays["source"]
    with (tmp_path / name).open("wb") as file:
        np.savez(file, **arrays)
    model = jq.load(tmp_path / name)
    assert_gives_recorded_outputs(model, name)
    assert_saves_as(model, tmp_path / name, tmp_path)


@pytest.mark.parametrize("name", JQSIM_FILES)
def test_saving_a_stored_model_again_changes_nothing(name, tmp_path):
    assert_saves_as(jq.load(RELEASE / name), RELEASE / name, tmp_path)


@pytest.mark.parametrize("name", MODELS)
def test_inspect_prints_the_same_json(name, jqsim):
    _, out, _ = jqsim("inspect", RELEASE / name, "--json")
    found, expected = json.loads(out), json.loads((RELEASE / name).with_suffix(".json").read_text())
    del found["arena_bytes"], found["arena"], found["vela"]  # The first release did not have these.
    for report in (found, expected):
        for finding in report["findings"]:
            assert finding.pop("message")  # It is prose for people. Programs read the finding's code.
    assert found == expected


def restore(qat, path):
    """Put a stored NNX state into a model and a new optimiser. Every variable must have its old path and shape."""
    stored = np.load(path)
    both = {"model": qat, "optimizer": nnx.Optimizer(qat, optax.adam(1e-3), wrt=nnx.Param)}
    variables = {"/".join(map(str, keys)): variable for keys, variable in nnx.to_flat_state(nnx.state(both))}
    assert {name: (v[...].shape, v[...].dtype) for name, v in variables.items()} == {
        name: (array.shape, array.dtype) for name, array in stored.items()
    }
    state = nnx.state(qat)
    for keys, variable in nnx.to_flat_state(state):
        variable[...] = stored["/".join(map(str, ("model", *keys)))]
    nnx.update(qat, state)


@pytest.mark.oldest
@pytest.mark.optimized
def test_the_state_of_a_prepared_network_freezes_to_the_same_model(tmp_path):
    """The weights and the calibration data differ from the recorded ones, so all numbers must come from the state."""
    net = runpy.run_path(str(RELEASE / "network.py"))["Branching"](nnx.Rngs(1))
    rules = [jq.Rule("depthwise|left", weights="int4"), jq.Rule("right|head", activations="int16")]
    qat = jq.prepare(net, np.random.default_rng(1).normal(size=(4, 6, 6, 2)), rules=rules, reestimate=False)
    restore(qat, RELEASE / "prepared-state.npz")
    assert_saves_as(qat.freeze(), RELEASE / "prepared.jqsim", tmp_path)


@pytest.mark.oldest
def test_the_state_of_a_fine_tuned_file_freezes_to_the_same_model(tmp_path):
    qat = jq.prepare(jq.load(RELEASE / "loaded.tflite"))
    restore(qat, RELEASE / "fine-tuned-state.npz")
    assert_saves_as(qat.freeze(), RELEASE / "fine-tuned.jqsim", tmp_path)


def position(phase):
    return json.loads(str(np.load(f"run/checkpoints/{phase}-resume.npz")["position"]))


def copy_project(project):
    """Into the working directory, which the `jqsim` fixture has made a temporary one."""
    shutil.copytree(project, ".", dirs_exist_ok=True)
    shutil.copy(RELEASE / "network.py", ".")


@pytest.mark.optimized  # The recorded scales come from optimized code, whose floats can differ in the last bit.
@pytest.mark.usefixtures("runtimes_installed", "compiled_once")
@pytest.mark.parametrize("project", [RELEASE / "killed", SAVED / "run1"], ids=["killed", "run1"])
def test_the_state_of_a_stopped_run_freezes_to_the_same_model(project, jqsim, tmp_path):
    """Further training depends on the processor's float rounding. So the run is told that it has no steps left."""
    copy_project(project)
    checkpoint = "run/checkpoints/qat-resume.npz"
    finished = position("qat") | {"step": position("qat")["steps"]}
    np.savez(checkpoint, **dict(np.load(checkpoint)) | {"position": json.dumps(finished)})
    status, _, error = jqsim("train", "config.toml", "--out", "run", "--resume")
    assert status == 0, error
    # A float scale's last bit can depend on JAX and the processor, in the release too. The integers must be equal.
    recorded = RELEASE / f"{project.name}.jqsim"
    assert_saves_as(jq.load("run/model.tflite"), recorded, tmp_path, with_source=False, scale_ulps=2)


@pytest.mark.usefixtures("runtimes_installed", "compiled_once")
def test_a_killed_run_trains_on_from_where_it_stopped(jqsim):
    copy_project(RELEASE / "killed")
    before = {phase: position(phase) for phase in ("float", "qat")}
    assert 0 < before["qat"]["step"] < before["qat"]["steps"]
    status, out, error = jqsim("train", "config.toml", "--out", "run", "--resume")
    assert (status, "0 of 48 outputs differ" in out) == (0, True), out + error
    losses, epochs_done = json.loads(Path("run/metrics.json").read_text())["losses"], len(before["qat"]["losses"])
    assert losses["float"] == before["float"]["losses"]
    assert losses["qat"][:epochs_done] == before["qat"]["losses"]
    assert 0 < epochs_done < len(losses["qat"]) == 12


def is_still_in_the_docs(code, page):
    """Whether today's page has the same program, comments aside. If so, test_docs.py runs it."""
    root = Path(__file__).parents[1]
    path = root / "README.md" if page == "README" else root / "docs" / f"{page}.md"
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    current = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    return ast.dump(ast.parse(current)) == ast.dump(ast.parse(code))


def test_the_examples_in_the_released_docs_still_run(tmp_path, monkeypatch):
    """Each example makes its own assertions."""
    monkeypatch.chdir(tmp_path)
    examples = {path.stem: path.read_text(encoding="utf-8") for path in sorted(RELEASE.glob("examples/*.txt"))}
    assert len(examples) == 8
    for page, code in examples.items():
        if not is_still_in_the_docs(code, page):
            exec(compile(code, page, "exec"), {})
