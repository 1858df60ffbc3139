"""What kernels derive in soft float, against the same steps in Python's floats. The runtimes have the last word in
tests/targets, but only these sweeps reach every boundary."""

import math

import jax
import numpy as np
import pytest
from oracles import assert_same

from jqsim.kernels import recurrent, rsqrt, sigmoids, softmax
from jqsim.numerics import softfloat
from jqsim.numerics.scales import fix_on_host, log2_if_whole

pytestmark = pytest.mark.oldest


def scales(seed, low, high):
    """Any numbers, and exact squares, whose roots leave no remainder."""
    random = np.random.default_rng(seed)
    squares = np.ldexp(random.integers(2048, 4096, 500) ** 2 * 2.0**-23, random.integers(low, high, 500))
    return np.float32([*2 ** random.uniform(low, high, 2500), *squares])


def neighbours(values):
    bits = np.float32(values).view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)
    return bits.ravel().view(np.float32)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_the_multipliers_of_rsqrt_and_softmax(real):
    a, b = scales(0, -30, 20), scales(1, -20, 20)
    found = jax.jit(lambda a, b: [f(a, b, real.__name__).T for f in (rsqrt._multiplier, softmax._to_table_steps)])(a, b)
    ratios = 1 / np.float64(np.sqrt(real(a)) * real(b)), np.float64(real(a) * real(b)) / (10 / 65535)
    for pairs, expected in zip(found, ratios, strict=True):
        assert_same(pairs, np.int32([*map(fix_on_host, expected)]))


@pytest.mark.parametrize("whole_powers", [(-12,), (-12, -11)])
def test_the_multiplier_of_an_int16_sigmoid(whole_powers):
    def expected(scale):
        if (power := log2_if_whole(scale)) in whole_powers:
            return 3 << (power + 12), 0
        ratio, shift = scale * 3 * 4096, 0
        while ratio <= 32767 / 2 and shift <= 30:
            ratio, shift = ratio * 2, shift + 1
        return math.floor(ratio), shift

    near_powers = 2.0 ** np.add.outer([-13, -12, -11, -10], [-0.001, 0, 0.001]).ravel()
    near_doubling = 32767 / (3 * 4096) * 2.0 ** -np.arange(40)
    given = np.r_[scales(2, -40, 2), neighbours([*near_powers, *near_doubling])]
    found = jax.vmap(lambda scale: sigmoids._to_knots(scale, whole_powers))(given)
    assert_same(found, np.int32([*map(expected, given.tolist())]))


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_the_clip_of_an_lstms_cell(real):
    scale = np.float32(2.0**-11 * np.random.default_rng(3).uniform(0.9994, 1.0006, 3000))
    clip = np.float32(scale * np.r_[np.arange(1, 2001), scales(4, -3, 20)[:1000]])
    found = recurrent._clip_code(softfloat.unpack(real(clip)), scale, real.__name__)
    assert_same(found, np.minimum(real(clip) / real(scale), 32767).astype(np.int32))
