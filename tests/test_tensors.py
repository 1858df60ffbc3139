"""The operand generators."""

import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jqsim as jq
from jqsim import tensors

INTEGERS = {name: np.iinfo(name) for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")}
RANGES = {name: (info.min, info.max) for name, info in INTEGERS.items()} | {
    "int4": (-8, 7),
    "int48": (-(2**47), 2**47 - 1),
}
SEEDS, SHAPES = st.integers(0, 2**64 - 1), st.lists(st.integers(1, 4), min_size=1, max_size=5).map(tuple)


def shapes(operands):
    return [{name: x.shape for name, x in part.items()} for part in operands]


@given(st.sampled_from(sorted(RANGES)), st.sampled_from(["any", "positive", "negative"]), SEEDS)
def test_integers_reach_both_ends_of_their_range(dtype, sign, seed):
    (low, high), sign = RANGES[dtype], "any" if (dtype[0], sign) == ("u", "negative") else sign
    x = tensors.random((5, 3), dtype, sign=sign, seed=seed)
    assert (int(x.min()), int(x.max())) == {"any": (low, high), "positive": (1, high), "negative": (low, -1)}[sign]
    assert x.dtype == {"int4": "int8", "int48": "int64"}.get(dtype, dtype)


@pytest.mark.parametrize("dtype", ["float32", np.float16, "complex64"])
def test_floats(dtype):
    found = {sign: tensors.random((4000,), dtype, sign=sign) for sign in ("any", "positive", "negative")}
    assert all(x.dtype == dtype for x in found.values())
    parts = {sign: x.view(np.float32) if x.dtype.kind == "c" else x for sign, x in found.items()}
    assert -2 <= parts["any"].min() < -1.9 < 1.9 < parts["any"].max() <= 2
    assert parts["positive"].min() > 0 > parts["negative"].max()


def test_bool_and_scalars():
    assert 0.45 < tensors.random((4000,), bool).mean() < 0.55
    assert all(tensors.random((), dtype).shape == () for dtype in ("int8", "float16", "complex64", "bool"))


def test_a_seed_fixes_the_bytes_and_a_bias_changes_nothing_else():
    assert zlib.crc32(tensors.random((64,), "int32", seed=7).tobytes()) == 753824
    plain, biased, other = (
        tensors.conv2d((1, 4, 4, 2), bias=bias, seed=seed) for bias, seed in ((0, 1), (1, 1), (0, 2))
    )
    assert (plain.constants["weights"] == biased.constants["weights"]).all() and "bias" not in plain.constants
    assert (plain.inputs["input"] == biased.inputs["input"]).all() and (
        plain.inputs["input"] != other.inputs["input"]
    ).all()


def test_each_family_has_its_operands():
    image, options = (2, 5, 6, 3), {"kernel": (2, 4), "channel_multiplier": 5, "bias": True}
    for family, weights in [("conv2d", (3, 15)), ("depthwise_conv2d", (3, 5)), ("transpose_conv2d", (15, 3))]:
        found = getattr(tensors, family)(image, **options)
        assert shapes(found) == [{"input": image}, {"weights": (2, 4, *weights), "bias": (15,)}]
    assert shapes(tensors.conv3d((1, *image), kernel=(1, 2, 3)))[1] == {"weights": (1, 2, 3, 3, 6)}
    assert shapes(tensors.pooling(image)) == [{"input": image}, {}]
    assert shapes(tensors.matmul((7, 2, 3), channel_multiplier=4)) == [{"lhs": (7, 2, 3), "rhs": (7, 3, 8)}, {}]
    assert shapes(tensors.elementwise((2,), inputs=1, constants=2)) == [
        {"input0": (2,)},
        {"constant0": (2,), "constant1": (2,)},
    ]
    assert shapes(tensors.recurrent((2, 3, 4), cell="gru", units=5))[1] == {
        "input_weights": (4, 15),
        "recurrent_weights": (5, 15),
        "bias": (15,),
    }
    assert tensors.rfft2d((1, 4, 8)).constants["fft_length"].tolist() == [4, 8]
    assert tensors.complex_components((3, 2)).inputs["input"].dtype == np.complex64
    assert tensors.select((9,), "int16").inputs["condition"].dtype == bool


@given(SHAPES, SEEDS, st.sampled_from(["bool", "int8", "float16"]))
def test_one_hot(shape, seed, dtype):
    inputs, constants = tensors.one_hot(shape, dtype, seed=seed)
    assert (
        inputs["indices"].shape == shape
        and 0 <= inputs["indices"].min() <= inputs["indices"].max() < constants["depth"]
    )
    assert inputs["on_value"] != inputs["off_value"]


@given(SHAPES, SEEDS)
def test_broadcasts_are_real(shape, seed):
    long = sum(size > 1 for size in shape)
    inputs, constants = tensors.broadcast(shape, inputs=2, constants=1, seed=seed)
    cut = [x.shape for x in (inputs | constants).values() if x.shape != shape]
    assert len(cut) == bool(long) and all(np.not_equal(other, shape).sum() == 1 for other in cut)
    source = tensors.broadcast_to(shape, seed=seed).inputs["input"].shape
    assert np.broadcast_shapes(source, shape) == shape
    assert min(long, 1) <= np.not_equal(source, shape).sum() <= max(long - 1, 1)


def test_the_cut_axes_and_operands_vary():
    assert len({tensors.broadcast_to((2, 3, 4), seed=seed).inputs["input"].shape for seed in range(99)}) == 6
    assert len({str(shapes(tensors.broadcast((2, 3, 4), seed=seed))) for seed in range(99)}) == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tensors.conv2d((8, 8, 3)), r"conv2d needs 4 axes \(batch, height, width, channels\).*rank 3"),
        (lambda: tensors.conv3d((1, 8, 8, 3)), "needs 5 axes"),
        (lambda: tensors.conv2d((1, 8, 8, 3), kernel=(3,)), "a kernel of 2 axes"),
        (lambda: tensors.pooling((8,)), "rank 1"),
        (lambda: tensors.matmul((8,)), "at least 2 axes"),
        (lambda: tensors.recurrent((2, 3)), "3 axes"),
        (lambda: tensors.rfft2d((2, 3)), "3 axes"),
        (lambda: tensors.complex_components((1, 2, 3, 4)), "at most 3 axes"),
        (lambda: tensors.broadcast(()), "at least 1 axis"),
        (lambda: tensors.random((2,), "uint8", sign="negative"), "no negative values"),
        (lambda: tensors.random((2,), "flaot32"), "Did you mean 'float32'"),
        (lambda: tensors.random((2.5,)), "whole numbers"),
        (lambda: tensors.random((2**20, 2**20)), r"2\*\*28"),
        (lambda: tensors.random((2,), seed=-1), "seed must be"),
        (lambda: tensors.matmul((2, 2), channel_multiplier=0), "channel_multiplier must be"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(jq.Error, match=message):
        call()
