"""The trainable model: its gradients, its scales, and the cases where other tools go wrong."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracles import assert_same, train_and_compare

import jqsim as jq
from jqsim.quantization import parameters
from jqsim.quantization.ranges import Observer
from jqsim.training.models.networks import ConvNorm, DsCnn, ResNet

X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
IMAGES = np.random.default_rng(1).normal(size=(8, 5, 5, 4)).astype(np.float32)


def linear(kernel, bias):
    return jq.prepare(lambda v, x: x @ v["kernel"] + v["bias"], X, variables={"kernel": kernel, "bias": bias})


def mlp():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu6, nnx.Linear(8, 3, rngs=rngs)
    )


def scales(model):
    return np.concatenate([np.ravel(quant.scale) for quant in model._quants.values()])


def test_gradients_are_those_of_lsq_fake_quantization():
    kernel, bias = np.float32(np.random.default_rng(2).normal(size=(4, 3)) * 3), np.float32([0.5, -1, 2])
    qat = jq.prepare(lambda v, x: nnx.relu6(x @ v["k"] + v["b"]), X / 2, variables={"k": kernel, "b": bias})
    qat.weight_log_factors[...] -= 0.2  # So that some weights clip, as some inputs and outputs do.
    qat.activation_log_factors[...] += jnp.float32([0, 0.3])
    model, weighting = qat.freeze(), np.random.default_rng(3).normal(size=(32, 3))
    (port_in,), (port_out,), s_w = model.inputs, model.outputs, model._quants[2].scale

    acc = (np.int32(port_in.quantize(X)) - port_in.zero_point) @ np.int32(model._constants[2]).T + model._constants[3]
    exact = np.float32(jq.rescale(acc, jq.effective_scale(port_in.scale, s_w, port_out.scale), dtype="int32"))

    def fake(x, scale, low, high, code=None):
        code = jnp.round(x / scale) if code is None else code
        rounded = x / scale + jax.lax.stop_gradient(code - x / scale)
        return scale * jnp.where((code >= low) & (code <= high), rounded, jnp.clip(code, low, high))

    def surrogate(x, k, b, logs, weight_logs):
        x = fake(x, port_in.scale * jnp.exp(logs[0]), -128 - port_in.zero_point, 127 - port_in.zero_point)
        y = x @ fake(k, s_w * jnp.exp(weight_logs), -127, 127) + fake(b, port_in.scale * s_w, -1e9, 1e9)
        y = fake(y, port_out.scale * jnp.exp(logs[1]), 0, 255, exact)
        return jnp.where((exact >= 0) & (exact <= round(6 / port_out.scale)), y, 0)

    expected = jax.jit(jax.grad(lambda *a: (surrogate(*a) * weighting).sum(), range(5)))(
        X, kernel, bias, jnp.zeros(2), jnp.zeros(3)
    )
    state, dx = nnx.jit(nnx.grad(lambda m, x: (m(x) * weighting).sum(), argnums=(0, 1)))(qat, X)
    leaves = (
        state["weights"]["k"],
        state["weights"]["b"],
        state["activation_log_factors"],
        state["weight_log_factors"],
    )
    for found, want in zip([dx, *(leaf[...] for leaf in leaves)], expected, strict=True):
        assert np.abs(want).max() > 0.01
        np.testing.assert_allclose(found, want, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("network", [ResNet, DsCnn])
def test_gradients_point_the_way_of_the_float_models(network):
    net = network((5, 5, 4), 3, nnx.Rngs(0), width=4, depth=2)
    net.eval()
    gradient = nnx.jit(nnx.grad(lambda m: (m(IMAGES) * jnp.float32([1, -2, 1])).sum()))
    a, b = (
        np.concatenate([np.ravel(g) for g in jax.tree.leaves(s)])
        for s in (gradient(net), gradient(jq.prepare(net, IMAGES))["weights"])
    )
    assert np.linalg.norm(a - b) < 0.25 * np.linalg.norm(a)


@pytest.mark.optimized
def test_the_usual_nnx_loop_lowers_the_loss_and_leaves_the_source_alone():
    net = mlp()
    before = jax.tree.map(np.array, nnx.state(net))
    qat = jq.prepare(net, X)
    optimizer = nnx.Optimizer(qat, optax.adam(2e-2), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: ((m(X) - X[:, :3]) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    qat.train()
    losses = [step(qat, optimizer) for _ in range(60)]
    assert losses[-1] < losses[0] / 10
    jax.tree.map(assert_same, nnx.state(net), before)
    assert not net.layers[1].use_running_average
    assert_same(qat.weights["layers"]["1"]["mean"][...], net.layers[1].mean[...])

    model, state = qat.freeze(), jax.tree.map(np.array, nnx.state(qat))
    expected = model.outputs[0].dequantize(model(model.inputs[0].quantize(X)))
    for found in (qat(X), jax.jit(lambda: qat(X))(), jax.vmap(qat)(X[:, None])[:, 0]):
        assert_same(found, expected)
    jax.tree.map(assert_same, nnx.state(qat), state)

    restored = jq.prepare(net, X * 3)
    nnx.update(restored, state)
    assert_same(restored(X), expected)


@pytest.mark.oldest
@pytest.mark.optimized
def test_folding_rounds_alike_in_training_and_in_the_file():
    """Biases so large that float32's last bit is a code, so a multiply-add fused in one place only would show."""
    random = np.random.default_rng(0)
    variables = {name: np.float32(random.normal(size=512)) for name in ("mean", "gain", "offset")}
    variables["kernel"] = np.float32(random.normal(size=(4, 512)) * 1e-6)
    qat = jq.prepare(
        lambda v, x: (x @ v["kernel"] - v["mean"]) * jnp.exp(v["gain"]) + v["offset"], X, variables=variables
    )

    def loss(state):
        exact = parameters.quantize_parameters(qat._plan, state)
        _, constants = parameters.with_gradients(qat._plan, state, exact, parameters.quants_by_tensor(qat._plan, exact))
        return sum((value.real**2).sum() for value in constants.values()), {i: v.codes for i, v in constants.items()}

    state, gradient = qat._state(), jax.grad(loss, has_aux=True, allow_int=True)
    for _, codes in (jax.jit(gradient)(state), jax.jit(lambda: gradient(state))()):
        jax.tree.map(assert_same, codes, qat.freeze()._constants)


