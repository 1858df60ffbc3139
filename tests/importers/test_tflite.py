"""Float `.tflite` files as a whole: the corpus, TensorFlow's spellings, names, and files that must be refused."""

import collections

import float_files
import jax
import numpy as np
import pytest
from flax import nnx
from float_files import Subgraph, decibels, dequantized, on_litert
from oracles import assert_same, tflm
from trials import EXHAUSTIVE

import jqsim as jq
from jqsim.capture import capture
from jqsim.capture.source import as_source
from jqsim.formats.tflite.flatbuffer import Table, pack, unpack

SMALL = ["floats/conv_transpose", "floats/ds_cnn", "floats/layernorm_mlp", "floats/mbv3_se", "floats/tiny_kws_dynamic"]
OTHERS = ["floats/tiny_ad", "floats/tiny_resnet8", "keras/ds_cnn_dynamic_range", "keras/mlp_dynamic_range"]
PLAIN = {"StrideH": 1, "StrideW": 1, "Padding": "VALID"}


@pytest.mark.parametrize("name", SMALL + OTHERS if EXHAUSTIVE else SMALL)
def test_the_corpus(name, corpus, tmp_path):
    """Compiling the integers is slow, so only one file is prepared unless JQSIM_EXHAUSTIVE is set."""
    path = corpus / f"{name}.tflite"
    net = jq.load_float(path)
    x = np.random.default_rng(0).normal(size=(128, *net.inputs[0].shape[1:])).astype(np.float32)
    rows = x if EXHAUSTIVE else x[:4]
    (expected,) = on_litert(dequantized(path.read_bytes()), rows)
    assert decibels(expected, net(rows)) > 100
    if EXHAUSTIVE or name == SMALL[0]:
        model = jq.prepare(net, x).freeze()
        jq.save(model, tmp_path / "m.tflite")
        codes = model.inputs[0].quantize(rows)
        assert_same(tflm((tmp_path / "m.tflite").read_bytes(), [codes])[0], model(codes))
        assert decibels(expected, model.outputs[0].dequantize(model(codes))) > 20


def captured(path, g):
    """Check the file against LiteRT on two rows, and count the layers that capture finds in it."""
    net, rows = jq.load_float(path), [x[:2] for x in g.rows]
    for expected, found in zip(on_litert(path.read_bytes(), *rows), jax.tree.leaves(net(*rows)), strict=True):
        assert decibels(expected, found) > 100
    model, _ = capture(as_source(net, None), [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in rows])
    return collections.Counter(node.op.kind for node in model.graph.nodes)


def test_a_convolution_between_space_and_batch_is_dilated(tmp_path):
    g = Subgraph()
    image, sequence, block, factor = g.input(1, 7, 6, 2), g.input(1, 9, 2), g.constant([2, 3]), g.constant([4])
    y = g.SPACE_TO_BATCH_ND(image, block, [[2, 3], [3, 3]])
    y = g.DEPTHWISE_CONV_2D(y, g.weight(1, 3, 3, 2), g.weight(2), DepthMultiplier=1, **PLAIN)
    y = g.BATCH_TO_SPACE_ND(y, block, [[0, 1], [0, 0]])
    z = g.EXPAND_DIMS(g.SPACE_TO_BATCH_ND(sequence, factor, [[0, 3]], shape=(1, 3, 2)), -3, shape=(1, 1, 3, 2))
    z = g.CONV_2D(z, g.weight(5, 1, 2, 2), g.weight(5), shape=(1, 1, 2, 5), **PLAIN)
    z = g.BATCH_TO_SPACE_ND(g.RESHAPE(z, [-1, 2, 5], shape=(1, 2, 5)), factor, [[0, 3]])
    layers = captured(g.save(tmp_path / "m.tflite", y, z), g)
    assert set(layers) - {"reshape", "affine"} == {"depthwise_conv", "conv"}


def test_the_norms_of_keras_2_and_3_are_one_layer_each(tmp_path):
    g = Subgraph()
    x = g.input(1, 3, 8)

    def mean(x):
        return g.MEAN(x, [2], KeepDims=True)

    centre = mean(x)
    centred, variance = g.SUB(x, centre), mean(g.SQUARED_DIFFERENCE(x, centre))
    corrected = g.SUB(variance, g.SQUARE(mean(centred)), FusedActivationFunction="RELU")
    newest = g.MUL(centred, g.MUL(g.RSQRT(g.ADD(corrected, 1e-3)), g.weight(8)))
    factor = g.MUL(g.RSQRT(g.ADD(variance, 1e-3)), g.weight(8))
    older = g.ADD(g.MUL(x, factor), g.ADD(g.MUL(g.NEG(centre), factor), g.weight(8)))
    factor = g.MUL(g.FILL([1, 3, 1], 1.0), g.RSQRT(g.ADD(variance, 1e-3)))
    fused = g.ADD(g.MUL(x, factor), g.SUB(g.FILL([1, 3, 1], 0.0), g.MUL(centre, factor)))
    bare = g.SUB(g.MUL(factor, x), g.MUL(factor, centre))
    layers = captured(g.save(tmp_path / "m.tflite", newest, older, fused, bare), g)
    assert layers["layer_norm"] == 4 and not layers["mean"]


def test_a_while_stays_a_loop(tmp_path):
    g = Subgraph()
    layers = captured(g.save(tmp_path / "m.tflite", float_files.rnn(g, g.input(1, 6, 3), 6, 3)), g)
    assert (layers["fully_connected"], layers["tanh"]) == (2, 1)


