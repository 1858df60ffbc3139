"""See any layer with weights as a product of matrices: patches of its input times rows of its weights."""

import math

import jax
import numpy as np

from jqsim.ir.graph import Graph, Node
from jqsim.ops.weighted import FullyConnected, Weighted

_SAMPLES = 2**13, 2**15  # A layer is fitted at this many positions, if the rows have that many.
_MOST_ELEMENTS = 2**26


class Patches:
    """A fixed sample of the positions at which one layer sums, out of `rows` rows."""

    def __init__(self, graph: Graph, node: Node, rows: int) -> None:
        assert isinstance(node.op, Weighted)
        x, w = (graph.tensors[index].shape for index in node.inputs[:2])
        self._axis, self._shape, self._seed = node.op.channel_axis, w, node.output
        self._channels = w[1] if isinstance(node.op, FullyConnected) else x[-1]
        self._pixels = math.prod(x) // self._channels
        self._sources = np.arange(1, self._pixels + 1)[:, None] if len(w) == 2 else _sources(node.op, x, w)
        self._depth = math.prod(w) // w[self._axis]
        self._groups = self._channels * self._sources.shape[1] // self._depth
        width = max(self._groups * self._depth, w[self._axis])
        self._per_row = min(np.clip(8 * self._depth, *_SAMPLES), _MOST_ELEMENTS // width) / rows

    def of(self, x: np.ndarray, first_row: int) -> np.ndarray:
        """The patches in these rows of the layer's input, as [groups, samples, inputs]. Padding gives zeros."""
        images = x.reshape(-1, self._pixels, self._channels)  # In a loop, each step has an image.
        total = len(images) * len(self._sources)
        random = np.random.default_rng([self._seed, first_row])
        chosen = random.choice(total, min(math.ceil(self._per_row * len(x)), total), replace=False)
        image, position = np.divmod(chosen, len(self._sources))
        sources = self._sources[position]
        patches = np.where(sources[..., None] > 0, images[image[:, None], sources - 1], 0)
        by_group = patches.reshape(len(chosen), sources.shape[1], self._groups, -1).transpose(2, 0, 1, 3)
        return by_group.reshape(self._groups, len(chosen), self._depth)

    def as_rows(self, weights: np.ndarray) -> np.ndarray:
        """The weights as [groups, outputs, inputs]."""
        return np.moveaxis(weights, self._axis, 0).reshape(self._groups, -1, self._depth)

    def as_stored(self, rows: np.ndarray) -> np.ndarray:
        others = [size for axis, size in enumerate(self._shape) if axis != self._axis]
        return np.moveaxis(rows.reshape(-1, *others), 0, self._axis)


def _sources(op: Weighted, x: tuple[int, ...], w: tuple[int, ...]) -> np.ndarray:
    """For each position and tap, the number of the pixel that it reads, counted from 1. Padding has the number 0.

    The layer itself shows that, if it runs on an image of those numbers with one output channel for each tap.
    """
    taps = math.prod(w[1:-1])
    picks = np.eye(taps, dtype=np.float32).reshape(taps, *w[1:-1], 1).swapaxes(0, op.channel_axis)
    numbers = np.arange(1, math.prod(x[:-1]) + 1, dtype=np.float32).reshape(*x[:-1], 1)
    with jax.default_matmul_precision("highest"):
        return np.rint(np.asarray(_product(op, numbers, picks))).astype(np.int32).reshape(-1, taps)


@jax.jit(static_argnames="op")
def _product(op: Weighted, x: jax.Array, w: jax.Array) -> jax.Array:
    return op.product(x, w)
