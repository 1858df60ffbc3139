"""Resizing, mirror padding and pixel shuffles become the runtimes' own operators, and rearrangements cancel."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runtimes
from flax import nnx
from float_models import captured, decibels, lowered, numpy_init, outputs_of, rows
from jax import lax
from oracles import assert_same, train_and_compare

import jqsim as jq
from jqsim.formats.tflite import writer
from jqsim.ir.origin import Origin
from jqsim.ir.rewriter import Draft, Layer, to_draft, with_draft
from jqsim.lowering.passes import lower
from jqsim.lowering.rearrangements import shorten_rearrangements
from jqsim.ops.builder import Builder
from jqsim.ops.movement import Reshape, Transpose

IMAGE, SERIES = (4, 6, 12), (5, 3)
W = {"dense": rows((12,), 12, 1) / 3, "bias": rows((), 12, 2), "conv": rows((1, 3, 3), 3, 3)}


def resized(x, *shape, method="bilinear", **options):
    return jax.image.resize(x, (len(x), *shape), method, **options)


def nchw(function):
    return lambda x: function(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)


def corners_aligned(x):
    scale = np.float32([6 / 3, 15 / 5])
    return jax.image.scale_and_translate(x, (len(x), 7, 16, 12), (1, 2), scale, (1 - scale) / 2, "linear")


def shuffled(x):
    return x.reshape(-1, 4, 6, 2, 2, 3).transpose(0, 1, 3, 2, 4, 5).reshape(-1, 8, 12, 3)


def shuffled_as_in_pytorch(x):
    return x.reshape(-1, 3, 2, 2, 4, 6).transpose(0, 1, 4, 2, 5, 3).reshape(-1, 3, 8, 12)


def patches(x):
    return x.reshape(-1, 2, 2, 3, 2, 12).transpose(0, 1, 3, 2, 4, 5).reshape(-1, 2, 3, 48)


def padded(x, mode):
    return jnp.pad(x, ((0, 0), (3, 1), (2, 2), (0, 0)), mode)


def conv_1d(x):
    return lax.conv_general_dilated(x, W["conv"][:, 0], (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC"))


def dense(x):
    return nnx.relu(x @ W["dense"] + W["bias"])


# name: the shape of a row, the function, and all the operators that it must become, in running order
FUNCTIONS = {
    "bilinear": (IMAGE, lambda x: resized(x, 8, 15, 12), "resize_bilinear"),
    "bilinear, columns first": (IMAGE, lambda x: resized(x, 16, 7, 12), "resize_bilinear"),
    "bilinear on one axis": (IMAGE, lambda x: resized(x, 9, 6, 12), "resize_bilinear"),
    "bilinear in NCHW": (IMAGE, nchw(lambda x: resized(x, 12, 8, 12)), "resize_bilinear"),
    "bilinear on an NCHW input": (IMAGE, lambda x: resized(x, 4, 12, 18), "reshape resize_bilinear reshape"),
    "bilinear and smaller": (IMAGE, lambda x: resized(x, 3, 4, 12, antialias=False), "resize_bilinear"),
    "bilinear with aligned corners": (IMAGE, corners_aligned, "resize_bilinear"),
    "bilinear, then a gain": (IMAGE, lambda x: nnx.relu(-2 * resized(x, 8, 12, 12)), "resize_bilinear mul"),
    "linear": (SERIES, lambda x: conv_1d(resized(conv_1d(x), 7, 3)), "reshape conv resize_bilinear conv reshape"),
    "nearest": (IMAGE, lambda x: resized(x, 7, 15, 12, method="nearest"), "resize_nearest_neighbor"),
    "nearest and smaller": (IMAGE, lambda x: resized(x, 2, 3, 12, method="nearest"), "resize_nearest_neighbor"),
    "nearest in NCHW": (IMAGE, nchw(lambda x: resized(x, 12, 8, 12, method="nearest")), "resize_nearest_neighbor"),
    "repeated": (IMAGE, lambda x: x.repeat(2, 1).repeat(3, 2), "resize_nearest_neighbor"),
    "repeated tokens": (
        (24, 3),
        lambda x: x.reshape(-1, 4, 6, 3).repeat(2, 1).repeat(2, 2),
        "reshape resize_nearest_neighbor",
    ),
    "repeated in 1-D": (
        SERIES,
        lambda x: conv_1d(conv_1d(x).repeat(2, 1)),
        "reshape conv resize_nearest_neighbor conv reshape",
    ),
    "broadcast": (
        IMAGE,
        lambda x: jnp.broadcast_to(x[:, :, None, :, None], (len(x), 4, 2, 6, 2, 12)).reshape(-1, 8, 12, 12),
        "resize_nearest_neighbor",
    ),
    "reflect": (IMAGE, lambda x: padded(x, "reflect"), "mirror_pad"),
    "symmetric": (IMAGE, lambda x: padded(x, "symmetric"), "mirror_pad"),
    "reflect in NCHW": (IMAGE, nchw(lambda x: jnp.pad(x, ((0, 0), (0, 0), (1, 1), (0, 2)), "reflect")), "mirror_pad"),
    "pixel shuffle": (IMAGE, shuffled, "depth_to_space"),
    "pixel shuffle as in PyTorch": (
        IMAGE,
        lambda x: nchw(shuffled_as_in_pytorch)(dense(x)),
        "fully_connected depth_to_space",
    ),
    "the same with no weights before it": (IMAGE, nchw(shuffled_as_in_pytorch), "reshape transpose reshape"),
    "pixel shuffle, then bilinear": (
        IMAGE,
        lambda x: resized(shuffled(x), 12, 16, 3),
        "depth_to_space resize_bilinear",
    ),
    "space to depth": (IMAGE, patches, "space_to_depth"),
    "patches": (IMAGE, lambda x: patches(x).reshape(-1, 6, 48), "space_to_depth reshape"),
    "there and back": (
        IMAGE,
        lambda x: jnp.tanh(patches(x).reshape(-1, 2, 3, 2, 2, 12).transpose(0, 1, 3, 2, 4, 5).reshape(x.shape)),
        "tanh",
    ),
    "heads": (
        IMAGE,
        lambda x: x.reshape(-1, 4, 1, 2, 3, 12).transpose(0, 3, 4, 2, 1, 5).reshape(-1, 6, 4, 12),
        "transpose",
    ),
}
# These resemble one of the operators but compute something else, so each must keep this general operator.
LOOKALIKES = {
    "antialiased": (lambda x: resized(x, 2, 6, 12), "fully_connected"),
    "cubic": (lambda x: resized(x, 8, 6, 12, method="cubic"), "fully_connected"),
    "too long for the runtimes' step": (lambda x: resized(x.reshape(len(x), -1), 999), "fully_connected"),
    "wrapped": (lambda x: padded(x, "wrap"), "concatenate"),
    "tiled": (lambda x: jnp.tile(x, (1, 2, 2, 1)), "concatenate"),
    "reflected only in the first column": (
        lambda x: jnp.concatenate([x, jnp.concatenate([x[:, 2:3, :1], x[:, :1, 1:]], 2)], 1),
        "concatenate",
    ),
    "blocks by columns": (
        lambda x: x.reshape(-1, 4, 6, 2, 2, 3).transpose(0, 1, 4, 2, 3, 5).reshape(-1, 8, 12, 3),
        "transpose",
    ),
}


def kinds(model):
    return [node.op.kind for node in model.graph.nodes]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_operators_that_a_function_becomes(name):
    shape, function, expected = FUNCTIONS[name]
    source = captured(function, rows(shape))
    for target in ("tflm", "litert-xnnpack", "tosa"):
        assert kinds(lower(source, [], jq.target(target))) == expected.split()


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_stays_as_it_is(name):
    function, expected = LOOKALIKES[name]
    assert expected in kinds(lowered(function, rows(IMAGE)))


@pytest.mark.filterwarnings("ignore:No weight of this model will train")
def test_they_compute_the_function_and_run_exactly(runtimes_installed):
    """`prepare` itself compares the lowered float graph with the function, to within float rounding."""
    shapes = sorted({shape for shape, _, _ in FUNCTIONS.values()})

    def model(*inputs):
        return [function(inputs[shapes.index(shape)]) for shape, function, _ in FUNCTIONS.values()]

    inputs = tuple(rows(shape, 4) for shape in shapes)
    frozen = jq.prepare(model, [inputs]).freeze()
    for name, *pair in zip(FUNCTIONS, outputs_of(frozen, *inputs), jax.jit(model)(*inputs), strict=True):
        assert decibels(*pair) > 30, name
    codes = [np.asarray(port.quantize(x)) for port, x in zip(frozen.inputs, inputs, strict=True)]
    found = runtimes.run("tflm", writer.write(frozen), [[x[i : i + 1] for x in codes] for i in range(4)])
    for name, y, expected in zip(FUNCTIONS, frozen(*codes), found, strict=True):
        assert_same(y, expected[:, 0], name)


@pytest.mark.parametrize("target", ["tflm", "litert-ref", "litert-xnnpack", "tosa"])
def test_training_computes_the_integers_of_the_runtime(target, arm_tools_installed):
    x = rows(IMAGE, 4)
    train_and_compare(jq.prepare(all_five, x, target), x, steps=1)


def test_flax_layers_train_through_them():
    rngs, x = nnx.Rngs(0), rows(IMAGE)
    first, last = (nnx.Conv(n, 12, (3, 3), padding="REFLECT", kernel_init=numpy_init(n), rngs=rngs) for n in (12, 3))
    net = nnx.Sequential(first, nchw(shuffled_as_in_pytorch), lambda x: resized(x, 16, 24, 3), last, patches_of_four)
    qat = jq.prepare(net, x)
    expected = "mirror_pad conv depth_to_space resize_bilinear mirror_pad conv space_to_depth"
    assert kinds(qat._plan) == expected.split()
    gradient = nnx.jit(nnx.grad(lambda model: (model(x) ** 2).mean()))
    found, wanted = gradient(qat)["weights"]["layers"], gradient(net)["layers"]
    assert all(decibels(found[str(i)]["kernel"][...], wanted[i]["kernel"][...]) > 25 for i in (0, 3))


def patches_of_four(x):
    return x.reshape(-1, 4, 4, 6, 4, 12).transpose(0, 1, 3, 2, 4, 5).reshape(-1, 4, 6, 192)


def all_five(x):
    return shuffled(x), patches(x), padded(x, "reflect"), resized(x, 8, 12, 12), x.repeat(2, 1)


@pytest.mark.parametrize(
    ("target", "rules", "version", "expected"),
    [
        ("cmsis-nn", [], 2, "depth_to_space space_to_depth mirror_pad resize_bilinear resize_nearest_neighbor"),
        ("tflm", [], 1, ""),
        ("ethos-u55", [], 2, ""),
        ("tflm", [jq.Rule("input0", activations="int16")], 2, "resize_nearest_neighbor"),
        ("litert-ref", [jq.Rule("input0", activations="int16")], 2, "resize_nearest_neighbor"),
        (
            "tosa",
            [jq.Rule("input0", activations="int16")],
            2,
            "depth_to_space space_to_depth mirror_pad resize_bilinear resize_nearest_neighbor",
        ),
        ("tflm", [jq.Rule("fully_connected.*", activations="int16")], 2, ""),
    ],
)
def test_an_operator_is_used_only_where_it_runs(target, rules, version, expected):
    model = lower(captured(all_five, rows(IMAGE)), rules, jq.target(target), version)
    general = {"reshape", "transpose", "slice", "concatenate", "fully_connected", "requantize"}
    assert [kind for kind in kinds(model) if kind not in general] == expected.split()
    assert model.lowering == version


def test_weights_that_another_layer_reads_through_keep_their_order():
    def model(x):
        y = dense(x)
        return y, nchw(shuffled_as_in_pytorch)(y)

    assert "depth_to_space" not in kinds(lowered(model, rows(IMAGE)))


def test_a_stopped_gradient_survives_and_a_plain_transposition_keeps_its_version():
    model = lowered(lambda x: lax.stop_gradient(x.swapaxes(1, 2)).swapaxes(1, 2).repeat(2, 1), rows(IMAGE))
    assert any(getattr(node.op, "detach", False) for node in model.graph.nodes)
    assert lowered(nchw(jnp.tanh), rows(IMAGE)).lowering == 1


def random_chain(random, x):
    """Reshapes and transposes of up to six axes, some of length 1. Half of the chains end by undoing their steps."""
    build, undo = Builder(Origin()), []
    for _ in range(random.integers(1, 4)):
        shape = np.ones(random.integers(2, 7), int)
        for factor in (2, 2, 2, 3, 3):
            shape[random.integers(len(shape))] *= factor
        order = random.permutation(len(shape))
        undo += [Reshape(x.shape), Transpose(tuple(np.argsort(order).tolist()))]
        x = build.add(Transpose(tuple(order.tolist())), build.add(Reshape(tuple(shape.tolist())), x))
    is_undone = random.random() < 0.5
    for op in undo[::-1] if is_undone else ():
        x = build.add(op, x)
    return x, is_undone


def places(layer):
    if layer.op is None:
        return np.arange(math.prod(layer.shape)).reshape(layer.shape)
    return layer.op.reference(places(layer.inputs[0]))


def test_random_chains_move_the_same_elements_with_fewer_layers():
    random, x = np.random.default_rng(0), Layer(None, [], (1, 6, 12), Origin())
    chains, undone = zip(*(random_chain(random, x) for _ in range(300)), strict=True)
    model = with_draft(captured(jnp.tanh, rows((6, 12))), Draft([x], list(chains)))
    shorter = shorten_rearrangements(model)
    (source,), outputs = to_draft(shorter)
    for before, after, is_undone in zip(chains, outputs, undone, strict=True):
        np.testing.assert_array_equal(places(after), places(before), strict=True)
        assert after is source or not is_undone
    assert len(shorter.graph.nodes) < len(model.graph.nodes) / 3
