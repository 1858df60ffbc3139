"""Time `prepare` and the first training step in a fresh process, and print the figures as JSON.

    python first_step.py DS-CNN nnx.jit

`checkouts.py` runs this on several checkouts of jqsim. So it uses only public names, and has its own copies of the
MLPerf Tiny networks.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from timing import in_turn

import jqsim as jq

ADAM = optax.adam(1e-4)


def conv(inputs: int, outputs: int, kernel: tuple[int, int], rngs: nnx.Rngs, stride: int = 1, groups: int = 1) -> Any:
    layer = nnx.Conv(inputs, outputs, kernel, stride, feature_group_count=groups, use_bias=False, rngs=rngs)
    return nnx.Sequential(layer, nnx.BatchNorm(outputs, rngs=rngs))


def pool(x: jax.Array) -> jax.Array:
    return x.mean((1, 2))


class Residual(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.first, self.second = conv(inputs, outputs, (3, 3), rngs, stride), conv(outputs, outputs, (3, 3), rngs)
        self.shortcut = nnx.Conv(inputs, outputs, (1, 1), stride, rngs=rngs) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.second(nnx.relu(self.first(x)))
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x)))


def ds_cnn(rngs: nnx.Rngs) -> nnx.Module:
    layers = [conv(1, 64, (10, 4), rngs, stride=2), nnx.relu]
    for _ in range(4):
        layers += [conv(64, 64, (3, 3), rngs, groups=64), nnx.relu, conv(64, 64, (1, 1), rngs), nnx.relu]
    return nnx.Sequential(*layers, pool, nnx.Linear(64, 12, rngs=rngs))


def resnet8(rngs: nnx.Rngs) -> nnx.Module:
    blocks = Residual(16, 16, 1, rngs), Residual(16, 32, 2, rngs), Residual(32, 64, 2, rngs)
    return nnx.Sequential(conv(3, 16, (3, 3), rngs), nnx.relu, *blocks, pool, nnx.Linear(64, 10, rngs=rngs))


NETWORKS = {"DS-CNN": (ds_cnn, (49, 10, 1)), "ResNet-8": (resnet8, (32, 32, 3))}


def update(model: Any, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), y).mean())(
        model
    )
    optimizer.update(model, gradients)
    return loss


_nnx_step = nnx.jit(update)


@jax.jit(static_argnums=0)
def _pure_step(definition: Any, state: nnx.State, x: jax.Array, y: jax.Array) -> nnx.State:
    model, optimizer = nnx.merge(definition, state)
    update(model, optimizer, x, y)
    return nnx.state((model, optimizer))


def start_training(qat: nnx.Module, style: str, x: jax.Array, y: jax.Array) -> Callable[[], Any]:
    """Take a first step, and return a function that takes another."""
    optimizer = nnx.Optimizer(qat, ADAM, wrt=nnx.Param)
    definition, state = nnx.split((qat, optimizer))

    def step() -> Any:
        return _nnx_step(qat, optimizer, x, y) if style == "nnx.jit" else _pure_step(definition, state, x, y)

    jax.block_until_ready(step())
    return step


def measure(name: str, style: str) -> dict[str, float]:
    (network, shape), random, events = NETWORKS[name], np.random.default_rng(0), list[str]()
    x, y = jax.device_put((np.float32(random.normal(size=(64, *shape))), random.integers(10, size=64)))
    first, second = (network(nnx.Rngs(seed)) for seed in (0, 1))
    assert callable(jq.prepare)  # This imports jqsim's modules, which is not timed.

    start = time.perf_counter()
    qat = jq.prepare(first, x)
    figures = {"prepare": time.perf_counter() - start}
    start_training(qat, style, x, y)
    figures["first"] = time.perf_counter() - start

    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **details: events.append(event))
    start = time.perf_counter()
    qat = jq.prepare(second, x)
    step = start_training(qat, style, x, y)
    figures["second"] = time.perf_counter() - start
    figures["compilations"] = sum(event.endswith("backend_compile_duration") for event in events)

    model = qat.freeze()
    codes = np.asarray(model.inputs[0].quantize(np.concatenate([x] * 16)))
    (figures["step"],) = in_turn([step], 20)
    figures["rows"], figures["row"] = in_turn([lambda: model(codes), lambda: model(codes[:1])], 20)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
