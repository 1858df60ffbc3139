"""Files from other tools: rows, state, layers on request, and every way in which a file or an input can be wrong."""

import warnings

import jax
import numpy as np
import pytest
import runtimes
from cases import Trial
from files import File, classifier, dense
from oracles import assert_same

import jqsim as jq
from jqsim.engine import schedule
from jqsim.engine.ports import join_rows
from jqsim.formats.tflite.flatbuffer import pack, unpack


@pytest.fixture
def load(tmp_path):
    return lambda file, target=None: jq.load(file.save(tmp_path / "m.tflite"), target)


@pytest.mark.usefixtures("runtimes_installed")
@pytest.mark.parametrize(("dtype", "edges"), [("int8", "float32"), ("int8", "uint8"), ("int16", "float32")])
@pytest.mark.parametrize("target", ["tflm", "litert-xnnpack"])
def test_other_types_at_the_edges_in_and_out_of_jit(load, dtype, edges, target):
    file = classifier(dtype, edges)
    model, x = load(file, target), file.rows[0][:, 0]
    expected = runtimes.run(target, file.bytes(), file.calls)[0][:, 0]
    assert (model.inputs[0].dtype, model.inputs[0].scale is None) == (edges, edges == "float32")
    assert_same(model(x), expected)
    # Under `jit`, the model is closed over on one target and is an argument on the other.
    assert_same(jax.jit(model)(x) if target == "tflm" else jax.jit(lambda model, x: model(x))(model, x), expected)


def test_layers_and_accumulators_by_name(load):
    model, x = load(dense([2**40, -5], (1, 2**-30, 1), weight=3, x=7, dtype="int16")), np.int16([[7], [-32768]])
    assert_same(model.accumulators(x)["layer"], np.int64([[2**40 + 21, 16], [2**40 - 98304, -98309]]))
    assert_same(jax.jit(lambda x: model.accumulators(x, names="layer"))(x)["layer"], model.accumulators(x)["layer"])
    assert {name: y.tolist() for name, y in model.tensors(x).items()} == {"t2": x.tolist(), "layer": [[1024, 0]] * 2}
    with pytest.raises(jq.Error, match="Did you mean 'layer'"):
        model.tensors(x, names=["lyer"])


def test_rows_for_a_file_whose_first_axis_is_not_1(load):
    file = Trial("select by row", "int8", 0)
    model, (condition, a, b) = load(file, "litert-ref"), file.rows
    assert_same(model(condition, a, b), np.where(condition[..., None], a, b))
    assert_same(model(condition[0], a, b[1]), np.where(condition[0, :, None], a, b[1]))
    assert_same(model(condition[0], a[0], b[0]), np.where(condition[0, :, None], a[0], b[0]))
    with pytest.raises(jq.Error, match=r"have \[3, 2\] rows"):
        model(condition, a[:2], b[0])


def test_several_outputs_and_int64(load):
    file = Trial("split", "int64", 0)
    outputs = load(file, "litert-ref")(join_rows(file.rows[0]))
    for found, expected in zip(outputs, np.split(join_rows(file.rows[0]), 3, 2), strict=True):
        assert_same(found, expected)


def test_a_sequence_goes_on_across_chunks_and_calls(load, monkeypatch):
    monkeypatch.setattr(schedule, "CHUNK_ELEMENTS", 40)
    model, x = load(Trial("read_variable", "int8", 0)), np.arange(99, dtype=np.int8).reshape(11, 9)
    start = model(x)
    assert (start == start[0]).all()
    first, state = model.sequence(x[:7])
    for rest, _ in (model.sequence(x[7:], state=state), jax.jit(model.sequence)(x[7:], state=state)):
        assert_same(np.concatenate([first, rest]), np.concatenate([start[:1], x[:-1]]))
    with pytest.raises(jq.Error, match="state must be"):
        model.sequence(x, state=(x,))


@pytest.mark.parametrize(
    ("name", "types", "value", "message"),
    [
        ("gather", "int8", 6, "an index is out of range"),
        ("gather_nd", "int8", -1, "an index is out of range"),
        ("floor_div", "int32", 0, "divides by zero"),
        ("rsqrt", "int16", -1, "root of a negative"),
        ("cast", "float32>int8", 128, "cannot hold"),
    ],
)
def test_input_that_stops_a_runtime_is_refused_by_layer_and_row(load, name, types, value, message):
    file = Trial(name, types, 0)
    file.rows[-1][2] = value
    with pytest.raises(jq.Error, match=f"Layer 't.*row 2: .*{message}"):
        load(file, "litert-ref")(*map(join_rows, file.rows))


def test_a_shape_given_at_run_time_must_be_the_declared_one(load):
    file = File()
    operands = [file.input(np.zeros((1, 1, 6)), "int8", (1, 0)), file.input([[2, 3]], "int32")]
    file.add("RESHAPE", operands, file.tensor((2, 3), "int8", (1, 0)))
    assert load(file)(*file.calls[0]).shape == (2, 3)
    with pytest.raises(jq.Error, match="fixed shapes only"):
        load(file)(file.calls[0][0], [3, 2])


