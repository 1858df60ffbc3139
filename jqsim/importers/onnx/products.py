"""ONNX's matrix products, attention and rotary positions."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import nn

from jqsim.importers.layouts import Operator, in_plain_layout


def _gemm(a: Any, b: Any, c: Any = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0) -> Any:
    y = jnp.matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or not beta else y + jnp.multiply(c, beta)


def _by_head(x: Any, heads: int) -> Any:
    """(rows, heads, steps, features), from that or from (rows, steps, heads * features)."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _as_given(y: Any, like: Any) -> Any:
    """Undo `_by_head` if it changed `like`."""
    return y if like.ndim == 4 else y.swapaxes(1, 2).reshape(*like.shape[:2], -1)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    lengths: Any = None,
    *,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
) -> tuple[Any, ...]:
    q, keys, values = _by_head(query, q_num_heads), _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    past = 0 if past_key is None else past_key.shape[2]
    if past_key is not None:
        keys, values = jnp.concatenate([past_key, keys], 2), jnp.concatenate([past_value, values], 2)
    k, v = (x if x.shape[1] == q.shape[1] else jnp.repeat(x, q.shape[1] // x.shape[1], 1) for x in (keys, values))
    products = jnp.einsum("bhqd,bhkd->bhqk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = capped = jnp.tanh(products / softcap) * softcap if softcap else products
    if mask is not None:
        if 1 < mask.shape[-1] < k.shape[2]:
            widths = [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[2] - mask.shape[-1])]
            mask = jnp.pad(mask, widths, constant_values=False if mask.dtype == bool else -np.inf)
        scores = jnp.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    reach = (left_window_size, 0 if is_causal else right_window_size)
    for visible in _visible_keys(q.shape[2], k.shape[2], past, lengths, *reach):
        scores = jnp.where(visible, scores, -np.inf)
    probabilities = nn.softmax(scores)
    probabilities = jnp.where(jnp.isnan(probabilities), 0, probabilities)  # A query may be hidden from every key.
    y = _as_given(jnp.einsum("bhqk,bhkd->bhqd", probabilities, v), query)
    return y, keys, values, (products, capped, scores, probabilities)[qk_matmul_output_mode]


def _visible_keys(queries: int, keys: int, past: Any, lengths: Any, left: int, right: int) -> Iterator[Any]:
    """The masks for a cache's padding, and for how far a query sees to each side. A negative reach has no end."""
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        past = lengths - queries
        yield jnp.arange(keys) < lengths
    ahead = jnp.arange(keys) - (jnp.arange(queries)[:, None] + past)
    if left >= 0:
        yield ahead >= -left
    if right >= 0:
        yield ahead <= right


def _rotary_embedding(
    x: Any, cos: Any, sin: Any, positions: Any = None, *, interleaved: int = 0, num_heads: int = 0, **options: int
) -> Any:
    heads = _by_head(x, num_heads)
    width = options.get("rotary_embedding_dim") or heads.shape[-1]
    cos, sin = ((t if positions is None else jnp.take(t, positions, 0))[:, None, :, : width // 2] for t in (cos, sin))
    turned, rest = heads[..., :width], heads[..., width:]
    axis = -1 if interleaved else -2
    pairs = turned.reshape(*turned.shape[:-1], *((-1, 2) if interleaved else (2, -1)))
    a, b = jnp.unstack(pairs, axis=axis)
    turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis).reshape(turned.shape)
    return _as_given(jnp.concatenate([turned, rest], -1), x)


_FUNCTIONS: dict[str, Operator] = {
    "Attention": _attention,
    "Einsum": lambda *operands, equation: jnp.einsum(equation.replace(" ", ""), *operands),
    "Gemm": _gemm,
    "MatMul": jnp.matmul,
    "RotaryEmbedding": _rotary_embedding,
}
OPERATORS = {name: in_plain_layout(function) for name, function in _FUNCTIONS.items()}