def test_ids_that_the_file_takes_as_floats_stay_integers(tmp_path):
    """That is how a Keras model with an Embedding comes, unless its input is given a type."""
    g = Subgraph()
    x, g.rows[0] = g.input(1, 3), np.float32([[0, 3, 1], [2, 2, 0]])
    path = g.save(tmp_path / "m.tflite", g.GATHER(g.weight(4, 2), g.CAST(x, dtype="int32")))
    net = jq.load_float(path)
    assert decibels(on_litert(path.read_bytes(), g.rows[0])[0], net(g.rows[0])) > 100
    model, _ = capture(as_source(net, None), [jax.ShapeDtypeStruct((3,), net.inputs[0].dtype)])
    assert model.graph.tensors[model.graph.inputs[0]].dtype == "int32"


def test_names_and_what_trains(tmp_path):
    g = Subgraph()
    x, zeros, tied = g.input(1, 4, name="serving_default_x:0"), g.constant(np.zeros(4)), g.weight(4, 4)
    x = g.FULLY_CONNECTED(x, tied, zeros, name="net/relu/Relu;net/norm/batchnorm/add;net/stem/MatMul;net/stem/BiasAdd")
    x = g.FULLY_CONNECTED(x, tied, zeros, name="net/block/again/Tensordot/MatMul1")
    x = g.ADD(g.MUL(x, 0.5, name="net/half/mul"), [0, 0, 0, -1e9], name="net/mask/add")
    x = g.FULLY_CONNECTED(x, g.weight(1, 4), g.weight(1), name="StatefulPartitionedCall:0")
    net = jq.load_float(g.save(tmp_path / "m.tflite", x, keys=[["speed"], ["steer"]]))
    assert ([port.name for port in net.inputs], net.output_names) == (["speed"], ("steer",))
    paths = {"/".join(path[1:]) for path, _ in nnx.to_flat_state(nnx.state(net, nnx.Param))}
    assert paths == {"stem/kernel", "stem/bias", "block/again/bias", "steer/kernel", "steer/bias"}


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda g, x: g.UNIQUE(x, name="find\x1b[2J"), r"UNIQUE. The first is in layer 'find\\x1b\[2J'"),
        (lambda g, x: g.TILE(x, [2**14, 2**14, 2**14]), "limit"),
        (lambda g, x: g.RELU(x, shape=(2**30, 2**30)), "limit"),
        (lambda g, x: g.RANGE(0.0, 1e18, 1.0), "limit"),
        (lambda g, x: g.MIRROR_PAD(x, [[0, 0], [0, 2**30], [0, 0]]), "too wide"),
        (lambda g, x: g.UNPACK(g.TILE(x, [1, 2**20, 1]), Axis=1), "one output for each"),
        (lambda g, x: g.RESIZE_BILINEAR(g.EXPAND_DIMS(x, 0), [2**30, 2]), "8,192"),
        (lambda g, x: g.RESHAPE(x, g.CAST(g.RESHAPE(x, [-1]), dtype="int32")), "must be a constant"),
        (lambda g, x: g.GATHER(x, 6, Axis=1), "out of range"),
        (lambda g, x: g.ADD(x, g.tensor([3])), "before any layer writes it"),
        (lambda g, x: float_files.rnn(g, x, 6, 3, stride=2), "steps must be fixed"),
        (lambda g, x: float_files.rnn(g, x, 6, 3, limit=2**30), "65,536"),
        (lambda g, x: float_files.rnn(g, x, 6, 3, limit=4), "one entry in each step"),
    ],
)
def test_refusals_name_the_cause(build, cause, tmp_path):
    g = Subgraph()
    with pytest.raises(jq.Error, match=cause):
        jq.load_float(g.save(tmp_path / "m.tflite", build(g, g.input(1, 6, 3))))


def test_a_quantized_file_is_sent_to_load(corpus):
    with pytest.raises(jq.Error, match=r"quantized already. Open it with jq\.load"):
        jq.load_float(corpus / "keras/ds_cnn_float_io.tflite")


def fields(table):
    """Every number and vector of numbers in a tree of tables."""
    for key, value in table.items():
        if isinstance(value, Table | list):
            for inner in value if isinstance(value, list) else [value]:
                yield from fields(inner)
        elif type(value) is int or (isinstance(value, np.ndarray) and 0 < value.size <= 32):
            yield table, key


def mutated(data, random):
    """Change one number of the file's structure, or a few of its bytes."""
    if random.integers(4) == 0:
        changed = np.frombuffer(data, np.uint8).copy()
        changed[random.integers(len(data), size=4)] = random.choice([0, 1, 2, 127, 255], 4)
        return changed.tobytes()
    root = unpack(data)
    candidates = list(fields(root))
    table, key = candidates[random.integers(len(candidates))]
    if isinstance(table[key], int):
        table[key] = int(random.choice([0, 1, 2, 3, 9, 127]))
    else:
        table[key] = table[key].copy()[: random.choice([1, 99, 99, 99])]
        table[key][random.integers(table[key].size)] = random.choice([0, 1, 2, 5, 127, -1, 2**31 - 1]).astype(np.int32)
    return pack(root)


@pytest.mark.parametrize("name", ["conv_transpose", "layernorm_mlp", "rnn"])
def test_mutations_give_an_error_or_a_model(name, corpus, tmp_path):
    g, random, path = Subgraph(), np.random.default_rng(0), tmp_path / "m.tflite"
    g.save(path, float_files.rnn(g, g.input(1, 6, 3), 6, 3))
    original = (path if name == "rnn" else corpus / f"floats/{name}.tflite").read_bytes()
    refused, count = 0, 400 if EXHAUSTIVE else 20
    for _ in range(count):
        path.write_bytes(mutated(original, random))
        try:
            jq.load_float(path)
        except jq.Error:
            refused += 1
    assert 0 < refused < count
