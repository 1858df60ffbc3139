"""Compile models and training steps for an H100 on a machine with no GPU, and look for inexact instructions.

    python experiments/compile_for_gpu.py TOOL MODEL...

TOOL is a Python file whose `ptx(function, *arguments)` compiles for that GPU. Nothing is run. Each MODEL is a
`.tflite`, or one of the benchmark's networks: DS-CNN, ResNet-8, MiniLM or GRU.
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


def main(tool: str, *names: str) -> int:
    os.environ["LLVM_DISABLE_SYMBOLIZATION"] = "1"  # Or a dump of the code waits minutes for stack traces.
    ptx = runpy.run_path(tool)["ptx"]  # Before JAX is imported.
    import jax
    import numpy as np
    from flax import nnx

    import jqsim as jq
    from jqsim.engine.execution import Request, execute
    from jqsim.engine.model import contents, numbers

    case_by_name = runpy.run_path(str(Path(__file__).parent / "benchmark/networks.py"))["CASES"]

    def compiles(name: str, function: Callable[..., Any], *arguments: Any, exact: bool) -> bool:
        if "callback" in jax.jit(function).lower(*arguments).as_text():
            print(f"{name}: it calls the host, which cannot be compiled without a GPU", flush=True)
            return "litert" in name  # Only LiteRT's tables may need that.
        try:
            found = sorted(set(re.findall(INEXACT, text := ptx(function, *arguments))))
        except (RuntimeError, ValueError) as error:
            print(f"{name}: did not compile: {error!s:.200}", flush=True)
            return False
        print(f"{name}: {text.count('.entry')} kernels; inexact instructions: {', '.join(found) or 'none'}", flush=True)
        return not (exact and found)

    def frozen(name: str, model: jq.IntegerModel) -> bool:
        """As `model(x)` does it: the weights, multipliers and tables are arguments."""
        graph = contents(model).graph
        ports = zip(graph.inputs, model.inputs, strict=True)
        feeds = {index: jax.ShapeDtypeStruct((4, *port.shape), port.dtype) for index, port in ports}
        return compiles(name, partial(execute, Request(graph, graph.outputs)), numbers(model), feeds, exact=True)

    def gradient(name: str, qat: nnx.Module, *inputs: np.ndarray) -> bool:
        definition, params, rest = nnx.split(qat, nnx.Param, ...)

        def loss(params: nnx.State, rest: nnx.State, *inputs: jax.Array) -> jax.Array:
            return sum(y.mean() for y in jax.tree.leaves(nnx.merge(definition, params, rest)(*inputs)))

        return compiles(f"{name}, training", jax.value_and_grad(loss), params, rest, *inputs, exact=False)

    passed = []
    for name in names:
        if name in case_by_name:
            x = case_by_name[name].rows(8)
            qat = jq.prepare(case_by_name[name].network(), x)
            passed += [frozen(name, qat.freeze()), gradient(name, qat, x)]
            continue
        try:
            model = jq.load(name, "tflm")
        except jq.Error:
            model = jq.load(name, "litert-ref")
        label = f"{Path(name).stem} on {model.target.name}"
        passed.append(frozen(label, model))
        try:
            qat = jq.prepare(model)
        except jq.Error as error:
            print(f"{label} cannot train: {error}", flush=True)
            continue
        passed.append(gradient(label, qat, *(np.zeros((4, *port.shape[1:]), np.float32) for port in model.inputs)))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
