"""The arena that jqsim works out is enough for TFLite Micro, and a tenth or 1 kB less is not."""

import json
from pathlib import Path

import numpy as np
import pytest
from arenas import outputs_in
from cases import Trial
from trials import EXHAUSTIVE, KINDS, built, uses

import jqsim as jq
from jqsim.analysis.memory import arena
from jqsim.engine.model import contents
from jqsim.formats.tflite import reader, writer
from jqsim.formats.tflite.flatbuffer import Table, pack, unpack
from jqsim.formats.tflite.revising import MEMORY_PLAN
from jqsim.formats.tflite.tables import add_buffer, int32s

pytestmark = pytest.mark.usefixtures("runtimes_installed")

# These have buffers of their own, or subgraphs.
WITH_BUFFERS = "conv transposed_conv fully_connected batch_matmul mean softmax lstm svdf detect while read_variable"
# The runtime reads memory that it never sets for these, so its outputs change from one arena to the next.
UNSET = ("greater of codes", "space_to_batch padded")
# Between them, these have variables, a memory plan, shared constants, a loop and a second signature.
PUBLISHED = (
    "models/tiny_kws models/okay_nabu models/keyword_scrambled keras/gru_unrolled keras/lstm_rolled_keras2 "
    "keras/two_signatures keras/mha_block keras/ds_cnn_16x8"
)


def written_anew(model):
    """The model as if jqsim had frozen it, with no file behind it."""
    own = contents(model)
    return jq.IntegerModel(own.graph, model.target, own.quants, own.constants)


def compare(files):
    """Check each named file, model and inputs. Returns how many of them the runtime runs in a roomy arena."""
    trials = []
    for data, model, inputs in files.values():
        size = arena(contents(model).graph, contents(model).source).bytes
        trials.append((data, inputs, [2 * size + 2**16, size, max(min(size - 1000, int(size / 1.1)), 0)]))
    ran = {name: outputs for name, outputs in zip(files, outputs_in(trials), strict=True) if outputs[0]}
    assert [name for name, (roomy, enough, _) in ran.items() if enough != roomy] == []
    assert [name for name, (roomy, _, less) in ran.items() if less == roomy] == []
    return len(ran)


def test_one_operator():
    files = {}
    for kind in KINDS if EXHAUSTIVE else WITH_BUFFERS.split():
        every = [(name, types) for name, types in uses(kind, [jq.target()]) if name not in UNSET]
        for name, types in every if EXHAUSTIVE else {types: (name, types) for name, types in every[::-1]}.values():
            trial, data, model = built(name, types, 0)
            files[name, types] = data, model, [np.asarray(rows[0]) for rows in trial.rows]
    assert compare(files) >= 0.8 * len(files)


def test_published_models_as_they_are_and_as_jqsim_writes_them(corpus):
    paths = [corpus / f"{name}.tflite" for name in PUBLISHED.split()]
    if EXHAUSTIVE:
        lacking = ("dynamic_range", "gelu_mlp", "unet_upsample_b1")
        paths = [*corpus.glob("models/*.tflite"), *corpus.glob("keras/*.tflite")]
        paths = [path for path in paths if not path.stem.endswith(lacking)]
    files = {}
    for path in paths:
        model = reader.read(path.read_bytes(), jq.target())
        graph, anew = contents(model).graph, written_anew(model)
        inputs = [np.zeros(graph.tensors[i].shape, graph.tensors[i].dtype) for i in graph.inputs]
        files[path.name] = path.read_bytes(), model, inputs
        files[path.name, "anew"] = writer.write(anew), anew, inputs
    assert compare(files) >= 2 * len(PUBLISHED.split())


def wide_layer(trial, builtin, x, weights, y, per_channel):
    """A layer so wide that its kernel's buffers, and not the activations, decide the arena."""
    scale = np.full(weights[0] if per_channel else (), 2**-8, np.float32)
    operands = [
        trial.fed(x, trial.x, (2**-4, 0)),
        trial.tensor(weights, trial.w, (scale, 0), trial.codes(weights, trial.w)),
        trial.tensor(weights[:1], "int64" if trial.x == "int16" else "int32", (scale / 16, 0), np.ones(weights[0])),
    ]
    options = {"StrideH": 1, "StrideW": 1} if builtin == "CONV_2D" else {}
    trial.add(builtin, operands, trial.tensor(y, trial.y, (1, 0)), **options)


