"""The frozen model."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqsim.errors import Error
from jqsim.graph.interpreter import Value, evaluate
from jqsim.graph.structure import Graph, Tensor
from jqsim.graph.table import layer_table
from jqsim.numerics import affine
from jqsim.numerics.arrays import AnyArray, as_array, is_float, is_traced
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.ops.base import Quant, Shape
from jqsim.targets import Target

# Rows run in chunks whose largest tensor has about this many elements, so that they stay in cache.
CHUNK_ELEMENTS = 2**19


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output of a model, as its file declares it."""

    name: str
    shape: Shape
    dtype: str
    scale: Any
    zero_point: Any

    def quantize(self, x: Any) -> Array:
        """Real values as codes of this port's type, by the runtime's float32 rule."""
        x = as_array(x, "x").astype(np.float32)
        if not is_traced(x) and np.isnan(x).any():
            raise Error(f"The values for {self.name!r} contain NaN, which has no code. Replace or drop them.")
        return affine.quantize(x, self.scale, self.zero_point, self.dtype).astype(INT_TYPES[self.dtype].storage)

    def dequantize(self, codes: Any) -> Array:
        return affine.dequantize(codes, self.scale, self.zero_point)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["_quants", "_constants"], meta_fields=["_graph", "target"]
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class IntegerModel:
    """An immutable pytree of integers and scales, from `freeze` or `jq.load`. Call it on integer codes."""

    _graph: Graph
    target: Target
    _quants: dict[int, Quant]
    _constants: dict[int, Array]

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(map(self._port, self._graph.inputs))

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(map(self._port, self._graph.outputs))

    def _port(self, index: int) -> Port:
        tensor, quant = self._graph.tensors[index], self._quants[index]
        numbers = quant if is_traced(quant) else (float(quant.scale), int(quant.zero_point))
        return Port(tensor.name, tensor.shape, tensor.dtype, *numbers)

    def __call__(self, *inputs: Any) -> Any:
        """The output codes; a tuple where there are several outputs.

        Where the file's leading dimension is 1, the inputs may have any number of rows.
        """
        outputs = run(self, inputs, self._graph.outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __repr__(self) -> str:
        return layer_table(f"IntegerModel for {self.target.name}", self._graph, self._quants)


def as_rows(graph: Graph, inputs: Sequence[Any]) -> list[AnyArray]:
    """Inputs with their shapes checked, each as [rows, *the file's shape]."""
    tensors = [graph.tensors[i] for i in graph.inputs]
    if len(inputs) != len(tensors):
        raise Error(f"The model takes {len(tensors)} input(s) and was given {len(inputs)}. Pass one array for each.")
    rows = []
    for tensor, given in zip(tensors, inputs, strict=True):
        x = as_array(given, f"The input {tensor.name!r}")
        batched = tensor.shape[:1] == (1,)
        if batched and x.ndim and x.shape[1:] == tensor.shape[1:]:
            rows.append(x[:, None])
        elif x.shape == tensor.shape:
            rows.append(x[None])
        else:
            need = f"({', '.join(['rows', *map(str, tensor.shape[1:])])})" if batched else tensor.shape
            raise Error(f"The input {tensor.name!r} must have shape {need}, not {x.shape}. Reshape it.")
    if len({len(x) for x in rows}) > 1:
        raise Error(f"The inputs have {[len(x) for x in rows]} rows. Give each the same number.")
    return rows


def join_rows(y: AnyArray) -> AnyArray:
    """Undo `as_rows`: the rows' results, one after another along the first axis."""
    return y.reshape(y.shape[0] * y.shape[1], *y.shape[2:]) if y.ndim > 1 else y


def _as_codes(x: AnyArray, tensor: Tensor) -> AnyArray:
    dtype = INT_TYPES[tensor.dtype]
    if x.dtype == dtype.storage:
        return x
    if is_float(x) or is_traced(x) or (x.size and not dtype.min <= int(x.min()) <= int(x.max()) <= dtype.max):
        raise Error(
            f"The input {tensor.name!r} takes {dtype.name} codes and was given {x.dtype}. Turn real values into "
            f"codes with model.inputs[i].quantize(x); if these are codes already, use x.astype('{dtype.name}')."
        )
    return x.astype(dtype.storage)


def chunk_rows(graph: Graph) -> int:
    largest = max(graph.tensors[i].size for i in graph.activations)
    return 1 << min(max((CHUNK_ELEMENTS // largest).bit_length() - 1, 0), 10)


@functools.partial(jax.jit, static_argnames="wanted")
def _run_chunk(model: IntegerModel, rows: list[Array], wanted: tuple[int, ...]) -> list[Array]:
    constants = {index: Value(codes) for index, codes in model._constants.items()}
    values = evaluate(model._graph, model.target, model._quants, constants, [*map(Value, rows)], wanted)
    return [value.codes for value in values]


def run(model: IntegerModel, inputs: Sequence[Any], wanted: tuple[int, ...]) -> list[Array]:
    """The codes of the tensors `wanted`."""
    graph = model._graph
    rows = [_as_codes(x, graph.tensors[i]) for x, i in zip(as_rows(graph, inputs), graph.inputs, strict=True)]
    count = len(rows[0])
    if is_traced((model, rows)):
        return [join_rows(y) for y in _run_traced(model, rows, wanted)]
    # Chunks are padded to a power of two, so that few shapes are ever compiled.
    size = min(chunk_rows(graph), 1 << max(count - 1, 0).bit_length())
    rows, chunks = [np.asarray(x) for x in rows], []
    for start in range(0, max(count, 1), size):
        chunk = [pad_rows(x[start : start + size], size) for x in rows]
        chunks.append(jax.device_get(_run_chunk(model, chunk, wanted)))
    return [jnp.asarray(join_rows(np.concatenate(parts)[:count])) for parts in zip(*chunks, strict=True)]


def _run_traced(model: IntegerModel, rows: list[AnyArray], wanted: tuple[int, ...]) -> list[Array]:
    count, size = len(rows[0]), chunk_rows(model._graph)
    if count <= size:
        return _run_chunk(model, rows, wanted)
    chunks = [pad_rows(x, count + -count % size).reshape(-1, size, *x.shape[1:]) for x in rows]
    return [join_rows(y)[:count] for y in lax.map(lambda chunk: _run_chunk(model, chunk, wanted), chunks)]


def pad_rows(x: AnyArray, count: int) -> AnyArray:
    xp = np if isinstance(x, np.ndarray) else jnp
    return x if len(x) == count else xp.pad(x, [(0, count - len(x))] + [(0, 0)] * (x.ndim - 1))
