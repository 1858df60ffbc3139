"""Read a user's calibration data, which may be too large to hold and may be readable only once."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim.engine.schedule import chunk_rows
from jqsim.errors import Error
from jqsim.ir.graph import Graph
from jqsim.ir.keys import flatten_arguments
from jqsim.numerics.arrays import as_array, is_traced

Batch = list[np.ndarray]  # One array for each input of the model.
_SAMPLE_ROWS = 32, 256  # The health check's sample has two chunks at most, held within these bounds.


class Inputs(NamedTuple):
    """For each input, the type of one row and its key in a dict, or "". `structure` makes them arguments."""

    rows: list[jax.ShapeDtypeStruct]
    keys: list[str]
    structure: Any


def read_batches(calibration: Any) -> tuple[Inputs, Iterator[Batch]]:
    """The model's inputs, and the batches. An iterable is read once, as it is needed."""
    if hasattr(calibration, "shape") or isinstance(calibration, Mapping):
        calibration = [calibration]
    if not isinstance(calibration, Iterable) or isinstance(calibration, str):
        raise Error(f"calibration must be an array or an iterable of batches, not {type(calibration).__name__}.")
    batches = ((found, batch) for found, batch in map(_as_batch, calibration) if len(batch[0]))
    first = next(batches, None)
    if first is None:
        raise Error("The calibration data is empty. Give some rows of typical input; a few hundred are enough.")
    inputs = first[0]

    def checked(found: Inputs, batch: Batch) -> Batch:
        if found.keys != inputs.keys and any(found.keys + inputs.keys):
            raise Error(f"Calibration batches have the keys {inputs.keys} and {found.keys}. Make them the same.")
        shapes, others = ([row.shape for row in part.rows] for part in (inputs, found))
        if shapes != others:
            raise Error(f"Calibration batches have rows of shape {shapes} and of shape {others}. Make them the same.")
        return batch

    return inputs, itertools.starmap(checked, itertools.chain([first], batches))


def read_rows(calibration: Any, most: int) -> tuple[Inputs, Batch]:
    """The model's inputs, and the first `most` rows, for work that needs them more than once."""
    (inputs, batches), kept, count = read_batches(calibration), [], 0
    for batch in batches:
        kept.append([x[: most - count].copy() for x in batch])
        count += len(kept[-1][0])
        if count == most:
            break
    rows = [np.concatenate(parts) for parts in zip(*kept, strict=True)]
    _check_finite(rows)
    return inputs, rows


def _check_finite(batch: Batch) -> None:
    if not all(np.isfinite(x).all() for x in batch):
        raise Error("The calibration data contains NaN or infinity. Replace or drop those rows.")


def _as_batch(batch: Any) -> tuple[Inputs, Batch]:
    keys, leaves, structure = flatten_arguments(batch if isinstance(batch, tuple) else (batch,))
    if is_traced(leaves):
        raise Error("jq.prepare needs real calibration values. Call it outside jit.")
    arrays = [
        np.asarray(as_array(x, f"The entry {key!r} of a calibration batch" if key else "A calibration batch"))
        for key, x in zip(keys, leaves, strict=True)
    ]
    if not all(x.ndim for x in arrays) or len({len(x) for x in arrays}) != 1:
        raise Error(
            "A calibration batch must be an array of rows, or a tuple or a dict of such arrays, one for each input of "
            "the model, with equally many rows."
        )
    return Inputs([jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in arrays], keys, structure), arrays


def as_inputs(graph: Graph, batch: Batch) -> Batch:
    """The batch as float32, or as int32 for the inputs that are indices."""
    arrays = []
    for index, x in zip(graph.inputs, batch, strict=True):
        if graph.tensors[index].scaled:
            arrays.append(x.astype(np.float32))
        elif np.issubdtype(x.dtype, np.integer) and (x.astype(np.int32) == x).all():
            arrays.append(x.astype(np.int32))
        else:
            raise Error(
                f"The model uses {graph.tensors[index].name} as indices, so its data must be integers that fit int32."
            )
    return arrays


def chunks(graph: Graph, batches: Iterable[Batch]) -> Iterator[tuple[Batch, int]]:
    """Chunks of one size, so that one compilation serves them all. Each comes with its count of real rows."""
    size = 0
    for batch in batches:
        size = size or max(min(chunk_rows(graph), len(batch[0])), 2)
        for start in range(0, len(batch[0]), size):
            count = min(size, len(batch[0]) - start)
            chunk = as_inputs(graph, [x[start + np.arange(size) % count] for x in batch])
            _check_finite(chunk)
            if count == 1:  # Rows must differ, or a model that mixes them could pass the check.
                for x in chunk:
                    x[1] = x[1] * 0.5
            yield chunk, count


class Sample:
    """Rows that are spread evenly over the calibration data, each with the float model's outputs.

    Attributes:
        varies: Whether any row differs from the first.
    """

    def __init__(self, graph: Graph) -> None:
        self.rows_seen, self.varies = 0, False
        self._most, self._stride, self._chunk_size = np.clip(2 * chunk_rows(graph), *_SAMPLE_ROWS), 1, 0
        self._input_count = len(graph.inputs)
        self._arrays: Batch = []  # The inputs, and then the outputs.

    def see(self, chunk: Batch, outputs: Batch, count: int) -> None:
        taken = [x[-self.rows_seen % self._stride : count : self._stride] for x in (*chunk, *outputs)]
        self._arrays = [np.concatenate(pair) for pair in zip(self._arrays, taken, strict=False)] or taken
        while len(self._arrays[0]) > self._most:
            self._arrays, self._stride = [x[::2] for x in self._arrays], 2 * self._stride
        self.rows_seen, self._chunk_size = self.rows_seen + count, len(chunk[0])
        self.varies = self.varies or any((x[:count] != y[0]).any() for x, y in zip(chunk, self.inputs, strict=True))

    def __len__(self) -> int:
        return len(self._arrays[0])

    @property
    def inputs(self) -> Batch:
        return self._arrays[: self._input_count]

    @property
    def outputs(self) -> Batch:
        return self._arrays[self._input_count :]

    @property
    def chunks(self) -> list[Batch]:
        """The inputs in chunks of calibration's size. The last is filled up with rows from the start."""
        steps = np.arange(self._chunk_size)
        return [[x[(i + steps) % len(self)] for x in self.inputs] for i in range(0, len(self), self._chunk_size)]
