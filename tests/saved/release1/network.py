"""The branching network whose stored states are in this folder. They depend on every name and size here."""

import jax.numpy as jnp
from flax import nnx


class Branching(nnx.Module):
    """Takes rows of shape (6, 6, 2), and gives three logits for each."""

    def __init__(self, rngs):
        self.stem = nnx.Conv(2, 4, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.8, rngs=rngs)
        self.depthwise = nnx.Conv(4, 4, (3, 3), feature_group_count=4, rngs=rngs)
        self.left = nnx.Conv(4, 2, (1, 1), rngs=rngs)
        self.right = nnx.Conv(4, 3, (1, 1), rngs=rngs)
        self.head = nnx.Linear(9, 3, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(self.stem(x)))
        x = nnx.max_pool(x + self.depthwise(x), (2, 2), (2, 2))
        x = jnp.concatenate([nnx.relu(self.left(x)), x, jnp.tanh(self.right(x))], axis=-1)
        return self.head(x.mean((1, 2)))
