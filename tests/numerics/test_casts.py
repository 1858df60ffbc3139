import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import RANGES

import jqsim as jq
from jqsim.numerics.softfloat import quotient32

pytestmark = pytest.mark.usefixtures("strict")
TIES = ["half_away", "half_even"]


def around_ties(dtype, float_type):
    ties = np.array([*RANGES[dtype], -3, -2, -1, 0, 1, 2, 2**23, -(2**23), 1e30, -1e30], float_type)
    ties = np.concatenate([ties, ties - float_type(0.5), ties + float_type(0.5)])
    return np.concatenate([ties, np.nextafter(ties, float_type(np.inf)), np.nextafter(ties, float_type(-np.inf))])


@pytest.mark.parametrize("rounding", TIES)
@pytest.mark.parametrize("float_type", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [name for name in RANGES if name != "bool"])
def test_floats_round_then_saturate(dtype, float_type, rounding):
    x = around_ties(dtype, float_type)
    want = np.array([reference.clamp(reference.nearest(v, rounding), dtype) for v in x])
    assert np.asarray(jq.cast(x, dtype, rounding)).tolist() == want.tolist()
    found = np.asarray(jq.saturate(x, dtype, rounding))
    fits = want.astype(float_type).astype(np.int64) == want
    assert found.dtype.kind == "f"
    assert found[fits].tolist() == want[fits].tolist()
    assert int(found.max()) <= RANGES[dtype][1]


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=4, max_size=4), st.sampled_from(list(RANGES)))
def test_integers_saturate_or_wrap(values, dtype):
    low, high = RANGES[dtype]
    for x in (np.int64(values), np.int64(values).astype(np.int32)):
        numbers = x.tolist()
        wrapped = [v != 0 if dtype == "bool" else (v - low) % (high - low + 1) + low for v in numbers]
        assert np.asarray(jq.saturate(x, dtype)).tolist() == [reference.clamp(v, dtype) for v in numbers]
        assert np.asarray(jq.cast(x, dtype)).tolist() == wrapped
        assert jq.cast(x, "float32").tolist() == x.astype(np.float32).tolist()


@pytest.mark.oldest
@pytest.mark.optimized
def test_int48_crosses_jit_and_rounds_to_float_once():
    x = np.int64([2**47 + 5, -(2**40) - 1, 2**40 + 2**16 + 1])
    found = jax.jit(lambda v: jq.saturate(v, "int48"))(jq.wide(x))
    assert np.asarray(found).tolist() == [2**47 - 1, *x[1:]]
    assert jq.cast(found, "float32")[2] == np.float32(2**40 + 2**17)
    assert jq.saturate(x, "int48").dtype == np.int64


@pytest.mark.oldest
@pytest.mark.optimized
def test_special_floats():
    x = np.float32([np.nan, np.inf, -np.inf, 1e-45, -0.0])
    assert jq.cast(x, "int32").tolist() == [0, 2**31 - 1, -(2**31), 0, 0]
    assert jq.cast(x, bool).tolist() == [True, True, True, True, False]
    np.testing.assert_array_equal(jq.saturate(x), [np.nan, 127, -128, 0, 0])
    np.testing.assert_array_equal(jq.quantize(x, 0.1), [np.nan, 127, -128, 0, 0])


def test_half_precision():
    assert jq.cast(jnp.float16([2.5, 65504]), "int16").tolist() == [2, 32767]
    assert jq.saturate(jnp.bfloat16([1e6]), "int16").tolist() == [32767]
    assert jq.cast(np.int32([2049, 70000]), "float16").tolist() == [2048, np.inf]


