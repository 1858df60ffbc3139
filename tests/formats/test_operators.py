"""Each operator as jqsim writes it, against TFLite Micro. `test_targets.py` has the arithmetic of every target."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from oracles import assert_same, tflm

import jqsim as jq
from jqsim.engine.checks import check
from jqsim.engine.program import bind
from jqsim.formats.tflite import writer as tflite_writer
from jqsim.ir.graph import Graph, Node
from jqsim.ir.tensor import Quant, Tensor
from jqsim.numerics.backends import gpu_paths
from jqsim.ops import (
    activations,
    binary,
    conversions,
    curves,
    movement,
    pooling,
    reductions,
    softmax,
    weighted,
)

IMAGE, ALL_CODES = (1, 7, 6, 6), (1, 256)
CASES = {
    "conv": (weighted.Conv((2, 1), (1, 2), "same", activation="relu6"), IMAGE, (5, 3, 2, 6)),
    "conv_1x1": (weighted.Conv((2, 2), activation="relu_n1_to_1"), IMAGE, (3, 1, 1, 6)),
    "conv_grouped": (weighted.Conv(padding="same", activation="relu"), IMAGE, (9, 2, 3, 2)),
    "depthwise": (weighted.DepthwiseConv((1, 2), (2, 1), "same"), IMAGE, (1, 3, 3, 18)),
    "transposed": (weighted.TransposedConv((14, 18), (2, 3), "same"), IMAGE, (3, 3, 4, 6)),
    "transposed_valid": (weighted.TransposedConv((20, 13), (3, 2), activation="relu"), IMAGE, (2, 2, 3, 6)),
    "fully_connected": (weighted.FullyConnected(), (1, 4, 5), (33, 10)),
    "fully_connected_3d": (weighted.FullyConnected(True, activation="relu6"), (1, 40, 5), (1, 5)),
    "add": (binary.Add(activation="relu"), (1, 40, 1, 3), (1, 1, 30, 3)),
    "sub": (binary.Sub(), (1, 64, 1), (1, 1, 64)),
    "mul": (binary.Mul(activation="relu6"), (1, 64, 1), (1, 64)),
    "prelu": (binary.Prelu(), (1, 256, 2), (1, 2)),
    "maximum": (binary.Maximum(), IMAGE, (1, 6)),
    "minimum": (binary.Minimum(), IMAGE, (1, 7, 1, 1)),
    "average_pool": (pooling.AveragePool((3, 2), (2, 1), "same", activation="relu"), IMAGE),
    "average_pool_tiled": (pooling.AveragePool((2, 2), (2, 2)), (1, 4, 6, 5)),
    "max_pool": (pooling.MaxPool((3, 3), (2, 2), "same", activation="relu6"), IMAGE),
    "mean": (reductions.Mean((1, 2), keep_dims=True), (1, 7, 3, 200)),
    "mean_last": (reductions.Mean((2,)), (1, 400, 5)),
    "softmax": (softmax.Softmax(), (1, 100, 7)),
    "softmax_beta": (softmax.Softmax(0.3), (1, 4, 511)),
    "relu": (activations.Relu(), ALL_CODES),
    "relu6": (activations.Relu6(), ALL_CODES),
    "leaky_relu": (activations.LeakyRelu(0.3), ALL_CODES),
    "leaky_relu_negative": (activations.LeakyRelu(-1.5), ALL_CODES),
    "logistic": (curves.Logistic(), ALL_CODES),
    "tanh": (curves.Tanh(), ALL_CODES),
    "hard_swish": (curves.HardSwish(), ALL_CODES),
    "requantize": (conversions.Requantize(), ALL_CODES),
    "concatenate": (movement.Concatenate(2), IMAGE, (1, 7, 2, 6)),
    "pad": (movement.Pad(((0, 0), (2, 0), (1, 3), (0, 1))), IMAGE),
    "reshape": (movement.Reshape((1, 42, 6)), IMAGE),
    "transpose": (movement.Transpose((0, 3, 1, 2)), IMAGE),
    "slice": (movement.Slice((range(1), range(6, -1, -2), range(2, 3), range(1, 6, 3)), dropped=(2,)), IMAGE),
}


def build(op, shapes, quants, constants=()):
    """A model of one operator. `quants` has a (scale, zero point) for each input, then for the output."""
    dtypes = ["int8", "int8", "int32"] if isinstance(op, weighted.Weighted) else ["int8"] * len(shapes)
    tensors = [
        Tensor(f"t{i}", shape, dtype, per_channel=np.ndim(quants[i][0]) > 0)
        for i, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
    ]
    count, free = len(shapes), len(shapes) - len(constants)
    node = Node(op, tuple(range(count)), (count,))
    graph = Graph((*tensors, Tensor("y", op.shape(*shapes))), (node,), tuple(range(free)), (count,))
    quants = {i: Quant(np.float32(scale), np.int32(zero)) for i, (scale, zero) in enumerate(quants)}
    constants = {free + i: np.asarray(c, dtypes[free + i]) for i, c in enumerate(constants)}
    check(bind(graph, jq.target()), quants, constants)
    return jq.IntegerModel(graph, jq.target(), quants, constants)


def trial(name, seed):
    """A model and inputs. The ratio of scales is mostly within a float32 rounding of a small fraction."""
    (op, *shapes), random = CASES[name], np.random.default_rng(seed)
    scales = np.float32(np.exp(random.uniform(-7, 0, 2)))
    zeros = random.choice([-128, 127, 0, *random.integers(-128, 128, 5)], 3)
    fraction = (
        random.choice([1, 3, 5, 7]) / random.choice([2, 4, 6, 8, 10, 16]) if seed % 4 else np.exp(random.uniform(-6, 4))
    )
    constants = []
    if isinstance(op, weighted.Weighted):
        channels, spread = shapes[1][op.channel_axis], 128 if seed % 2 else 2
        shapes.append((channels,))
        constants = [random.integers(1 - spread, spread, shapes[1]), random.integers(-300, 300, channels)]
        s_w = np.float32(scales[1] / 2.0 ** random.integers(0, 4, channels if seed % 3 else ()))
        s_out = scales[0] * scales[1] * spread / fraction
        quants = [(scales[0], zeros[0]), (s_w, 0), (scales[0] * s_w, 0), (s_out, zeros[2])]
    elif op.shares_quant:
        quants = [(6 / (random.integers(300) + 0.5), zeros[0])] * (len(shapes) + 1)
    elif op.fixed_output:
        quants = [
            (np.exp(random.uniform(-6, 1) if seed % 4 else random.uniform(-16, 6)), zeros[0]),
            op.fixed_output,
        ]
    else:
        if op.kind == "hard_swish" and seed % 4:
            fraction = (random.integers(2**14, 2**15) + 0.5) / 2 ** random.integers(9, 16)
        if op.kind == "hard_swish" and seed % 3 == 0:
            scales[0] = 3 / 256 * (random.integers(2**14, 2**15) + 0.5) / 2 ** random.integers(13, 16)
        if op.kind in ("add", "sub") and seed % 2:
            scales[1] = scales[0] * fraction
        s_in = scales[0] * scales[1] * 16 if op.kind == "mul" else scales[0]
        quants = [*zip(scales[: len(shapes)], zeros, strict=False), (s_in / fraction, zeros[2])]
    inputs = [
        np.resize(random.permutation(256) - 128, (3, *shape[1:])).astype(np.int8)
        for shape in shapes[: len(shapes) - len(constants)]
    ]
    return build(op, shapes, quants, constants), inputs


def differences(name, trials):
    for seed in range(trials):
        model, inputs = trial(name, seed)
        (expected,) = tflm(tflite_writer.write(model), inputs)
        found = np.asarray(model(*inputs))
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        yield int((found != expected).sum())


@pytest.mark.parametrize("name", CASES)
def test_no_integer_differs(name):
    assert not any(differences(name, 8))


@pytest.mark.parametrize("name", [name for name, (op, *_) in CASES.items() if isinstance(op, weighted.Weighted)])
def test_the_kernels_for_other_back_ends(name):
    with gpu_paths(True):
        assert not any(differences(name, 8))


def assert_gives(model, inputs, expected):
    assert np.ravel(model(*inputs)).tolist() == expected
    assert tflm(tflite_writer.write(model), inputs)[0].ravel().tolist() == expected


@pytest.mark.parametrize(
    ("op", "x", "w"),
    [
        (weighted.FullyConnected(), (1, 5001), (2, 5001)),
        (weighted.Conv(), (1, 3, 3, 301), (2, 3, 3, 301)),
        (weighted.Conv(), (1, 3, 3, 602), (2, 3, 3, 301)),
        (weighted.Conv(), (1, 1, 601, 1), (2, 1, 601, 1)),
    ],
)
def test_sums_past_what_float32_holds(op, x, w):
    total = int(np.prod(w[1:])) * 255 * 127
    model = build(op, [x, w, (2,)], [(1, -128), (1, 0), (1, 0), (1, 0)], [np.full(w, 127), [1 - total, -total]])
    assert_gives(model, [np.full(x, 127, np.int8)], [1, 0])


def test_padding_is_the_zero_point():
    shapes, quants = [(1, 2, 2, 1), (1, 3, 3, 1), (1,)], [(1, -128), (1, 0), (1, 0), (1, 0)]
    model = build(weighted.Conv(padding="same"), shapes, quants, [np.ones(shapes[1]), [0]])
    assert_gives(model, [np.full(shapes[0], -127, np.int8)], [4, 4, 4, 4])


def test_the_floor_of_relu_is_the_zero_point():
    model = build(binary.Add(activation="relu"), [(1, 2)] * 2, [(1, -20)] * 3)
    assert_gives(model, [np.int8([[-30, -10]]), np.int8([[-20, -20]])], [-20, -10])


@pytest.mark.parametrize(
    ("weight", "bias", "scale", "zero", "expected"),
    [
        (0, 0, 0, 5, 5),
        (127, 2**31 - 1, 2**-25, 0, -64),
        (0, 2**28 + 2**27, 4, 0, -128),
        (127, 2**30, 2**-40, 3, 3),
    ],
    ids=["zero scale", "the sum wraps", "the left shift wraps", "a flushed scale"],
)
def test_extreme_accumulators(weight, bias, scale, zero, expected):
    quants = [(1, 0), (scale, 0), (scale, 0), (1, zero)]
    model = build(weighted.Conv(), [(1, 1, 1, 1), (1, 1, 1, 1), (1,)], quants, [[[[[weight]]]], [bias]])
    assert_gives(model, [np.full((1, 1, 1, 1), 127, np.int8)], [expected])


@pytest.mark.parametrize(
    ("op", "quants", "message"),
    [
        (binary.Add(), [(1, 0), (1, 0), (1e-6, 0)], "aborts"),
        (curves.HardSwish(), [(1, 0), (1 / 128, 0)], "1/128"),
        (softmax.Softmax(), [(1e-9, 0), (1 / 256, -128)], "above 2"),
        (curves.Logistic(), [(1, 0), (0.1, -128)], "must have scale"),
        (activations.Relu(), [(0, 0), (1, 0)], "has scale 0"),
    ],
)
def test_what_the_runtime_rejects_is_refused_by_layer(op, quants, message):
    with pytest.raises(jq.Error, match=f"Layer 'y'.*{message}"):
        build(op, [(1, 4)] * (len(quants) - 1), quants)


def test_a_flat_softmax_over_512_aborts_the_runtime_as_documented(tmp_path):
    pytest.importorskip("tflite_micro")
    model = build(softmax.Softmax(), [(1, 512)], [(0.1, 0), (1 / 256, -128)])
    jq.save(model, tmp_path / "m.tflite")
    script = "from tflite_micro import runtime as r; import numpy as n"
    script += "; i = r.Interpreter.from_file('m.tflite', arena_size=99999)"
    script += "; i.set_input(n.zeros((1, 512), 'int8'), 0); print('ready', flush=True); i.invoke()"
    child = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (child.stdout, child.returncode != 0) == ("ready\n", True)
    assert_same(jax.device_get(model(np.zeros((1, 512), np.int8))), np.full((1, 512), -128, np.int8))
