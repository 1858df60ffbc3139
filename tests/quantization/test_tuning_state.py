"""Fine-tuning files that have state, loops or tables."""

import jax
import numpy as np
import optax
import pytest
import runtimes
import zoo
from cases import Trial
from cases.control import Body, apply, less
from files import File
from flax import nnx
from float_models import rows
from oracles import assert_same

import jqsim as jq

pytestmark = [pytest.mark.usefixtures("runtimes_installed"), pytest.mark.filterwarnings("ignore:Layer ")]


def tune(path, inputs, rate):
    """Train on the rows as successive calls, exactly at the start and at the end. Returns the first gradients."""
    qat, optimizer, history = jq.prepare(jq.load(path)), optax.adam(rate), []
    definition, params, rest = nnx.split(qat, nnx.Param, ...)

    def loss(params):
        outputs = jax.tree.leaves(nnx.merge(definition, params, rest).sequence(*inputs)[0])
        return sum(((y - 0.5) ** 2).mean() for y in outputs), outputs

    @jax.jit
    def step(params, moments):
        (value, outputs), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), moments, (value, outputs, gradients)

    moments = jax.jit(optimizer.init)(params)
    for _ in range(8):
        nnx.update(qat, params)
        params, moments, found = step(params, moments)
        history.append(found)
    assert history[-1][0] < history[0][0]
    jq.save(qat.freeze(), "tuned.tflite")
    for file, (_, outputs, _) in ((path, history[0]), ("tuned.tflite", history[-1])):
        model = jq.load(file)
        codes = [np.asarray(port.quantize(x)) for port, x in zip(model.inputs, inputs, strict=True)]
        calls = [
            [x[i].reshape(port.shape) for x, port in zip(codes, model.inputs, strict=True)]
            for i in range(len(codes[0]))
        ]
        with open(file, "rb") as opened:
            expected = runtimes.run("tflm", opened.read(), calls, sequence=True)
        for port, y, own in zip(model.outputs, expected, outputs, strict=True):
            assert_same(own, port.dequantize(y).reshape(own.shape))
    return {"/".join(path): np.asarray(g[...]) for path, g in nnx.to_flat_state(history[0][2]["weights"])}


@pytest.mark.oldest
@pytest.mark.parametrize(("kind", "constants"), [("lstm", 12), ("svdf", 3)])
def test_a_fused_lstm_and_an_svdf(kind, constants, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Trial(kind, "int8", 0).save(tmp_path / "m.tflite")
    (port,) = jq.load(path).inputs
    codes = np.random.default_rng(0).integers(-100, 100, (6, *port.shape[port.shape[0] == 1 :]))
    gradients = tune(path, [np.asarray(port.dequantize(codes))], 1e-2)
    assert [g.any() for g in gradients.values()] == [True] * constants


def test_jqsims_own_loop_table_and_variables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def function(w, x):
        def step(h, row):
            return (jax.nn.gelu(row @ w["a"] + h @ w["b"] / 2),) * 2

        return jax.lax.scan(step, 0 * w["a"][:1].repeat(len(x), 0), x.swapaxes(0, 1))[1].swapaxes(0, 1)

    variables, x = {name: rows((8,), 8, seed) / 3 for seed, name in enumerate("ab")}, zoo.SERIES
    qat = jq.prepare(function, 1.3 * x, variables=variables)
    jq.save(qat.freeze(), "loop.tflite")
    jq.save(qat.freeze(streaming=True), "steps.tflite")
    expected = jax.jit(jax.grad(lambda w: ((function(w, x[:1]) - 0.5) ** 2).mean()))(variables)
    for path, inputs in (("loop.tflite", x[:1]), ("steps.tflite", x[0][:, None])):
        gradients = tune(path, [inputs], 1e-2)
        for name, gain in (("a", 1), ("b", 2)):  # Those of `b` arise only from one step to the next.
            found = gradients[f"{name}:weights"].T
            assert np.linalg.norm(found / gain - expected[name]) < 0.25 * np.linalg.norm(expected[name])


def test_a_converters_loop_that_counts_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, count, vector = File(), ((1,), "int32"), ((1, 4), "int8", (1 / 64, 0))
    test, body = Body(file), Body(file)
    counter, _ = test.takes(count, vector)
    test.gives(less(test, counter, test.constant([3])))
    counter, x = body.takes(count, vector)
    moved = apply(body, "ADD", [x, body.constant([[9, -9, 3, 0]], "int8", (1 / 64, 0))], vector, PotScaleInt16=False)
    body.gives(apply(body, "ADD", [counter, body.constant([1])], count, PotScaleInt16=False), moved)
    operands, outputs = [file.constant([0]), file.tensor(*vector)], [file.tensor(*count), file.tensor(*vector)]
    file.add("WHILE", operands, outputs, CondSubgraphIndex=test.index, BodySubgraphIndex=body.index)
    file.inputs, file.outputs = operands[1:], outputs[1:]
    (gradient,) = tune(file.save(tmp_path / "m.tflite"), [np.zeros((1, 4), np.float32)], 1e-2).values()
    assert gradient == pytest.approx(3 * 2 / 4 * (3 * np.float32([[9, -9, 3, 0]]) / 64 - 0.5))
