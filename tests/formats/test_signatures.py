"""Files with several signatures, and the keys that name a model's ports."""

import dataclasses
import json
import re
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import runtimes
from cases import Trial
from files import File, classifier
from oracles import assert_same, litert

import jqsim as jq
from jqsim import formats
from jqsim.formats.tflite import signatures, tables
from jqsim.formats.tflite.flatbuffer import pack, unpack
from jqsim.formats.tflite.signatures import Signature
from jqsim.ir.tensor import Quant, Tensor

X = classifier().rows[0][:, 0]
QUANT = Quant(0.5, 3)


def sign(file, name, subgraph, inputs, outputs):
    table = signatures.to_table(Signature(name, 0, inputs, outputs), file["Subgraphs"][subgraph])
    table["SubgraphIndex"] = subgraph
    file["SignatureDefs"] = [*(file["SignatureDefs"] or ()), table]


def with_second_signature(root):
    """The signature "double" adds its six codes to themselves."""
    index = tables.add_subgraph(root, "double")
    x, y = (tables.add_tensor(root, Tensor(name, (1, 6)), QUANT, subgraph=index) for name in "ab")
    tables.add_operator(root, "ADD", 2, [x, x], [y], None, index)
    root["Subgraphs"][index].update(Inputs=tables.int32s([x]), Outputs=tables.int32s([y]))
    sign(root, "double", index, {"codes": 0}, {"sum": 0})
    return pack(root)


@pytest.fixture
def two(jqsim):
    root = unpack(classifier().bytes())
    sign(root, "classify", 0, {"features": 0}, {"scores": 0})
    Path("two.tflite").write_bytes(with_second_signature(root))
    return Path("two.tflite")


def on_litert(path):
    interpreter = litert(Path(path).read_bytes(), "BUILTIN_REF")
    classify, double = (interpreter.get_signature_runner(name) for name in ("classify", "double"))
    return {
        "classify": np.concatenate([classify(features=x[None])["scores"] for x in X]),
        "double": np.concatenate([double(codes=x[None])["sum"] for x in X]),
    }


@pytest.mark.parametrize("name", ["classify", "double"])
def test_either_signature_runs_and_saving_keeps_both(jqsim, two, name):
    expected = on_litert(two)
    with warnings.catch_warnings(action="error"):
        model = jq.load(two, "litert-ref", signature=name)
    assert_same(model(X), expected[name])
    np.savez("x.npz", features=X, codes=X)
    assert jqsim("run", two, "x.npz", "--signature", name, "--target", "litert-ref", "--output", "y.npz")[0] == 0
    assert_same(np.load("y.npz")["output0"], expected[name])

    jq.save(model, "m.jqsim")
    jq.save(jq.load("m.jqsim", signature=name), "saved.tflite")
    for key, y in on_litert("saved.tflite").items():
        assert_same(y, expected[key])
    by_default = runtimes.run("litert-ref", Path("saved.tflite").read_bytes(), X[:, None, None])
    assert_same(by_default[0][:, 0], expected[name])


def test_the_other_signatures_are_mentioned(jqsim, two):
    with pytest.warns(UserWarning, match="signature 'classify'. It also has 'double'. Choose one with --signature"):
        assert jq.load(two).outputs[0].name == "scores"
    with pytest.raises(jq.Error, match=r"Unknown signature 'doble'.*Choose from: classify, double\."):
        jq.load(two, signature="doble")
    with pytest.raises(jq.Error, match="has no signatures"):
        jq.load(classifier().save(Path("m.tflite")), signature="double")
    text = jqsim("inspect", two)[1]
    assert "'classify': (features) -> (scores), shown below" in text and "'double': (codes) -> (sum), which" in text
    report = json.loads(jqsim("inspect", two, "--signature", "double", "--json")[1])
    assert [layer["operator"] for layer in report["layers"]] == ["add"]
    assert report["signatures"] == [
        {"name": "classify", "shown": False, "inputs": ["features"], "outputs": ["scores"]},
        {"name": "double", "shown": True, "inputs": ["codes"], "outputs": ["sum"]},
    ]


