"""LayerNorm and RMSNorm, in the ways that people write them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from float_models import captured, numpy_init, operators, rows
from jax import lax

from jqsim.engine.interpreter import evaluate_float
from jqsim.ir.expressions import evaluate
from jqsim.lowering.expansion import expand_composites
from jqsim.lowering.folding import fold_affines

X = rows((4, 4, 6), 4) * np.float32([1, 0.1, 0.01, 3]).reshape(4, 1, 1, 1) + np.float32(0.02)
GAIN, OFFSET = rows((6,), 2, seed=1)
INITS = {"scale_init": numpy_init(1), "bias_init": numpy_init(2)}


def mean(x, axes=-1):
    return x.mean(axes, keepdims=True)


def from_nnx(kind, features=6, **options):
    return lambda: kind(features, epsilon=1e-3, rngs=nnx.Rngs(0), **options)


def from_linen(kind, **options):
    def make():
        module = kind(epsilon=1e-3, **options)
        variables = module.lazy_init(jax.random.key(0), jax.ShapeDtypeStruct(X.shape, X.dtype))
        return lambda x: module.apply(variables, x)

    return make


def by_hand(function):
    return lambda: function


SPELLINGS = {
    "nnx": from_nnx(nnx.LayerNorm, **INITS),
    "nnx, two passes": from_nnx(nnx.LayerNorm, use_fast_variance=False, use_bias=False, **INITS),
    "nnx, no scale": from_nnx(nnx.LayerNorm, use_scale=False, **INITS),
    "nnx, middle axis": from_nnx(nnx.LayerNorm, 4, reduction_axes=1, feature_axes=2, **INITS),
    "nnx, rms": from_nnx(nnx.RMSNorm, scale_init=numpy_init(3)),
    "nnx, instance": from_nnx(nnx.InstanceNorm, **INITS),
    "linen": from_linen(linen.LayerNorm, **INITS),
    "linen, bare": from_linen(linen.LayerNorm, use_scale=False, use_bias=False, use_fast_variance=False),
    "linen, all axes": from_linen(linen.LayerNorm, reduction_axes=(1, 2, 3), feature_axes=(1, 3), **INITS),
    "linen, rms": from_linen(linen.RMSNorm),
    "standardize": by_hand(lambda x: jax.nn.standardize(x, axis=(1, 3))),
    "var": by_hand(lambda x: GAIN * (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-3) + OFFSET),
    "std": by_hand(lambda x: (x - mean(x)) / (x.std(-1, ddof=1, keepdims=True) + 1e-8)),
    "power": by_hand(lambda x: (mean((x - mean(x)) * (x - mean(x))) + 1e-4) ** -0.5 * GAIN * (x - mean(x))),
    "reciprocal": by_hand(lambda x: (x - x.mean(-1)[..., None]) * (1 / jnp.sqrt(1e-3 + x.var(-1)))[..., None]),
    "unit length": by_hand(lambda x: x / jnp.linalg.norm(x, axis=2, keepdims=True)),
    "five axes": by_hand(lambda x: jax.nn.standardize(x.reshape(-1, 4, 4, 2, 3), axis=(1, 4)) * GAIN[:3]),
}


@pytest.mark.oldest
def test_each_spelling_is_one_layer_whose_float_function_and_expansion_are_the_users():
    functions = {name: make() for name, make in SPELLINGS.items()}
    models = {name: fold_affines(captured(function, X)) for name, function in functions.items()}
    for name, model in models.items():
        assert [node.op.kind for node in model.graph.nodes if node.op.kind != "reshape"] == ["layer_norm"], name
    expanded = {name: expand_composites(model) for name, model in models.items()}

    def in_float(model, x):
        constants = dict(zip(model.weights, evaluate(model.weights.values(), model.variables), strict=True))
        return evaluate_float(model.graph, constants, [x[:, None]], model.graph.outputs)[0][:, 0]

    @jax.jit
    def all_three(x):
        return {n: (functions[n](x), in_float(m, x), in_float(expanded[n], x)) for n, m in models.items()}

    for name, (expected, *found) in jax.device_get(all_three(X)).items():
        np.testing.assert_allclose(found, [expected] * 2, atol=2e-4, err_msg=name)


@pytest.mark.parametrize(
    "before", [lambda x: x * GAIN, lambda x: x - mean(x), jnp.square, lambda x: x.astype("bfloat16")]
)
def test_a_norm_is_found_after_a_step_that_resembles_its_own(before):
    for name in ("nnx", "nnx, rms", "var", "unit length"):
        norm = SPELLINGS[name]()
        assert "layer_norm" in operators(captured(lambda x, norm=norm: norm(before(x)), X).graph), name


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - mean(x, 1)) * lax.rsqrt(x.var(2, keepdims=True) + 1e-5),
        lambda x: (x - mean(x)) * lax.rsqrt((2 * x).var(-1, keepdims=True) + 1e-5),
        lambda x: (x - 2 * mean(x)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5),
        lambda x: x * lax.rsqrt(mean(x * x) - 1e-9),
        lambda x: (x - mean(x)) / (x.var(-1, keepdims=True) + 1e-5),
        lambda x: x / jnp.sqrt(jnp.abs(x) + 1),
    ],
)
def test_what_only_resembles_a_norm_is_not_taken_for_one(function):
    assert "layer_norm" not in operators(captured(function, X).graph)
