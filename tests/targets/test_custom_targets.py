"""`Target.replace` against Python's integers, and the `.jqsim` format."""

import io
import itertools
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import reference
import trials
from files import classifier, dense
from oracles import assert_same, describe

import jqsim as jq
from jqsim.formats import native
from jqsim.formats.arrays import to_npz
from jqsim.formats.tflite import reader as tflite_reader

ROUNDINGS = ["single", "double", "double_up", "floor", "truncate", "half_even", "half_away"]
SAVED = Path(__file__).parents[1] / "saved"


def limited(total, bits, overflow):
    half = 2 ** (bits - 1)
    return min(max(total, -half), half - 1) if overflow == "saturate" else (total + half) % (2 * half) - half


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize(("number", "rounding"), list(enumerate(ROUNDINGS)))
def test_no_integer_differs_from_pythons(number, rounding, dtype):
    """Each rule meets both kinds of overflow, at widths on both sides of 32 bits, and biases that lie on ties."""
    random, most = np.random.default_rng(number), 31 if dtype == "int8" else 47
    widths = [
        (9, "wrap"),
        (16, "saturate"),
        (32, "saturate"),
        (40, "wrap"),
        (20, "wrap"),
        (33, "saturate"),
        (32, "wrap"),
    ]
    in_turn = itertools.cycle([widths[number], widths[number - 3]])
    for (bits, overflow), multiplier_bits in zip(in_turn, (1, 2, 4, 15, 31), strict=False):
        scales = np.float32([random.uniform(0.5, 1), 1, 2.0 ** random.choice([-2, 3, 6, min(bits, most) - 8])])
        m, s = reference.quantize_scale(float(scales[0]) / float(scales[2]), multiplier_bits)
        ties = np.rint((random.integers(-99, 99, 40) + 0.5) * 2.0**s / m) + random.integers(-1, 2, 40)
        edges = np.add.outer([-(2 ** (bits - 1)), 2 ** (bits - 1), -(2**most), 2**most], [-1, 0, 1, 127**2]).ravel()
        bias = (np.append(ties, edges) - 127**2).clip(-(2**most), 2**most - 1).astype(np.int64)
        changes = {
            "rounding": rounding,
            "multiplier_bits": multiplier_bits,
            "accumulator_bits": bits,
            "overflow": overflow,
        }
        file = dense(bias, scales, weight=127, x=127, dtype=dtype)
        model, totals = tflite_reader.read(file.bytes(), jq.target("tflm").replace(**changes)), (bias + 127**2).tolist()
        expected = [
            reference.clamp(reference.rescale(limited(t, bits, overflow), m, s, rounding), dtype) for t in totals
        ]
        assert model(file.rows[0][0]).ravel().tolist() == expected, changes
    assert model.out_of_range(file.rows[0][0]).get("layer", 0) == sum(limited(t, bits, overflow) != t for t in totals)


@pytest.mark.parametrize("base", ["tflm", "litert-xnnpack"])
def test_a_matrix_product_changes_and_an_addition_does_not(base):
    target = jq.target(base).replace(rounding="floor", multiplier_bits=3, accumulator_bits=12, overflow="saturate")
    assert_same(trials.compute(target, "add", "int8", 0), trials.compute(jq.target(base), "add", "int8", 0))
    trial, _, model = trials.built("batch_matmul", "int8", 0)
    (a, b), (y,) = model.inputs, model.outputs
    totals = (trial.rows[0].astype(np.int64) - a.zero_point) @ (trial.rows[1].astype(np.int64) - b.zero_point)
    ratio = (
        a.scale * b.scale / y.scale if base == "tflm" else float(np.float32(a.scale) * b.scale / np.float32(y.scale))
    )
    m, s = reference.quantize_scale(ratio, 3)
    expected = ((totals.clip(-2048, 2047) * m >> s) + y.zero_point).clip(-128, 127)
    assert_same(trials.compute(target, "batch_matmul", "int8", 0)[0], expected.astype(np.int8))


