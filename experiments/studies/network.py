"""The studies' network: small enough that all their runs take under an hour on one core."""

from flax import nnx
from jax import Array


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(inputs, outputs, (3, 3), strides=2, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return nnx.relu(self.norm(self.conv(x)))


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = Block(1, 16, rngs)
        self.blocks = nnx.Sequential(Block(16, 32, rngs), Block(32, 64, rngs))
        self.head = nnx.Linear(4 * 4 * 64, 10, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.head(self.blocks(self.stem(x)).reshape(len(x), -1))
