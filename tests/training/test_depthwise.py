"""The float phase's depthwise kernel, against XLA's own convolution."""

import jax
import numpy as np
import pytest
from flax import nnx

from jqsim.training.run.depthwise import with_fast_depthwise


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("kernel", "options", "replaced"),
    [
        ((3, 3), {}, True),
        ((3, 2), {"strides": (2, 3), "kernel_dilation": (1, 2), "out_features": 8}, True),
        ((2, 3), {"strides": 2, "padding": "VALID"}, True),
        ((3, 1), {"padding": [(4, 0), (1, 2)]}, True),
        ((3,), {"padding": "CAUSAL", "kernel_dilation": 2}, True),
        ((4,), {"padding": "CIRCULAR", "strides": 2}, True),
        ((3, 3), {"feature_group_count": 2}, False),
        ((3,), {"input_dilation": 2, "padding": 1}, False),
    ],
)
def test_values_and_gradients_are_those_of_flax(kernel, options, replaced):
    """Small whole numbers make every sum exact, in any order."""
    random = np.random.default_rng(0)
    layer = nnx.Conv(4, **{"out_features": 4, "feature_group_count": 4} | options, kernel_size=kernel, rngs=nnx.Rngs(0))
    layer.kernel[...] = np.float32(random.integers(-3, 4, layer.kernel.shape))
    x, fast = np.float32(random.integers(-3, 4, (2, *(7, 8)[: len(kernel)], 4))), with_fast_depthwise(layer)
    step = jax.jit(jax.value_and_grad(lambda layer, x: (layer(x) ** 2).sum(), (0, 1)))
    for found, expected in zip(jax.tree.leaves(step(fast, x)), jax.tree.leaves(step(layer, x)), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert ("stablehlo.convolution" not in step.lower(fast, x).as_text()) == replaced
    assert "stablehlo.convolution" in step.lower(layer, x).as_text()
    assert fast.kernel is layer.kernel