def test_every_command_takes_a_signature(jqsim, two):
    np.save("x.npy", X)
    np.save("y.npy", on_litert(two)["double"])
    for command in ("diff two.tflite x.npy --targets tflm tflm@2026-10-09", "vectors two.tflite x.npy --out v"):
        assert jqsim(*command.split(), "--signature", "double")[0] == 0
    assert "Choose from" in jqsim("diff", two, "x.npy", "--observed", "y.npy", "--signature", "other")[2]
    assert jqsim("export", two, "net.h", "--signature", "double")[0] == 0
    header = Path("net.h").read_text()
    data = bytes(map(int, re.search(r"net_data\[\d+\] = \{(.*?)\}", header, re.DOTALL)[1].split(",")))
    assert "NET_OUTPUT_SUM_INDEX 0" in header
    assert_same(runtimes.run("tflm", data, X[:, None, None])[0][:, 0], np.load("y.npy"))


def test_loops_still_find_their_bodies_when_another_signature_is_chosen(jqsim, runtimes_installed):
    file = Trial("while around a branch", "any", 0)
    root = unpack(file.bytes())
    sign(root, "loop", 0, {}, {})
    Path("m.tflite").write_bytes(with_second_signature(root))
    for name in ("double", "loop"):
        jq.save(jq.load("m.tflite", signature=name), "m.tflite")
    found, expected = (runtimes.run("tflm", data, file.calls) for data in (Path("m.tflite").read_bytes(), file.bytes()))
    assert_same(found[0], expected[0])


def test_a_first_signature_that_cannot_run_does_not_hide_the_second(jqsim):
    file = File()
    file.add("RELU", [file.input(X, "float32")], file.tensor((6,), "float32"))
    Path("m.tflite").write_bytes(with_second_signature(unpack(file.bytes())))
    assert re.search("float model.*also has 'double'", jqsim("export", "m.tflite", "m.h")[2])
    assert re.search("(?s)signature 'double'.*float model", jqsim("inspect", "m.tflite")[1])
    assert jqsim("inspect", "m.tflite", "--signature", "double")[0] == 0


KEYS = ["scores", "a/b", "a_b", "A B", "1", "кот", "*/\n#error \\", "output0"]


def keyed_model():
    """As from `jq.prepare`, for a model that takes {"image": x} and returns its eight codes under KEYS."""
    file = File()
    x = file.tensor((1, 8), "int8", QUANT, name="image")
    pieces = [file.tensor((1, 1), "int8", QUANT, name=key) for key in KEYS]
    file.add("SPLIT", [file.constant(1), x], pieces, NumSplits=8)
    file.inputs = [x]
    model = formats.read(file.bytes(), None)
    return dataclasses.replace(model, _graph=signatures.with_keyed(model._graph, [x, *pieces]), _source=None)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_keys_name_the_ports_in_the_signature_and_in_the_header(jqsim, dtype):
    jq.save(model := keyed_model(), "m.jqsim")
    assert jq.load("m.jqsim")._graph == model._graph
    types = ("--input-type", dtype, "--output-type", dtype)
    assert jqsim("export", "m.jqsim", "m.tflite", *types)[0] == 0
    found = litert(Path("m.tflite").read_bytes()).get_signature_runner()(image=np.arange(8, dtype=dtype)[None])
    assert {key: y.item() for key, y in found.items()} == {key: i for i, key in enumerate(KEYS)}
    assert [tensor.name for tensor in jq.load("m.tflite")._graph.tensors if tensor.keyed] == ["image", *KEYS]

    np.save("x.npy", np.arange(8, dtype=np.int8))
    assert jqsim("export", "m.jqsim", "net.h", "x.npy", *types)[0] == 0
    words = ["SCORES", "A_B", "A_B_2", "A_B_3", "1", "5", "ERROR", "OUTPUT0"]
    shift = 128 * (dtype == "uint8")
    facts = [f"NET_OUTPUT_{word}_INDEX == {index}" for index, word in enumerate(words)]
    facts += [f"NET_{port}_ZERO_POINT == {3 + shift}" for port in ("INPUT0", "INPUT_IMAGE", "OUTPUT7", "OUTPUT_SCORES")]
    facts += ["NET_INPUT_IMAGE_SIZE == 8", f"_Generic(**net_check_input0, {dtype}_t: 1)"]
    Path("main.c").write_text('#include "net.h"\n' + "".join(f'_Static_assert({fact}, "");\n' for fact in facts))
    subprocess.run(["gcc", "-std=c11", "-Wall", "-Werror", "-pedantic", "-fsyntax-only", "main.c"], check=True)
    assert f"net_check_output7[1][1] = {{\n  {{{7 + shift}}}" in Path("net.h").read_text()