@pytest.mark.parametrize("learn", [True, False])
def test_scales_are_learned_or_fixed(learn):
    qat = jq.prepare(mlp(), X, learn_scales=learn)
    before = qat.freeze()
    after = train_and_compare(qat, X)
    assert ((scales(before) != scales(after)) == learn).all()


class Everything(nnx.Module):
    def __init__(self):
        self.a, self.b = (nnx.Linear(4, 4, rngs=nnx.Rngs(i)) for i in range(2))

    def __call__(self, x):
        y = nnx.hard_swish(self.a(x) + x)
        return nnx.softmax(self.b(nnx.tanh(y) * y - nnx.sigmoid(x)))


def test_scales_stay_valid_wherever_an_optimiser_takes_them():
    qat, random = jq.prepare(Everything(), X), np.random.default_rng(0)
    for _ in range(3):
        for logs in (qat.activation_log_factors, qat.weight_log_factors):
            logs[...] = jnp.float32(random.choice([-np.inf, -1e9, 0, 1e9, np.inf], logs.shape))
        assert (scales(qat.freeze()) > 0).all()
    qat.activation_log_factors[...] = jnp.float32(np.resize([-20, 20], qat.activation_log_factors.shape))
    qat.weight_log_factors[...] = jnp.zeros_like(qat.weight_log_factors[...])
    train_and_compare(qat, X, steps=3, optimizer=optax.adamw(5.0, weight_decay=0.3))


def test_rows_sharded_over_two_devices():
    qat = jq.prepare(Everything(), X)
    model, expected = qat.freeze(), np.asarray(qat(X))
    gradient = jax.jit(jax.grad(lambda m, x: (m(x) ** 2).sum()))
    whole, codes = jax.device_get((gradient(qat, X), model.inputs[0].quantize(X)))
    for axes in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((2,), ("rows",), axis_types=(axes,))):
            x, rows = jax.device_put((X, codes), jax.P("rows"))
            assert_same(copy.deepcopy(qat)(x), expected)
            assert_same(model.outputs[0].dequantize(jax.jit(model)(rows)), expected)
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), gradient(qat, x), whole)


def test_divergence_is_not_hidden():
    qat, x = jq.prepare(mlp(), X), X.copy()
    x[3, 1] = np.nan
    assert np.isnan(qat(x)).all(1).tolist() == [row == 3 for row in range(32)]
    qat.weights["layers"]["3"]["bias"][...] *= np.nan
    assert np.isnan(qat(X)).all()
    with pytest.raises(jq.Error, match=r"layers/3:.*diverged"):
        qat.freeze()


