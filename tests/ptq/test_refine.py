"""`jq.refine`, a file that takes rules, and gentle fine-tuning."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from float_models import decibels, lowered, numpy_init, outputs_of, rows
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same, tflm, train_and_compare

import jqsim as jq
from jqsim.engine.model import contents
from jqsim.formats.tflite.writer import write
from jqsim.ir.graph import Graph, Node
from jqsim.ir.tensor import Tensor
from jqsim.numerics.dtypes import NARROW_TYPES
from jqsim.ops.conv_3d import Conv3d
from jqsim.ops.weighted import Conv, DepthwiseConv, FullyConnected, TransposedConv
from jqsim.ptq import layerwise, rounding
from jqsim.ptq.patches import Patches
from jqsim.quantization.module import float_state
from jqsim.quantization.plan import make_plan


def network():
    rngs, options = nnx.Rngs(0), lambda seed: {"kernel_init": numpy_init(seed, 1.5), "bias_init": numpy_init(0, 0.1)}
    net = nnx.Sequential(
        nnx.Conv(2, 12, (3, 3), 2, rngs=rngs, **options(1)),
        nnx.BatchNorm(12, rngs=rngs),
        nnx.relu,
        nnx.Conv(12, 12, (3, 3), feature_group_count=12, rngs=rngs, **options(2)),
        lambda x: nnx.relu(x).reshape(len(x), -1),
        nnx.Linear(108, 6, rngs=rngs, **options(3)),
    )
    net.eval()
    return net


def images(count, seed):
    """Neighbouring pixels are alike, as in real data."""
    return rows((6, 6, 2), count, seed).cumsum(1).cumsum(2) / 3


def weight_codes(qat):
    parts = contents(qat.freeze())
    return [np.asarray(parts.constants[node.inputs[1]]) for node in parts.graph.nodes if len(node.inputs) == 3]


def test_refining_gains_stays_exact_and_trains_on(runtimes_installed, monkeypatch):
    net, x, unseen = network(), images(128, 0), images(64, 1)
    expected = jax.jit(lambda x: net(x))(unseen)
    qat = jq.prepare(net, x, rules=[jq.Rule(weights="int4")])
    before = outputs_of(qat.freeze(), unseen)[0]
    refined = jq.refine(qat, (x[i : i + 50] for i in (0, 50, 100)))
    after = outputs_of(refined.freeze(), unseen)[0]
    assert decibels(after, expected) > decibels(before, expected) + 5
    assert_same(outputs_of(qat.freeze(), unseen)[0], before)

    # The teacher is the user's own model, with the statistics that it had before `prepare` re-estimated them.
    assert not np.array_equal(qat.weights["layers"]["1"]["var"][...], np.ones(12))
    assert_same(float_state(qat).variables["layers", "1", "var"], np.ones(12, np.float32))
    assert jax.tree.structure(nnx.state(refined, nnx.Param)) == jax.tree.structure(nnx.state(qat, nnx.Param))

    monkeypatch.setattr(layerwise, "refit", lambda plan, state, *_: state)  # This is plain rounding, which is worse.
    assert_same(outputs_of(jq.refine(refined, x).freeze(), unseen)[0], after)
    train_and_compare(refined, x[:8])


def test_refining_keeps_to_the_controls():
    random = np.random.default_rng(0)
    weights = {name: {"w": random.normal(size=(8, 8)).astype(np.float32)} for name in "abc"}
    weights["b"]["w"] *= random.random((8, 8)) < 0.5
    x = rows((8,), 64).cumsum(1)
    rules = [jq.Rule(weights="int3"), jq.Rule("a", frozen=True), jq.Rule("b", keep_zeros=True)]
    rules += [jq.Rule("c:weights", scale=0.5)]
    qat = jq.prepare(lambda v, x: x @ v["a"]["w"] @ v["b"]["w"] @ v["c"]["w"], x, variables=weights, rules=rules)
    refined = jq.refine(qat, x)
    (a, b, c), (new_a, new_b, new_c) = weight_codes(qat), weight_codes(refined)
    assert_same(new_a, a)
    assert not new_b[weights["b"]["w"].T == 0].any() and (new_b != b).any() and (new_c != c).any()
    parts = contents(refined.freeze())
    assert (parts.quants[parts.graph.nodes[-1].inputs[1]].scale == 0.5).all()

    for arguments, cause in [((qat, x[:7]), "at least 8 rows"), ((qat, x * np.nan), "NaN"), ((qat, x[:, :5]), "shape")]:
        with pytest.raises(jq.Error, match=cause):
            jq.refine(*arguments)
    with pytest.raises(jq.Error, match=r"result of jq\.prepare"):
        jq.refine(qat.freeze(), x)
    nnx.update(qat, nnx.state(refined))
    with pytest.raises(jq.Error, match="from a refined model"):
        qat.freeze()


@pytest.mark.parametrize(
    ("op", "x", "w"),
    [
        (Conv((2, 1), (1, 2), "same"), (1, 5, 6, 4), (6, 3, 2, 2)),
        (DepthwiseConv((1, 2), (2, 1), "same"), (1, 5, 6, 2), (1, 2, 3, 4)),
        (TransposedConv((6, 5), (2, 2), "valid"), (1, 2, 2, 3), (2, 4, 3, 3)),
        (Conv3d((1, 1, 2), (1, 1, 1), ((1, 0), (0, 0), (1, 1))), (1, 2, 3, 4, 2), (3, 2, 2, 2, 2)),
        (FullyConnected(), (1, 2, 6), (5, 4)),
    ],
)
def test_patches_times_rows_are_the_layers_sums(op, x, w):
    random = np.random.default_rng(0)
    image, weights = (random.integers(-9, 10, shape).astype(np.float32) for shape in (x, w))
    graph = Graph((Tensor("x", x), Tensor("w", w)), (), (0,), ())
    patches = Patches(graph, Node(op, (0, 1), (2,)), rows=1)
    sums = np.moveaxis(patches.of(image[None], 0) @ patches.as_rows(weights).mT, 0, 1)
    expected = np.asarray(jax.jit(op.product)(image, weights)).reshape(len(sums), -1)
    assert sorted(sums.reshape(len(sums), -1).tolist()) == sorted(expected.tolist())
    assert_same(patches.as_stored(patches.as_rows(weights)), weights)


@given(
    st.sampled_from(["int4", "int2", "ternary", "binary"]), st.integers(1, 3), st.integers(1, 70), st.integers(0, 99)
)
def test_rounding_in_turn_reports_its_true_error(name, groups, depth, seed):
    random, dtype = np.random.default_rng(seed), NARROW_TYPES[name]
    x, w = (random.normal(size=(groups, count, depth)).astype(np.float32) for count in (200, 3))
    fit = rounding.least_squares(x.cumsum(2), x.cumsum(2) @ w.mT, w, centred=True)
    scales = rounding.clipped_scales(fit.weights, dtype, per_channel=True)
    ratios, errors = rounding.round_in_turn(fit, scales, dtype, np.ones(w.shape, bool))
    misses = dtype.nearest(ratios) * scales[..., None] - fit.weights
    assert dtype.holds(dtype.nearest(ratios))
    np.testing.assert_allclose(np.einsum("cgoi,gij,cgoj->cgo", misses, fit.covariance, misses), errors, 1e-2, 1e-6)


def test_a_layer_is_fitted_after_all_that_it_reads():
    def function(w, x):
        return jax.nn.relu(jax.nn.relu(x @ w["a"]["w"]) @ w["b"]["w"] + x @ w["c"]["w"]) @ w["d"]["w"]

    weights = {name: {"w": rows((4,), 4, seed)} for seed, name in enumerate("abcd")}
    plan = make_plan(lowered(function, rows((4,)), variables=weights), jq.target("tflm"), True)
    assert [sorted(map(plan.graph.name, stage)) for stage in layerwise.stages_of(plan)] == [["a", "c"], ["b"], ["d"]]


def test_the_keyword_model_goes_to_four_bits(corpus, runtimes_installed):
    model, random = jq.load(corpus / "models" / "tiny_kws.tflite"), np.random.default_rng(0)
    sample = np.load(corpus / "models" / "inputs" / "tiny_kws.sample.npy")
    word = np.asarray(model.inputs[0].dequantize(sample)).reshape(49, 10, 1)
    shifted = np.float32([np.roll(word, random.integers(49), 0) * random.uniform(0.5, 1.2) for _ in range(256)])
    x, unseen = np.split(shifted + rows(word.shape, 256) * word.std(0) * random.random((256, 1, 1, 1)), 2)
    qat = jq.prepare(model, x, rules=[jq.Rule(weights="int4")])
    nearest, refined, expected = qat.freeze(), jq.refine(qat, x).freeze(), outputs_of(model, unseen)[0]
    assert decibels(outputs_of(refined, unseen)[0], expected) > decibels(outputs_of(nearest, unseen)[0], expected) + 8
    data, codes = write(refined), refined.inputs[0].quantize(unseen)
    assert len(data) < len(write(model)) - 22_000 / 2
    assert_same(tflm(data, [codes])[0], refined(codes))
    assert (refined.inputs[0].name, refined.inputs[0].scale) == (model.inputs[0].name, model.inputs[0].scale)


def test_the_rules_that_a_file_refuses(corpus):
    model = jq.load(corpus / "models" / "hello_world.tflite")
    for rule, cause in [(jq.Rule(activations="int16"), "keeps its"), (jq.Rule("x", weights="int4"), "matches no")]:
        with pytest.raises(jq.Error, match=cause):
            jq.prepare(model, rules=[rule])
    with pytest.raises(jq.Error, match="weights to narrow"):
        jq.prepare(
            jq.load(corpus / "models" / "mobilenet_v1_uint8.tflite", "litert-ref"), rules=[jq.Rule(weights="int4")]
        )


def test_fine_tuning_a_file_is_gentle(corpus):
    frames = np.load(corpus / "models" / "inputs" / "tiny_ad.normal.npy").reshape(-1, 128)
    x = np.stack([frames[i : i + 5].ravel() for i in range(0, len(frames) - 4, 3)])
    qat, optimizer = jq.prepare(jq.load(corpus / "models" / "tiny_ad.tflite")), optax.adam(1e-5)

    def step(carried, _):
        loss, slopes = jax.value_and_grad(lambda p: ((qat.apply({"params": p}, x) - x) ** 2).mean())(carried[0])
        updates, moments = optimizer.update(slopes, carried[1])
        return (optax.apply_updates(carried[0], updates), moments), loss

    _, losses = jax.jit(lambda p: jax.lax.scan(step, (p, optimizer.init(p)), length=60))(qat.variables["params"])
    assert losses.max() <= 1.25 * losses[0] and losses[-10:].mean() < losses[0]
