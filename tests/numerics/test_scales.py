import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

import jqsim as jq
from jqsim.numerics import scales, softfloat

pytestmark = pytest.mark.usefixtures("strict")


def pairs(scale):
    return list(zip(np.ravel(scale.multiplier).tolist(), np.ravel(scale.shift).tolist(), strict=True))


def random_scales(seed, count, dtype=np.float32):
    return np.exp(np.random.default_rng(seed).uniform(-14, 3, count)).astype(dtype)


@given(st.floats(min_value=0, allow_infinity=False), st.sampled_from([1, 4, 15, 31]))
def test_a_python_float_is_float64(scale, bits):
    assert pairs(jq.quantize_scale(scale, bits)) == [reference.quantize_scale(scale, bits)]


@pytest.mark.oldest
@pytest.mark.optimized
@pytest.mark.parametrize("bits", [1, 15, 23, 31])
def test_float32_under_jit_with_ties_carries_and_denormals(bits):
    edges = np.float32([0, 1e-45, 1e-40, 0.75, 1 - 2**-24, 1 - 2**-16, 0.5 + 2**-16, 1, 3e38])
    values = np.concatenate([edges, random_scales(0, 2000)])
    found = jax.jit(lambda s: jq.quantize_scale(s, bits))(values)
    assert pairs(found) == [reference.quantize_scale(float(v), bits) for v in values]


def test_a_multiplier_that_rounds_up_is_halved():
    assert pairs(jq.quantize_scale(1 - 2**-33)) == [(2**30, 30)]


@pytest.mark.oldest
@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("product", ["float32", "float64"])
def test_the_ratio_is_ieee_to_the_last_bit(dtype, product):
    a, b, c = (random_scales(seed, 200_000, dtype) for seed in range(3))
    found = jax.jit(scales.ratio, static_argnames="product")(*map(softfloat.unpack, (a, b, c)), product=product)
    expected = softfloat.unpack((a.astype(np.float64) * b).astype(product).astype(np.float64) / c)
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(x, y)


def near_ties():
    """Mantissas a, b, c whose exact a * b / c lies so near below a tie that float64 rounds onto it."""
    found = []
    for c in range(2**24 - 1, 2**24 - 4001, -2):
        tie = pow(c, -1, 2**32)  # tie * c = 1 modulo 2**32, so (tie * c - 1) / 2**32 / c is 2**-56 short.
        if tie > 2**31:
            found.append(((tie * c - 1) >> 32, 1, c))
    return np.array(found, np.float32).T


@pytest.mark.oldest
@pytest.mark.optimized
def test_near_ties_round_as_float64_does_not_as_the_exact_quotient():
    a, b, c = near_ties()
    expected = [reference.quantize_scale(float(x) / float(z)) for x, z in zip(a, c, strict=True)]
    exact = [(int(x) * 2**32 // int(z) + 1) // 2 for x, z in zip(a, c, strict=True)]
    assert all(m == e + 1 for (m, _), e in zip(expected, exact, strict=True))
    assert pairs(jax.jit(jq.effective_scale)(a, b, c)) == expected


TRANSFORMS = {
    "eager": lambda f, w: f(w),
    "jit": lambda f, w: jax.jit(f)(w),
    "folded": lambda f, w: jax.jit(lambda: f(jnp.asarray(w)))(),
    "vmap": lambda f, w: jax.vmap(f)(w),
    "scan": lambda f, w: jax.lax.scan(lambda _, v: (None, f(v)), None, w)[1],
    "grad": lambda f, w: jax.grad(lambda v: (f(v).value.sum(), f(v)), has_aux=True)(w)[1],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_effective_scale_mixes_float64_constants_with_live_float32(transform):
    s_w = random_scales(3, 300)
    found = TRANSFORMS[transform](lambda w: jq.effective_scale(0.0123, w, 0.7), s_w)
    assert pairs(found) == [reference.quantize_scale(0.0123 * float(w) / 0.7) for w in s_w]
    assert not jax.config.jax_enable_x64


def test_the_value_is_the_quantized_number_with_the_real_gradient():
    value, slope = jax.value_and_grad(lambda s: jq.quantize_scale(s, bits=2).value)(jnp.float32(0.7))
    assert (value, slope) == (0.75, 1)
    slopes = jax.grad(lambda *s: jq.effective_scale(*s).value, (0, 1, 2))(0.5, 0.25, 2.0)
    assert slopes == (0.125, 0.25, -0.03125)


def test_a_traced_bad_scale_gives_nan():
    assert np.isnan(jax.jit(jq.quantize_scale)(np.float32([-1, np.inf, np.nan])).value).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jq.quantize_scale(-1.0), "finite and zero or more"),
        (lambda: jq.quantize_scale(np.float32([1, np.nan])), "nan"),
        (lambda: jq.quantize_scale(0.5, bits=32), "31 for a 32-bit"),
        (lambda: jq.quantize_scale("0.5"), "real numbers"),
        (lambda: jq.effective_scale(1.0, 1.0, 0.0), "s_out must be finite and above zero"),
        (lambda: jq.effective_scale(np.ones(2), np.ones(3), 1.0), "shape"),
        (lambda: jq.FixedScale(2**31, 31), "multiplier must be from 0"),
        (lambda: jq.FixedScale(0.5, 31), "quantize_scale"),
        (lambda: jq.FixedScale([1, 2], [1, 2, 3]), "shape"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(jq.Error, match=message):
        call()
