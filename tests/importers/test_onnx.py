"""Whole ONNX models: near their source in float, and once prepared, near float and exact on TFLite Micro."""

import jax
import numpy as np
import onnx
import pytest
import runtimes
from flax import nnx
from float_models import decibels, lowered, operators, rows
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from onnx_files import Graph
from oracles import assert_same, train_and_compare

import jqsim as jq
from jqsim.engine.ports import join_rows
from jqsim.formats.tflite.writer import write
from jqsim.importers import layouts

call = jax.jit(lambda net, *x: net(*x))


def checked(graph, path, x, *outputs):
    """The loaded model, once it has given the outputs of the onnx package's own evaluator."""
    net = jq.load_float(graph.save(path / "m.onnx", *outputs))
    expected = ReferenceEvaluator(graph.model(*outputs)).run(None, {"x": x})
    for found, y in zip(jax.tree.leaves(call(net, x)), expected, strict=True):
        assert found.shape == y.shape and decibels(found, y) > 100
    return net


@pytest.mark.parametrize("name", ["resnet", "mobilenet_v3", "unet", "sensor_cnn", "gru", "transformer"])
def test_the_corpus(name, corpus, runtimes_installed):
    net, data = jq.load_float(corpus / "onnx" / f"{name}.onnx"), np.load(corpus / "onnx" / f"{name}.npz")
    assert decibels(call(net, data["x"]), data["y"]) > 70
    model = jq.prepare(net, data["x"]).freeze()
    codes = np.asarray(model.inputs[0].quantize(data["x"]))
    outputs = model(codes)
    assert decibels(model.outputs[0].dequantize(outputs), data["y"]) > 20
    assert_same(join_rows(runtimes.run("tflm", write(model), [[x[None]] for x in codes])[0]), outputs)
    transposes = {"resnet": 1, "mobilenet_v3": 1, "unet": 2}  # They are at the ports that are images.
    assert name not in transposes or operators(model._graph).count("transpose") == transposes[name]


def test_the_weights_have_the_files_names_and_train(tmp_path, runtimes_installed):
    g, x = Graph("batch", 2, 4, 4), rows((2, 4, 4))
    y = g.Conv("x", g.weight(3, 2, 3, 3, name="stem.weight"), g.store(np.zeros(3), "stem.bias"), name="node_conv2d")
    statistics = [g.weight(3, name=f"bn.{key}") for key in ("weight", "bias", "running_mean")]
    y = g.BatchNormalization(y, *statistics, np.full(3, 2.0), name="/bn/BatchNormalization")
    y = g.Mul(g.Flatten(g.Relu(y)), 0.5)
    y = g.Gemm(y, g.weight(3, 12), g.Identity("stem.bias"), transB=1, name="/head/Gemm")
    net = checked(g, tmp_path, x, y)
    assert {layer: len(group) for layer, group in net.params.items()} == {
        "stem": 2,
        "bn/BatchNormalization": 2,
        "head/Gemm": 2,
    }
    assert net.params["stem"]["weight"].shape == (3, 2, 3, 3)
    assert len(jax.tree.leaves(nnx.state(net, nnx.BatchStat))) == 2
    qat = jq.prepare(net, x, rules=[jq.Rule("head/.*", weights="int4")])
    assert "stem" in str(qat) and "int4" in str(qat)
    train_and_compare(qat, x[:8])


def test_images_are_transposed_only_at_the_ports(tmp_path):
    g, x = Graph("batch", 4, 8, 8), rows((4, 8, 8), 3)
    y = g.PRelu(g.conv("x", 4, 8), g.weight(8, 1, 1))
    left, right = g.Split(g.Mul(y, g.Sigmoid(g.GlobalAveragePool(y))), axis=1, outputs=2)
    y = g.Concat(g.conv(g.Pad(left, [0, 0, 1, 1] * 2), 4, 4, strides=[1, 1]), axis=1)
    y = g.Concat(g.Slice(y, [1, 1], [-1, -1], [2, 3]), right, "x", axis=1)
    y = g.LayerNormalization(g.Transpose(y, perm=[0, 2, 3, 1]), g.weight(12), g.weight(12))
    y = g.Transpose(g.MatMul(y, g.weight(12, 16)), perm=[0, 3, 1, 2])
    y = g.InstanceNormalization(y, g.weight(16), g.weight(16))
    y = g.DepthToSpace(g.conv(g.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]), 16, 16), blocksize=2, mode="CRD")
    y = g.Resize(g.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2]), "", [1.0, 1, 2, 2])
    y = g.Add("x", g.Softmax(g.conv(y, 4, 4), axis=1))
    kinds = operators(lowered(checked(g, tmp_path, x, y), x).graph)
    assert kinds.count("transpose") == 2 and {"depth_to_space", "resize_nearest_neighbor"} <= set(kinds)