def test_tosa_goldens(corpus):
    goldens = np.load(corpus / "tosa/cast.npz")
    pairs = [key.removesuffix("_x") for key in goldens if key.endswith("_x")]
    assert len(pairs) == 18
    xs, ys = ([goldens[f"{pair}_{part}"] for pair in pairs] for part in "xy")

    def cast_all(xs):
        return [jq.cast(x, y.dtype.name) for x, y in zip(xs, ys, strict=True)]

    def cast_each_element(xs):
        return [jax.vmap(functools.partial(jq.cast, dtype=y.dtype))(x) for x, y in zip(xs, ys, strict=True)]

    for pair, y, eager, mapped in zip(pairs, ys, cast_all(xs), jax.jit(cast_each_element)(xs), strict=True):
        np.testing.assert_array_equal(eager, y, pair, strict=True)
        np.testing.assert_array_equal(mapped, y, pair)


@pytest.mark.oldest
@pytest.mark.optimized
def test_the_quotient_is_ieee():
    random = np.random.default_rng(0)
    x, scale = (np.exp(random.uniform(-20, 20, (2, 500_000))) * [[-1], [1]]).astype(np.float32)
    x[:4], scale[:4] = [1e-45, 1e-40, 1, 2 - 2**-23], [3e-45, 1e-38, 2 - 2**-23, 1]
    np.testing.assert_array_equal(jax.jit(quotient32)(x, scale), x / scale)


@pytest.mark.oldest
@pytest.mark.optimized
@pytest.mark.parametrize("rounding", TIES)
def test_quantize_divides_as_the_runtime_does_even_by_a_constant(rounding):
    scale = np.random.default_rng(1).uniform(0.001, 1, 16).astype(np.float32)
    x = ((np.arange(-140, 140)[:, None] + 0.5) * scale).astype(np.float32)

    def rule(ratios):
        return [reference.clamp(reference.nearest(v, rounding) + 3, "int8") for v in ratios.ravel()]

    def f(x):
        return jq.quantize(x, scale, 3, rounding=rounding)

    assert rule(x / scale) != rule(x * (1 / scale))
    scanned = jax.lax.scan(lambda _, row: (None, f(row)), None, x)[1]
    for found in (f(x), jax.jit(f)(x), jax.vmap(f)(x), jax.vjp(f, x)[0], scanned):
        assert found.ravel().tolist() == rule(x / scale)
    assert f(x.astype(np.float64)).ravel().tolist() == rule(x.astype(np.float64) / scale)


def test_gradients_include_the_bounds():
    x = np.float32([-8.6, -8.4, -8, 0.3, 7, 7.4, 7.5, np.inf])
    inside = np.float32([0, 1, 1, 1, 1, 1, 0, 0])
    np.testing.assert_array_equal(jax.grad(lambda v: jq.saturate(v, "int4").sum())(x), inside)
    dx, ds = jax.grad(lambda v, s: jq.quantize(v, s, 0, "int4").sum(), (0, 1))(x / 2, 0.5)
    np.testing.assert_array_equal(dx, 2 * inside)
    np.testing.assert_allclose(ds, -2 * x[1:6].sum(), rtol=1e-5)


def test_quantize_then_dequantize_has_the_lsq_gradient():
    slope = jax.vmap(jax.grad(lambda s, x: jq.dequantize(jq.quantize(x, s, 1), s, 1)), (None, 0))
    np.testing.assert_allclose(slope(0.5, np.float32([0.6, 100, -100])), [1 - 1.2, 126, -129], rtol=1e-5)
    assert np.isfinite(slope(1e-30, np.float32([0, 1e-29, 1]))).all()


def test_dequantize_subtracts_in_integers():
    assert jq.dequantize(np.int32([2**30 + 1]), 0.5, 2**30).tolist() == [0.5]
    assert jq.dequantize(np.uint8([[0, 255]]), [1.0, 2.0], 128).tolist() == [[-128, 254]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jq.quantize(1.0, 0.0), "above zero"),
        (lambda: jq.quantize(1.0, 1.0, -1, "uint8"), "from 0 to 255"),
        (lambda: jq.saturate(1.0, rounding="half-even"), "Did you mean 'half_even'"),
        (lambda: jq.cast(1, "int9"), "Unknown dtype"),
        (lambda: jq.cast(1j), "real numbers"),
        (lambda: jq.wide(1.5), "takes integers"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(jq.Error, match=message):
        call()
