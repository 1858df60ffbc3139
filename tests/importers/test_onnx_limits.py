"""Damaged and absurd ONNX files get a `jq.Error`, and external data stays inside the model's folder."""

import importlib.util

import numpy as np
import onnx
import pytest
from float_models import rows
from onnx_files import Graph
from oracles import assert_same
from trials import EXHAUSTIVE

import jqsim as jq

HUGE = 2**30


@pytest.fixture
def external(tmp_path):
    """The path of a model with external data, and a function that changes one field of its reference to that."""
    g, path = Graph("batch", 4), tmp_path / "folder" / "m.onnx"
    path.parent.mkdir()
    g.save(path, g.MatMul("x", np.eye(4) * 2), save_as_external_data=True, location="m.data", size_threshold=0)

    def change(key, value):
        model = onnx.load(path, load_external_data=False)
        next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = str(value)
        path.write_bytes(model.SerializeToString())

    return path, change


def test_external_data(external, monkeypatch):
    path, _ = external
    monkeypatch.chdir(path.parent)
    assert_same(jq.load_float("m.onnx")(rows((4,))), 2 * rows((4,)))
    path.with_suffix(".data").write_bytes(bytes(60))
    with pytest.raises(jq.Error, match="too short"):
        jq.load_float(path)
    path.with_suffix(".data").unlink()
    with pytest.raises(jq.Error, match="copy it beside the model"):
        jq.load_float(path)


@pytest.mark.parametrize("location", ["../other.data", "{outside}", "link.data", "up/other.data"])
def test_external_data_stays_in_its_folder(location, external, tmp_path):
    path, change = external
    outside = path.with_suffix(".data").rename(tmp_path / "other.data")
    (path.parent / "link.data").symlink_to(outside)
    (path.parent / "up").symlink_to(tmp_path)
    change("location", location.format(outside=outside))
    with pytest.raises(jq.Error, match="outside the model's folder"):
        jq.load_float(path)


@pytest.mark.parametrize(("key", "value"), [("offset", -1), ("offset", 2**70), ("length", 2**40), ("location", "")])
def test_a_damaged_reference(key, value, external):
    path, change = external
    change(key, value)
    with pytest.raises(jq.Error, match=r"damaged reference|too short"):
        jq.load_float(path)


ABSURD = {
    "a constant": lambda g: g.Add("x", g.ConstantOfShape([HUGE, HUGE, 1, 1])),
    "a range": lambda g: g.Add("x", g.Range(0.0, 1e15, 1.0)),
    "an expansion": lambda g: g.Expand("x", [1, HUGE, 4, 4]),
    "a tile": lambda g: g.Tile("x", [1, HUGE, 1, 1]),
    "a resize": lambda g: g.Resize("x", "", [1.0, 1, 1e9, 1e9]),
    "padding": lambda g: g.Pad("x", [0, 0, HUGE, 0] * 2),
    "mirrored padding": lambda g: g.Pad("x", [0, 0, HUGE, 0] * 2, mode="reflect"),
    "a pool": lambda g: g.AveragePool("x", kernel_shape=[1, 1], pads=[60000] * 4),
    "a convolution": lambda g: g.ConvTranspose("x", g.weight(1, 1, 1, 1), strides=[60000] * 2),
}


@pytest.mark.parametrize("name", ABSURD)
@pytest.mark.parametrize("height", [4, "height"])
def test_absurd_sizes(name, height, tmp_path):
    """If the file leaves a size open, the refusal comes when the model is called."""
    g = Graph("batch", 1, height, 4)
    with pytest.raises(jq.Error, match=r"limit|1024 times"):
        jq.load_float(g.save(tmp_path / "m.onnx", ABSURD[name](g)))(rows((1, 4, 4), 1))


@pytest.mark.parametrize(("dims", "cause"), [([HUGE, HUGE], "limit"), ([-4], "limit"), ([2**27], "does not hold")])
def test_a_weight_with_a_false_shape(dims, cause, tmp_path):
    g = Graph("batch", 4)
    y = g.Add("x", g.weight(4))
    g.arrays[0].dims[:] = dims
    with pytest.raises(jq.Error, match=cause):
        jq.load_float(g.save(tmp_path / "m.onnx", y))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda g: g.NonZero("x", name="/find\x1b[2J"), r"Layer 'find\\x1b\[2J' is a NonZero"),
        (lambda g: g.QuantizeLinear("x", 0.1), "quantized already"),
        (lambda g: g.FusedConv("x", domain="com.microsoft"), "not a standard operator"),
        (lambda g: g.Relu("nothing"), "before any layer writes it"),
        (lambda g: g.Reshape("x", g.Cast("x", to=7)), "must be a constant"),
        (lambda g: g.Flatten("x", novelty=1), "novelty"),
    ],
)
def test_refusals_name_the_cause(build, cause, tmp_path):
    g = Graph("batch", 4)
    with pytest.raises(jq.Error, match=cause):
        jq.load_float(g.save(tmp_path / "m.onnx", build(g)))


@pytest.mark.parametrize("data", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"PK\x03\x04" + bytes(30)])
def test_what_is_no_model(data, tmp_path):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(jq.Error, match="no ONNX"):
        jq.load_float(tmp_path / "m.onnx")


def test_without_the_extra(external, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(jq.Error, match=r"jqsim\[onnx\]"):
        jq.load_float(external[0])


def test_an_image_in_the_other_layout(corpus):
    with pytest.raises(jq.Error, match="channels first"):
        jq.prepare(jq.load_float(corpus / "onnx" / "unet.onnx"), rows((8, 8, 3)))


@pytest.mark.parametrize("name", ["unet", "gru", "sensor_cnn", "transformer"])
def test_mutations_give_an_error_or_a_model(name, corpus, tmp_path):
    original, random = (corpus / "onnx" / f"{name}.onnx").read_bytes(), np.random.default_rng(0)
    graph = onnx.load_model_from_string(original).graph
    structure = len(original) - sum(len(tensor.raw_data) for tensor in graph.initializer)
    refused, count = 0, 400 if EXHAUSTIVE else 25
    for _ in range(count):
        data = np.frombuffer(original, np.uint8).copy()
        data[random.integers(random.choice([structure, len(data)]), size=3)] = random.choice([0, 1, 2, 7, 127, 255], 3)
        (tmp_path / "m.onnx").write_bytes(data.tobytes())
        try:
            jq.load_float(tmp_path / "m.onnx")
        except jq.Error:
            refused += 1
    assert refused > count / 4
