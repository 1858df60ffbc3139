"""What a training step is made of, and when it compiles."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from files import File, classifier
from flax import nnx
from jax.extend.core import jaxprs_in_params
from oracles import assert_same

import jqsim as jq
from jqsim.engine.setup import set_up
from jqsim.numerics.ratios import float32_ratio, float32_ratio_on_host
from jqsim.quantization import parameters

X = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)


@pytest.fixture
def compilations():
    """A list that grows by one entry whenever XLA compiles."""
    seen = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def normalised(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(6, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.relu6)


@pytest.mark.oldest
@pytest.mark.parametrize("source", ["flax", "file"])
def test_a_second_prepare_and_step_compile_nothing(source, compilations, tmp_path):
    adam, path = optax.adam(1e-2), classifier().save(tmp_path / "m.tflite")

    @nnx.jit
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: model(x)[:, 0].mean())(model)
        optimizer.update(model, gradients)
        return loss

    def prepare_and_step(seed):
        x = X * (seed + 1)
        qat = jq.prepare(normalised(seed), x) if source == "flax" else jq.prepare(jq.load(path))
        return float(step(qat, nnx.Optimizer(qat, adam, wrt=nnx.Param), x))

    first = prepare_and_step(0)
    assert compilations
    compilations.clear()
    assert prepare_and_step(1) != first
    assert compilations == []


def test_plans_that_differ_do_not_share_code(tmp_path):
    model = jq.load(classifier().save(tmp_path / "m.tflite"))
    plan = jq.prepare(model)._plan
    assert plan == jq.prepare(model)._plan
    halved = jax.tree.map(
        lambda x: x / 2 if x.dtype == np.float32 and 0.02 < x.max() < 0.04 else x, jax.device_get(model)
    )
    for other in (jq.prepare(model, learn_scales=False), jq.prepare(model, target="litert-ref"), jq.prepare(halved)):
        assert plan != other._plan


def primitives(jaxpr):
    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        if not inner:
            yield equation.primitive.name
        for body in inner:
            yield from primitives(body)


def test_the_arithmetic_that_prepares_parameters_does_not_grow_with_depth():
    """A further layer only adds equations that move its arrays into and out of the flat ones."""
    moves = {"reshape", "transpose", "squeeze", "slice", "split", "dynamic_slice", "dynamic_update_slice", "pad"}
    moves |= {
        "broadcast_in_dim",
        "stop_gradient",
        "not",
    }  # On JAX 0.10, each hidden offset has a `not` in a branch that never runs.

    def count(depth):
        def network(variables, x):
            for kernel in variables:
                x = nnx.relu6(x @ kernel)
            return x

        qat = jq.prepare(network, X, variables=[X[:6]] * depth)

        def prepared(state):
            exact = parameters.quantize_parameters(qat._plan, state)
            quants = parameters.quants_by_tensor(qat._plan, exact)
            return parameters.with_gradients(qat._plan, state, exact, quants), set_up(qat._plan.program, quants)

        names = list(primitives(jax.make_jaxpr(prepared)(qat._state()).jaxpr))
        return len(names), collections.Counter(name for name in names if name not in moves)

    (shallow, shallow_arithmetic), (deep, deep_arithmetic) = count(2), count(6)
    assert deep_arithmetic == shallow_arithmetic
    assert deep - shallow <= 4 * 60


@pytest.mark.oldest
@pytest.mark.parametrize("target", ["tflm", "cmsis-nn"])
def test_a_training_step_can_be_exported(target, tmp_path):
    """These kernels prepare numbers from live scales. `jax.export` refuses a program that calls the host for them."""
    file, outputs = File(), []
    x = file.input(np.ones((1, 1, 6)), "int16", (1e-3, 0))
    for builtin in ("SOFTMAX", "LOGISTIC", "TANH", "RSQRT"):
        hidden, y = file.tensor((1, 6), "int16", (2e-3, 0)), file.tensor((1, 6), "int16", (2.0**-15, 0))
        file.add("ADD", [x, x], hidden, FusedActivationFunction="NONE")
        file.add(builtin, [hidden], y, **({"Beta": 1.0} if builtin == "SOFTMAX" else {}))
        outputs.append(y)
    file.outputs = outputs
    qat = jq.prepare(jq.load(file.save(tmp_path / "m.tflite"), target))
    definition, params, rest = nnx.split(qat, nnx.Param, ...)
    leaves, tree = jax.tree.flatten(params)

    @jax.jit
    def step(leaves, x):
        def loss(leaves):
            return sum(y.sum() for y in nnx.merge(definition, tree.unflatten(leaves), rest)(x))

        value, gradients = jax.value_and_grad(loss)(leaves)
        return value, [leaf - 0.1 * gradient for leaf, gradient in zip(leaves, gradients, strict=True)]

    assert "callback" not in jax.export.export(step, platforms=["cpu", "cuda"])(leaves, X).mlir_module()


@pytest.mark.oldest
@pytest.mark.optimized
def test_ratios_round_as_ieee_floats_do():
    """Mantissas of few bits give exact ties and exact quotients, and mantissas of all ones give carries."""
    random = np.random.default_rng(0)
    mantissas = random.integers(2**23, 2**24, (3, 60_000))
    dropped = random.integers(0, 24, mantissas.shape) * (np.arange(60_000) % 2)
    mantissas = mantissas >> dropped << dropped
    mantissas[:, :2000] = random.choice([2**23, 2**23 + 1, 2**24 - 2, 2**24 - 1], (3, 2000))
    a, b, c = np.ldexp(mantissas, random.integers(-50, 0, mantissas.shape)).astype(np.float32)
    a[::97] = 0
    types = [("float64", "float64"), ("float32", "float64"), ("float32", "float32")]
    found = jax.jit(lambda *terms: [float32_ratio(*terms, *pair) for pair in types])(*map(jnp.asarray, (a, b, c)))
    found += [float32_ratio_on_host(np.stack([a, b, c]), *pair) for pair in types]
    for (product, quotient), (low, high, exponent) in zip(types * 2, jax.device_get(found), strict=True):
        expected = (a.astype(product) * b).astype(quotient) / c
        assert_same(np.ldexp(high * 2.0**32 + low, exponent - 64), expected.astype(np.float64))
