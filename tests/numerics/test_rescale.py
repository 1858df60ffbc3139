import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import RANGES

import jqsim as jq
from jqsim.numerics.backends import int64_vectors

pytestmark = pytest.mark.usefixtures("strict")
ROUNDINGS = ["single", "double", "double_up"]
TOSA_TYPES = {"i8": "int8", "u8": "uint8", "i16": "int16", "u16": "uint16", "i32": "int32", "i48": "int48"}


def expected(x, multiplier, shift, rounding, dtype, zero_in=0, zero_out=0):
    triples = zip(*(np.ravel(a).tolist() for a in np.broadcast_arrays(x, multiplier, shift)), strict=True)
    return [reference.clamp(reference.rescale(v - zero_in, m, s, rounding) + zero_out, dtype) for v, m, s in triples]


def listed(y):
    return np.asarray(y).astype(np.int64).ravel().tolist()


def aimed(seed, bits, dtype, count=3000):
    """Multipliers of every width, and accumulators at ties, at the type's bounds and at the extremes."""
    random = np.random.default_rng(seed)
    multiplier = random.integers(2**30, 2**31, count) >> random.choice([0, 0, 0, 16, 27, 30, 31], count)
    multiplier[::5] = random.choice([2**30, 2**31 - 1], len(multiplier[::5]))
    shift = random.choice([*range(-3, 70), *range(28, 36), -70, 100], count)
    low, high = RANGES[dtype]
    goal = random.choice([low - 1, low, -2, -1, 0, 1, high - 1, high], count) + 0.5
    x = np.rint(goal * 2.0**shift / np.maximum(multiplier, 1)) + random.integers(-2, 3, count)
    x[::7] = random.choice([-(2.0**bits), 2.0**bits, -1, 0, 1], len(x[::7]))
    return x.clip(-(2.0**bits), 2.0**bits - 1).astype(np.int64), multiplier, shift


@pytest.mark.oldest
@pytest.mark.optimized
@pytest.mark.parametrize("rounding", [*ROUNDINGS, "floor", "truncate", "half_even", "half_away"])
def test_ties_and_extremes(rounding):
    """Every output type is computed from the same operands, so that XLA compiles the multiplication only once."""
    dtypes = list(RANGES) if rounding in ROUNDINGS else ["int16"]
    zeros = [RANGES[dtype][1] // 3 % 1000 for dtype in dtypes]

    @jax.jit
    def to_each_type(x, scale):
        return [jq.rescale(x, scale, rounding, 0, zero, dtype) for dtype, zero in zip(dtypes, zeros, strict=True)]

    for bits, store in ((31, np.int32), (47, jq.wide)):
        x, m, s = np.stack([aimed(bits, bits, dtype) for dtype in dtypes], 1)  # Row i is aimed at type i.
        for i, found in enumerate(to_each_type(store(x), jq.FixedScale(m, s))):
            assert listed(np.asarray(found)[i]) == expected(x[i], m[i], s[i], rounding, dtypes[i], 0, zeros[i]), dtypes[
                i
            ]


@pytest.mark.oldest
@pytest.mark.optimized
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("avx512", [False, True])
def test_the_form_for_each_processor(rounding, avx512):
    x, m, s = aimed(2, 31, "int16", 30_000)
    with int64_vectors(avx512):
        found = jq.rescale(np.int32(x), jq.FixedScale(m, s), rounding, output_zero_point=-7, dtype="int16")
    assert listed(found) == expected(x, m, s, rounding, "int16", 0, -7)


def test_the_aimed_values_tell_the_rules_apart():
    case = aimed(31, 31, "int8")
    assert len({tuple(expected(*case, rounding, "int8")) for rounding in ROUNDINGS}) == 3


@given(
    st.sampled_from([np.int8, np.uint16, np.int32, np.uint32, np.int64]).flatmap(
        lambda t: st.integers(np.iinfo(t).min, np.iinfo(t).max).map(t)
    ),
    st.integers(0, 2**31 - 1),
    st.integers(-4, 96),
    st.sampled_from([0, -128, 32768, 2**31 - 1, -(2**31)]),
    st.sampled_from(["int16", "int32"]),
)
def test_any_input_type_and_zero_point(x, multiplier, shift, zero, dtype):
    found = jq.rescale(x, jq.FixedScale(multiplier, shift), input_zero_point=zero, dtype=dtype)
    assert found.dtype == dtype
    assert listed(found) == expected(x, multiplier, shift, "double", dtype, zero)


# Single rounding is double rounding without one addition, so one form is enough for it.
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("rounding", "form"), [("single", "int32"), ("double", "int32"), ("double", "wide"), ("double", "float")]
)
def test_under_every_transform(rounding, form):
    x, m, s = aimed(1, {"int32": 31, "wide": 47, "float": 24}[form], "int16", 400)
    want = expected(x, m, s, rounding, "int16", 0, -7)
    x = {"int32": np.int32, "wide": jq.wide, "float": np.float32}[form](x)
    scale = jq.FixedScale(m, s)

    def f(x, scale):
        return jq.rescale(x, scale, rounding, output_zero_point=-7, dtype="int16")

    assert listed(f(x, scale)) == want
    assert listed(jax.jit(f)(x, scale)) == want
    assert listed(jax.jit(lambda: f(x, scale))()) == want
    assert listed(jax.vmap(f)(x, scale)) == want
    assert listed(jax.lax.scan(lambda _, args: (None, f(*args)), None, (x, scale))[1]) == want
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    assert listed(f(*jax.device_put((x, scale), jax.NamedSharding(mesh, jax.P("rows"))))) == want
    if form == "float":
        assert listed(jax.vjp(lambda x: f(x, scale), x)[0]) == want
    with jax.enable_x64():
        assert listed(jax.jit(f)(x, scale)) == want


