"""`prepare` picks layers that a device's kernel library gets right, and they compute what the model does."""

import warnings

import jax
import numpy as np
import pytest
from flax import nnx
from oracles import assert_same, tflm, train

import jqsim as jq
from jqsim.engine.hazards import NOT_REPRODUCED, examine
from jqsim.engine.model import contents
from jqsim.formats.tflite import writer

RNGS = nnx.Rngs(0)
INT4, INT16 = [jq.Rule(".*", weights="int4")], [jq.Rule(".*", activations="int16")]


def transposed(kernel, stride, *after, **options):
    return nnx.Sequential(nnx.ConvTranspose(6, 3, kernel, stride, rngs=RNGS, **options), *after)


def pool(x):
    return nnx.avg_pool(x, (17, 17), padding="SAME")


CASES = {
    "4x4 at stride 2": ("cmsis-nn", transposed((4, 4), 2, nnx.relu), []),
    "a kernel below its stride": ("cmsis-nn", transposed((1, 2), 3, padding=((0, 0), (1, 1))), []),
    "a 16-bit ReLU": ("cmsis-nn", transposed((2, 2), 2, nnx.relu), INT16),
    "a 16-bit grouped convolution": ("cmsis-nn", nnx.Conv(6, 4, (3, 3), feature_group_count=2, rngs=RNGS), INT16),
    "an int4 depthwise convolution": ("cmsis-nn", nnx.Conv(6, 6, (3, 3), feature_group_count=6, rngs=RNGS), INT4),
    "an int4 convolution of 30 pixels": ("cmsis-nn-single", nnx.Conv(6, 4, (3, 3), rngs=RNGS), INT4),
    "a grouped convolution": ("esp-nn", nnx.Conv(6, 9, (3, 3), feature_group_count=3, rngs=RNGS), []),
    "a 16-bit dense layer": ("esp-nn", nnx.Linear(6, 4, rngs=RNGS), INT16),
    "a wide average": ("esp-nn", pool, []),
}


def faults(model):
    parts = contents(model)
    return [
        finding
        for finding in examine(parts.program, parts.quants, parts.constants)[1]
        if finding.code in NOT_REPRODUCED
    ]


@pytest.mark.parametrize("name", CASES)
def test_a_prepared_model_has_no_known_fault(name):
    target, net, rules = CASES[name]
    x = np.random.default_rng(0).normal(0.7, size=(8, 5, 6, 6)).astype(np.float32)
    before = jq.prepare(net, x, target=target, rules=rules, lowering=1, reestimate=False).freeze()
    qat = jq.prepare(net, x, target=target, rules=rules, reestimate=False)
    model = qat.freeze()
    assert faults(before) and not faults(model)

    expected = np.asarray(jax.jit(lambda x: net(x))(x))
    old, new = (np.abs(m.outputs[0].dequantize(m(m.inputs[0].quantize(x))) - expected).mean() for m in (before, model))
    assert new < max(2.5 * old, 0.01 * np.abs(expected).mean())
    if target == "cmsis-nn":  # It has the integers of the reference kernels.
        codes = model.inputs[0].quantize(x)
        assert_same(tflm(writer.write(model), [codes])[0], model(codes))


def test_the_groups_train_and_keep_the_layers_name_and_rules():
    net = nnx.Sequential(nnx.Conv(22, 22, (1, 1), feature_group_count=11, rngs=RNGS), nnx.relu)
    x = np.random.default_rng(0).normal(size=(4, 2, 2, 22)).astype(np.float32)
    qat = jq.prepare(net, x, target="esp-nn", rules=[jq.Rule("layers/0", weights="int6")])
    with warnings.catch_warnings(action="error"):
        model, _ = train(qat, x, steps=1)
        jq.formats.check_before_saving(model)
    graph = contents(model).graph
    weights = [graph.tensors[node.inputs[1]] for node in graph.nodes if node.op.kind == "conv"]
    assert [tensor.narrow for tensor in weights] == ["int6"] * 11
    assert graph.tensors[graph.outputs[0]].name == "layers/0"
