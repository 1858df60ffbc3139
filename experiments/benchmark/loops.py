"""How a GRU's wait for the first step, its step and its file grow with the length of the sequence.

python experiments/benchmark/loops.py
"""

import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jqsim as jq


def measure(steps: int, path: Path) -> tuple[float, float, int]:
    """The seconds to the first gradient, those of a later one over float's, and the bytes of the file."""
    net = nnx.RNN(nnx.GRUCell(16, 64, rngs=nnx.Rngs(0)))
    x = np.random.default_rng(0).normal(size=(32, steps, 16)).astype(np.float32)
    gradient = nnx.jit(nnx.grad(lambda model, x: model(x).mean()))

    def seconds(model: nnx.Module) -> float:
        start = time.perf_counter()
        jax.block_until_ready(gradient(model, x))
        return time.perf_counter() - start

    jax.clear_caches()
    start = time.perf_counter()
    qat = jq.prepare(net, x)
    seconds(qat)
    wait = time.perf_counter() - start
    exact, in_float = np.median([[seconds(qat), seconds(net)] for _ in range(7)], 0)
    jq.save(qat.freeze(), path)
    return wait, exact / in_float, path.stat().st_size


with tempfile.TemporaryDirectory() as folder:
    measure(4, Path(folder, "m.tflite"))  # This pays for the imports.
    for count in (40, 400):
        first, ratio, size = measure(count, Path(folder, "m.tflite"))
        print(f"{count} steps: {first:.1f} s to the first gradient, {ratio:.1f} times float's step, {size:,} bytes")
