"""Compile models and training steps for an H100 on a machine with no GPU, and look for inexact instructions.

    python experiments/compile_for_gpu.py TOOL MODEL.tflite...

TOOL is a Python file whose `ptx(function, *arguments)` compiles for that GPU. Nothing is run.
"""

import os
import re
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

# Approximate functions and divisions, fused multiply-adds, and matrix units in float.
INEXACT = r"\b(?:\w+\.approx|div\.full|fma\.rn|w?g?mma\S*\.(?:f32|f16|tf32)\b)"


def main(tool: str, *paths: str) -> int:
    os.environ["LLVM_DISABLE_SYMBOLIZATION"] = "1"  # Or a dump of the code waits minutes for stack traces.
    ptx = runpy.run_path(tool)["ptx"]  # Before JAX is imported.
    import jax
    import numpy as np
    from flax import nnx

    import jqsim as jq
    from jqsim.engine.execution import Request, execute
    from jqsim.engine.model import numbers
    from jqsim.training.models.networks import DsCnn, ResNet

    def report(name: str, function: Callable[..., Any], *arguments: Any) -> bool:
        try:
            found = sorted(set(re.findall(INEXACT, text := ptx(function, *arguments))))
        except RuntimeError as error:
            print(f"{name}: did not compile: {error!s:.200}", flush=True)
            return False
        print(f"{name}: {text.count('.entry')} kernels; inexact instructions: {', '.join(found) or 'none'}", flush=True)
        return not found

    exact = []
    for path in map(Path, paths):
        try:
            model = jq.load(path, "tflm")
        except jq.Error:
            model = jq.load(path, "litert-ref")
        # As `model(x)` does it: the weights, multipliers and tables are arguments.
        graph, ports = model._graph, zip(model._graph.inputs, model.inputs, strict=True)
        feeds = {index: jax.ShapeDtypeStruct((4, *port.shape), port.dtype) for index, port in ports}
        exact.append(report(path.stem, partial(execute, Request(graph, graph.outputs)), numbers(model), feeds))
    for network, shape in ((DsCnn, (49, 10, 1)), (ResNet, (32, 32, 3))):
        x = np.random.default_rng(0).normal(size=(16, *shape)).astype(np.float32)
        qat = jq.prepare(network(shape, 10, nnx.Rngs(0)), x)
        report(f"{network.__name__}, forward pass of training", lambda qat, x: qat(x), qat, x)
        report(f"{network.__name__}, with gradients", jax.grad(lambda qat, x: qat(x).std(), allow_int=True), qat, x)
    return int(not all(exact))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
