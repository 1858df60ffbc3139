"""Published models and golden vectors."""

import json

import numpy as np
import pytest
import runtimes
import trials
from oracles import assert_same, showing, with_outputs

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


def inputs(corpus, name, port):
    """Random codes, the corpus's samples, and for a colour model its photograph of a person."""
    folder, limits = corpus / "models/inputs", np.iinfo(port.dtype)
    count = 1 if np.prod(port.shape) > 40000 else 6
    rows = [np.random.default_rng(0).integers(limits.min, limits.max + 1, (count, *port.shape[1:]), port.dtype)]
    for path in sorted(set(folder.glob(f"{name}.*.npy")) - {folder / "dtln.golden.npy"}):
        x = np.load(path).reshape(-1, *port.shape[1:])[:8]
        rows.append(x if x.dtype == port.dtype else np.asarray(port.quantize(x)))
    if len(port.shape) == 4 and 3 in port.shape[1::2]:
        photo, size = np.load(folder / "person_detect.person.npy")[0, ..., 0].view(np.uint8), port.shape[2]
        grey = photo[np.ix_(*[np.arange(size) * 96 // size] * 2)].astype(int) + limits.min
        rows.append(np.stack([grey] * 3, 2 if port.shape[3] == 3 else 0)[None].astype(port.dtype))
    return np.concatenate(rows)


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
    estimated = {node.output for node in graph.nodes if node.op.kind == "sqrt" and target == "litert-xnnpack"}
    layers, calls = [index for index in graph.layers if index not in estimated], [[row[None]] for row in x]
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
