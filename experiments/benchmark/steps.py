"""One Adam step with BatchNorm frozen: its time, its compile time and its memory."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from networks import CASES
from timing import ON_GPU, in_turn, markdown

import jqsim as jq
from jqsim.training.run.depthwise import with_fast_depthwise

RULES = [qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")]


class Step(NamedTuple):
    run: Callable[[], Any]
    wait: float  # The seconds that it took to trace and compile.
    memory: int  # The most bytes that it holds at once.


def contenders(name: str, x: jax.Array) -> dict[str, nnx.Module]:
    """Qwix's on-device training cannot trace a loop, so there its training of the products alone is the peer."""
    net, models = CASES[name].network(), {}
    models["float Flax"] = net
    if name == "DS-CNN":
        models["float, jqsim's depthwise kernel"] = with_fast_depthwise(net)
    if name in ("MiniLM", "GRU"):
        models["Qwix, products only"] = qwix.quantize_model(nnx.clone(net), qwix.QtProvider(RULES), x)
    if name != "GRU":
        provider = qwix.OdmlQatProvider(RULES, strict=name != "MiniLM")  # It has no rule for some of MiniLM's layers.
        models["Qwix"] = qwix.quantize_model(nnx.clone(net), provider, x)
    return models | {"**jqsim**": jq.prepare(net, x)}


def traced(model: nnx.Module, x: jax.Array, y: jax.Array) -> Callable[[], Step]:
    """Trace a step, and return a function that compiles it."""
    definition, state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)))

    def step(state: nnx.State, x: jax.Array, y: jax.Array) -> nnx.State:
        model, optimizer = nnx.merge(definition, state)
        gradients = nnx.grad(lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), y).mean())(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer))

    # With flat arguments, a step does not walk the tree of variables.
    arrays, structure = jax.tree.flatten(jax.device_put((state, x, y)))
    start = time.perf_counter()
    lowered = jax.jit(lambda arrays: jax.tree.leaves(step(*structure.unflatten(arrays)))).lower(arrays)
    tracing = time.perf_counter() - start

    def compile_step() -> Step:
        start = time.perf_counter()
        program = lowered.compile()
        wait, plan = tracing + time.perf_counter() - start, program.memory_analysis()
        held = plan.temp_size_in_bytes + plan.argument_size_in_bytes + plan.output_size_in_bytes
        return Step(functools.partial(program, arrays), wait, held)

    return compile_step


def table(_: Path) -> str:
    rows, pending = [], dict[str, dict[str, Future[Step]]]()
    with ThreadPoolExecutor(8) as pool:
        for name, case in CASES.items():
            x, y = jax.device_put((case.rows(case.batch), np.arange(case.batch) % 10))
            for way, model in contenders(name, x).items():
                step = pending.setdefault(name, {})[way] = pool.submit(traced(model, x, y))
                if not ON_GPU:  # A GPU's compiler is so slow that the steps compile side by side.
                    step.result()
    for name, futures in pending.items():
        steps = [future.result() for future in futures.values()]
        times = in_turn([step.run for step in steps], 20)
        for way, took, (_, wait, held) in zip(futures, times, steps, strict=True):
            cells = f"{1000 * took:.3g} ms", f"{took / times[-2]:.2f}", f"{wait:.1f} s", f"{held / 2**20:.0f} MiB"
            rows.append([f"{name}, batch {CASES[name].batch}", way, *cells])
    return markdown(["network", "training", "step", "over Qwix's", "compile", "peak memory"], rows)