def test_group_norm_as_pytorch_writes_it(tmp_path):
    g, x = Graph("batch", 2, 4, 4), rows((2, 4, 4), 3)
    y = g.conv("x", 2, 6)
    groups = g.InstanceNormalization(g.Reshape(y, [0, 2, -1]), g.weight(2), g.weight(2))
    net = checked(g, tmp_path, x, g.conv(g.Reshape(groups, g.Shape(y)), 6, 2))
    graph = lowered(net, x).graph
    assert [
        graph.name(node) for node in graph.nodes if node.op.kind == "transpose" and "Instance" not in graph.name(node)
    ] == [
        "Conv_0_0/transpose",
        "Conv_5_0/transpose",
    ]


@pytest.mark.parametrize("opset", [11, 23])
def test_masked_attention(opset, tmp_path):
    g = Graph("batch", "tokens", dtype=np.int64, opset=opset)
    ids = np.random.default_rng(0).integers(1, 9, (4, 5)) * (np.arange(5) < [[5], [1], [3], [2]])
    y, hidden = g.Gather(g.weight(9, 8), "x"), g.Equal("x", 0)
    if opset == 11:
        scores = g.MatMul(y, g.Transpose(g.MatMul(y, g.weight(8, 8)), perm=[0, 2, 1]))
        p = g.Softmax(g.Where(g.Unsqueeze(hidden, axes=[1]), -np.inf, scores), axis=2)
        y = g.MatMul(g.Where(g.IsNaN(p), 0.0, p), y)
    else:
        mask = g.Expand(g.Unsqueeze(g.Not(hidden), [1, 2]), [1, 1, 5, 5])
        y = g.Attention(y, y, y, mask, q_num_heads=2, kv_num_heads=2, is_causal=1)
    net = checked(g, tmp_path, ids, y)
    assert net.inputs[0].shape == (None, None) and call(net, ids[:, :5]).shape == (4, 5, 8)
    kinds = operators(lowered(net, ids).graph)
    assert kinds.count("softmax") == 1 and kinds.count("select_v2") == 1
    with pytest.raises(jq.Error, match="takes integers"):
        net(ids.astype(np.float32))


def test_a_fixed_batch_takes_any_number_of_rows(tmp_path):
    """The batch's size is in a reshape, an expansion, a resize and a state, and other axes have that size too."""
    g, x = Graph(2, 2, 2, 3), rows((2, 2, 3), 2)
    y = g.Reshape(g.Resize("x", "", "", [2, 2, 4, 3], mode="linear"), [2, 8, 3])
    y = g.Transpose(g.Concat(g.Expand(g.weight(1, 1, 3), [2, 1, 3]), y, axis=1), perm=[1, 0, 2])
    weights = g.weight(2, 6, 3), g.weight(2, 6, 2), g.weight(2, 12)
    y, _ = g.GRU(y, *weights, "", np.zeros((2, 2, 2)), hidden_size=2, direction="bidirectional", outputs=2)
    net = checked(g, tmp_path, x, g.Reshape(g.Transpose(y, perm=[2, 0, 1, 3]), [2, -1]))
    assert decibels(call(net, x[[1, 0, 1]]), np.asarray(call(net, x))[[1, 0, 1]]) > 100
    assert operators(lowered(net, x).graph).count("carry") == 2


def test_a_fixed_batch_that_mixes_its_rows_is_refused(tmp_path):
    g = Graph(2, 3)
    net = jq.load_float(g.save(tmp_path / "m.onnx", g.Sub("x", g.ReduceMean("x", axes=[0]))))
    with pytest.raises(jq.Error, match="batch as the first axis"):
        jq.prepare(net, rows((3,)))


def test_a_branch_on_a_shape(tmp_path):
    g, squeezed, kept = Graph("batch", 3, 1), Graph(), Graph()
    branches = {"then_branch": squeezed.body(squeezed.Squeeze("x", [2])), "else_branch": kept.body(kept.Neg("x"))}
    y = g.If(g.Equal(g.Gather(g.Shape("x"), 2), 1), **branches)
    assert jq.load_float(g.save(tmp_path / "m.onnx", g.Relu(y)))(rows((3, 1), 5)).shape == (5, 3)


def test_local_functions(tmp_path):
    g, inner = Graph("batch", 3), Graph()
    model = g.model(g.Block("x", domain="mine"))
    model.opset_import.add(domain="mine", version=1)
    block = onnx.helper.make_function("mine", "Block", ["x"], [inner.Neg("x")], inner.nodes, model.opset_import[:1])
    model.functions.append(block)
    onnx.save(model, tmp_path / "m.onnx")
    assert_same(jq.load_float(tmp_path / "m.onnx")(rows((3,))), -rows((3,)))


@settings(max_examples=40)
@given(st.lists(st.integers(1, 3), min_size=2, max_size=5), st.data())
def test_a_reshape_of_a_noted_transposition(factors, data):
    def shape():
        order = data.draw(st.permutations(factors))
        cuts = sorted(data.draw(st.lists(st.integers(0, len(order)), min_size=1, max_size=4)))
        return [int(np.prod(part)) for part in np.split(order, cuts)]

    before, after = shape(), shape()
    array, order = (
        np.arange(np.prod(before), dtype=np.int32).reshape(before),
        data.draw(st.permutations(range(len(before)))),
    )
    assert_same(layouts.permuted(array, order).reshape(after), array.transpose(order).reshape(after))
