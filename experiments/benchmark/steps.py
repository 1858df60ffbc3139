"""One Adam step at batch 64 with BatchNorm frozen: its time, its compile time and its memory."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from timing import in_turn, markdown

import jqsim as jq
from jqsim.ops import windows
from jqsim.training.models.networks import DsCnn, ResNet

CASES = {"DS-CNN": (DsCnn, (49, 10, 1), 12), "ResNet-8": (ResNet, (32, 32, 3), 10)}


class Depthwise(nnx.Module):
    """A 3x3 depthwise layer of Flax's, in float on jqsim's kernel."""

    def __init__(self, layer: nnx.Conv) -> None:
        self.kernel = layer.kernel

    def __call__(self, x: jax.Array) -> jax.Array:
        window = windows.Window((1, 1), (1, 1), ((1, 1), (1, 1)))
        return windows.depthwise(x, self.kernel[...].reshape(1, 3, 3, -1), window)


def with_our_kernel(net: DsCnn) -> DsCnn:
    net = nnx.clone(net)
    for block in net.blocks:
        block.depthwise.conv = Depthwise(block.depthwise.conv)
    return net


def compiled(model: nnx.Module, x: jax.Array, y: jax.Array) -> tuple[Callable[[], Any], float, int]:
    """A step to call; the seconds that it took to trace and compile; and the most bytes that it holds at once."""
    definition, state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)))

    def step(state: nnx.State, x: jax.Array, y: jax.Array) -> nnx.State:
        model, optimizer = nnx.merge(definition, state)
        gradients = nnx.grad(lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), y).mean())(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer))

    start = time.perf_counter()
    program = jax.jit(step).lower(state, x, y).compile()
    took, plan = time.perf_counter() - start, program.memory_analysis()
    held = plan.temp_size_in_bytes + plan.argument_size_in_bytes + plan.output_size_in_bytes
    return functools.partial(program, state, x, y), took, held


def table(_: Path) -> str:
    rows = []
    for name, (network, shape, classes) in CASES.items():
        random = np.random.default_rng(0)
        x, y = jax.device_put((np.float32(random.normal(size=(64, *shape))), random.integers(classes, size=64)))
        net = network(shape, classes, nnx.Rngs(0))
        net.eval()
        provider = qwix.OdmlQatProvider([qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")])
        models = {
            "float Flax": net,
            **({"float, jqsim's depthwise kernel": with_our_kernel(net)} if network is DsCnn else {}),
            "Qwix": qwix.quantize_model(nnx.clone(net), provider, x),
            "**jqsim**": jq.prepare(net, x),
        }
        steps, compiling, memory = zip(*(compiled(model, x, y) for model in models.values()), strict=True)
        times = in_turn(steps, 20)
        for way, took, wait, held in zip(models, times, compiling, memory, strict=True):
            cells = f"{1000 * took:.0f} ms", f"{took / times[-2]:.2f}", f"{wait:.1f} s", f"{held / 2**20:.0f} MiB"
            rows.append([name, way, *cells, f"{held / memory[0]:.2f}"])
    return markdown(["network", "training", "step", "over Qwix's", "compile", "peak memory", "over float's"], rows)
