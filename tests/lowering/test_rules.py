"""Widths by layer: 16x8 and int4 on the runtimes, narrower types, bounded sums and bit-serial layers."""

import json

import jax
import numpy as np
import pytest
import reference
from flax import nnx
from float_models import outputs_among_layers
from oracles import assert_same, assert_tosa_gives, describe, train, train_and_compare

import jqsim as jq

X = np.random.default_rng(0).normal(size=(32, 6, 6, 2)).astype(np.float32)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(2, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.depthwise, self.dense = (
            nnx.Conv(4, 4, (2, 2), feature_group_count=4, rngs=rngs),
            nnx.Linear(36, 5, rngs=rngs),
        )

    def __call__(self, x):
        x = nnx.relu(self.norm(self.conv(x)))
        return self.dense(nnx.max_pool(self.depthwise(x) + x, (2, 2), (2, 2)).reshape(len(x), -1))


class Curved(Net):
    def __call__(self, x):
        y = super().__call__(x)
        return nnx.softmax(jax.numpy.concatenate([nnx.tanh(y), nnx.leaky_relu(y) * nnx.sigmoid(y), y + 0.25], -1))


def weights(model):
    """By layer: the container, the codes and the scales."""
    graph = model._graph
    nodes = (node for node in graph.nodes if len(node.inputs) == 3 and node.inputs[1] in model._constants)
    return {
        graph.name(n): (graph.tensors[w].dtype, np.asarray(model._constants[w]), np.asarray(model._quants[w].scale))
        for n in nodes
        for w in n.inputs[1:2]
    }


def types(model):
    return {model._graph.tensors[i].name: model._graph.tensors[i].int_type.name for i in model._graph.activations}


def test_int4_weights_on_tflite_micro():
    model = train_and_compare(jq.prepare(Net(nnx.Rngs(0)), X, rules=[jq.Rule(".*", weights="int4")]), X)
    forms = {name: (dtype, scales.size) for name, (dtype, _, scales) in weights(model).items()}
    assert forms == {"conv": ("int4", 4), "depthwise": ("int4", 4), "dense": ("int4", 1)}


@pytest.mark.parametrize("target", ["tflm", "tosa"])
def test_16x8(target):
    net = Curved(nnx.Rngs(0)) if target == "tflm" else Net(nnx.Rngs(0))
    net.eval()
    qat = jq.prepare(net, X, target, rules=[jq.Rule(activations="int16")])
    assert np.abs(outputs_among_layers(qat.freeze(), X)[0] - nnx.jit(type(net).__call__)(net, X)).max() < 0.03
    model = train_and_compare(qat, X)
    assert set(types(model).values()) == {"int16"} and model.inputs[0].zero_point == 0


def test_mixed_types_and_later_rules_on_tflite_micro():
    rules = [
        jq.Rule(".*", weights="int3", activations="int16", power_of_two=True),
        jq.Rule("conv|input0", weights="ternary", activations="int8", per_channel=False),
        jq.Rule("dense", weights="int4", activations="int8", per_channel=True),
    ]
    model = train_and_compare(jq.prepare(Net(nnx.Rngs(0)), X, rules=rules), X)
    found = weights(model)
    assert {name: (dtype, w.min(), w.max(), scales.size) for name, (dtype, w, scales) in found.items()} == {
        "conv": ("int4", -1, 1, 1),
        "depthwise": ("int8", found["depthwise"][1].min(), found["depthwise"][1].max(), 4),
        "dense": ("int8", found["dense"][1].min(), found["dense"][1].max(), 5),
    }
    assert -4 <= found["depthwise"][1].min() < found["depthwise"][1].max() <= 3 and np.abs(found["dense"][1]).max() <= 8
    assert (types(model)["conv:int16"], types(model)["add"], types(model)["dense"]) == ("int16", "int16", "int8")
    assert all((np.frexp(quant.scale)[0] == 0.5).all() for quant in model._quants.values())


@pytest.fixture(scope="module")
def narrow():
    rules = [
        jq.Rule("conv", weights="binary", activations="int2"),
        jq.Rule("input0|add", activations="int3"),
        jq.Rule("dense", weights="int5"),
        jq.Rule("depthwise", activations="int1"),
    ]
    target = jq.target("tflm").replace(
        rounding="half_even", multiplier_bits=3, accumulator_bits=10, overflow="saturate"
    )
    return train(jq.prepare(Net(nnx.Rngs(0)), X, target, rules=rules), X)[0]


def test_narrow_types_train_as_they_freeze(narrow, tmp_path):
    codes = narrow.inputs[0].quantize(X * 3)
    layers = narrow.tensors(codes)
    spans = {
        name: (int(layers[name].min()), int(layers[name].max())) for name in ("input0", "conv", "depthwise", "add")
    }
    low, high = spans.pop("add")
    assert spans == {"input0": (-4, 3), "conv": (-2, 1), "depthwise": (-1, 0)} and -4 <= low < high <= 3
    assert set(weights(narrow)["conv"][1].ravel()) == {-1, 1} and "binary" in repr(narrow)
    # The last layer again, in Python's integers.
    _, w, scales = weights(narrow)["dense"]
    node, (y,) = narrow._graph.nodes[-1], narrow.outputs
    x, quant = np.asarray(layers[narrow._graph.tensors[node.inputs[0]].name], np.int64), narrow._quants[node.inputs[0]]
    totals = ((x - int(quant.zero_point)) @ w.T.astype(np.int64) + np.asarray(narrow._constants[node.inputs[2]])).clip(
        -512, 511
    )
    pairs = [reference.quantize_scale(float(quant.scale) * float(scale) / y.scale, 3) for scale in scales]
    steps = [
        [reference.rescale(int(t), *pair, "half_even") for t, pair in zip(row, pairs, strict=True)] for row in totals
    ]
    assert narrow(codes).tolist() == (np.array(steps) + y.zero_point).clip(-128, 127).tolist()
    with pytest.raises(jq.Error, match="takes int3 codes, from -4 to 3"):
        narrow(codes * 2)
    with pytest.warns(UserWarning, match="can overflow"):
        jq.save(narrow, tmp_path / "m.jqsim")
    assert describe(jq.load(tmp_path / "m.jqsim")) == describe(narrow)
    assert jq.load(tmp_path / "m.jqsim")._graph.tensors == narrow._graph.tensors
    with pytest.raises(jq.Error, match=r"'input0' is int3, and a \.tflite has no such activations"):
        jq.save(on_tosa := jq.load(tmp_path / "m.jqsim", "tosa"), tmp_path / "m.tflite")
    assert_tosa_gives(on_tosa, [[row[None]] for row in np.asarray(codes)], [on_tosa(codes)])


def test_bit_serial_layers_give_the_ordinary_integers(narrow):
    layers = narrow.tensors(narrow.inputs[0].quantize(X))
    conv, dense = narrow.bit_planes("conv"), narrow.bit_planes("dense")
    assert (conv.planes.shape, conv.weight_encoding, conv.data_bits) == ((1, 4, 3, 3, 1), "bipolar", 3)
    assert (dense.planes.shape, dense.weight_encoding, dense.weight_offset) == ((5, 5, 2), "unsigned", -16)
    assert_same(jax.jit(conv)(layers["input0"]), layers["conv"])
    assert_same(jax.jit(dense)(layers["reshape"]), layers["dense"])
    with pytest.raises(jq.Error, match="no bit-serial form"):
        narrow.bit_planes("depthwise")


def test_bounded_sums_cannot_overflow(jqsim):
    target = jq.target("tflm").replace(accumulator_bits=15)
    free = jq.prepare(Net(nnx.Rngs(0)), X, target).freeze()
    assert free.out_of_range(free.inputs[0].quantize(X))
    model = train(jq.prepare(Net(nnx.Rngs(0)), X, target, avoid_overflow=True), X, steps=5)[0]
    jq.save(model, "m.jqsim")
    status, out, _ = jqsim("inspect", "m.jqsim", "--json")
    layers = [layer for layer in json.loads(out)["layers"] if layer["macs"]]
    assert (
        status == 0 and [(layer["accumulator_bits"], layer["accumulator_limit"]) for layer in layers] == [(15, 15)] * 3
    )
    # The proof, by the worst inputs themselves.
    node, (_, w, _) = model._graph.nodes[-1], weights(model)["dense"]
    worst = np.where(np.concatenate([w, -w]) > 0, 127, -128) - int(model._quants[node.inputs[0]].zero_point)
    totals = worst @ w.T.astype(np.int64) + np.asarray(model._constants[node.inputs[2]])
    assert 2**13 < np.abs(totals).max() < 2**14
    with pytest.raises(jq.Error, match="no scale fits it into 10"):
        jq.prepare(
            Net(nnx.Rngs(0)),
            X,
            "tflm+accumulator_bits=10",
            rules=[jq.Rule(weights="binary")],
            avoid_overflow=True,
            reestimate=False,
        )


def test_reestimation_restores_each_channels_mean_and_spread():
    rngs, errors = nnx.Rngs(0), []
    net = nnx.Sequential(nnx.Conv(2, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, use_running_average=True, rngs=rngs))
    for reestimate in (False, None):
        y = jq.prepare(net, X + 1, rules=[jq.Rule(weights="ternary")], reestimate=reestimate).freeze()
        y = y.outputs[0].dequantize(y(y.inputs[0].quantize(X + 1)))
        errors.append([np.abs(f(y, (0, 1, 2)) - f(net(X + 1), (0, 1, 2))).max() for f in (np.mean, np.std)])
    assert min(errors[0]) > 0.05 and max(errors[1]) < 0.02


def test_by_default_reestimation_is_dropped_where_it_does_harm():
    rngs, x, errors = nnx.Rngs(3), np.random.default_rng(0).normal(size=(128, 8)), {}
    blocks = [(nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu) for _ in range(3)]
    net = nnx.Sequential(*(layer for block in blocks for layer in block))
    net.eval()
    for reestimate in (True, False, None):
        model = jq.prepare(net, x, rules=[jq.Rule(weights="int4")], reestimate=reestimate).freeze()
        errors[reestimate] = np.square(model.outputs[0].dequantize(model(model.inputs[0].quantize(x))) - net(x)).sum()
    assert errors[None] == errors[False] < errors[True] / 1.5


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"pattern": "con", "weights": "int4"}, "matches no layer's whole path. Did you mean 'conv'"),
        ({"pattern": "max_pool", "activations": "int4"}, "changes nothing"),
        ({"pattern": "add", "weights": "int4"}, "changes nothing"),
        ({"pattern": "*", "weights": "int4"}, "no regular expression"),
        ({"weights": "int9"}, "Unknown type of weights"),
        ({"activations": "binary"}, "Unknown type of activations"),
        ({}, "sets nothing"),
    ],
)
def test_refusals(rule, message):
    with pytest.raises(jq.Error, match=message):
        jq.prepare(Net(nnx.Rngs(0)), X, rules=[jq.Rule(**rule)])


def test_an_operator_that_has_no_int16_form_is_refused():
    with pytest.raises(jq.Error, match=r"(?s)no int16 hard_swish.*tosa.*jq.Rule\('hard_swish', activations='int8'\)"):
        jq.prepare(nnx.hard_swish, X, rules=[jq.Rule(activations="int16")])