def test_zero_weights_have_gradients_and_grow():
    qat = linear(np.zeros((4, 2), np.float32), np.zeros(2, np.float32))
    assert not np.any(qat(X))
    train_and_compare(qat, X)
    assert np.any(qat(X))


def test_a_weight_scale_widens_until_the_bias_fits():
    qat = linear(np.float32([[1e-9, 0.3]] * 4), np.float32([-1.2157, 0.1]))
    assert np.abs(qat(X)[:, 0] + 1.2157).max() <= qat.freeze().outputs[0].scale
    train_and_compare(qat, X, optimizer=optax.sgd(1e-9))


def test_branches_of_very_different_ranges_are_joined():
    def function(v, x):
        small = x @ v["a"] * 1e-3
        return jnp.concatenate([small, nnx.relu(x @ v["b"]) * 1e3, nnx.sigmoid(x)], -1), small @ v["b"]

    variables = {"a": X[:4], "b": X[4:8]}
    qat = jq.prepare(function, X, variables=variables)
    fine = function(variables, X)[1]
    assert np.abs(qat(X)[1] - fine).max() < 0.02 * np.ptp(fine)  # The small branch keeps its own scale.
    train_and_compare(qat, X)


@pytest.mark.optimized
def test_batch_norm_with_extreme_and_negative_gains():
    net = ConvNorm(4, 8, (3, 3), nnx.Rngs(0))
    net.norm.scale[...] = jnp.float32(np.geomspace(1e-3, 10, 8) * np.resize([1, -1, 1], 8))
    model = train_and_compare(jq.prepare(net, IMAGES), IMAGES)
    assert [node.op.kind for node in model._graph.nodes] == ["conv"]
    assert np.asarray(model._constants[2]).min() >= -127


class Block(nnx.Module):
    def __init__(self, rngs):
        self.branch = ConvNorm(4, 4, (3, 3), rngs)

    def __call__(self, x):
        return nnx.relu(x + 0.3 * self.branch(x))


def test_29_residual_blocks():
    rngs = nnx.Rngs(0)
    model = train_and_compare(jq.prepare(nnx.Sequential(*(Block(rngs) for _ in range(29))), IMAGES), IMAGES)
    assert [*map(model._graph.name, model._graph.nodes[-2:])] == ["layers/28/branch/conv", "layers/28/add"]
    assert len(np.unique(model(model.inputs[0].quantize(IMAGES)))) > 20


def test_stop_gradient_is_kept():
    qat = jq.prepare(lambda v, x: jax.lax.stop_gradient(x @ v["a"]) @ v["b"], X, variables={"a": X[:4], "b": X[4:8]})
    gradients = nnx.jit(nnx.grad(lambda m: m(X).sum()))(qat)["weights"]
    assert (np.any(gradients["a"][...]), np.any(gradients["b"][...])) == (False, True)


def test_calibration_methods():
    values = np.append(np.random.default_rng(0).laplace(size=1_000_000), [25, -30]).astype(np.float32)
    ranges = {}
    for method in ("minmax", "percentile", "mse"):
        observer = Observer(method)
        for part in np.array_split(values, 3):
            observer.see(part, 0)
        ranges[method] = observer.range(99.9, 255)
        port = jq.prepare(lambda x: x, values.reshape(2, -1), method=method, percentile=99.9).freeze().inputs[0]
        assert port.scale == pytest.approx(np.ptp(ranges[method]) / 255)

    def error(low, high):
        step = (high - low) / 255
        return np.square(np.round(values.clip(low, high) / step) * step - values).mean()

    assert ranges["minmax"] == (-30, 25)
    assert ranges["percentile"] == pytest.approx(np.percentile(values, [0.1, 99.9]), rel=0.01)
    assert error(*ranges["mse"]) < 1.03 * min(error(-end, end) for end in range(5, 31))


def test_printing_shows_the_layers():
    lines = str(jq.prepare(mlp(), X)).splitlines()
    assert lines[0] == "TrainableModel for tflm@2026-10-23: 2 layers, 67 weights"
    assert lines[4].split()[:6] == ["layers/0", "fully_connected", "+", "relu6", "1x8", "int8"]
