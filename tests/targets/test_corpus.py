"""Published models and golden vectors."""

import json

import devices
import numpy as np
import published
import pytest
import runtimes
import trials
from oracles import assert_same, showing, with_outputs
from published import inputs

import jqsim as jq
from jqsim.engine.model import contents, reset_state

TARGETS = ("tflm", "litert-ref", "litert-xnnpack")
MODELS = (
    "movenet_lightning deeplabv3_uint8 mobilenet_v2_pytorch mobilenet_v1_uint8 okay_nabu dtln mnist_lstm tiny_vww "
    "keyword_scrambled keyword_scrambled_8bit person_detect tiny_resnet8 tiny_kws tiny_ad micro_speech hello_world"
)
# These compile as users' code does, each on one target.
OPTIMIZED = {
    "tiny_resnet8": "tflm",
    "tiny_kws": "litert-xnnpack",
    "tiny_ad": "litert-ref",
    "keyword_scrambled_8bit": "tflm",
}
# The deepest models repeat a few layers many times, and take long to compile. Every target loads them, but only this
# one runs them unless JQSIM_EXHAUSTIVE is set.
RUN_ONLY_ON = {
    "movenet_lightning": "litert-xnnpack",
    "deeplabv3_uint8": "litert-xnnpack",
    "mobilenet_v2_pytorch": "tflm",
    "mobilenet_v1_uint8": "litert-ref",
    "tiny_vww": "tflm",
    "person_detect": "litert-xnnpack",
}


@pytest.mark.usefixtures("runtimes_installed")
@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[pytest.mark.optimized] if OPTIMIZED.get(name) == target else [])
        for name in MODELS.split()
        for target in TARGETS
    ],
)
def test_no_integer_differs_at_any_layer(corpus, name, target):
    path, manifest = corpus / "models" / f"{name}.tflite", json.loads((corpus / "models/manifest.json").read_text())
    assert set(manifest["models"]) == set(MODELS.split())
    if target not in manifest["models"][name]["runs_on"]:
        if name == "person_detect":  # LiteRT objects only to the axis that its biases declare.
            assert jq.load(path, target).target == jq.target(target)
        else:
            with pytest.raises(jq.Error, match=r"no exact form of: .*Choose the target"):
                jq.load(path, target)
        return
    model, data = jq.load(path, target), path.read_bytes()
    if RUN_ONLY_ON.get(name, target) != target and not trials.EXHAUSTIVE:
        return
    graph, x = contents(model).graph, inputs(corpus, name, model.inputs[0])
    layers, calls = published.exact_layers(model), [[row[None]] for row in x]
    if graph.states:  # The rows are successive calls.
        outputs, state = showing(model, layers).sequence(x)
        found = dict(zip(layers, outputs, strict=True))
        assert any((now != start).any() for now, start in zip(state, reset_state(model), strict=True))
    else:
        found = dict(zip(graph.activations, model.tensors(x).values(), strict=True))
    # The file runs as it is, and then with every layer as an output, because some models' own outputs barely move.
    for indices, file in [(graph.outputs, data), (layers, with_outputs(data, layers))]:
        for index, expected in zip(indices, runtimes.run(target, file, calls, bool(graph.states)), strict=True):
            assert_same(found[index], expected.reshape(found[index].shape), graph.tensors[index].name)


@pytest.mark.parametrize("target", ["litert-arm64@2.4", "litert-cortex-a53@2.4"])
def test_every_layer_is_as_recorded_on_arm64(corpus, target):
    """One model of int8 and one of uint8 run, unless JQSIM_EXHAUSTIVE is set."""
    usual = "tiny_kws" if target.startswith("litert-arm64") else "mobilenet_v1_uint8"
    for name in published.on_litert(corpus) if trials.EXHAUSTIVE else [usual]:
        model = jq.load(corpus / "models" / f"{name}.tflite", target)
        x, layers = inputs(corpus, name, model.inputs[0]), published.exact_layers(model)
        found = showing(model, layers).sequence(x)[0] if contents(model).graph.states else showing(model, layers)(x)
        assert trials.digest([found]) == devices.recorded()[f"{target} | {name}"], name


def test_the_published_output_of_dtln(corpus):
    x, golden = (np.load(corpus / f"models/inputs/dtln.{part}.npy") for part in ("input", "golden"))
    assert_same(jq.load(corpus / "models/dtln.tflite")(x), golden)


@pytest.mark.parametrize("part", range(2))
def test_seanet_goldens(corpus, part):
    older = json.loads((corpus / "seanet/manifest.json").read_text())["exact_only_on_older_releases"]
    paths = sorted((corpus / "seanet").glob("*.tflite"))
    assert (len(paths), len(older)) == (127, 4)
    for path in paths[part::2]:
        arrays = dict(np.load(path.with_suffix(".npz")))
        golden, operands = arrays.pop("golden"), [arrays[name] for name in sorted(arrays)]
        for target in ("tflm", "litert-ref", *("tflm@2026-10-09", "litert-ref@2.3") * (path.stem in older)):
            found = jq.load(path, target)(*operands)
            if path.stem in older and "@" not in target:
                assert (found != golden).any()
            else:
                assert_same(found, golden, f"{path.stem} on {target}")
