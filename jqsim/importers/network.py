"""The NNX module that `jq.load_float` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jqsim.errors import Error
from jqsim.importers import steps
from jqsim.importers.one_row import for_one_row
from jqsim.importers.steps import Description, Port, Weight
from jqsim.ir.keys import unused_name
from jqsim.numerics.arrays import as_array
from jqsim.text import printable


class Network(nnx.Module):
    """A float model from a file. Call it with one array for each input, or with a dict that names them.

    It takes any number of rows, whatever batch size the file declares. With several outputs, it returns a tuple.
    `params[layer][name]` holds each weight in the file's layout.
    """

    def __init__(self, description: Description, weights: Mapping[str, Weight]) -> None:
        steps.check(description, weights)
        held: dict[bool, dict[str, dict[str, Any]]] = {True: {}, False: {}}
        places = []
        for name, weight in weights.items():
            layer = printable(weight.layer)
            group = held[weight.trains].setdefault(layer, {})
            key = unused_name(printable(weight.key), group)
            group[key] = (nnx.Param if weight.trains else nnx.BatchStat)(jax.device_put(weight.values))
            places.append((name, weight.trains, layer, key))
        self.params, self.batch_stats = nnx.data(held[True]), nnx.data(held[False])
        self._description, self._places = description, tuple(places)
        self._one_row = for_one_row(description, {name: weight.values for name, weight in weights.items()})

    @property
    def inputs(self) -> tuple[Port, ...]:
        """Each input's name, shape and dtype. An axis whose length the file leaves open has the length None."""
        return self._description.inputs

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._description.outputs

    def __call__(self, *inputs: Any) -> Any:
        arrays = [_as_input(port, x) for port, x in zip(self.inputs, self._in_order(inputs), strict=True)]
        weights = {
            name: (self.params if trains else self.batch_stats)[layer][key][...]
            for name, trains, layer, key in self._places
        }
        if all(port.shape[:1] in ((None,), x.shape[:1]) for port, x in zip(self.inputs, arrays, strict=True)):
            outputs = steps.run(self._description, weights, arrays)
        else:
            outputs = self._row_by_row(weights, arrays)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _in_order(self, inputs: Sequence[Any]) -> Sequence[Any]:
        names = [port.name for port in self.inputs]
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            if set(inputs[0]) != set(names):
                raise Error(f"The model's inputs are named {names}, not {list(inputs[0])}. Use those keys.")
            return [inputs[0][name] for name in names]
        if len(inputs) != len(names):
            raise Error(f"The model has the inputs {names}, and was given {len(inputs)}. Give one array for each.")
        return inputs

    def _row_by_row(self, weights: Mapping[str, Any], arrays: Sequence[Any]) -> list[Any]:
        description = self._one_row
        if description is None:
            raise Error(
                f"The file fixes its inputs' shapes as {[port.shape for port in self.inputs]}, and jqsim cannot run it "
                "on other numbers of rows. Export it with the batch as the first axis, of size 1 or symbolic."
            )
        rows = {len(x) for x in arrays}
        if len(rows) > 1:
            raise Error(f"The inputs have {sorted(rows)} rows. Give each the same number.")
        if rows == {1}:
            outputs = steps.run(description, weights, arrays)
            return [y if y.shape[:1] == (1,) else y[None] for y in outputs]
        outputs = jax.vmap(lambda *row: steps.run(description, weights, [x[None] for x in row]))(*arrays)
        return [y[:, 0] if y.shape[1:2] == (1,) else y for y in outputs]


def _as_input(port: Port, value: Any) -> jax.Array:
    x = as_array(value, f"The input {port.name!r}")
    if not _fits(port.shape, x.shape):
        declared = ", ".join(["rows", *("any" if size is None else str(size) for size in port.shape[1:])])
        advice = "Give it that shape."
        if x.ndim > 2 and _fits(port.shape, (x.shape[0], x.shape[-1], *x.shape[1:-1])):
            advice = "The model has its channels first, so use np.moveaxis(x, -1, 1)."
        elif x.ndim > 2 and _fits(port.shape, (x.shape[0], *x.shape[2:], x.shape[1])):
            advice = "The model has its channels last, so use np.moveaxis(x, 1, -1)."
        raise Error(f"The input {port.name!r} has the shape ({declared}), not {x.shape}. {advice}")
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    if is_float and port.dtype == np.int32 and not port.from_floats:
        raise Error(f"The input {port.name!r} takes integers, not {x.dtype}. Convert it with .astype('int32').")
    # Pixels that the file takes as bytes may come as floats, which is how jq.prepare gives them.
    return jnp.asarray(x, np.float32 if is_float and port.dtype.kind in "iu" else port.dtype)


def _fits(declared: Sequence[int | None], shape: Sequence[int]) -> bool:
    return len(declared) == len(shape) and all(a in (None, b) for a, b in zip(declared[1:], shape[1:], strict=True))