@pytest.mark.parametrize("rank", range(7))
def test_ranks_with_a_scale_for_each_channel(rank):
    shape = (1, 2, 1, 2, 2, 3)[6 - rank :]
    x = np.random.default_rng(rank).integers(-500, 500, shape, np.int32)
    m, s = (np.array([2**30, 3 << 29, 12345]), np.array([32, 33, 15])) if rank else (2**30, 32)
    found = jq.rescale(x, jq.FixedScale(m, s))
    assert (found.shape, listed(found)) == (shape, expected(x, m, s, "double", "int8"))


def test_gradients_are_the_real_slope_inside_the_bounds():
    x = np.float32([-1000, -512, 3, 508, 510])
    slopes = jax.grad(lambda x, s: jq.rescale(x, jq.quantize_scale(s)).sum(), (0, 1))(x, 0.25)
    assert slopes[0].tolist() == [0, 0.25, 0.25, 0.25, 0]
    assert slopes[1] == -512 + 3 + 508


@pytest.mark.oldest
@pytest.mark.optimized
def test_wide_floats_and_nan_are_not_lost():
    scale = jq.FixedScale(1, 36)
    found = jax.jit(jq.rescale)(np.float32([5 * 2**36, -(2**40), np.inf, np.nan]), scale)
    np.testing.assert_array_equal(found, [5, -16, 127, np.nan])
    assert jq.rescale(np.float64(2**35 - 1), scale, "single") == 0


def test_tosa_goldens(corpus):
    goldens, values = np.load(corpus / "tosa/rescale.npz"), 0
    for case in json.loads((corpus / "tosa/manifest.json").read_text())["rescale"]["cases"]:
        x, y, m, s = (goldens[f"{case['case']}_{part}"] for part in ("x", "y", "multiplier", "shift"))
        options = case["rounding"].removesuffix("_ROUND").lower(), case["input_zp"], case["output_zp"]
        found = jq.rescale(x, jq.FixedScale(m, s), *options, TOSA_TYPES[case["out_type"]])
        assert listed(found) == listed(y), case
        values += y.size
    assert values == 122_880


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0.5}, "jq.quantize_scale"),
        ({"scale": jq.FixedScale([1, 2, 3], 4)}, "each channel of the last axis"),
        ({"rounding": "dubble"}, "Did you mean 'double'"),
        ({"dtype": "float32"}, "Unknown dtype"),
        ({"output_zero_point": 128}, "from -128 to 127"),
        ({"input_zero_point": 0.5}, "whole number"),
        ({"acc": np.uint64([2**63])}, "64-bit"),
        ({"acc": [2**70]}, "at most 64 bits"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jq.Error, match=message):
        jq.rescale(**{"acc": jnp.arange(2), "scale": jq.FixedScale(1, 1), **options})
