"""Frozen layers, pinned scales, pruned weights, keyword arguments, dicts, and the functional face."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from float_models import decibels, numpy_init, rows
from oracles import assert_same, litert, train, train_and_compare

import jqsim as jq
from jqsim.engine.model import contents
from jqsim.formats.tflite import writer

X = rows((8,), 64)


class Net(nnx.Module):
    def __init__(self):
        def linear(seed, outputs):
            return nnx.Linear(8, outputs, kernel_init=numpy_init(seed), bias_init=numpy_init(seed), rngs=nnx.Rngs(0))

        self.first, self.second, self.head = linear(1, 8), linear(2, 8), linear(3, 4)
        self.norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))

    def __call__(self, x, *, squash=False):
        y = self.head(nnx.relu(self.norm(self.second(nnx.relu(self.first(x))))))
        return nnx.softmax(y) if squash else y


def constants(model):
    parts = contents(model)
    return {parts.graph.tensors[index].name: np.asarray(codes) for index, codes in parts.constants.items()}


RESTLESS = optax.chain(optax.adamw(3e-2, weight_decay=0.5), optax.add_noise(1e-3, 0, 0))


def test_frozen_pinned_and_pruned_hold_whatever_the_optimiser_does(runtimes_installed):
    net = Net()
    net.head.kernel[...] *= rows((4,), 8) > 0
    rules = [
        jq.Rule("second", frozen=True),
        jq.Rule("input0", scale=1 / 32, zero_point=3),
        jq.Rule("first:weights", scale=1 / 128),
        jq.Rule("head", keep_zeros=True, zero_point=0),
    ]
    qat = jq.prepare(net, X, rules=rules)
    before = constants(qat.freeze())
    assert decibels(qat(X), nnx.view(net, use_running_average=True)(X)) > 25
    model = train_and_compare(qat, X, steps=20, optimizer=RESTLESS)
    after = constants(model)
    assert {name for name in before if np.array_equal(before[name], after[name])} == {"second:weights", "second:bias"}
    pruned = np.asarray(net.head.kernel[...]).T == 0
    assert not after["head:weights"][pruned].any() and after["head:weights"][~pruned].any()
    assert (model.inputs[0].scale, model.inputs[0].zero_point, model.outputs[0].zero_point) == (1 / 32, 3, 0)
    parts = contents(model)
    assert (parts.quants[parts.graph.nodes[0].inputs[1]].scale == 1 / 128).all()

    tuned = jq.prepare(model, rules=[jq.Rule("first|second", frozen=True), jq.Rule("head", keep_zeros=True)])
    final = constants(train(tuned, X, steps=20, optimizer=RESTLESS)[0])
    assert {name for name in after if not np.array_equal(after[name], final[name])} == {"head:weights", "head:bias"}
    assert not final["head:weights"][pruned].any()


def test_a_pinned_scale_alone_leaves_the_zero_point_to_calibration():
    (port,) = jq.prepare(Net(), np.abs(X), rules=[jq.Rule("input0", scale=np.float32(0.05))]).freeze().inputs
    assert (port.scale, port.zero_point) == (np.float32(0.05), -128)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (dict(pattern="softmax", frozen=True), "sets frozen, but 'softmax' has no weights"),
        (dict(pattern="haed", keep_zeros=True), "Did you mean 'head'"),
        (dict(pattern="nothing", scale=1.0), "matches no layer"),
        (dict(pattern="softmax", scale=1 / 255), r"already fixes the scale \(0.00390625\)"),
        (dict(pattern="head", zero_point=128), "zero point from -128 to 127"),
        (dict(pattern="head", activations="int16", zero_point=5), "zero point from 0 to 0"),
        (dict(pattern="head", scale=1e-9), "need a scale from"),
        (dict(pattern="head:weights", zero_point=1), "zero point to be 0"),
        (dict(pattern="head", weights="binary", keep_zeros=True), "no zero to keep"),
        (dict(scale=0), "scale must be a number"),
        (dict(scale=float("nan")), "scale must be a number"),
        (dict(zero_point=0.5), "zero_point must be an integer"),
    ],
)
def test_controls_that_cannot_hold_are_refused(rule, message):
    with pytest.raises(jq.Error, match=message):
        jq.prepare(Net(), X, kwargs={"squash": True}, rules=[jq.Rule(**rule)])


def test_keyword_arguments():
    qat = jq.prepare(Net(), X, kwargs={"squash": True})
    assert np.allclose(qat(X, squash=True, train=True).sum(1), 1, atol=0.01)
    with pytest.raises(jq.Error, match="cannot take squash=False"):
        qat(X, squash=False)
    with pytest.raises(jq.Error, match="unexpected keyword argument 'trian'"):
        jq.prepare(Net(), X, kwargs={"trian": False})


def test_keys_name_the_ports(runtimes_installed, tmp_path):
    def model(w, batch, gain):
        y = (batch["sound"] - batch["extra"]["level"]) @ w["scores"]
        return {"scores": jax.nn.sigmoid(y), "boxes": y * gain}

    w, batch = {"scores": rows((4,), 8)}, {"sound": X, "extra": {"level": X[::-1, :1]}}
    rules = [jq.Rule("sound", scale=1 / 32, zero_point=0), jq.Rule("boxes", zero_point=1)]
    qat = jq.prepare(model, [(batch, X[:, :1])], variables=w, rules=rules)
    found, frozen = qat(batch, X[:, :1]), qat.freeze()
    assert decibels(found["boxes"], model(w, batch, X[:, :1])["boxes"]) > 25
    jq.save(frozen, tmp_path / "m.tflite")
    for ports in (frozen, jq.load(tmp_path / "m.tflite")):
        assert [port.name for port in ports.inputs] == ["extra/level", "sound", "input2"]
        assert [(port.name, port.zero_point) for port in ports.outputs] == [("boxes", 1), ("scores", -128)]
    reals = batch["extra"]["level"], X, X[:, :1]
    codes = {port.name: np.asarray(port.quantize(x[:1])) for port, x in zip(frozen.inputs, reals, strict=True)}
    by_key = litert(writer.write(frozen)).get_signature_runner()(**codes)
    assert by_key.keys() == found.keys()
    for port, y in zip(frozen.outputs, frozen(codes), strict=True):
        assert_same(port.dequantize(y), found[port.name][:1])
        assert np.argmax(by_key[port.name]) == np.argmax(y)
    with pytest.raises(jq.Error, match=r"inputs are \['extra/level', 'sound', 'input2'\].*'noise'"):
        qat({"noise": X, "extra": batch["extra"]}, X[:, :1])


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(8, kernel_init=numpy_init(0))(x))
        return linen.Dense(4, kernel_init=numpy_init(1))(linen.Dropout(0.5, deterministic=not train)(linen.relu(x)))


def test_a_linen_script_keeps_its_train_state():
    floats = LinenNet().init(jax.random.key(0), X, train=False)
    qat = jq.prepare(LinenNet(), X, variables=floats, kwargs={"train": False})
    variables = qat.variables
    assert variables["params"].keys() == {*floats["params"], "jqsim"}
    assert jax.tree.structure(variables["batch_stats"]) == jax.tree.structure(floats["batch_stats"])
    decayed = jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", variables["params"])
    state = TrainState.create(apply_fn=qat.apply, params=variables["params"], tx=optax.adamw(1e-2, mask=decayed))

    @jax.jit
    def step(state, batch_stats):
        def loss(params):
            given, rngs = {"params": params, "batch_stats": batch_stats}, {"dropout": jax.random.key(0)}
            y, updates = state.apply_fn(given, X, train=True, mutable=["batch_stats"], rngs=rngs)
            return jnp.square(y - X[:, :4]).mean(), (y, updates["batch_stats"])

        (value, (y, batch_stats)), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=gradients), batch_stats, value, y

    losses, batch_stats = [], floats["batch_stats"]
    for _ in range(30):
        trained = state.params
        state, batch_stats, value, y = step(state, batch_stats)
        losses.append(value)
    assert losses[-1] < 0.6 * losses[0] and np.any(trained["jqsim"]["activation_log_factors"])
    assert_same(qat.variables["params"]["Dense_0"]["kernel"], floats["params"]["Dense_0"]["kernel"])
    qat.variables = {**qat.variables, "params": trained}
    assert_same(qat(X), y)

    # The whole dict is all that a checkpoint needs, even in a model that was calibrated on other rows.
    other = jq.prepare(LinenNet(), 3 * X + 1, variables=floats, kwargs={"train": False})
    other.variables = {"params": trained}
    assert not np.array_equal(other(X), y)
    other.variables = jax.device_get(qat.variables)
    assert_same(other(X), y)

    wrong_shape = {**trained, "Dense_1": {**trained["Dense_1"], "bias": np.zeros(5, np.float32)}}
    for given, message in [
        (trained, 'as {"params": params}'),
        ({"params": {"params": trained}}, "no variable 'params/params/"),
        ({"params": {"Dense_0": trained["Dense_0"]}}, "lack 'params/"),
        ({"params": wrong_shape}, r"'params/Dense_1/bias' has shape \(5,\)"),
    ]:
        with pytest.raises(jq.Error, match=message):
            qat.variables = given
    assert_same(qat(X), y)


def test_the_variables_of_an_nnx_model():
    qat = jq.prepare(Net(), X, rules=[jq.Rule("first", frozen=True)], learn_scales=False)
    variables = qat.variables
    assert variables["params"].keys() == {"second", "norm", "head"} and variables["fixed"].keys() == {"first", "norm"}
    assert len(jax.tree.leaves(variables)) == len(jax.tree.leaves(nnx.state(qat)))
    assert_same(qat.apply(variables, X), qat(X))
