"""Small models of the kinds that people write today, each in the framework and the words in which they write it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from float_models import rows
from jax import lax

STEPS, WIDTH, VOCABULARY = 6, 8, 20
SERIES, IMAGES = rows((STEPS, WIDTH), 32), rows((4, 4, WIDTH), 32)
LENGTHS = np.random.default_rng(1).integers(2, STEPS + 1, 32)
KEPT = np.arange(STEPS) < LENGTHS[:, None]
TOKENS = np.random.default_rng(2).integers(1, VOCABULARY, (32, STEPS)) * KEPT
CAUSAL = np.tri(STEPS, dtype=bool)


class Case(NamedTuple):
    """A model as `function(variables, *inputs)`."""

    function: object
    variables: object
    inputs: tuple


def _filled(shapes):
    """Random values for all the floats, which compiles nothing. Gains are near 1, and biases are not 0."""
    random = np.random.default_rng(0)

    def fill(path, leaf):
        name = jax.tree_util.keystr(path)
        fan_in = 1 if "embed" in name else np.prod(leaf.shape[:-1]) if len(leaf.shape) < 3 else WIDTH
        values = random.normal(size=leaf.shape) * (0.2 if len(leaf.shape) < 2 or "bias" in name else fan_in**-0.5)
        return np.float32(values + ("scale" in name))

    return jax.tree.map_with_path(fill, shapes)


def plain(function, *inputs, **shapes):
    shapes = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    return lambda: Case(function, _filled(shapes), inputs)


def in_linen(call, *inputs):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, *inputs):
            return call(*inputs)

    def case():
        shapes = jax.eval_shape(Model().init, jax.random.key(0), *inputs)["params"]
        return Case(lambda params, *x: Model().apply({"params": params}, *x), _filled(shapes), inputs)

    return case


def in_nnx(build, *inputs, call=lambda module, *x: module(*x)):
    def case():
        definition, shapes, _ = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))), nnx.Param, ...)

        def function(params, *x):
            rest = nnx.split(build(nnx.Rngs(0)), nnx.Param, ...)[2]
            return call(nnx.merge(definition, params, rest, copy=True), *x)

        return Case(function, _filled(shapes), inputs)

    return case


def curve(function):
    return plain(lambda w, x: function(x @ w["k"] * 2) @ w["out"], SERIES, k=(WIDTH, 16), out=(16, 4))


def heads(x, count):
    return x.reshape(len(x), STEPS, count, -1)


def rotary(x):
    angles = jnp.arange(STEPS)[:, None, None] / 100 ** (jnp.arange(x.shape[-1] // 2) / x.shape[-1])
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)], -1)


def by_hand(w, x, mask=lambda scores: scores):
    q, k, v = (heads(part, 2) for part in jnp.split(x @ w["qkv"], 3, -1))
    weights = jax.nn.softmax(mask(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)


def masked(mask, *inputs):
    return plain(lambda w, x, m: by_hand(w, x, lambda s: mask(s, m)), SERIES, *inputs, qkv=(WIDTH, 3 * WIDTH))


def llama(ids):
    """RMSNorm, rotary positions, grouped queries, SwiGLU and a tied output layer."""
    embed, dense = linen.Embed(VOCABULARY, WIDTH), functools.partial(linen.Dense, use_bias=False)
    x = embed(ids)
    h = linen.RMSNorm()(x)
    q, k, v = heads(dense(16)(h), 4), heads(dense(8)(h), 2), heads(dense(8)(h), 2)
    x += dense(WIDTH)(jax.nn.dot_product_attention(rotary(q), rotary(k), v, is_causal=True).reshape(len(x), STEPS, -1))
    h = linen.RMSNorm()(x)
    return embed.attend(x + dense(WIDTH)(linen.silu(dense(16)(h)) * dense(16)(h)))


def gpt(ids):
    x = linen.Embed(VOCABULARY, WIDTH)(ids) + linen.Embed(STEPS, WIDTH)(jnp.arange(STEPS))
    x += linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x), mask=linen.make_causal_mask(ids))
    x += linen.Dense(WIDTH)(linen.gelu(linen.Dense(16)(linen.LayerNorm()(x))))
    return linen.Dense(VOCABULARY)(x)


def bert(ids):
    """A padding mask from the tokens, a norm after the sum, and a masked mean."""
    x, kept = linen.Embed(VOCABULARY, WIDTH)(ids), ids != 0
    x = linen.LayerNorm()(x + linen.MultiHeadDotProductAttention(2)(x, mask=linen.make_attention_mask(kept, kept)))
    return (x * kept[..., None]).sum(1) / jnp.maximum(kept.sum(1, keepdims=True), 1)


def vit(images):
    x = linen.Conv(WIDTH, (2, 2), 2)(images).reshape(len(images), -1, WIDTH)
    token = linen.Embed(1, WIDTH)(jnp.zeros((len(x), 1), int))
    x = jnp.concatenate([token, x], 1)
    return linen.Dense(3)(linen.LayerNorm()(x + linen.MultiHeadDotProductAttention(2)(x))[:, 0])


def linear_attention(w, x):
    q, k = (jax.nn.elu(x @ w[name]) + 1 for name in "qk")
    return jnp.einsum("btd,bde->bte", q, jnp.einsum("btd,bte->bde", k, x)) / (q * k.sum(1)[:, None]).sum(-1)[..., None]


def own_cell(w, x):
    """It runs backward, reads a tensor from outside, has two carries that swap, and starts from the input."""
    context = x.mean(1) @ w["a"]

    def step(carry, row):
        h, older = carry
        new = jnp.tanh(row @ w["a"] + 0.5 * h @ w["b"] + context) + 0.1 * older
        return (new, h), jax.nn.softplus(new)

    (last, _), ys = lax.scan(step, (context, jnp.zeros_like(context)), x.swapaxes(0, 1), reverse=True)
    return ys.swapaxes(0, 1) + last[:, None]


def masked_steps(w, x, lengths):
    def step(h, inputs):
        row, t = inputs
        return jnp.where((t < lengths)[:, None], jnp.tanh(row @ w["a"] + h @ w["b"]), h), None

    return lax.scan(step, jnp.zeros_like(x[:, 0]), (x.swapaxes(0, 1), jnp.arange(STEPS)))[0]


def state_space(w, x):
    def combine(first, second):
        return first[0] * second[0], second[0] * first[1] + second[1]

    return lax.associative_scan(combine, (jax.nn.sigmoid(x @ w["a"]), x @ w["b"]), axis=1)[1]


def stacked_layers(w, x):
    return lax.scan(lambda h, layer: (h + jax.nn.gelu(h @ layer["k"]), None), x, w)[0]


def l2_normalised(x):
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


def dense(function, **options):
    return plain(lambda w, x: function(x @ w["k"]), SERIES, k=(WIDTH, WIDTH), **options)


SQUARES = {"a": (WIDTH, WIDTH), "b": (WIDTH, WIDTH)}
NORMS = {
    "GroupNorm": in_nnx(
        lambda r: nnx.Sequential(nnx.Conv(WIDTH, 8, (1, 1), rngs=r), nnx.GroupNorm(8, 2, rngs=r)), IMAGES
    ),
    "InstanceNorm": in_linen(lambda x: linen.InstanceNorm()(linen.Conv(4, (1, 1))(x)), IMAGES),
    "L2": dense(l2_normalised),
}
CURVES = {
    "GELU by tanh": curve(jax.nn.gelu),
    "GELU by erf": curve(functools.partial(jax.nn.gelu, approximate=False)),
    "SELU": curve(jax.nn.selu),
    "softplus": curve(jax.nn.softplus),
    "Mish": curve(jax.nn.mish),
    "a Gaussian": curve(lambda x: jnp.exp(-x * x)),
    "snake": curve(lambda x: x + jnp.sin(x) ** 2),
    "a threshold": curve(lambda x: jnp.where(x > 0.1, x, 0)),
    "log": dense(lambda x: jnp.log(jnp.square(x).mean(-1) + 1e-6)),
    "GEGLU": dense(lambda x: x[..., :4] * jax.nn.gelu(x[..., 4:])),
    "log_softmax": dense(lambda x: jax.nn.log_softmax(2 * x)),
    "division": dense(lambda x: x / jnp.abs(x).sum(-1, keepdims=True)),
    "division by either sign": dense(lambda x: x[..., 1:] / (x[..., :1] + np.float32([6, -6] * 3)[:, None])),
}
ATTENTION = {
    "NNX attention": in_nnx(lambda r: nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=r), SERIES),
    "cross attention": in_linen(lambda x, y: linen.MultiHeadDotProductAttention(2)(x, y), SERIES, SERIES[::-1, :4]),
    "a boolean mask": masked(lambda s, m: jnp.where(m[:, None, None] & CAUSAL, s, -jnp.inf), KEPT),
    "an added mask": masked(lambda s, m: s + (1 - m[:, None, None]) * np.finfo(np.float32).min, KEPT.astype(int)),
    "lengths": masked(lambda s, n: s + jnp.where(jnp.arange(STEPS) < n[:, None, None, None], 0, -1e9), LENGTHS),
    "linear attention": plain(linear_attention, SERIES, q=(WIDTH, 4), k=(WIDTH, 4)),
    "ViT": in_linen(vit, IMAGES),
    "BERT": in_linen(bert, TOKENS),
}
DECODERS = {"GPT": in_linen(gpt, TOKENS), "Llama": in_linen(llama, TOKENS)}
RECURRENT = {
    "NNX GRU": in_nnx(lambda r: nnx.RNN(nnx.GRUCell(WIDTH, 5, rngs=r)), SERIES),
    "Linen LSTM": in_linen(lambda x: linen.Dense(3)(linen.RNN(linen.OptimizedLSTMCell(5))(x)[:, -1]), SERIES),
}
LOOPS = {
    "bidirectional": in_linen(
        lambda x: linen.Bidirectional(*(linen.RNN(linen.SimpleCell(4)) for _ in "ab"))(x), SERIES
    ),
    "a cell of one's own": plain(own_cell, SERIES, **SQUARES),
    "masked steps": plain(masked_steps, SERIES, LENGTHS, **SQUARES),
    "associative_scan": plain(state_space, SERIES, **SQUARES),
    "stacked layers": plain(stacked_layers, SERIES, k=(2, WIDTH, WIDTH)),
}


def embedded(ids):
    return linen.Embed(VOCABULARY, WIDTH)(ids)


def complex_rotary(x):
    turned = lax.complex(x[..., ::2], x[..., 1::2]) * jnp.exp(1j * jnp.arange(STEPS)[:, None] / jnp.arange(1, 5))
    return jnp.stack([turned.real, turned.imag], -1).reshape(x.shape)


def indexed_steps(w, x):
    return lax.fori_loop(0, STEPS, lambda i, h: jnp.tanh(h @ w["a"] + x[:, i]), jnp.zeros_like(x[:, 0]))


def both_ways(x, lengths):
    return linen.Bidirectional(*(linen.RNN(linen.SimpleCell(4)) for _ in "ab"))(x, seq_lengths=lengths)


def pad_and_causal(ids):
    mask = linen.combine_masks(linen.make_attention_mask(ids > 0, ids > 0), linen.make_causal_mask(ids))
    return linen.MultiHeadDotProductAttention(2)(embedded(ids), mask=mask)


# These use the same operators as those above, and differ in how they are captured.
SPELLINGS = {
    "a temperature after the mask": masked(lambda s, m: jnp.where(m[:, None, None] == 0, -1e9, s) / 2, KEPT * 1),
    "a negated mask": masked(lambda s, m: jnp.where(~m[:, None, None], -1e4, s), KEPT),
    "a mask from the features": masked(
        lambda s, x: jnp.where((x != 0).any(-1)[:, None, None], s, -1e30), SERIES * KEPT[..., None]
    ),
    "a sum of masks": masked(lambda s, m: s + (jnp.where(CAUSAL, 0, -1e9) + (m[:, None, None] - 1) * 1e9), KEPT * 1.0),
    "Flax's combined masks": in_linen(pad_and_causal, TOKENS),
    "a masked maximum": in_linen(lambda ids: jnp.where((ids > 0)[..., None], embedded(ids), -jnp.inf).max(1), TOKENS),
    "a pooled mask": in_linen(
        lambda ids: linen.avg_pool((ids > 0)[..., None] * 1.0, (3,)) + embedded(ids)[:, 2:] / 9, TOKENS
    ),
    "the last token": in_linen(lambda ids: embedded(ids)[jnp.arange(len(ids)), (ids > 0).sum(1) - 1], TOKENS),
    "counted positions": in_linen(lambda ids: embedded(jnp.cumsum(ids > 0, 1)), TOKENS),
    "one-hot": in_linen(lambda ids: linen.Dense(4)(jax.nn.one_hot(ids, VOCABULARY)), TOKENS),
    "complex rotary positions": dense(complex_rotary),
    "seq_lengths": in_linen(both_ways, SERIES, LENGTHS),
    "fori_loop": plain(indexed_steps, SERIES, a=(WIDTH, WIDTH)),
    "logsumexp": dense(lambda x: jax.nn.logsumexp(x, 1)),
    "cumsum": dense(lambda x: jnp.cumsum(x, 1)),
}
ZOO = NORMS | CURVES | ATTENTION | DECODERS | RECURRENT | LOOPS | SPELLINGS


def together(names):
    """One model that returns a dict with each of these, so that they share their compilations."""
    cases = {name: ZOO[name]() for name in names}
    inputs = tuple(x for case in cases.values() for x in case.inputs)

    def function(variables, *inputs):
        remaining = iter(inputs)
        return {n: case.function(variables[n], *(next(remaining) for _ in case.inputs)) for n, case in cases.items()}

    return Case(function, {name: case.variables for name, case in cases.items()}, inputs)
