"""Inputs and outputs of another type in the saved file."""

import dataclasses
import io
import zipfile

import numpy as np
import pytest
import runtimes
from files import File, classifier, dense
from oracles import assert_same, assert_tosa_gives, describe, litert

import jqsim as jq
from jqsim import formats
from jqsim.formats.port_types import with_port_types
from jqsim.formats.tflite import tables, writer
from jqsim.formats.tflite.flatbuffer import unpack

CODES = np.arange(-128, 128).astype(np.int8).reshape(1, 256)
BYTES = np.arange(256).astype(np.uint8).reshape(1, 256)
TIES = (np.arange(-128, 128, dtype=np.float32).reshape(1, 256) + 0.5) / 4


def without_source(model):
    return dataclasses.replace(model, _source=None)


def passing(target="tflm", dtype="int8", zero_point=-7):
    """A model that gives back its 256 codes, so that only the conversions can change one."""
    file = File()
    x, y = file.input(CODES[None], dtype, (0.25, zero_point)), file.tensor((256,), dtype, (0.25, zero_point), name="y")
    file.add("RESHAPE", [x, file.constant([256])], y)
    return formats.read(file.bytes(), jq.target(target))


@pytest.mark.parametrize("target", ["tflm", "litert-ref", "litert-xnnpack"])
def test_every_code_and_every_tie_is_converted_as_the_runtime_does(tmp_path, runtimes_installed, target):
    loaded, path = passing(target), tmp_path / "m.tflite"
    rounded = np.asarray(loaded.inputs[0].quantize(TIES))
    for model in (loaded, without_source(loaded)):
        for input_type, x, output_type, expected in [
            ("uint8", BYTES, "float32", (CODES.astype(np.float32) + 7) / 4),
            ("float32", TIES, "uint8", rounded.view(np.uint8) ^ 128),
        ]:
            jq.save(model, path, input_type=input_type, output_type=output_type)
            saved = jq.load(path)
            assert [(port.name, port.dtype) for port in (*saved.inputs, *saved.outputs)] == [
                ("t0", input_type),
                ("y", output_type),
            ]
            assert_same(runtimes.run(target, path.read_bytes(), [[x]])[0], expected)
            assert_same(saved(x), expected[0])
    assert (saved.outputs[0].scale, saved.outputs[0].zero_point) == (0.25, 121)


@pytest.mark.parametrize(("dtype", "edges"), [("int8", "uint8"), ("int8", "float32"), ("int16", "float32")])
def test_the_ends_are_those_of_tensorflows_converter_and_can_be_taken_off(runtimes_installed, dtype, edges):
    converted, plain = classifier(dtype, edges), formats.read(classifier(dtype).bytes(), None)
    (expected,) = runtimes.run("tflm", converted.bytes(), converted.calls)
    for model in (plain, without_source(plain)):
        typed = with_port_types(model, edges, edges)
        assert_same(runtimes.run("tflm", writer.write(typed), converted.calls)[0], expected)
        back = with_port_types(typed, dtype, dtype)
        assert describe(back) == describe(plain)
        calls = classifier(dtype).calls
        assert_same(*(runtimes.run("tflm", writer.write(m), calls)[0] for m in (back, plain)))


def test_a_loaded_file_keeps_its_signature_metadata_and_attachments(tmp_path):
    first = io.BytesIO(writer.write(without_source(passing())))
    with zipfile.ZipFile(first, "a") as archive:
        archive.writestr("labels.txt", "cat")
    model = with_port_types(formats.read(first.getvalue(), None), "float32", "float32")
    jq.save(model, path := tmp_path / "m.tflite", input_type="uint8", output_type="uint8")
    assert_same(litert(path.read_bytes()).get_signature_runner()(input0=BYTES)["output0"], BYTES[0])
    assert zipfile.ZipFile(path).read("labels.txt") == b"cat"
    root = unpack(path.read_bytes())
    assert tables.names_target(root) and len(root["Subgraphs"][0]["Operators"]) == 3


def test_indices_are_left_alone_and_a_port_may_be_used_twice(runtimes_installed):
    file = File()
    x, ids = file.input(CODES[None, 0], "int8", (0.5, 0)), file.input([[3, 200]], "int32")
    file.add("GATHER", [x, ids], y := file.tensor((2,), "int8", (0.5, 0)))
    file.outputs = [y, x, y]
    loaded = formats.read(file.bytes(), None)
    for model in (loaded, without_source(loaded)):
        typed = with_port_types(model, "uint8", "float32")
        assert [(port.name, port.dtype) for port in typed.inputs] == [("t0", "uint8"), ("t1", "int32")]
        a, b, c = runtimes.run("tflm", writer.write(typed), [[BYTES[0], np.int32([3, 200])]])
        assert a.tolist() == c.tolist() == [[-62.5, 36]]
        assert_same(b, CODES.astype(np.float32) / 2)


def narrow(target):
    model = without_source(passing(target, zero_point=0))
    tensors = [dataclasses.replace(tensor, narrow="int4" * tensor.scaled) for tensor in model._graph.tensors]
    return dataclasses.replace(model, _graph=dataclasses.replace(model._graph, tensors=tuple(tensors)))


@pytest.mark.parametrize(("dtype", "x"), [("uint8", BYTES), ("float32", CODES.astype(np.float32) / 4)])
def test_a_narrow_input_keeps_its_clamp(tmp_path, arm_tools_installed, dtype, x):
    model, clamped = narrow("tosa"), CODES.clip(-8, 7)
    expected = clamped.view(np.uint8) ^ 128 if dtype == "uint8" else clamped.astype(np.float32) / 4
    for name in ("m.jqsim", "m.tosa"):
        jq.save(model, tmp_path / name, input_type=dtype, output_type=dtype)
    assert_same(jq.load(tmp_path / "m.jqsim")(x), expected[0])
    assert_tosa_gives(model, [[x]], [expected], data=(tmp_path / "m.tosa").read_bytes())


@pytest.mark.parametrize(
    ("model", "name", "types", "message"),
    [
        (lambda: passing(dtype="int16", zero_point=0), "m.tflite", ["uint8", None], "are int16. Choose float32"),
        (passing, "m.tflite", [None, "int16"], "output 'y' cannot be int16: its codes are int8"),
        (passing, "m.tflite", ["float", None], "Unknown input type 'float'. Did you mean 'float32'"),
        (passing, "m.tosa", ["float32", None], "for the target tosa"),
        (
            lambda: passing(dtype="uint8", zero_point=0),
            "m.tflite",
            ["float32", None],
            "no exact conversion from float32 to uint8",
        ),
        (lambda: narrow("tflm"), "m.tflite", ["float32", "float32"], "Save the model as .jqsim"),
    ],
)
def test_refusals(tmp_path, model, name, types, message):
    with pytest.raises(jq.Error, match=message):
        jq.save(model(), tmp_path / name, input_type=types[0], output_type=types[1])
    assert not list(tmp_path.iterdir())


def test_a_layer_that_gains_a_bias_on_saving_is_converted_too(tmp_path, runtimes_installed):
    model = formats.read(dense(None, (1, 2**-18, 1), weight=127, depth=1024, dtype="int16").bytes(), None)
    jq.save(model, path := tmp_path / "m.tflite", input_type="float32", output_type="float32")
    assert runtimes.run("litert-xnnpack", path.read_bytes(), [[np.full((1, 1024), 32767, np.float32)]])[0] == 16256
