"""Search for inputs on which several targets give different outputs, so that a device's dump tells them apart."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jqsim.engine.execution import Feeds, Request, execute
from jqsim.engine.model import IntegerModel, contents, numbers
from jqsim.errors import Error
from jqsim.ir.graph import Graph

FEW = 10  # Fewer differing values than this are weak evidence, since a slip in the dump could make as many.
_MOST_MACS, _MOST_ELEMENTS, _MOST_ROWS = 2**32, 2**24, 4096  # The search stops at any of these, for each target.
_BATCHES = 8
_ROWS_FOR_A_PAIR = 8


class Telling(NamedTuple):
    """Rows of inputs, and for each pair of models the number of values in which they differ on those rows."""

    feeds: Feeds
    differing: dict[tuple[int, int], int]
    rows_tried: int


def search(models: Sequence[IntegerModel], given: Feeds, tensors: tuple[int, ...]) -> Telling:
    """Try random rows, and rows near the `given` ones. Only `tensors` are compared. Each row has a reset state."""
    parts, random = contents(models[0]), np.random.default_rng(0)
    graph, pairs = parts.graph, list(itertools.combinations(range(len(models)), 2))
    macs = sum(node.op.macs(graph.site(node, parts.quants)) for node in graph.nodes)
    elements = sum(graph.tensors[index].size for index in graph.activations)
    size = max(min(_MOST_MACS // max(macs, 1), _MOST_ELEMENTS // elements, _MOST_ROWS) // _BATCHES, 2)
    kept = {index: np.asarray(x[:0]) for index, x in given.items()}
    counts, tried = np.zeros((0, len(pairs)), int), 0
    for batch in range(_BATCHES):
        feeds = _draw(graph, given, size, random, near=batch % 2 == 0)
        try:
            outputs = [execute(Request(graph, tensors), numbers(model), feeds)[0] for model in models]
        except Error:  # The model has an operator that fails on such rows, as a root does below 0.
            continue
        tried += size
        found = np.stack([_differing(outputs[a], outputs[b]) for a, b in pairs], 1)
        counts = np.concatenate([counts, found])
        best = np.argsort(-counts, 0, stable=True)[:_ROWS_FOR_A_PAIR]
        chosen = np.unique(best[np.take_along_axis(counts, best, 0) > 0])
        kept, counts = {i: np.concatenate([kept[i], feeds[i]])[chosen] for i in kept}, counts[chosen]
        if (counts.sum(0) >= FEW).all():
            break
    return Telling(kept, dict(zip(pairs, counts.sum(0).tolist(), strict=True)), tried)


def _differing(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> np.ndarray:
    """The count of differing values in each row. Two NaNs count as equal."""
    unequal = ((a != b) & ((a == a) | (b == b)) for a, b in zip(first, second, strict=True))
    return np.sum([x.reshape(len(x), -1).sum(1) for x in unequal], 0)


def _draw(graph: Graph, given: Feeds, count: int, random: np.random.Generator, near: bool) -> dict[int, np.ndarray]:
    """Given rows with noise on their codes and floats. Indices and conditions stay, as only some values are valid."""
    rows = random.choice(len(given[graph.inputs[0]]), count)
    feeds: dict[int, np.ndarray] = {}
    for index in graph.inputs:
        tensor, x = graph.tensors[index], np.asarray(given[index][rows])
        if tensor.scaled:
            low, high = tensor.int_type.min, tensor.int_type.max
            reach = (high - low) // 32 + 1
            noise, anywhere = random.integers(-reach, reach + 1, x.shape), random.integers(low, high + 1, x.shape)
            x = np.clip(x + noise if near else anywhere, low, high)
        elif tensor.dtype == "float32":
            x = x + random.normal(size=x.shape) * (x.std() or 1) / (16 if near else 1)
        feeds[index] = x.astype(tensor.storage)
    return feeds
