"""Masks, pools over a whole map and shared weights are lowered to forms that quantize well."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from float_models import decibels, lowered, operators, outputs_of, rows
from oracles import train_and_compare

import jqsim as jq
from jqsim.formats.tflite import writer

pytestmark = pytest.mark.filterwarnings("error::jqsim.QuantizationWarning")

X = rows((8, 8), 128)
CAUSAL = np.tril(np.ones((8, 8), bool))
NO_FIRST_ROW = CAUSAL & (np.arange(8) > 0)[:, None]
W = {"kernel": rows((8,), 8, 1) / 3, "bias": rows((), 8, 2)}


def added(mask, value):
    return np.where(mask, 0, value).astype(np.float32)


MASKED = [
    lambda y: jax.nn.softmax(jnp.where(CAUSAL, y, -1e9)),
    lambda y: jax.nn.softmax(y + added(CAUSAL, -1e4)),
    lambda y: jax.nn.softmax(y + added(CAUSAL, -np.inf)),
    lambda y: jax.nn.softmax(jnp.where(CAUSAL[3], y, -jnp.inf)),
    lambda y: jax.nn.softmax(jnp.where(~CAUSAL, np.finfo(np.float32).min, y), axis=1),
    lambda y: jax.nn.softmax((y - 1000 * (1 - CAUSAL)) / 2),
    lambda y: jax.nn.softmax(jnp.where(CAUSAL, y + added(CAUSAL[5], -100), -1e4)),
    lambda y: jax.nn.softmax(y + added(NO_FIRST_ROW, -1000)),
    lambda y: jax.nn.softmax(jnp.where(NO_FIRST_ROW, y, -1e9)),
    lambda y: jax.nn.softmax(y, where=CAUSAL),
    lambda y: jnp.where(CAUSAL, y, -jnp.inf).max(2),
]


def test_a_mask_does_not_spend_the_range_of_the_scores():
    def model(w, x):
        return [head(x @ w["kernel"] + w["bias"]) for head in (jax.nn.softmax, *MASKED)]

    found = outputs_of(jq.prepare(model, X, variables=W).freeze(), X)
    plain, *masked = map(decibels, found, jax.jit(model)(W, X))
    assert min(masked) > max(plain - 3, 32)
    assert not found[1][:, ~CAUSAL].any()


@pytest.mark.parametrize("rules", [[], [jq.Rule("softmax.*", activations="int16")]])
def test_a_mask_that_is_an_input_and_a_softmax_of_another_type(rules):
    mask = added(np.arange(8) < np.random.default_rng(0).integers(1, 9, (128, 1, 1)), -1e9)

    def model(w, x, mask):
        return jax.nn.softmax(x @ w["kernel"] + mask), MASKED[0](x @ w["kernel"])

    found = outputs_of(jq.prepare(model, [(X, mask)], variables=W, rules=rules).freeze(), X, mask)
    assert min(map(decibels, found, jax.jit(model)(W, X, mask))) > 32


def test_a_mask_that_a_module_holds():
    class Masked(nnx.Module):
        def __init__(self):
            self.mask = jnp.asarray(added(CAUSAL, -1e9))

        def __call__(self, x):
            return jax.nn.softmax(x + self.mask)

    assert operators(lowered(Masked(), X).graph) == ["minimum", "softmax"]


def test_offsets_that_are_no_masks_stay():
    for offset in (-200.0, np.float32(np.arange(8) * -30)):
        assert operators(lowered(lambda x, offset=offset: jax.nn.softmax(x + offset), X).graph) == ["add", "softmax"]
    with pytest.raises(jq.Error, match=r"(?s)sets values to infinity.*test_mending.*softmax or a maximum"):
        lowered(lambda x: jnp.where(CAUSAL, x, -jnp.inf), X)


def test_a_pool_over_the_whole_map_is_as_good_as_a_mean():
    def model(x):
        pools = [((32, 32), "VALID"), ((32, 1), "VALID"), ((30, 31), "VALID"), ((32, 32), "SAME")]
        return [x.mean((1, 2)), *(nnx.avg_pool(x, window, window, padding) for window, padding in pools)]

    x = rows((32, 32, 2), 32)
    mean, *pools = map(decibels, outputs_of(jq.prepare(model, x).freeze(), x), jax.jit(model)(x))
    assert min(pools) > max(mean - 2, 34)


def whole_pool(x):
    return nnx.avg_pool(x, (8,))


def test_the_mean_has_the_name_and_the_type_of_the_pool():
    graph = lowered(whole_pool, X, rules=[jq.Rule("input0", activations="int16")]).graph
    (mean,) = [graph.tensors[node.output] for node in graph.nodes if node.op.kind == "mean"]
    assert (mean.name, mean.dtype) == ("average_pool", "int16")


def four_times(w, x):
    for _ in range(4):
        x = jax.nn.relu(x @ w["kernel"] + w["bias"])
    return x


def test_a_weight_that_is_used_again_is_stored_once():
    w, x = {"kernel": rows((128,), 128) / 10, "bias": rows((), 128)}, rows((128,))
    sizes = [len(writer.write(jq.prepare(four_times, x, variables=w, lowering=v).freeze())) for v in (1, 2)]
    assert sizes[0] > 4 * 128 * 128 and sizes[1] < 2 * 128 * 128

    def count(model, *inputs, **options):
        return sum(expression.shape == (128, 128) for expression in lowered(model, *inputs, **options).weights.values())

    assert count(four_times, x, variables=w, rules=[jq.Rule("kernel_[23]", weights="int4")]) == 2
    ids = np.zeros((4, 3), np.int32)
    assert count(lambda w, a, b: w["kernel"][a] - w["kernel"][b], ids, ids, variables=w) == 1


@pytest.mark.parametrize("target", ["tflm", "litert-xnnpack", "tosa"])
def test_they_train_on_the_integers_of_the_runtime(target, runtimes_installed, arm_tools_installed):
    def model(w, x):
        scores = jax.nn.relu(x @ w["kernel"]) @ w["kernel"] + w["bias"]
        return whole_pool(MASKED[0](scores))

    qat = jq.prepare(model, X, target, variables=W)
    train_and_compare(qat, X[:8], steps=3)
    assert not np.array_equal(qat.weights["kernel"][...], W["kernel"])


@pytest.mark.parametrize("model", [whole_pool, MASKED[1]])
def test_a_state_for_the_earlier_layers_says_what_it_needs(model):
    warnings.simplefilter("ignore", jq.QuantizationWarning)
    old = jq.prepare(model, X, lowering=1)
    new, again = jq.prepare(model, 2 * X), jq.prepare(model, 2 * X, lowering=1)
    for qat in (new, again):
        nnx.update(qat, nnx.state(old))
    assert str(again) == str(old)
    for use in (new.freeze, lambda: nnx.jit(lambda qat: qat(X))(new)):
        with pytest.raises(jq.Error, match=r"lowering=1\)"):
            use()