def test_wide_layers():
    layers = [
        ("int8*int4", "FULLY_CONNECTED", (1, 99), (300, 99), (1, 300), False),
        ("int16*int8", "FULLY_CONNECTED", (1, 8), (900, 8), (1, 900), True),
        ("int8*int4", "CONV_2D", (1, 1, 1, 40), (700, 1, 1, 40), (1, 1, 1, 700), True),
        ("int8", "CONV_2D", (1, 1, 1, 8), (900, 1, 1, 8), (1, 1, 1, 900), True),
    ]
    files = {}
    for types, *layer in layers:
        trial = Trial("wide", types, 0, lambda trial, layer=layer: wide_layer(trial, *layer))
        model = written_anew(reader.read(trial.bytes(), jq.target()))
        files[types, layer[0]] = writer.write(model), model, [np.asarray(trial.rows[0][0])]
    assert compare(files) == len(layers)


def test_a_files_own_memory_plan():
    trial, data, _ = built("relu", "int8", 0)
    root = unpack(data)
    plan = add_buffer(root, int32s([1, 0, 2, 48_000, -1]).view(np.uint8))
    root["Metadata"] = [Table("Metadata", Name=MEMORY_PLAN, Buffer=plan)]
    model = reader.read(pack(root), jq.target())
    assert compare({"planned": (pack(root), model, [np.asarray(trial.rows[0][0])])}) == 1


def test_inspect_gives_the_arena_unless_the_runtime_lacks_an_operator(jqsim, tmp_path):
    _, data, model = built("relu", "int8", 0)
    (tmp_path / "relu.tflite").write_bytes(data)
    (tmp_path / "gelu.tflite").write_bytes(built("gelu", "int8", 0)[1])
    size = arena(contents(model).graph).bytes
    assert json.loads(jqsim("inspect", "relu.tflite", "--json")[1])["arena_bytes"] == size
    assert f"an arena of {size:,} bytes" in jqsim("inspect", "relu.tflite")[1]
    assert json.loads(jqsim("inspect", "gelu.tflite", "--json", "--target", "litert-ref")[1])["arena_bytes"] is None
    assert "arena" not in jqsim("inspect", "gelu.tflite", "--target", "litert-ref")[1]


def test_the_peak_is_named_and_the_header_has_the_size(jqsim, corpus):
    path = corpus / "models/tiny_resnet8.tflite"
    report = json.loads(jqsim("inspect", path, "--json")[1])
    parts, names = report["arena"], [layer["name"] for layer in report["layers"]]
    assert [layer["name"] for layer in parts["layers"]] == names
    # The third convolution reads one map and writes another, while a third waits for the residual addition.
    assert parts["peak"] == {"name": names[2], "activation_bytes": 3 * 32 * 32 * 16, "scratch_bytes": 0}
    assert 0 <= report["arena_bytes"] - parts["persistent_bytes"] - parts["peak"]["activation_bytes"] < 100
    assert f"The peak is at '...{names[2][-29:]}'" in jqsim("inspect", path)[1]
    assert jqsim("export", path, "net.h", "--target", "esp-nn")[0] == 0
    assert f"#define NET_ARENA_SIZE {report['arena_bytes']}\n" in Path("net.h").read_text()


def test_inspect_passes_on_velas_estimate(jqsim, corpus, arm_tools_installed):
    command = "inspect", corpus / "models/tiny_kws.tflite", "--target"
    small, large = (json.loads(jqsim(*command, name, "--json")[1])["vela"] for name in ("ethos-u55", "ethos-u65"))
    assert (small["accelerator"], large["accelerator"]) == ("ethos-u55-128", "ethos-u65-256")
    assert 0 < large["seconds"] < small["seconds"] < 0.01 and 2 * 25 * 5 * 64 <= small["sram_bytes"] < 2**16
    assert "Vela's estimate" in jqsim(*command, "ethos-u85")[1] and "Vela" not in jqsim(*command, "tflm")[1]
