"""Frozen models beside the runtimes, and `rescale` beside a bare cast."""

import functools
import os
import statistics
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from tflite_micro import runtime
from timing import in_turn, markdown, seconds

import jqsim as jq

MODELS = {"tiny_ad": 1024, "tiny_kws": 1024, "tiny_resnet8": 1024, "tiny_vww": 1024, "mobilenet_v2_pytorch": 32}
Runner = Callable[[np.ndarray], np.ndarray]


def micro(path: Path) -> Runner:
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=2**25)

    def call(row: np.ndarray) -> np.ndarray:
        interpreter.set_input(row[None], 0)
        interpreter.invoke()
        return interpreter.get_output(0)

    return lambda x: np.concatenate([*map(call, x)])


def xnnpack(path: Path, threads: int) -> Runner:
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    first, last = (ports[0]["index"] for ports in (interpreter.get_input_details(), interpreter.get_output_details()))

    def call(row: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(first, row[None])
        interpreter.invoke()
        return interpreter.get_tensor(last)

    return lambda x: np.concatenate([*map(call, x)])


def measure(path: Path, count: int) -> tuple[float, ...]:
    """Seconds: to load and compile; and for the rows, on jqsim, TFLite Micro, and XNNPACK on one and on all cores."""
    loading, model = seconds(lambda: jq.load(path)), jq.load(path)
    x = np.random.default_rng(0).integers(-128, 128, (count, *model.inputs[0].shape[1:]), np.int8)
    first, few, reference = seconds(lambda: model(x)), x[: count // 32], micro(path)
    if not np.array_equal(model(x)[: len(few)], reference(few)):
        raise SystemExit(f"jqsim and TFLite Micro differ on {path}.")
    # XNNPACK's threads spin for a while after a call, so the slow one goes next.
    runners = (model, x), (xnnpack(path, 1), x), (xnnpack(path, os.cpu_count() or 1), x), (reference, few)
    ours, one, every, slow = in_turn([functools.partial(*pair) for pair in runners], 7)
    return loading + first, ours, 32 * slow, one, every


def table(folder: Path) -> str:
    rows, ratios = [], []
    for name, count in MODELS.items():
        start, ours, *peers = measure(folder / f"{name}.tflite", count)
        ratios.append([peer / ours for peer in peers])
        rows.append([name, f"{count:,}", f"{start:.1f} s", f"{1000 * ours:.1f} ms", *(f"{r:.2f}" for r in ratios[-1])])
    means = (f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*ratios[:4], strict=True))
    rows.insert(4, ["geometric mean of those", "", "", "", *means])
    peers = ["TFLite Micro", "XNNPACK, one thread", "XNNPACK, all cores"]
    return markdown(["model", "rows", "load and first call", "`model(x)`", *(f"speed over {p}" for p in peers)], rows)


def rescale(_: Path) -> str:
    random = np.random.default_rng(0)
    acc = jax.device_put(random.integers(-(2**16), 2**16, (125_000, 64), np.int32))
    scale = jq.quantize_scale(random.uniform(1e-3, 4e-3, 64))
    cast, jitted = jax.jit(lambda acc: jnp.clip(acc, -128, 127).astype(jnp.int8)), jax.jit(jq.rescale)
    bare, *ours = in_turn([lambda: cast(acc), lambda: jq.rescale(acc, scale), lambda: jitted(acc, scale)], 40)
    cells = [f"{1000 * bare:.1f} ms", *(f"{time / bare:.2f} times that" for time in ours)]
    return markdown(
        ["accumulators", "bare saturating cast", "`jq.rescale`", "under `jit`"], [["8,000,000 in 64 channels", *cells]]
    )
