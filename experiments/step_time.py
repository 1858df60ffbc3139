"""Time one training step of jqsim beside Qwix's on-device int8 step, on two MLPerf Tiny networks.

    pip install -e ".[bench]" && python experiments/step_time.py

Both train the same NNX model with Adam at batch 64 and BatchNorm frozen. The contenders take turns,
so that they share whatever else the machine is doing, and the median is reported.
"""

import argparse
import os
import platform
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version

import jax
import numpy as np
import optax
import qwix
from flax import nnx

import jqsim as jq
from jqsim.training.networks import DsCnn, ResNet

CASES = {"DS-CNN": (DsCnn, (49, 10, 1), 12), "ResNet-8": (ResNet, (32, 32, 3), 10)}
BATCH = 64


def stepper(model: nnx.Module, x: jax.Array, y: jax.Array) -> Callable[[], float]:
    """A function that takes one optimiser step and returns the seconds it took."""
    optimizer = nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)
    definition, state = nnx.split((model, optimizer))

    @jax.jit
    def step(state: nnx.State, x: jax.Array, y: jax.Array) -> nnx.State:
        model, optimizer = nnx.merge(definition, state)
        gradients = nnx.grad(lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), y).mean())(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer))

    def timed() -> float:
        nonlocal state
        start = time.perf_counter()
        state = jax.block_until_ready(step(state, x, y))
        return time.perf_counter() - start

    return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40, help="timed steps for each contender")
    steps = parser.parse_args().steps
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "qwix"))
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores, {packages}\n")
    print("| network | float Flax | Qwix | jqsim | jqsim / Qwix |\n|---|---|---|---|---|")
    for name, (network, shape, classes) in CASES.items():
        random = np.random.default_rng(0)
        x = jax.device_put(random.normal(size=(BATCH, *shape)).astype(np.float32))
        y = jax.device_put(random.integers(classes, size=BATCH))
        net = network(shape, classes, nnx.Rngs(0))
        net.eval()
        provider = qwix.OdmlQatProvider([qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")])
        models = [net, qwix.quantize_model(nnx.clone(net), provider, x), jq.prepare(net, x)]
        contenders = [stepper(model, x, y) for model in models]
        rounds = [[step() for step in contenders] for _ in range(3 + steps)][3:]
        plain, fake, exact = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"| {name} | {plain:.0f} ms | {fake:.0f} ms | {exact:.0f} ms | {exact / fake:.2f} |", flush=True)


if __name__ == "__main__":
    main()
