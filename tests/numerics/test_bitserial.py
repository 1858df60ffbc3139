"""Bit planes and bit-serial products, against TVM's recorded results and plain integer arithmetic."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_same

import jqsim as jq


def recorded(corpus, file):
    with np.load(corpus / "bitserial" / file) as arrays:
        for case in json.loads((corpus / "bitserial/manifest.json").read_text())["cases"]:
            if case["file"] == file:
                yield case, {key.partition("_")[2]: arrays[key] for key in arrays if key.startswith(case["case"])}


def low(x, bits, bipolar=False):
    codes = x.astype(np.int64) & (2**bits - 1)
    return 2 * codes - (2**bits - 1) if bipolar else codes


def assert_as_tvm(case, found, arrays, plain):
    """Where TVM's narrow words overflow, the true sum is wanted. Elsewhere TVM's result, modulo its type."""
    assert_same(np.asarray(found, np.int64), plain, case["case"])
    assert np.array_equal(plain.astype(case["out_dtype"]), arrays["out"]) == case["equals_plain_arithmetic"]


def test_bitpack_gives_tvms_planes(corpus):
    cases = list(recorded(corpus, "bitpack.npz"))

    def options(case):
        return {key: case[key] for key in ("bits", "pack_axis", "bit_axis", "pack_type")}

    @jax.jit
    def there_and_back(inputs):
        packed = [jq.bitpack(x, **options(case)) for x, (case, _) in zip(inputs, cases, strict=True)]
        return packed, [jq.bitunpack(planes, **options(case)) for planes, (case, _) in zip(packed, cases, strict=True)]

    for (case, arrays), planes, codes in zip(cases, *there_and_back([a["data"] for _, a in cases]), strict=True):
        assert_same(planes, arrays["out"], str(case))
        assert_same(codes, low(arrays["data"], case["bits"]).astype(np.uint8), str(case))
    # Outside `jit`, every operation compiles separately, so only one case of each word type runs there.
    for case, arrays in {case["pack_type"]: (case, arrays) for case, arrays in cases}.values():
        assert_same(jq.bitpack(arrays["data"], **options(case)), arrays["out"], str(case))
        assert_same(jq.bitunpack(arrays["out"], **options(case)), low(arrays["data"], case["bits"]).astype(np.uint8))
    assert len(cases) == 32


def test_dense_gives_tvms_sums(corpus):
    cases = list(recorded(corpus, "dense.npz"))
    for case, arrays in cases:
        bits, encoding = (case["data_bits"], case["weight_bits"]), "bipolar" if case["unipolar"] else "unsigned"
        plain = low(arrays["data"], bits[0]) @ low(arrays["weight"], bits[1], case["unipolar"]).T
        assert_as_tvm(case, jq.bitserial_dense(arrays["data"], arrays["weight"], *bits, encoding), arrays, plain)
    assert len(cases) == 20


def test_conv2d_gives_tvms_sums(corpus):
    cases = list(recorded(corpus, "conv2d.npz"))
    for case, arrays in cases:
        bits, (top, left, bottom, right) = (case["activation_bits"], case["weight_bits"]), case["pad_tlbr"]
        options = "bipolar" if case["unipolar"] else "unsigned", case["stride"], case["pad_tlbr"], case["layout"]
        layouts = ("NHWC", "HWIO", "NHWC") if case["layout"] == "nhwc" else ("NCHW", "OIHW", "NCHW")
        x, w = np.int32(low(arrays["data"], bits[0])), np.int32(low(arrays["kernel"], bits[1], case["unipolar"]))
        plain = jax.lax.conv_general_dilated(x, w, case["stride"], [(top, bottom), (left, right)], None, None, layouts)
        found = jq.bitserial_conv2d(arrays["data"], arrays["kernel"], *bits, *options)
        assert_as_tvm(case, found, arrays, np.asarray(plain, np.int64))
    assert len(cases) == 20


@settings(max_examples=4)
@given(st.integers(1, 70), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_any_depth_under_jit(depth, data_bits, weight_bits, bipolar):
    x, w = (np.random.default_rng(depth).integers(-128, 128, (*rows, depth), np.int8) for rows in ((2, 3), (5,)))
    dense = jax.jit(lambda x, w: jq.bitserial_dense(x, w, data_bits, weight_bits, "bipolar" if bipolar else "unsigned"))
    assert dense(x, w).tolist() == (low(x, data_bits) @ low(w, weight_bits, bipolar).T).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jq.bitpack(x, 2), "do not fill words of 32 bits. Pad it with 24 zeros"),
        (lambda x: jq.bitpack(x, 9, pack_type="uint8"), "from 1 to 8"),
        (lambda x: jq.bitpack(x, 1, pack_axis=2), "pack_axis must be"),
        (lambda x: jq.bitpack(x * 0.5, 1), "array of integers"),
        (lambda x: jq.bitunpack(x.astype(np.uint32), pack_type="uint64"), "jq.wide"),
        (lambda x: jq.bitunpack(x.astype(np.uint8), bits=3), "has 2 planes"),
        (lambda x: jq.bitserial_dense(x, x.T, 1, 1), r"\[out, in\]"),
        (lambda x: jq.bitserial_dense(x, x, 1, 1, "signed"), "Unknown weight_encoding"),
        (lambda x: jq.bitserial_dense(*[np.ones((1, 40000), int)] * 2, 8, 8), "can pass int32"),
        (lambda x: jq.bitserial_conv2d(x[None, None], np.ones((3, 3, 8, 1), int), 1, 1), "does not fit"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(jq.Error, match=message):
        call(np.ones((2, 8), np.int32))
