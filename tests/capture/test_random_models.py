"""Randomly composed Flax models, after some training. JQSIM_RANDOM_MODELS sets how many."""

import os

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracles import train_and_compare

import jqsim as jq

ACTIVATIONS = [
    nnx.relu,
    nnx.relu6,
    nnx.leaky_relu,
    nnx.hard_swish,
    nnx.sigmoid,
    nnx.tanh,
    nnx.silu,
    nnx.softmax,
]
JOINS = [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, lambda a, b: jnp.concatenate([a, b], -1)]


class Branches(nnx.Module):
    def __init__(self, branch, join):
        self.branch, self.join = branch, join

    def __call__(self, x):
        return self.join(x, self.branch(x))


def random_layer(random, shape, rngs):
    *space, channels = shape
    out, rank = int(random.integers(1, 9)), len(space)

    def pick(*options):
        return options[random.integers(len(options))]

    def sizes(most):
        return tuple(int(random.integers(1, min(most, n) + 1)) for n in space)

    def init(key, shape, dtype):
        return jnp.asarray(random.normal(size=shape) / np.sqrt(np.prod(shape[:-1])), dtype)

    options = {"rngs": rngs, "kernel_init": init, "bias_init": init, "use_bias": pick(True, False)}
    explicit = [tuple(random.integers(0, 3, 2).tolist()) for _ in space]
    match pick(
        "conv",
        "conv",
        "grouped",
        "transposed",
        "dense",
        "norm",
        "activation",
        "activation",
        "pool",
        "branch",
        "move",
    ):
        case "conv":
            padding = pick("SAME", "VALID", explicit, "CAUSAL" if rank == 1 else "SAME")
            dilation = sizes(2) if padding in ("SAME", "CAUSAL") else 1
            return nnx.Conv(channels, out, sizes(4), sizes(2), padding=padding, kernel_dilation=dilation, **options)
        case "grouped":
            groups = pick(*(g for g in range(1, channels + 1) if channels % g == 0), channels)
            return nnx.Conv(channels, groups * pick(1, 2), sizes(3), sizes(2), feature_group_count=groups, **options)
        case "transposed" if max(space) < 12:
            return nnx.ConvTranspose(channels, out, sizes(4), sizes(3), padding=pick("SAME", "VALID"), **options)
        case "dense":
            return nnx.Linear(channels, out, **options)
        case "norm":
            return nnx.BatchNorm(channels, scale_init=init, bias_init=init, use_running_average=True, rngs=rngs)
        case "pool":
            pool, window, stride, padding = (
                pick(nnx.avg_pool, nnx.max_pool),
                sizes(3),
                sizes(2),
                pick("SAME", "VALID"),
            )
            return lambda x: pool(x, window, stride, padding)
        case "branch":
            return Branches(
                nnx.Sequential(nnx.Conv(channels, channels, sizes(3), **options), pick(*ACTIVATIONS)),
                pick(*JOINS),
            )
        case "move":
            return pick(
                lambda x: x.swapaxes(1, -1),
                lambda x: x[:, ::-2],
                lambda x: jnp.pad(x, [(0, 0), *explicit, (0, 1)]),
            )
    return pick(*ACTIVATIONS)


def random_model(seed):
    """A model, and rows of input for it."""
    random, rngs = np.random.default_rng(seed), nnx.Rngs(seed)
    shape = (*random.integers(5, 12, 1 + seed % 2).tolist(), int(random.integers(1, 5)))
    x = random.normal(random.normal(), np.exp(random.normal()), (24, *shape)).astype(np.float32)
    layers = []
    for _ in range(7):
        layers.append(random_layer(random, shape, rngs))
        shape = nnx.eval_shape(lambda layer=layers[-1], shape=shape: nnx.clone(layer)(jnp.zeros((1, *shape)))).shape[1:]
    return nnx.Sequential(*layers, lambda x: x.mean(1), lambda x: x.reshape(len(x), -1)), x


@pytest.mark.filterwarnings("error::jqsim.QuantizationWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("JQSIM_RANDOM_MODELS", "3"))))
def test_no_integer_differs_at_any_layer(seed):
    net, x = random_model(seed)
    target = ["tflm", "litert-xnnpack", "litert-ref", "litert-xnnpack", "tflm"][seed % 5]
    qat = jq.prepare(net, x[:12], target, method=["minmax", "percentile", "mse"][seed % 3], learn_scales=seed % 4 > 0)
    train_and_compare(qat, x, steps=4)
