"""The networks that the benchmark builds, with random weights."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jqsim.training.models.networks import DsCnn, ResNet

VOCABULARY, TOKENS, WIDTH = 30_522, 32, 384


class EncoderLayer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.query, self.key, self.value, self.out = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(4))
        self.widen, self.narrow = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.first_norm, self.second_norm = (nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs) for _ in range(2))

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        q, k, v = (layer(x).reshape(*x.shape[:2], 12, -1) for layer in (self.query, self.key, self.value))
        scores = jnp.einsum("nqhd,nkhd->nhqk", q, k) * q.shape[-1] ** -0.5
        attended = jnp.einsum("nhqk,nkhd->nqhd", jax.nn.softmax(jnp.where(mask, scores, -1e9)), v)
        x = self.first_norm(x + self.out(attended.reshape(x.shape)))
        return self.second_norm(x + self.narrow(jax.nn.gelu(self.widen(x), approximate=False)))


class MiniLm(nnx.Module):
    """The layers and sizes of all-MiniLM-L6-v2. Token 0 is padding."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.places = nnx.Param(0.02 * rngs.normal((TOKENS, WIDTH)))
        self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        self.layers = nnx.List([EncoderLayer(rngs) for _ in range(6)])

    def __call__(self, ids: jax.Array) -> jax.Array:
        x, kept = self.norm(self.words(ids) + self.places[...]), ids != 0
        for layer in self.layers:
            x = layer(x, kept[:, None, None])
        mean = (x * kept[..., None]).sum(1) / kept.sum(1, keepdims=True)
        return mean / jnp.linalg.norm(mean, axis=-1, keepdims=True)


class Gru(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.rnn, self.head = nnx.RNN(nnx.GRUCell(16, 64, rngs=rngs), rngs=False), nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.rnn(x, initial_carry=jnp.zeros((len(x), 64)))[:, -1])


def _signals(*shape: int) -> Callable[[int], np.ndarray]:
    return lambda count: np.float32(np.random.default_rng(0).normal(size=(count, *shape)))


def _sentences(count: int) -> np.ndarray:
    random = np.random.default_rng(0)
    ids, lengths = random.integers(1, VOCABULARY, (count, TOKENS), np.int32), random.integers(8, TOKENS + 1, (count, 1))
    return np.where(np.arange(TOKENS) < lengths, ids, 0)


class Case(NamedTuple):
    build: Callable[[nnx.Rngs], nnx.Module]
    rows: Callable[[int], np.ndarray]
    batch: int

    def network(self) -> nnx.Module:
        net = self.build(nnx.Rngs(0))
        net.eval()
        return net


CASES = {
    "DS-CNN": Case(lambda rngs: DsCnn((49, 10, 1), 12, rngs), _signals(49, 10, 1), 64),
    "ResNet-8": Case(lambda rngs: ResNet((32, 32, 3), 10, rngs), _signals(32, 32, 3), 64),
    "MiniLM": Case(MiniLm, _sentences, 8),
    "GRU": Case(Gru, _signals(40, 16), 64),
}
