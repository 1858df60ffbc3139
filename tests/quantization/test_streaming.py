"""A model that takes one step in each call gives the integers of the whole sequence, here and on the runtimes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runtimes
import zoo
from oracles import assert_same

import jqsim as jq
from jqsim.engine.ports import join_rows


def codes_for(model, inputs):
    return [np.asarray(port.quantize(x)) for port, x in zip(model.inputs, inputs, strict=True)]


@pytest.mark.parametrize(("target", "names"), [("tflm", ["Llama", "Linen LSTM"]), ("litert-ref", ["masked steps"])])
def test_steps_give_the_integers_of_the_whole(target, names, tmp_path, runtimes_installed):
    function, variables, inputs = zoo.together(names)
    qat = jq.prepare(function, [inputs], target, variables=variables)
    whole = qat.freeze()
    jq.save(qat.freeze(streaming=True), tmp_path / "steps.tflite")
    jq.save(whole, tmp_path / "whole.tflite")
    stream = jq.load(tmp_path / "steps.tflite")
    for row in range(3):
        sequence = codes_for(whole, [x[row : row + 1] for x in inputs])
        expected = [y[0] for y in runtimes.run(target, (tmp_path / "whole.tflite").read_bytes(), [sequence])]
        calls = [[x[:, step : step + 1] if x.ndim > 1 else x for x in sequence] for step in range(zoo.STEPS)]
        on_device = runtimes.run(target, (tmp_path / "steps.tflite").read_bytes(), calls, sequence=True)
        here = jax.tree.leaves(stream.sequence(*map(np.concatenate, zip(*calls, strict=True)))[0])
        for y, found, own in zip(expected, on_device, here, strict=True):
            assert_same(own, join_rows(found))
            assert_same(found[:, 0, 0][None] if y.ndim == 3 else found[-1], y)


X = zoo.SERIES
W = zoo.ZOO["lengths"]().variables


def backward(w, x):
    return jax.lax.scan(lambda h, row: (h / 2 + row,) * 2, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1), reverse=True)[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (zoo.by_hand, "'softmax'.*attends to later steps"),
        (lambda w, x: zoo.by_hand(w, x, lambda s: jnp.where(zoo.CAUSAL.T, s, -1e9)), "attends to later steps"),
        (lambda w, x: x.mean(1), "'mean'.*mixes different steps"),
        (lambda w, x: x - x[:, -1:], "needs the last step"),
        (backward, "does not run forward"),
    ],
)
def test_a_model_that_needs_the_future_is_refused(function, message):
    with pytest.raises(jq.Error, match=message):
        jq.prepare(function, X, variables=W).freeze(streaming=True)
