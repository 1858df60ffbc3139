"""Describe a model's inputs and outputs, and convert a caller's arrays to rows."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqsim.errors import Error
from jqsim.ir.graph import Graph
from jqsim.ir.keys import flatten_arguments
from jqsim.ir.tensor import Quant, Shape, Tensor
from jqsim.kernels.conversions import to_codes
from jqsim.numerics import affine, casts
from jqsim.numerics.arrays import AnyArray, as_array, is_float, is_traced
from jqsim.numerics.dtypes import NARROW_TYPES


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output of a model, as its file declares it. The scale is None if it holds floats or indices."""

    name: str
    shape: Shape
    dtype: str
    scale: Any
    zero_point: Any
    _reciprocal: bool = dataclasses.field(default=False, repr=False, compare=False)
    _narrow: str = dataclasses.field(default="", repr=False)

    def quantize(self, x: Any) -> Array:
        """Convert real values to codes of this port's type, by the target's float32 rule."""
        x = as_array(x, "x")
        _refuse_nan(x, self.name)
        if self.scale is None:
            whole = is_float(x) and self.dtype != "float32"
            if whole and not is_traced(x) and not (np.abs(x) < 2**31).all() & (x == np.floor(x)).all():
                raise Error(
                    f"{self.name!r} is {self.dtype} with no scale, so it takes whole numbers. Round the values."
                )
            return jnp.asarray(as_codes(x.astype(np.int32) if whole else x, Tensor(self.name, self.shape, self.dtype)))
        x = x.astype(np.float32)
        if self._reciprocal:
            quant = Quant(jnp.float32(self.scale), jnp.int32(self.zero_point))
            codes = casts.saturate(to_codes(jnp.asarray(x), quant, reciprocal=True), self.dtype)
        else:
            codes = casts.cast(affine.quantize(x, self.scale, self.zero_point, self.dtype), self.dtype)
        return codes.clip(NARROW_TYPES[self._narrow].min, NARROW_TYPES[self._narrow].max) if self._narrow else codes

    def dequantize(self, codes: Any) -> Array:
        if self.scale is None:
            return jnp.asarray(as_array(codes, "codes").astype(np.float32))
        return affine.dequantize(codes, self.scale, self.zero_point)


def _refuse_nan(x: AnyArray, name: str) -> None:
    if is_float(x) and not is_traced(x) and x.size and np.isnan(np.max(np.asarray(x))):
        raise Error(f"The values for {name!r} contain NaN, which has no code. Replace or drop them.")


def as_codes(x: AnyArray, tensor: Tensor) -> AnyArray:
    """Convert `x` to the tensor's own type, provided that no value changes. A float tensor accepts any numbers."""
    _refuse_nan(x, tensor.name)
    if is_traced(x):
        fits = x.dtype in (tensor.storage, tensor.dtype)
    else:
        fits = x.dtype == tensor.storage or (
            not is_float(x) and np.array_equal(np.asarray(x).astype(tensor.storage), x)
        )
    if not fits and tensor.dtype != "float32":
        raise Error(
            f"The input {tensor.name!r} takes {tensor.dtype} codes and was given {x.dtype}. Turn real values into "
            f"codes with model.inputs[i].quantize(x); if these are codes already, use x.astype('{tensor.dtype}')."
        )
    if tensor.narrow and not is_traced(x) and not tensor.int_type.holds(x):
        raise Error(
            f"The input {tensor.name!r} takes {tensor.narrow} codes, from {tensor.int_type.min} to "
            f"{tensor.int_type.max}. Turn real values into codes with model.inputs[i].quantize(x)."
        )
    return x if x.dtype == tensor.storage else x.astype(tensor.storage)


def _in_order(tensors: Sequence[Tensor], arguments: Sequence[Any]) -> list[Any]:
    """The arrays of a call, in the order of the inputs. An array in a dict goes to the input that its key names."""
    if not any(isinstance(argument, Mapping) for argument in arguments):
        return list(arguments)
    keys, arrays, _ = flatten_arguments(arguments)
    names = [tensor.name for tensor in tensors]
    if sorted(filter(None, keys)) == sorted(set(keys) & set(names)) and len(keys) == len(names):
        unnamed = (x for key, x in zip(keys, arrays, strict=True) if not key)
        return [arrays[keys.index(name)] if name in keys else next(unnamed) for name in names]
    raise Error(
        f"The model's inputs are {names}, and it was given the keys {list(filter(None, keys))}. Pass one array "
        "for each input, by its name or in that order."
    )


def as_rows(graph: Graph, inputs: Sequence[Any]) -> tuple[list[AnyArray], Callable[[AnyArray], AnyArray]]:
    """Check the inputs' shapes, and reshape each to [rows, *the file's shape]. Also return a function that undoes that.

    If the file's first axis has length 1, rows run along it. Otherwise they run along an extra axis in front, and an
    input that comes without that axis is used for every row.
    """
    tensors = [graph.tensors[i] for i in graph.inputs]
    inputs = _in_order(tensors, inputs)
    if len(inputs) != len(tensors):
        raise Error(f"The model takes {len(tensors)} input(s) and was given {len(inputs)}. Pass one array for each.")
    rows, counts, stacked = [], [], False
    for tensor, given in zip(tensors, inputs, strict=True):
        x, batched = as_array(given, f"The input {tensor.name!r}"), tensor.shape[:1] == (1,)
        if x.ndim and x.shape[1:] == tensor.shape[batched:]:
            rows.append(x[:, None] if batched else x)
            counts.append(len(x))
            stacked |= not batched
        elif x.shape == tensor.shape:
            rows.append(x[None])
        else:
            need = f"({', '.join(['rows', *map(str, tensor.shape[batched:])])})"
            need = need if batched else f"{tensor.shape} or {need}"
            raise Error(f"The input {tensor.name!r} must have shape {need}, not {x.shape}. Reshape it.")
    if len(set(counts)) > 1:
        raise Error(f"The inputs have {counts} rows. Give each the same number.")
    if not counts:
        return rows, lambda y: y[0]
    rows = [(np if isinstance(x, np.ndarray) else jnp).broadcast_to(x, (counts[0], *x.shape[1:])) for x in rows]
    return rows, (lambda y: y) if stacked else join_rows


def join_rows(y: AnyArray) -> AnyArray:
    """Concatenate the rows' results along the first axis."""
    return y.reshape(y.shape[0] * y.shape[1], *y.shape[2:]) if y.ndim > 1 else y


def pad_rows(x: AnyArray, count: int) -> AnyArray:
    xp = np if isinstance(x, np.ndarray) else jnp
    return x if len(x) == count else xp.pad(x, [(0, count - len(x))] + [(0, 0)] * (x.ndim - 1))
