"""Where a frozen model's time goes, by layer and by stage, beside bare int8 products of the same sizes.

The times are those of XLA's profiler, for one chunk of rows as `model(x)` compiles it.
"""

import collections
import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from inference import MODELS, random_codes
from timing import ON_GPU, markdown

import jqsim as jq
from jqsim.engine import execution
from jqsim.engine.model import contents, numbers
from jqsim.engine.schedule import schedule
from jqsim.ir.graph import Graph, Node
from jqsim.ops.weighted import Conv, FullyConnected

BY_LAYER = ("tiny_kws", "tiny_resnet8")  # The other models have too many layers to list.
# An instruction belongs to the first stage that matches its name. The loop that rescales also clamps.
STAGES = {
    "products": "ynn|dot|conv(?!ert)|gemm|multiply_add",
    "rescale": "clamp|loop_convert",
    "padding": "pad|update.slice|broadcast",
    "copies and the rest": "",
}
_REPEATS = 20


def profile(work: Callable[[], Any]) -> dict[str, float]:
    """The microseconds that each compiled instruction takes in one call."""
    jax.block_until_ready(work())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(_REPEATS):
                jax.block_until_ready(work())
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times = collections.defaultdict(list)
    for plane in trace.planes:
        for event in (event for line in plane.lines for event in line.events):
            if ("GPU" in plane.name) == ON_GPU and "hlo_op" in dict(event.stats):
                times[event.name.replace(".", "_")].append(event.duration_ns / 1000)
    return {name: np.median(each) * len(each) / _REPEATS for name, each in times.items()}


@functools.cache
def bare_product(rows: int, depth: int, columns: int) -> float:
    random = np.random.default_rng(0)
    operands = jax.device_put([random.integers(-128, 128, s, np.int8) for s in [(rows, depth), (depth, columns)]])
    return sum(profile(lambda: jnp.matmul(*operands, preferred_element_type=jnp.int32)).values())


def limit(graph: Graph, node: Node, rows: int) -> float:
    """The time of a matrix product with as many multiplications. A depthwise layer is no such product."""
    if not isinstance(node.op, Conv | FullyConnected):
        return 0
    weights = graph.tensors[node.inputs[1]]
    channels = weights.shape[0]
    return bare_product(rows * graph.tensors[node.output].size // channels, weights.size // channels, channels)


def label(graph: Graph, node: Node) -> str:
    window = graph.tensors[node.inputs[1]].shape[1:3] if "conv" in node.op.kind else ()
    sizes = ("x".join(map(str, graph.tensors[i].shape[1:])) for i in (node.inputs[0], node.output))
    return f"{node.op.kind} {'x'.join(map(str, window))}".strip() + f", {' to '.join(dict.fromkeys(sizes))}"


def measure(model: jq.IntegerModel) -> dict[str, collections.Counter[str]]:
    """For each kind of layer, the microseconds that one row spends in each stage."""
    graph = contents(model).graph
    plan = schedule(graph, graph.outputs, 2**20, None, serial=False, optimize=True)
    feeds = {graph.inputs[0]: random_codes(model, plan.size)[:, None]}
    arguments = numbers(model), jax.device_put(feeds), np.int32(plan.size)
    request = execution.Request(graph, graph.outputs)
    program = execution.compiled(plan.options).lower(request, 1, None, *arguments).compile()
    # An instruction belongs to the first layer that it names. Some name none.
    named = re.findall(r'%([\w.-]+) = .*op_name="[^"]*layer(\d+)', program.as_text())
    labels = {node.output: label(graph, node) for node in graph.nodes}
    owners = {name.replace(".", "_"): labels[int(layer)] for name, layer in named}
    times = {name: collections.Counter[str]() for name in [*labels.values(), "no one layer"]}
    for name, time in profile(lambda: program(*arguments)).items():
        stage = next(stage for stage, pattern in STAGES.items() if re.search(pattern, name))
        times[owners.get(name, "no one layer")][stage] += time / plan.size
    for node in graph.nodes:
        times[labels[node.output]]["bare products"] += limit(graph, node, plan.size) / plan.size
    return times


def table(folder: Path) -> str:
    rows, columns, unit = [], [*STAGES, "bare products"], 1000 if ON_GPU else 1
    for name in MODELS:
        layers = measure(jq.load(folder / f"{name}.tflite"))
        whole = sum(layers.values(), collections.Counter[str]())
        listed = {layer: times for layer, times in layers.items() if times.total() > whole.total() / 100}
        for layer, times in {f"**{name}**": whole, **(listed if name in BY_LAYER else {})}.items():
            rows.append([layer, *(f"{unit * times[column]:,.1f}" if times[column] else "" for column in columns)])
    return markdown([f"{'nanoseconds' if ON_GPU else 'microseconds'} for a row", *columns], rows)