def test_names():
    target = jq.target("tflm").replace(overflow="wrap", multiplier_bits=8).replace(multiplier_bits=4, rounding="single")
    assert target.name == "tflm@2026-10-23+rounding=single+multiplier_bits=4+overflow=wrap"
    assert target == jq.target(target.name) == jq.target("tflm+overflow=wrap+multiplier_bits=4+rounding=single")
    assert jq.target("tosa").replace() == jq.target("tosa")
    for changes, message in [
        ({"multiplier_bits": 0}, "from 1 to 31"),
        ({"multiplier_bits": 4.5}, "whole number"),
        ({"accumulator_bit": 8}, "Did you mean 'accumulator_bits'"),
        ({"overflow": "clip"}, "wrap, saturate"),
    ]:
        with pytest.raises(jq.Error, match=message):
            target.replace(**changes)


def test_the_commands_read_jqsims_own_format(jqsim, tmp_path):
    file = classifier()
    model = jq.load(file.save(tmp_path / "m.tflite"), "tflm+multiplier_bits=2+accumulator_bits=12")
    for name, message in (("x.tflite", "No runtime computes.*Save the model as .jqsim"), ("x.tosa", "TOSA cannot")):
        with pytest.raises(jq.Error, match=message):
            jq.save(model, name)
    with pytest.warns(UserWarning, match="can overflow"):
        jq.save(model, "m.jqsim")
    np.save("x.npy", x := file.rows[0][:, 0])
    assert describe(jq.load("m.jqsim")) == describe(model)
    status, out, _ = jqsim("run", "m.jqsim", "x.npy", "--output", "y.npz", "--check-range")
    assert status == 1 and f"Layer 'hidden' has {model.out_of_range(x)['hidden']} value(s)" in out
    assert_same(np.load("y.npz")["output0"], model(x))
    assert {layer["accumulator_limit"] for layer in json.loads(jqsim("inspect", "m.jqsim", "--json")[1])["layers"]} == {
        12,
        None,
    }
    assert jqsim("vectors", "m.jqsim", "x.npy", "--out", "v")[0] == 0
    assert "OVERFLOW wrap" in next((tmp_path / "v").glob("layer000*/config_data.h")).read_text()
    assert (
        "multiplier_bits=2"
        in jqsim("diff", "m.jqsim", "x.npy", "--observed", "y.npz")[1].split("Explained exactly by")[1]
    )
    jq.save(jq.load("m.jqsim", "tflm"), "back.tflite")
    assert describe(jq.load("back.tflite")) == describe(jq.load("m.tflite"))


def test_a_file_of_format_version_1_opens():
    model = jq.load(SAVED / "version1.jqsim")
    with np.load(SAVED / "version1.npz") as arrays:
        assert_same(model(arrays["inputs"]), arrays["outputs"])


def test_a_damaged_file_gets_one_message(tmp_path):
    data, random, refused = (SAVED / "version1.jqsim").read_bytes(), np.random.default_rng(0), 0
    arrays = dict(np.load(io.BytesIO(data)))
    text = arrays["model"].tobytes().decode()
    starts = [i for i in range(len(text)) if text[i - 1] in " [" and text[i] in '0123456789"tf']
    files = [data[:cut] for cut in (4, 100, len(data) - 9)] + [to_npz({"x": np.ones(2)})]
    for start in random.choice(starts, 150):
        end = start + min(text[start:].index(mark) for mark in ",]}" if mark in text[start:])
        changed = text[:start] + random.choice(["-1", "0", "7", "99999999999", "null", '"x"', "[]", "1.5"]) + text[end:]
        files.append(to_npz(arrays | {"model": np.frombuffer(changed.encode(), np.uint8)}))
    files += [to_npz({key: x for key, x in arrays.items() if key != lost}) for lost in list(arrays)[1::4]]
    for file in files:
        (tmp_path / "m.jqsim").write_bytes(file)
        try:
            with warnings.catch_warnings(action="ignore"):
                repr(jq.load(tmp_path / "m.jqsim"))
        except jq.Error:
            refused += 1
    assert refused > len(files) / 2
    newer = text.replace('"format_version": 1', '"format_version": 3').encode()
    with pytest.raises(jq.Error, match="Upgrade jqsim"):
        native.read(to_npz(arrays | {"model": np.frombuffer(newer, np.uint8)}), None)
