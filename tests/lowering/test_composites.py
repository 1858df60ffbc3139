"""LayerNorm as stock integer operators, and an embedding from an integer input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from float_models import decibels, lowered, numpy_init, operators, outputs_of, rows
from oracles import train_and_compare

import jqsim as jq

TOKENS, WIDE = 20, 520
IDS = np.random.default_rng(0).integers(0, TOKENS - 1, (32, 4))  # The last token is never seen.


def layer_norm(features, rngs, **options):
    return nnx.LayerNorm(features, scale_init=numpy_init(1, 0.3, 1), bias_init=numpy_init(2, 0.3), rngs=rngs, **options)


class Encoder(nnx.Module):
    """An embedding, and a norm of each form: one that rounds its squares and a wide one that does not."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(TOKENS, 24, embedding_init=numpy_init(3), rngs=rngs)
        self.embed.embedding[...] = self.embed.embedding[...].at[0].set(0.25)  # This gives constant rows.
        self.norm = layer_norm(24, rngs)
        self.dense = nnx.Linear(24, WIDE, kernel_init=numpy_init(4), rngs=rngs)
        self.wide = nnx.RMSNorm(WIDE, scale_init=numpy_init(5, 0.3, 1), rngs=rngs)

    def __call__(self, ids):
        return self.wide(self.dense(nnx.relu(self.norm(self.embed(ids)))))


@pytest.mark.parametrize("target", ["tflm", "litert-ref", "litert-xnnpack", "tosa"])
def test_no_integer_differs_after_training(target):
    qat = jq.prepare(Encoder(), IDS, target)
    before = jax.device_get(nnx.to_pure_dict(nnx.state(qat, nnx.Param))["weights"])
    model = train_and_compare(qat, IDS[:8].astype(np.int32))
    assert [port.dtype for port in (*model.inputs, *model.outputs)] == ["int32", "int8"]
    after = nnx.to_pure_dict(nnx.state(qat, nnx.Param))["weights"]
    assert all(np.abs(a - b).max() > 5e-3 for a, b in zip(*map(jax.tree.leaves, (before, after)), strict=True))


def test_outputs_and_gradients_are_near_those_of_float():
    net, goal = Encoder(), rows((4, WIDE), len(IDS))
    ids = IDS.clip(1)  # At a constant row the float gradient is 1 / sqrt(epsilon), which would swamp all others.

    @nnx.jit
    def run(model):
        return nnx.grad(lambda model: (jnp.square((y := model(ids)) - goal).mean(), y), has_aux=True)(model)

    (expected, y), (found, z) = run(net), run(jq.prepare(net, ids))
    assert decibels(z, y) > 30
    for path, a in nnx.to_flat_state(expected):
        a, b = np.ravel(a[...]), np.ravel(dict(nnx.to_flat_state(found))["weights", *path][...])
        assert a @ b > 0.98 * np.linalg.norm(a) * np.linalg.norm(b), path
        assert 0.9 < np.linalg.norm(b) / np.linalg.norm(a) < 1.1, path


@pytest.mark.parametrize("target", ["tflm", "litert-ref"])  # One finds roots by Newton's method, and one by a table.
def test_rows_that_calibration_never_saw(target):
    def unusual(x):
        outlying = x / 30
        outlying[:, 1] = -3
        loudest = np.where(x > 0, x.max(), x.min())
        return np.concatenate([x / 10, x / 30, x / 10 + 2.5, outlying, loudest, np.zeros_like(x) + x[:, :1]])

    def normalised(x):
        return (x - x.mean(-1, keepdims=True)) / (x.var(-1, keepdims=True) + 1e-6) ** 0.5

    ordinary = [rows((features,), 8) for features in (16, 256, 4096)]
    calibration = [tuple(x - x.mean(-1, keepdims=True) for x in ordinary)]  # Their means give no hint of a range.
    model = jq.prepare(lambda *xs: [normalised(x) for x in xs], calibration, target).freeze()
    inputs = [np.concatenate([x, unusual(x)]) for x in ordinary]
    for x, y, first, last in zip(inputs, outputs_of(model, *inputs), model.inputs, model.outputs, strict=True):
        assert decibels(y[:8], normalised(x[:8])) > 30
        # The int8 ends limit any layer on such rows, so the measure is float arithmetic between the same ends.
        ends = np.asarray(last.dequantize(np.int8([-128, 127])))
        expected = normalised(np.asarray(first.dequantize(first.quantize(x)), np.float64)).clip(*ends)
        errors = np.sqrt(np.square(y - expected).mean(1)).reshape(-1, 8).max(1)
        assert errors[:-1].max() < 0.03 and errors[-1] == 0, errors


