"""Small inputs on which other tools have gone wrong. Each answer is also asked of the runtime."""

import functools

import numpy as np
import pytest
import runtimes
import trials
from cases import elementwise
from files import File, dense

import jqsim as jq

pytestmark = pytest.mark.usefixtures("runtimes_installed")
TARGETS = ("tflm", "litert-ref", "litert-xnnpack")
SUMS, QUARTERS, TO_EVEN = [1, 5, -2, -6, 2, -3], [1, 2, -1, -2, 1, -1], [0, 1, 0, -2, 0, -1]


def one(builtin, rows, quants, y, *constants, dtype="int8", **options):
    """`quants` has a scale and a zero point for each input, and then the output's."""
    file = File()
    operands = [file.input(np.array(x)[None], dtype, quant) for x, quant in zip(rows, quants, strict=False)]
    operands += [file.constant(*constant) for constant in constants]
    file.add(builtin, operands, file.tensor(y, "int8", quants[-1]), **options)
    return file


def image(values):
    return np.reshape(values, (1, 2, 2, 1))


STEPS = {"StrideH": 1, "StrideW": 1}
ONES = [(np.ones((1, 3, 3, 1)), "int8", (1, 0)), ([0], "int32", (1, 0))]
MEANS = np.pad([[[2], [7], [-2], [12]]], [(0, 0), (0, 0), (0, 4)])
AWKWARD = {"scales": (0.05296124517917633, 0.024093778803944588, 0.11484327912330627), "zero_point": -126}
CASES = {
    "convolution at ties": (dense(SUMS, (1, 0.25, 1), conv=True), [QUARTERS, QUARTERS, TO_EVEN]),
    "fully connected at ties": (dense(SUMS, (1, 0.25, 1)), [QUARTERS, [0, 1, -1, -2, 1, -1], TO_EVEN]),
    "a near tie": (dense([585], conv=True, **AWKWARD), [[-119], [-119], [-120]]),
    "mean": (
        one("MEAN", [MEANS], [(1, 0)] * 2, (1, 4), ([2],), KeepDims=False),
        [[1, 2, -1, 3], [1, 2, -1, 3], [0, 1, 0, 2]],
    ),
    "average pool": (
        one(
            "AVERAGE_POOL_2D",
            [image([-128, -128, -127, -127])],
            [(1, -128)] * 2,
            (1, 1, 1, 1),
            Padding="VALID",
            FilterHeight=2,
            FilterWidth=2,
            **STEPS,
        ),
        [[-128]] * 3,
    ),
    "quantize": (
        one("QUANTIZE", [[[0.5, 1.5, 2.5, -0.5] * 4]], [None, (1, 1)], (1, 16), dtype="float32"),
        [[2, 3, 4, 0] * 4, [2, 3, 4, 0] * 4, [1, 3, 3, 1] * 4],
    ),
    "padding is the zero point": (
        one("CONV_2D", [image([-127] * 4)], [(1, -128), (1, 0)], (1, 2, 2, 1), *ONES, Padding="SAME", **STEPS),
        [[4] * 4] * 3,
    ),
    "the floor of relu is the zero point": (
        one("ADD", [[[-30, -10]], [[-20, -20]]], [(1, -20)] * 3, (1, 2), FusedActivationFunction="RELU"),
        [[-20, -10]] * 3,
    ),
    "the sum wraps": (dense([2**31 - 1], (1, 2**-25, 1), weight=127, x=127, conv=True), [[-64]] * 3),
    "a scale of zero": (dense([0], (1, 0, 1), zero_point=5, conv=True), [[5]] * 3),
    "16x8 with no bias": (
        dense(None, (1, 2**-18, 1), weight=127, x=32767, depth=1024, dtype="int16"),
        [[16256], [16256], [-128]],
    ),
}


@pytest.mark.filterwarnings("ignore:.*no bias")
@pytest.mark.parametrize("name", CASES)
def test_answers(name, tmp_path):
    file, answers = CASES[name]
    for target, answer in zip(TARGETS, answers, strict=True):
        assert jq.load(file.save(tmp_path / "m.tflite"), target)(*file.calls[0]).ravel().tolist() == answer, target
        assert runtimes.run(target, file.bytes(), file.calls)[0].ravel().tolist() == answer, target


def test_a_port_quantizes_by_its_targets_rule(tmp_path):
    path = one("RELU", [[[0] * 4]], [(1, 1)] * 2, (1, 4)).save(tmp_path / "m.tflite")
    found = [jq.load(path, target).inputs[0].quantize([0.5, 1.5, 2.5, -0.5, np.inf]).tolist() for target in TARGETS]
    assert found == [[2, 3, 4, 0, 127], [2, 3, 4, 0, 127], [1, 3, 3, 1, 127]]


@pytest.mark.parametrize("target", TARGETS)
def test_an_add_that_the_runtimes_abort_on(target, tmp_path):
    file = one("ADD", [[[1]], [[1]]], [(1, 0), (1, 0), (1e-6, 0)], (1, 1), FusedActivationFunction="NONE")
    with pytest.raises(jq.Error, match=r"Layer 't2' \(add\) cannot run.*aborts"):
        jq.load(file.save(tmp_path / "m.tflite"), target)
    with pytest.raises(runtimes.Rejected):
        runtimes.run(target, file.bytes(), file.calls)


@pytest.mark.parametrize(
    ("target", "file"),
    [
        ("litert-ref", one("EXP", [[range(-128, 128)]], [(1, 0), (0.01, -128)], (1, 256))),
        ("tflm", one("L2_NORMALIZATION", [[[127, 99] * 5000]], [(1, -128), (2**-7, 0)], (1, 10000))),
        ("tflm", one("L2_NORMALIZATION", [[[5, 5], [5, 6], [4, 5], [6, 6]]], [(1, 5), (2**-7, 0)], (4, 2))),
        ("tflm", one("DIV", [[[0, 1, -1, 127]], [[127]]], [(1e-6, 0), (1, -128), (1000, 0)], (1, 4))),
    ],
    ids=["exp beyond float32", "a sum of squares beyond 2**29", "a length of 0 or 1", "a shift beyond 63 bits"],
)
def test_extremes(target, file, tmp_path):
    found = jq.load(file.save(tmp_path / "m.tflite"), target)(*file.calls[0])
    assert found.ravel().tolist() == runtimes.run(target, file.bytes(), file.calls)[0].ravel().tolist()


def test_an_addition_that_xnnpack_declines_with_an_operand_that_repeats_along_the_last_axis():
    fill = functools.partial(elementwise.binary, builtin="ADD", a=(8, 5, 8), b=(8, 1, 8, 5, 1))
    trial, data, _ = trials.built(*(use := ("add", "int8", 3, fill)))
    (found,), (expected,) = trials.compute(jq.target("litert-xnnpack"), *use), runtimes.run("litert", data, trial.calls)
    assert (found == expected).all() and (runtimes.run("litert-ref", data, trial.calls)[0] != expected).any()
