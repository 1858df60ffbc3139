"""Two pretrained transformers as plain JAX functions of their published weights. They know nothing of jqsim."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Weights = Mapping[str, Any]  # The keys are those of `model.safetensors`.


def _norm(w: Weights, name: str, x: Array, epsilon: float) -> Array:
    return jax.nn.standardize(x, epsilon=epsilon) * w[name]["weight"] + w[name]["bias"]


def _attention(q: Array, k: Array, v: Array, heads: int, **masks: Any) -> Array:
    split = [x.reshape(*x.shape[:2], heads, -1) for x in (q, k, v)]
    return jax.nn.dot_product_attention(*split, **masks).reshape(q.shape)


def sentence_encoder(config: Mapping[str, Any], w: Weights, ids: Array) -> Array:
    """BERT, then the mean over the tokens that are not padding, scaled to length 1."""

    def dense(name: str, x: Array) -> Array:
        return x @ w[name]["weight"].T + w[name]["bias"]

    kept, epsilon = ids != config["pad_token_id"], config["layer_norm_eps"]
    words, places, kinds = (w[f"embeddings.{name}_embeddings"]["weight"] for name in ("word", "position", "token_type"))
    x = _norm(w, "embeddings.LayerNorm", words[ids] + (places[: ids.shape[1]] + kinds[0]), epsilon)
    for layer in (f"encoder.layer.{number}" for number in range(config["num_hidden_layers"])):
        q, k, v = (dense(f"{layer}.attention.self.{name}", x) for name in ("query", "key", "value"))
        attended = _attention(q, k, v, config["num_attention_heads"], mask=kept[:, None, None])
        x = _norm(
            w, f"{layer}.attention.output.LayerNorm", x + dense(f"{layer}.attention.output.dense", attended), epsilon
        )
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = _norm(w, f"{layer}.output.LayerNorm", x + dense(f"{layer}.output.dense", hidden), epsilon)
    mean = (x * kept[..., None]).sum(1) / kept.sum(1, keepdims=True)
    return mean / jnp.linalg.norm(mean, axis=-1, keepdims=True)


def language_model(config: Mapping[str, Any], w: Weights, ids: Array) -> Array:
    """GPT-2. It gives the logits of the next token at each position."""

    def dense(name: str, x: Array) -> Array:
        return x @ w[name]["weight"] + w[name]["bias"]

    words, epsilon = w["wte"]["weight"], config["layer_norm_epsilon"]
    x = words[ids] + w["wpe"]["weight"][: ids.shape[1]]
    for layer in (f"h.{number}" for number in range(config["n_layer"])):
        q, k, v = jnp.split(dense(f"{layer}.attn.c_attn", _norm(w, f"{layer}.ln_1", x, epsilon)), 3, -1)
        x += dense(f"{layer}.attn.c_proj", _attention(q, k, v, config["n_head"], is_causal=True))
        hidden = jax.nn.gelu(dense(f"{layer}.mlp.c_fc", _norm(w, f"{layer}.ln_2", x, epsilon)))
        x += dense(f"{layer}.mlp.c_proj", hidden)
    return _norm(w, "ln_f", x, epsilon) @ words.T
