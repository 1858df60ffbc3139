"""A large weight is quantized apart from the others, which must change nothing but the speed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracles import assert_same

import jqsim as jq
from jqsim.engine.model import contents
from jqsim.quantization import layout, tiles

IDS = np.random.default_rng(0).integers(0, 37, (8, 5), np.int32)


def network(first):
    """It has a table with one scale, and layers with a scale for each channel. Only the last fills its tiles.

    Its layers are numbered from `first`. So two such networks have different plans, and share no compiled code.
    """
    rngs = nnx.Rngs(0)
    layers = nnx.Embed(37, 21, rngs=rngs), nnx.Conv(21, 19, 3, rngs=rngs), nnx.Linear(19, 32, rngs=rngs)
    kernel = np.random.default_rng(0).integers(-127, 127, (19, 32)) + 0.5  # These are ties, but for float's errors.
    kernel[0] = 127
    layers[2].kernel[...] = np.float32(kernel * np.linspace(0.001, 0.003, 32))
    return nnx.Sequential(*[jnp.asarray] * first, *layers)


def count_apart(qat):
    return sum(isinstance(matrix, tiles.LargeWeight) for matrix in layout.layout_of(qat._plan).tiles)


@pytest.mark.oldest
@pytest.mark.optimized
def test_codes_scales_and_gradients_are_the_same(monkeypatch):
    results = []
    for limit, apart in ((tiles.LARGE, 0), (600, 3)):
        monkeypatch.setattr(tiles, "LARGE", limit)
        qat = jq.prepare(network(apart), IDS)
        assert count_apart(qat) == apart
        step, frozen = nnx.jit(nnx.value_and_grad(lambda qat: jnp.sin(qat(IDS)).sum())), contents(qat.freeze())
        results.append((jax.tree.leaves((frozen.quants, frozen.constants)), jax.tree.leaves(step(qat))))
    for found, expected in zip(results[1][0], results[0][0], strict=True):
        assert_same(found, expected)
    for found, expected in zip(results[1][1], results[0][1], strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


@pytest.mark.oldest
def test_a_nan_in_a_large_weight_is_noticed():
    x = np.random.default_rng(0).normal(size=(8, 512))
    qat = jq.prepare(nnx.Linear(512, 256, rngs=nnx.Rngs(0)), x)
    assert count_apart(qat) == 1
    (weight,) = (w for _, w in nnx.to_flat_state(nnx.state(qat, nnx.Param)) if w.ndim == 2)
    weight[...] = weight[...].at[77, 33].set(np.nan)
    assert np.isnan(qat(x)).all()
