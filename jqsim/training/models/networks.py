"""The built-in networks. They are ordinary NNX modules that know nothing of quantization."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jqsim.ir.tensor import Shape


class Mlp(nnx.Module):
    """`depth` hidden layers of `width` units."""

    def __init__(self, shape: Shape, classes: int, rngs: nnx.Rngs, width: int = 128, depth: int = 2) -> None:
        sizes = [math.prod(shape), *[width] * depth]
        self.hidden = nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(sizes)])
        self.head = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = x.reshape(len(x), -1)
        for layer in self.hidden:
            x = nnx.relu(layer(x))
        return self.head(x)


class ConvNorm(nnx.Module):
    """A convolution followed by BatchNorm."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: Sequence[int],
        rngs: nnx.Rngs,
        stride: int = 1,
        groups: int = 1,
    ) -> None:
        self.conv = nnx.Conv(inputs, outputs, kernel, stride, feature_group_count=groups, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.norm(self.conv(x))


def _as_image(x: Array) -> Array:
    """Rows with two axes are one-channel images."""
    return x[..., None] if x.ndim == 3 else x


def _channels(shape: Shape) -> int:
    return shape[2] if len(shape) == 3 else 1


class Residual(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.first = ConvNorm(inputs, outputs, (3, 3), rngs, stride)
        self.second = ConvNorm(outputs, outputs, (3, 3), rngs)
        self.shortcut = nnx.Conv(inputs, outputs, (1, 1), stride, rngs=rngs) if stride > 1 else None

    def __call__(self, x: Array) -> Array:
        y = self.second(nnx.relu(self.first(x)))
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    """`depth` residual stages, each twice as wide and half as large. The defaults are MLPerf Tiny's ResNet-8."""

    def __init__(self, shape: Shape, classes: int, rngs: nnx.Rngs, width: int = 16, depth: int = 3) -> None:
        self.stem = ConvNorm(_channels(shape), width, (3, 3), rngs)
        self.blocks = nnx.List(
            [Residual(width << max(i - 1, 0), width << i, 2 if i else 1, rngs) for i in range(depth)]
        )
        self.head = nnx.Linear(width << (depth - 1), classes, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = nnx.relu(self.stem(_as_image(x)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


class Separable(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.depthwise = ConvNorm(width, width, (3, 3), rngs, groups=width)
        self.pointwise = ConvNorm(width, width, (1, 1), rngs)

    def __call__(self, x: Array) -> Array:
        return nnx.relu(self.pointwise(nnx.relu(self.depthwise(x))))


class DsCnn(nnx.Module):
    """`depth` depthwise-separable blocks. The defaults are MLPerf Tiny's keyword spotter."""

    def __init__(self, shape: Shape, classes: int, rngs: nnx.Rngs, width: int = 64, depth: int = 4) -> None:
        self.stem = ConvNorm(_channels(shape), width, (10, 4), rngs, stride=2)
        self.blocks = nnx.List([Separable(width, rngs) for _ in range(depth)])
        self.head = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = nnx.relu(self.stem(_as_image(x)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


class Cnn1d(nnx.Module):
    """`depth` convolutions along time, each of which halves its length and adds `width` channels."""

    def __init__(self, shape: Shape, classes: int, rngs: nnx.Rngs, width: int = 16, depth: int = 3) -> None:
        sizes = [shape[-1], *range(width, width * depth + 1, width)]
        self.blocks = nnx.List([ConvNorm(a, b, (7,), rngs, stride=2) for a, b in itertools.pairwise(sizes)])
        self.head = nnx.Linear(sizes[-1], classes, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        for block in self.blocks:
            x = nnx.relu(block(x))
        return self.head(x.mean(1))


class Autoencoder(nnx.Module):
    """`depth` dense layers on each side of a bottleneck that is a sixteenth as wide."""

    def __init__(self, shape: Shape, outputs: int, rngs: nnx.Rngs, width: int = 128, depth: int = 2) -> None:
        bottleneck = max(width // 16, 1)
        self.encoder = Mlp(shape, bottleneck, rngs, width, depth)
        self.decoder = Mlp((bottleneck,), outputs, rngs, width, depth)

    def __call__(self, x: Array) -> Array:
        return self.decoder(self.encoder(x))


class TransformerBlock(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, keep_rngs=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.expand = nnx.Linear(width, 2 * width, rngs=rngs)
        self.contract = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x += self.attention(self.attention_norm(x))
        return x + self.contract(nnx.gelu(self.expand(self.mlp_norm(x))))


def _as_steps(x: Array) -> Array:
    """Each entry of a row's first axis is one step, so an image is read line by line."""
    return x.reshape(*x.shape[:2], -1)


class Transformer(nnx.Module):
    """`depth` encoder blocks over the steps, with learned positions, and the mean of their results."""

    def __init__(self, shape: Shape, classes: int, rngs: nnx.Rngs, width: int = 48, depth: int = 2) -> None:
        self.embed = nnx.Linear(math.prod(shape[1:]), width, rngs=rngs)
        self.positions = nnx.Param(0.2 * rngs.params.normal((shape[0], width)))
        self.blocks = nnx.List([TransformerBlock(width, math.gcd(width, 2), rngs) for _ in range(depth)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.embed(_as_steps(x)) + self.positions[...]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x).mean(1))


class Gru(nnx.Module):
    """`depth` GRU layers over the steps, and a dense layer on the last step's result."""

    def __init__(self, shape: Shape, classes: int, rngs: nnx.Rngs, width: int = 64, depth: int = 1) -> None:
        sizes = [math.prod(shape[1:]), *[width] * depth]
        cells = [nnx.GRUCell(a, b, rngs=rngs) for a, b in itertools.pairwise(sizes)]
        self.layers = nnx.List([nnx.RNN(cell, rngs=False) for cell in cells])
        self.head = nnx.Linear(width, classes, rngs=rngs)
        self.width = width

    def __call__(self, x: Array) -> Array:
        x = _as_steps(x)
        for layer in self.layers:
            x = layer(x, initial_carry=jnp.zeros((len(x), self.width)))
        return self.head(x[:, -1])


NETWORKS: dict[str, Callable[..., nnx.Module]] = {
    "mlp": Mlp,
    "resnet": ResNet,
    "ds_cnn": DsCnn,
    "cnn_1d": Cnn1d,
    "autoencoder": Autoencoder,
    "transformer": Transformer,
    "gru": Gru,
}
