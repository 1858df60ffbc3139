"""Find where two targets disagree on a model."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim import targets
from jqsim.analysis.inspection import FORMAT_VERSION, arithmetic
from jqsim.engine.checks import check
from jqsim.engine.execution import Feeds, Request, execute
from jqsim.engine.model import IntegerModel, contents, find_accumulators, numbers, reset_state
from jqsim.engine.schedule import chunk_rows
from jqsim.engine.setup import set_up
from jqsim.errors import Error

Advance = Callable[[int], Any]


def retarget(model: IntegerModel, target: str | targets.Target) -> IntegerModel:
    model = dataclasses.replace(model, target=targets.target(target))
    parts = contents(model)
    check(parts.program, parts.quants, parts.constants)
    return model


def traces(model: IntegerModel, feeds: Feeds, sequence: bool) -> Iterator[dict[int, np.ndarray]]:
    """Yield the values of every tensor and state, for one chunk of rows at a time."""
    graph = contents(model).graph
    wanted = (*graph.activations, *(now for now, _ in graph.states))
    size, state = chunk_rows(graph), reset_state(model) if sequence else None
    for start in range(0, len(feeds[graph.inputs[0]]), size):
        chunk = {index: x[start : start + size] for index, x in feeds.items()}
        values, state = execute(Request(graph, wanted), numbers(model), chunk, state)
        yield {i: y.astype(graph.tensors[i].storage) for i, y in zip(wanted, values, strict=True)}


class Spot(NamedTuple):
    """The location of an element that differs."""

    tensor: int
    row: int
    place: tuple[int, ...]
    trace: Feeds  # These are all the tensors of that row.

    @classmethod
    def at(cls, tensor: int, position: tuple[int, ...], trace: Feeds, first_row: int) -> "Spot":
        row = position[0]
        return cls(tensor, first_row + row, position[1:], {i: x[row : row + 1].copy() for i, x in trace.items()})


@dataclasses.dataclass
class Tally:
    differing: int = 0
    largest: float = 0

    def add(self, a: np.ndarray, b: np.ndarray) -> tuple[int, ...] | None:
        """Count the differences, and return the position of the first one."""
        unequal = (a != b) & ((a == a) | (b == b))  # Two NaNs count as equal.
        if not unequal.any():
            return None
        gap = np.nan_to_num(np.abs(a[unequal].astype(np.float64) - b[unequal]), nan=np.inf).max()
        self.differing += int(unequal.sum())
        self.largest = max(self.largest, float(min(gap, 1e300)) if a.dtype.kind == "f" else int(gap))
        return tuple(map(int, np.unravel_index(unequal.argmax(), unequal.shape)))


def compare(a: IntegerModel, b: IntegerModel, feeds: Feeds, sequence: bool, advance: Advance) -> dict[str, Any]:
    """Compare two models layer by layer.

    A layer's "own" differences are those that remain when `b` computes it from the operands that it had under `a`.
    """
    graph, rows = contents(a).graph, 0
    outputs = graph.layers
    total, own = ({index: Tally() for index in outputs} for _ in range(2))
    inherited, spot = dict.fromkeys(outputs, 0), None
    for first, second in zip(traces(a, feeds, sequence), traces(b, feeds, sequence), strict=True):
        alone, _ = execute(Request(graph, outputs), numbers(b), first)
        for index, y in zip(outputs, alone, strict=True):
            total[index].add(first[index], second[index])
            inherited[index] += int(((first[index] != second[index]) & (first[index] == y)).sum())
            if (position := own[index].add(first[index], y)) and is_earlier(outputs, index, spot):
                spot = Spot.at(index, position, first, rows)
        rows += len(first[graph.inputs[0]])
        advance(len(first[graph.inputs[0]]))
    layers = [
        {
            "name": graph.tensors[index].name,
            "operator": node.op.kind,
            "elements": rows * graph.tensors[index].size,
            **vars(total[index]),
            "own_differing": own[index].differing,
            "own_largest": own[index].largest,
            "inherited_differing": inherited[index],
        }
        for node in graph.nodes
        for index in node.results
    ]
    by_output = dict(zip(outputs, layers, strict=True))
    return {
        "format_version": FORMAT_VERSION,
        "targets": [a.target.name, b.target.name],
        "rows": rows,
        "first_layer": next((layer["name"] for layer in layers if layer["differing"]), None),
        "layers": layers,
        "outputs": [by_output[index] for index in graph.outputs if index in by_output],
        "example": spot and worked([a, b], spot),
    }


def is_earlier(order: Sequence[int], index: int, spot: Spot | None) -> bool:
    return spot is None or order.index(index) < order.index(spot.tensor)


def worked(models: Sequence[IntegerModel], spot: Spot) -> dict[str, Any]:
    """Work out one element of a layer's output under each model, from the same operands."""
    graph, quants = contents(models[0]).graph, contents(models[0]).quants
    index, row, place, trace = spot
    results = []
    node = graph.producer(index)
    if node is None:
        name = graph.tensors[index].name
        raise Error(f"The observed {name!r} differs from that input in row {row}. Give the inputs that the device had.")
    summed = (node.output,) if node.output in find_accumulators(graph, None) else ()
    for model in models:
        (codes, *sums), _ = execute(Request(graph, (index,), summed), numbers(model), trace)
        (setup,) = set_up(contents(model).program, contents(model).quants, [node])[node.output]
        result = {"target": model.target.name, **arithmetic(setup), "result": codes[0][place].item()}
        result |= dict.fromkeys(("accumulator", "multiplier", "shift", "unrounded"))
        if sums:
            result["accumulator"] = int(sums[0][0][place])
        if sums and setup.multipliers:
            scale = jax.tree.map(lambda x: x[place[-1]] if x.ndim else x, setup.multipliers[-1])
            multiplier, shift = map(int, scale.programmed)
            unrounded = result["accumulator"] * multiplier * 2.0**-shift
            result |= {"multiplier": multiplier, "shift": shift, "unrounded": unrounded}
        results.append(result)
    tensor = graph.tensors[index]
    inputs = []
    if not node.bodies and not node.op.macs(graph.site(node, quants)):
        inputs = [
            trace[i][0][place].item() for i in node.inputs if i in trace and graph.tensors[i].shape == tensor.shape
        ]
    return {
        "layer": tensor.name,
        "operator": node.op.kind,
        "row": row,
        "index": list(place),
        "inputs": inputs,
        "zero_point": int(quants[index].zero_point),
        "results": results,
    }