@pytest.mark.optimized
def test_inner_scales_follow_the_input_as_its_scale_is_learned():
    x = rows((32,))
    qat = jq.prepare(jax.nn.standardize, x)
    qat.activation_log_factors[...] = qat.activation_log_factors[...].at[0].set(np.log(50))
    assert decibels(outputs_of(qat.freeze(), 50 * x)[0], jax.nn.standardize(x)) > 30


def test_rules_treat_a_composite_as_one_layer():
    def types(*rules):
        model = lowered(Encoder(), IDS, rules=rules)
        found = {tensor.name: tensor.int_type.name for tensor in model.graph.tensors}
        assert found["input0"] == "int32" and found["embed"] == found["embed:constant"] == "int8"
        assert found["norm:rough_variance"] == found["norm:scaled"] == "int16"
        return found["norm"], "norm:result" in found, {model.graph.tensors[i].name for i in model.powers_of_two}

    assert types() == ("int8", True, set())
    assert types(jq.Rule("norm", activations="int16")) == ("int16", False, set())
    assert types(jq.Rule(".*", activations="int4", weights="int4")) == ("int4", True, set())
    assert types(jq.Rule("norm", power_of_two=True))[2] > {"norm", "norm:result", "norm:mean", "embed:int16"}
    with pytest.raises(jq.Error, match=r"matches no layer.*The paths are: input0, embed, norm, dense, wide\.$"):
        types(jq.Rule("norm:mean", activations="int8"))


def test_every_target_takes_the_expansion():
    for target in jq.targets.ALIASES:
        assert "layer_norm" not in operators(lowered(Encoder(), IDS, target=target).graph)


def test_a_norm_whose_sum_could_overflow_is_refused_by_name():
    net = nnx.Sequential(nnx.LayerNorm(2, reduction_axes=(1, 2), rngs=nnx.Rngs(0)))
    with pytest.raises(jq.Error, match=r"(?s)Layer 'layers/0', in LayerNorm.*65538 values"):
        lowered(net, rows((2**15 + 1, 2), 1))


class Tabular(linen.Module):
    """Two columns of categories, and pixels that are integers too, but are no indices."""

    @linen.compact
    def __call__(self, ids, pixels):
        columns = [linen.Embed(TOKENS, 3, embedding_init=numpy_init(i))(ids[:, i]) for i in (0, 1)]
        table = self.param("table", numpy_init(2), (3, TOKENS))
        image = jax.lax.dot(pixels, self.param("kernel", numpy_init(3), (5, 3))) / 255
        return jnp.concatenate([*columns, image], -1), table[:, ids.astype(jnp.int16)].swapaxes(0, 1)


def test_only_the_integers_that_are_indices_stay_integers():
    pixels = np.random.default_rng(1).integers(0, 256, (len(IDS), 5), np.uint8)
    net, ids, floats = Tabular(), IDS.astype(np.int32) + 1, pixels.astype(np.float32)
    variables = net.lazy_init(jax.random.key(0), *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (ids, floats)))
    variables["params"]["table"] = variables["params"]["table"].at[:, -1].set(2)  # Only the unseen token is so large.
    qat = jq.prepare(net.apply, [(IDS.astype(np.uint8), pixels)], variables=variables)
    model = qat.freeze()
    assert [port.dtype for port in model.inputs] == ["int32", "int8"]
    for found, expected in zip(outputs_of(model, ids, floats), jax.jit(net.apply)(variables, ids, floats), strict=True):
        assert decibels(found, expected) > 30
    train_and_compare(qat, ids, floats)


TABLE = jax.device_put(rows((3,), TOKENS))


@pytest.mark.parametrize(
    ("function", "calibration", "message"),
    [
        (lambda ids: TABLE[ids], [IDS, IDS + 2], "Layer 'gather' has a table of 20 entries.* the index 20"),
        (lambda ids: TABLE[ids], IDS - 1, "the index -1"),
        (lambda ids: jnp.take(TABLE, ids, 0, mode="clip"), [IDS, IDS + 2], "the index 20"),
        (lambda ids: TABLE[ids], IDS + 2**32, "integers that fit int32"),
        (lambda ids: TABLE[ids], [IDS, IDS + 0.5], "must be integers"),
        (lambda ids: TABLE[ids], IDS * 1.0, r"needs integers for its input 0.*float64.*astype"),
        (lambda ids: TABLE[ids.astype("int32")], IDS * 1.0, "an integer type"),
        (lambda ids: TABLE[ids // 2], IDS, "no division of integers"),
        (lambda ids: (TABLE[ids], ids), IDS, "returns integers"),
        (lambda ids: TABLE[ids, ids % 3], IDS, "along one axis"),
        (lambda ids: TABLE[ids] @ TABLE, IDS, r"^The model cannot be traced on int32 input.*dot_general"),
    ],
)
def test_bad_indices(function, calibration, message):
    with pytest.raises(jq.Error, match=message):
        jq.prepare(function, calibration)
