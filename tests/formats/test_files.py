"""Saving, loading and calling a frozen model."""

import json

import jax
import numpy as np
import pytest
import tflite
from flax import nnx
from oracles import assert_same, describe, litert, tflm

import jqsim as jq
from jqsim.engine import schedule

X = np.random.default_rng(0).normal(size=(37, 6, 6, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nnx.Conv(4, 6, (3, 3), feature_group_count=2, rngs=rngs),
        nnx.ConvTranspose(6, 3, (2, 2), (2, 2), rngs=rngs),
        nnx.relu,
        lambda x: x[:, ::2].mean(1),
        nnx.Linear(3, 5, rngs=rngs),
        nnx.softmax,
    )
    return jq.prepare(net, X).freeze()


@pytest.fixture
def path(model, tmp_path):
    jq.save(model, tmp_path / "net.tflite")
    return tmp_path / "net.tflite"


def test_a_file_reads_back_whole_and_keeps_its_target(model, path):
    loaded = jq.load(str(path))
    assert describe(loaded) == describe(model)
    assert loaded.target == jq.load(path, target="tflm").target == jq.target("tflm@2026-10-23")


def test_versions_alignment_and_metadata(path):
    data = path.read_bytes()
    root = tflite.Model.GetRootAs(data)
    codes = map(root.OperatorCodes, range(root.OperatorCodesLength()))
    assert {tflite.opcode2name(code.BuiltinCode()): code.Version() for code in codes} == {
        "CONV_2D": 6,
        "TRANSPOSE_CONV": 4,
        "STRIDED_SLICE": 2,
        "MEAN": 2,
        "FULLY_CONNECTED": 5,
        "SOFTMAX": 2,
    }
    start = np.frombuffer(data, np.uint8).ctypes.data
    assert {(root.Buffers(i).DataAsNumpy().ctypes.data - start) % 16 for i in range(1, root.BuffersLength())} == {0}
    record = json.loads(root.Buffers(root.Metadata(0).Buffer()).DataAsNumpy().tobytes())
    assert record == {"format_version": 1, "target": "tflm@2026-10-23"}


def test_litert_runs_the_signature(model, path):
    codes = np.asarray(model.inputs[0].quantize(X[:1]))
    found = litert(path.read_bytes(), "BUILTIN_REF").get_signature_runner("serving_default")(input0=codes)
    assert {name: (y.shape, y.dtype) for name, y in found.items()} == {"output0": ((1, 12, 5), np.int8)}


def test_any_number_of_rows_in_and_out_of_jit(model, path, monkeypatch):
    monkeypatch.setattr(schedule, "CHUNK_ELEMENTS", 4096)
    codes = model.inputs[0].quantize(X)
    (expected,) = tflm(path.read_bytes(), [codes])
    for found in (
        model(codes),
        jax.jit(model)(codes),
        jax.jit(lambda m, x: m(x))(model, codes),
        model(codes.tolist()),
    ):
        assert_same(found, expected)
    assert_same(model(codes[:0]), expected[:0])


def test_the_model_is_immutable(model):
    with pytest.raises(AttributeError):
        model.target = None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(X), r"takes int8 codes.*quantize"),
        (lambda m: m(np.full(X.shape, 200)), "takes int8 codes"),
        (lambda m: m(np.int8(X[0])), r"shape \(rows, 6, 6, 4\), not \(6, 6, 4\)"),
        (lambda m: m(np.int8(X), np.int8(X)), "takes 1 input"),
        (lambda m: m.inputs[0].quantize(X * np.nan), "NaN"),
        (lambda m: jq.save(m, "net.onnx"), "End it in .tflite"),
        (lambda m: jq.save(m, "no/such/folder/net.tflite"), "Cannot write"),
        (lambda m: jq.save(nnx.relu, "net.tflite"), "freeze"),
        (lambda m: jq.load("missing.tflite"), "Cannot read"),
        (lambda m: jq.prepare(jq.prepare(m), X), "quantized already"),
    ],
)
def test_refusals(model, call, message):
    with pytest.raises(jq.Error, match=message):
        call(model)


def test_a_failed_save_keeps_the_old_file(model, path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(jq.Error, match="No space"):
        jq.save(model, path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"\x89PNG\r\n\x1a\n" * 9, "not a .tflite"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data.replace(b'"format_version": 1', b'"format_version": 2'), "newer jqsim"),
    ],
)
def test_bad_files(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(jq.Error, match=f"net.tflite: .*{message}"):
        jq.load(path)