def test_a_bare_estimated_root_is_refused(load):
    file = Trial("sqrt", "float32", 0)
    file.outputs = [2]
    assert load(file, "litert-ref").outputs[0].dtype == "float32"
    with pytest.raises(jq.Error, match="depends on the processor"):
        load(file, "litert-xnnpack")


@pytest.mark.parametrize(
    ("name", "types", "index", "change", "message"),
    [
        ("depthwise_conv", "uint8", 1, {"QuantizedDimension": 3}, "stray axis"),
        ("add", "int8", 2, {"QuantizedDimension": 1}, "stray axis"),
        ("conv per tensor", "int8", 2, {"Scale": np.float32([0])}, "bias has a scale of 0"),
        ("conv", "int8", 2, {"Scale": None}, "unscaled bias"),
    ],
)
def test_what_xnnpack_declines_for_its_form_is_refused_there(load, name, types, index, change, message):
    file = Trial(name, types, 1)
    expected = load(file, "litert-ref")(*file.calls[0])
    file.main["Tensors"][index]["Quantization"].update(change)
    assert_same(load(file, "litert-ref")(*file.calls[0]), expected)
    with pytest.raises(jq.Error, match=message):
        load(file, "litert-xnnpack")


def test_unsupported_operators_are_listed_all_at_once(load):
    file = Trial("one_hot", "int8", 0)
    for builtin in ("RNN", "SKIP_GRAM", "RNN"):
        file.add(builtin, file.outputs, file.tensor((1, 5, 9), "int8", (1, 0)))
    with pytest.raises(jq.Error, match=r"\(and 1 more\) is RNN, .* is SKIP_GRAM, .* is ONE_HOT, which the runtime"):
        load(file)


def altered(change):
    root = unpack(classifier().bytes())
    change(root["Subgraphs"][0])
    return pack(root)


def huge_dilation():
    file = dense([0], (1, 1, 1), conv=True)
    file.main["Operators"][0]["BuiltinOptions"].update(DilationHFactor=2**30)
    file.main["Tensors"][0]["Shape"][1], file.root["Buffers"][1]["Data"] = 2, np.zeros(2, np.uint8)
    return file.bytes()


BAD_FILES = {
    "empty": b"",
    "cut short": classifier().bytes()[:700],
    "not a .tflite": b"\x89PNG\r\n\x1a\n" * 9,
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "entry 99 of its Tensors": altered(lambda main: main["Operators"][1].update(Inputs=np.int32([99, 4, 5]))),
    "entry 77 of its Buffers": altered(lambda main: main["Tensors"][1].update(Buffer=77)),
    "as in a cycle": altered(lambda main: main["Operators"][0].update(Inputs=np.int32([6, 1, 2]))),
    "limit is from 1 to 2**28": altered(lambda main: main["Tensors"][0].update(Shape=np.int32([2**31 - 1] * 3))),
    "padded input would have more than 2**28": huge_dilation(),
    "too few for its shape": altered(lambda main: main["Tensors"][1].update(Shape=np.int32([9, 60]))),
}


@pytest.mark.parametrize("message", BAD_FILES)
@pytest.mark.parametrize("command", ["run m.tflite x.npy", "inspect m.tflite", "diff m.tflite x.npy --observed x.npy"])
def test_a_bad_file_gets_one_message(jqsim, tmp_path, command, message):
    (tmp_path / "m.tflite").write_bytes(BAD_FILES[message])
    np.save("x.npy", np.zeros((1, 6), np.int8))
    status, out, error = jqsim(*command.split())
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert error.startswith("jqsim: m.tflite: ") and message in error


MUTATED = [
    *(classifier(*types) for types in [("int8", "float32"), ("int16", None)]),
    *(Trial(name, "int8", 1) for name in ("transposed_conv", "average_pool", "slice", "split_v", "read_variable")),
]


@pytest.mark.parametrize("file", MUTATED, ids=range(len(MUTATED)))
def test_a_changed_byte_gives_a_result_or_a_refusal(file, tmp_path):
    data, random, path, refused, compiled = file.bytes(), np.random.default_rng(0), tmp_path / "m.tflite", 0, set()
    for _ in range(150):
        changed = bytearray(data)
        changed[random.integers(len(data))] = random.choice([0, 1, 127, 255, random.integers(256)])
        path.write_bytes(changed)
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                model = jq.load(path, "litert-xnnpack")
                # A changed name would only compile the same program again.
                if (form := (model._graph.nodes, *(t.shape for t in model._graph.tensors))) not in compiled:
                    compiled.add(form)
                    model(*(np.zeros(port.shape, port.dtype) for port in model.inputs))
                jq.save(model, path)
        except jq.Error:
            refused += 1
    assert 15 < refused < 145
