"""ELU from Flax to each runtime. tests/targets holds its kernels to the runtimes on files aimed at ties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracles import assert_same, train_and_compare

import jqsim as jq
from jqsim.engine.model import contents
from jqsim.numerics import libm
from jqsim.numerics.exponential import exp_of_negative

X = np.float32(np.random.default_rng(0).normal(size=(32, 6)))


def network():
    return nnx.Sequential(nnx.Linear(6, 40, rngs=nnx.Rngs(0)), nnx.elu)


@pytest.mark.usefixtures("runtimes_installed", "arm_tools_installed")
@pytest.mark.parametrize("target", ["tflm", "litert-ref", "litert-xnnpack", "tosa"])
def test_it_trains_and_ships_exactly(target):
    qat = jq.prepare(network(), X, target)
    model, expected = qat.freeze(), network()(X)
    error = model.outputs[0].dequantize(model(model.inputs[0].quantize(X))) - expected
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(expected)
    assert [node.op.kind for node in contents(train_and_compare(qat, X)).graph.nodes] == ["fully_connected", "elu"]


def test_it_is_recognised_when_written_by_hand_and_needs_no_host_callback():
    qat = jq.prepare(lambda x: jnp.where(x > 0, x, jnp.exp(jnp.minimum(x, 0)) - 1), X)
    assert [node.op.kind for node in contents(qat.freeze()).graph.nodes] == ["elu"]
    assert "callback" not in str(jax.make_jaxpr(lambda qat: qat(X))(qat))


@pytest.mark.oldest
@pytest.mark.optimized
@pytest.mark.usefixtures("runtimes_installed")  # Where they are, the C library is glibc.
def test_the_exponential_has_the_bits_of_the_c_librarys():
    random = np.random.default_rng(0)
    x = -np.float32([0, 1e-45, 1e-30, 80, *2 ** random.uniform(-26, 6.3, 50_000), *random.uniform(0, 18, 50_000)])
    expected = libm.exp(x)
    assert (expected != np.float32(np.exp(np.float64(x)))).any()  # So correct rounding would not be enough.
    assert_same(jax.jit(exp_of_negative)(x), expected)
