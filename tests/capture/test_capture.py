"""The ways in which people write models. Each must train, stay near its float self, and ship exactly."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from float_models import lowered, numpy_init, operators, outputs_among_layers, rows
from jax import lax
from oracles import train_and_compare

import jqsim as jq

IMAGE, SERIES = (6, 6, 6), (11, 4)


class Weights:
    """Variables that come into being when a function first asks for them."""

    def __init__(self, values=None):
        self.values = {} if values is None else values

    def __call__(self, name, *shape):
        if name not in self.values:
            random = np.random.default_rng(len(self.values))
            self.values[name] = (random.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))).astype(np.float32)
        return jnp.asarray(self.values[name])


def conv(w, x, name="k", size=(3, 3), out=6, stride=(1, 1), padding="SAME", **options):
    kernel = w(name, *size, x.shape[-1] // options.get("feature_group_count", 1), out)
    return lax.conv_general_dilated(x, kernel, stride, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def nchw(w, x):
    for name in "ab":
        x = nnx.relu(lax.conv(x, w(name, 6, 6, 3, 3) / 2, (1, 1), "SAME") + w(name + "b", 6)[:, None, None])
    return x


# name: the function, and the operators that it must become, leaving out reshapes
FUNCTIONS = {
    "explicit padding": (lambda w, x: conv(w, x, stride=(2, 2), padding=((1, 1), (2, -1))), "slice pad conv"),
    "groups and dilation": (lambda w, x: conv(w, x, feature_group_count=2, rhs_dilation=(2, 1)), "conv"),
    "depthwise": (
        lambda w, x: nnx.relu6(3 * conv(w, x, out=12, feature_group_count=6)),
        "depthwise_conv+relu6",
    ),
    "odd transposed": (
        lambda w, x: conv(
            w,
            x,
            stride=(1, 2),
            padding=((6, 0), (-1, 4)),
            lhs_dilation=(2, 3),
            rhs_dilation=(2, 1),
            feature_group_count=2,
        ),
        "transposed_conv slice slice",
    ),
    "channels first": (nchw, "transpose conv+relu conv+relu transpose"),
    "a scale for each row": (
        lambda w, x: conv(w, x) * w("g", 6)[:, None, None],
        "conv transpose depthwise_conv transpose",
    ),
    "weight norm": (
        lambda w, x: x @ (w("v", 6, 5) / jnp.linalg.norm(w("v"), axis=0) * w("g", 5)),
        "fully_connected",
    ),
    "einsums": (
        lambda w, x: jnp.einsum("oh,bhwc->bwoc", w("b", 3, 6), jnp.einsum("bhwc,wcd->bhwd", x, w("a", 6, 6, 2))),
        None,
    ),
    "constants": (lambda w, x: (1 - x) * w("m", 6, 6, 1) - w("p", 6, 6, 6), "mul add"),
    "a tensor read twice": (lambda w, x: (lambda y: nnx.relu(y) - 2 * y)(conv(w, x)), "conv relu mul sub"),
    "squeeze and excite": (
        lambda w, x: x * jnp.broadcast_to(nnx.sigmoid(x.mean((1, 2), keepdims=True) @ w("k", 6, 6)), x.shape),
        "mean fully_connected logistic mul",
    ),
    "by hand": (
        lambda w, x: [
            x * jnp.clip(x / 6 + 0.5, 0, 1),
            1 / (1 + jnp.exp(-x)),
            jnp.maximum(x, 0.2 * x),
            jnp.where(x > 0, x, 0),
            abs(x),
        ],
        "hard_swish logistic leaky_relu relu leaky_relu",
    ),
    "library activations": (
        lambda w, x: [f(x) for f in (nnx.hard_swish, nnx.silu, nnx.tanh, nnx.leaky_relu, nnx.relu6, nnx.hard_sigmoid)],
        "hard_swish logistic mul tanh leaky_relu relu6 add+relu6 mul",
    ),
    "other clamps": (
        lambda w, x: [
            jnp.clip(9 * x, 0, 20),
            nnx.hard_tanh(x),
            lax.clamp(-0.5, x, 1.0),
            jnp.maximum(x, -x * x),
        ],
        "mul+relu minimum maximum minimum maximum minimum requantize mul mul maximum",
    ),
    "fixed masks": (
        lambda w, x: [jnp.where(np.arange(6) < 2, x, 0), jnp.where(np.eye(6, dtype=bool), 2, x)],
        "mul mul add",
    ),
    "prelu": (lambda w, x: jnp.where(x >= 0, x, w("a", 6) * x), "prelu"),
    "average pools": (
        lambda w, x: [nnx.avg_pool(x, (3, 3), (2, 2), "SAME", count_include_pad=counted) for counted in (True, False)],
        "pad average_pool average_pool",
    ),
    "max pools": (
        lambda w, x: [
            nnx.relu(nnx.max_pool(conv(w, x), (2, 2), (2, 2))),
            nnx.max_pool(x - 3, (3, 3), (2, 2), ((1, 1), (1, 1))),
        ],
        "conv+relu max_pool add pad max_pool",
    ),
    "reductions": (
        lambda w, x: [x.max((1, 2)), x.min(3), x.sum(1), x.mean((1, 3))],
        "max_pool mul max_pool mul mean mul mean",
    ),
    "softmax": (
        lambda w, x: [nnx.softmax(x), nnx.softmax(x, 1), jnp.exp(x) / jnp.exp(x).sum((2, 3), keepdims=True)],
        "softmax transpose softmax transpose softmax",
    ),
    "fixed scales joined": (
        lambda w, x: jnp.concatenate([nnx.sigmoid(x), jnp.tanh(x), jnp.ones_like(x)], -1),
        "logistic requantize tanh requantize concatenate",
    ),
    "indexing": (
        lambda w, x: [x[:, -1], x[:, ::-2, 1:3], x[..., jnp.array([0, 2, 4, 1])], *jnp.split(x, [2], 2)],
        None,
    ),
    "many parts": (lambda w, x: jnp.stack([x[:, i % 6] * (i + 1) for i in range(12)], 1), None),
    "pads": (
        lambda w, x: [
            jnp.pad(x, ((0, 0), (1, 2), (0, 0), (0, 1)), **o)
            for o in ({"mode": "reflect"}, {"mode": "edge"}, {"constant_values": 4})
        ],
        None,
    ),
    "upsampling": (
        lambda w, x: [
            jnp.repeat(x, 2, 1),
            jax.image.resize(x, (len(x), 12, 9, 6), "nearest"),
            jnp.tile(x, 2),
        ],
        None,
    ),
    "bilinear": (lambda w, x: jax.image.resize(x, (len(x), 12, 12, 6), "bilinear"), None),
    "six axes": (
        lambda w, x: (lambda y: y[:, ::-1, :, 1:] * w("g", 3, 1, 1, 1, 6))(
            x.reshape(-1, 2, 3, 2, 3, 6).transpose(0, 4, 1, 3, 2, 5)
        ),
        None,
    ),
    "batch moved": (lambda w, x: (x.reshape(-1, 6) @ w("k", 6, 2)).reshape(len(x), -1).T.T.sum(1), None),
    "nested calls": (
        lambda w, x: jax.checkpoint(jax.jit(lambda y, k: nnx.relu(y @ k)))(x, w("k", 6, 3)),
        "fully_connected+relu",
    ),
    "bfloat16": (
        lambda w, x: nnx.softmax(x.astype("bfloat16") @ w("k", 6, 3).astype("bfloat16")),
        "fully_connected softmax",
    ),
    "the input itself": (lambda w, x: {"a": x, "b": x}, ""),
}


def assert_near(found, expected, what=""):
    assert jax.tree.structure(found) == jax.tree.structure(expected), what
    for a, b in zip(*map(jax.tree.leaves, jax.device_get((found, expected))), strict=True):
        b = b.astype(np.float32)
        assert a.shape == b.shape, what
        assert np.abs(a - b).max() < 0.04 * np.ptp(b) + 1 / 200, what


def check_together(qat, expected, *inputs):
    """For a model that returns a dict of cases: each is near its float self, and all train and ship exactly."""
    found = jax.tree.unflatten(jax.tree.structure(expected), outputs_among_layers(qat.freeze(), *inputs))
    for name in expected:
        assert_near(found[name], expected[name], name)
    train_and_compare(qat, *inputs)


def variables_of(name):
    weights = Weights()
    jax.eval_shape(lambda x: FUNCTIONS[name][0](weights, x), rows(IMAGE))
    return weights.values


@pytest.mark.oldest
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_operators_that_a_function_becomes(name):
    function, expected = FUNCTIONS[name]
    graph = lowered(lambda v, x: function(Weights(v), x), rows(IMAGE), variables=variables_of(name)).graph
    assert expected is None or operators(graph) == sorted(expected.split())


# Many functions share one compilation. The one in bfloat16 is apart, since it loosens the check of the capture.
TOGETHER = [name for name in FUNCTIONS if name != "bfloat16"]


@pytest.mark.parametrize("names", [TOGETHER[:10], TOGETHER[10:20], TOGETHER[20:], ["bfloat16"]], ids=lambda n: n[0])
def test_functions(names):
    def model(variables, *inputs):
        return {name: FUNCTIONS[name][0](Weights(variables[name]), x) for name, x in zip(names, inputs, strict=True)}

    variables, inputs = {name: variables_of(name) for name in names}, (rows(IMAGE),) * len(names)
    check_together(jq.prepare(model, [inputs], variables=variables), jax.jit(model)(variables, *inputs), *inputs)


def norm(channels, rngs):
    layer, random = nnx.BatchNorm(channels, rngs=rngs), np.random.default_rng(channels)
    for variable, low in ((layer.mean, -1), (layer.var, 0.5), (layer.scale, -1), (layer.bias, -1)):
        variable.set_value(jax.device_put(np.float32(random.uniform(low, 1, channels))))
    return layer


def weighted(kind, *arguments, **options):
    return kind(*arguments, kernel_init=numpy_init(len(str(arguments))), bias_init=numpy_init(0, 0.1), **options)


LAYERS = {
    "1-D": (
        SERIES,
        lambda r: [
            weighted(nnx.Conv, 4, 6, 3, padding="CAUSAL", kernel_dilation=2, rngs=r),
            norm(6, r),
            nnx.relu,
            weighted(nnx.Conv, 6, 6, 4, 2, feature_group_count=6, rngs=r),
            lambda x: nnx.avg_pool(x, (2,), (2,)),
            weighted(nnx.ConvTranspose, 6, 2, 4, 2, rngs=r),
        ],
        "pad conv+relu depthwise_conv average_pool transposed_conv",
    ),
    "norms that cannot fold": (
        IMAGE,
        lambda r: [
            norm(6, r),
            weighted(nnx.Conv, 6, 5, (3, 3), rngs=r),
            nnx.relu,
            norm(5, r),
            nnx.relu6,
            nnx.Dropout(0.5, rngs=r),
            nnx.PReLU(),
        ],
        "depthwise_conv conv+relu depthwise_conv+relu6 prelu",
    ),
    "dense": (
        SERIES,
        lambda r: [
            weighted(nnx.LinearGeneral, (11, 4), (2, 5), axis=(1, 2), rngs=r),
            lambda x: x.reshape(len(x), -1),
            norm(10, r),
            nnx.tanh,
            norm(10, r),
        ],
        "fully_connected tanh depthwise_conv",
    ),
    "transposed": (
        (3, 4, 2),
        lambda r: [
            weighted(nnx.ConvTranspose, 2, 3, (3, 2), (2, 3), padding="VALID", transpose_kernel=True, rngs=r),
            norm(3, r),
            nnx.relu,
            weighted(nnx.ConvTranspose, 3, 2, (3, 3), (2, 2), rngs=r),
        ],
        "transposed_conv+relu transposed_conv",
    ),
    "circular": (
        SERIES,
        lambda r: [weighted(nnx.Conv, 4, 3, 3, padding="CIRCULAR", rngs=r)],
        "slice slice concatenate conv",
    ),
}


class AllLayers(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.cases = nnx.Dict({name: nnx.Sequential(*layers(rngs)) for name, (_, layers, _) in LAYERS.items()})

    def __call__(self, *inputs):
        return {name: self.cases[name](x) for name, x in zip(LAYERS, inputs, strict=True)}


def test_nnx_layers():
    net, inputs = AllLayers(), tuple(rows(shape) for shape, _, _ in LAYERS.values())
    for (name, (_, _, expected)), x in zip(LAYERS.items(), inputs, strict=True):
        assert operators(lowered(net.cases[name], x).graph) == sorted(expected.split()), name
    qat = jq.prepare(net, [inputs])
    net.eval()
    check_together(qat, nnx.jit(AllLayers.__call__)(net, *inputs), *inputs)


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.relu(
            x + linen.BatchNorm(use_running_average=True)(linen.Conv(6, (3, 3), kernel_init=numpy_init(0))(x))
        )


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(3, kernel_init=numpy_init(1), name="head")(LinenBlock()(x).mean((1, 2)))


def test_linen():
    net, x = LinenNet(), rows(IMAGE)
    variables = jax.jit(net.init)(jax.random.key(0), x)
    qat = jq.prepare(net.apply, x, variables=variables)
    graph = qat._plan.graph
    assert [*map(graph.name, graph.nodes)] == ["LinenBlock_0/Conv_0", "LinenBlock_0/add", "mean", "head"]
    assert set(nnx.state(qat, nnx.Param)["weights"]) == {"params"}
    assert_near(qat(x), jax.jit(net.apply)(variables, x))
    train_and_compare(qat, x)


def test_several_inputs_from_a_generator_of_uneven_batches():
    a, b, k = rows((4,), 9), rows((3, 4), 9, 1), rows((2,), 4)

    def function(a, b):
        return (b - a[:, None]) @ k, a * a

    qat = jq.prepare(function, ((a[i : i + 4], b[i : i + 4]) for i in (0, 4, 8)))
    assert_near(qat(a, b), function(a, b))
    train_and_compare(qat, a, b)


def test_assignment_at_fixed_places():
    def function(x):
        y = jnp.asarray(x).at[:, :, 1::2].set(nnx.relu(x[:, :, ::2])).at[:, np.array([3, 0])].set(-x[:, 4:6])
        return y.at[:, -1].set(0.5), jnp.zeros_like(x).at[..., 2].set(x[..., 0])

    assert_near(jq.prepare(function, rows(SERIES))(rows(SERIES)), function(rows(SERIES)))


def test_a_model_that_magnifies_float_rounding_is_not_refused():
    x, k = rows((4,), 64), rows((3,), 4)
    qat = jq.prepare(lambda x: jnp.tanh((x @ k + 1e5) * 0.7 - 7e4), x)
    assert np.abs(qat(x) - np.tanh(0.7 * x @ k)).max() < 0.1


class Odd(nnx.Module):
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "cause", "way_out"),
    [
        (lambda x: jnp.sort(x), "in sort.*`sort`", "outside the model"),
        (lambda x: x.at[:, 0, 0].set(1), "`scatter`", "concatenate"),
        (lambda x: jnp.abs(x) ** x[:, ::-1], "power of a tensor", "exp"),
        (lambda x: x - x.mean(0), "mixes the rows", "fixed statistics"),
        (lambda x: x.astype("int32").astype("float32"), "casts", "floats"),
        (lambda x: lax.while_loop(lambda c: c.max() > 1, lambda c: c / 2, x), "`while`", "fixed number"),
        (lambda x: lax.conv(x[:, None, None], jnp.ones((1,) * 5), (1, 1, 1), "SAME"), "3-D", "1-D or 2-D"),
    ],
)
def test_a_refusal_names_the_layer_the_line_and_a_way_out(function, cause, way_out):
    jax.eval_shape(jnp.sort, rows(SERIES, 1))  # A cached trace must not lend its own source line.
    net = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), Odd(function))
    line = function.__code__.co_firstlineno
    with pytest.raises(
        jq.Error, match=f"(?s)Layer 'layers/1'.*{cause}.*test_capture.py:{line}\n.*lambda.*\n.*{way_out}"
    ):
        jq.prepare(net, rows(SERIES))


def test_a_model_of_library_layers_is_refused_at_the_line_that_prepares_it():
    with pytest.raises(jq.Error, match=r"(?s)in standardize.*mixes the rows.*test_capture.py.*jq.prepare"):
        jq.prepare(functools.partial(jax.nn.standardize, axis=(0, 1)), rows((4,)))


@pytest.mark.parametrize(
    ("model", "calibration", "options", "message"),
    [
        (lambda x: x * len(x), rows((4,)), {}, "differs from yours"),
        (lambda x: x - x.mean(0), rows((4,), 1), {}, "mixes the rows"),
        (lambda x: x.sum(), rows((4,)), {}, "first axis"),
        (
            lambda x: x @ np.ones((3, 3)),
            rows((4,)),
            {},
            r"cannot be traced on float32 input of shape \(1, 4\)",
        ),
        (lambda x: x * np.inf, rows((4,)), {}, "Layer 'mul' gives NaN or infinity"),
        (nnx.relu, [(rows((4,)), np.zeros(16))], {}, "inputs only"),
        (lambda x, train: x, rows((4,)), {}, "other arguments in `kwargs`"),
        (lambda x: x if x.sum() > 0 else -x, rows((4,)), {}, "Python may not test"),
        (nnx.relu, rows((4,)), {"lowering": 9}, "lowering must be a version from 1"),
        (lambda batch: -batch["a"], [{"a": rows((4,))}, {"b": rows((4,))}], {}, "have the keys"),
        (nnx.relu, rows((4,)) * np.nan, {}, "contains NaN"),
        (nnx.relu, rows((4,), 0), {}, "empty"),
        (nnx.relu, [], {}, "empty"),
        (nnx.relu, None, {}, "needs calibration data"),
        (nnx.relu, [rows((4,)), rows((5,))], {}, "Make them the same"),
        (nnx.relu, rows((4,)), {"target": "tfml"}, "Did you mean 'tflm'"),
        (nnx.relu, rows((4,)), {"method": "max"}, "Choose from: minmax"),
        (nnx.relu, rows((4,)), {"percentile": 0.99}, "above 50"),
        (LinenNet(), rows(IMAGE), {}, "needs its variables"),
        (types.SimpleNamespace(), rows((4,)), {}, "NNX module or a function"),
    ],
)
def test_bad_arguments(model, calibration, options, message):
    with pytest.raises(jq.Error, match=message):
        jq.prepare(model, calibration, **options)
