"""A model's outputs on many rows, on all devices, and their score."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jqsim.engine import devices
from jqsim.engine.ports import pad_rows
from jqsim.formats.arrays import blocks, spool
from jqsim.training.data.rows import Dataset, Rows, Split

_ROWS = 128  # For each device.


class Variables:
    """Trees of variables as plain arrays, which a file can hold and which cross `jit` without a walk of the tree."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._generators = [jax.random.key_impl(x) if _is_key(x) else None for x in leaves]

    @staticmethod
    def flatten(tree: Any) -> list[Any]:
        return [jax.random.key_data(x) if _is_key(x) else jnp.asarray(x) for x in jax.tree.leaves(tree)]

    def unflatten(self, arrays: list[Any]) -> Any:
        pairs = zip(map(jnp.asarray, arrays), self._generators, strict=True)
        return jax.tree.unflatten(
            self._structure, [jax.random.wrap_key_data(x, impl=way) if way else x for x, way in pairs]
        )


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


class Evaluator:
    """`function(model, x)` in evaluation mode, compiled once, on the variables that the model has when it is called.

    The function gives a list of arrays, of which the first is what is scored.
    """

    def __init__(self, model: nnx.Module, function: Callable[..., list[Any]]) -> None:
        model.eval()
        self.model, self._mesh, (definition, state) = model, devices.all_devices(), nnx.split(model)
        variables = Variables(state)

        def forward(arrays: list[Any], x: jax.Array) -> list[Any]:
            return devices.gathered(
                function(nnx.merge(definition, variables.unflatten(arrays), copy=True), x), self._mesh
            )

        self._forward = jax.jit(forward)

    def __call__(self, rows: Rows) -> list[np.ndarray]:
        size, results = min(_ROWS, -(-len(rows) // jax.device_count())) * jax.device_count(), list[np.ndarray]()
        state = devices.copied(Variables.flatten(nnx.state(self.model)), self._mesh)
        for start in range(0, len(rows), size):
            x = rows[start : start + size]
            found = devices.to_host(self._forward(state, devices.by_rows(pad_rows(x, size), self._mesh)))
            results = results or [spool((len(rows), *y.shape[1:]), y.dtype) for y in found]
            for whole, y in zip(results, found, strict=True):
                whole[start : start + len(x)] = y[: len(x)]
        return results


def metric(data: Dataset) -> str:
    return "accuracy" if data.classes else "rmse"


def predictions(outputs: np.ndarray) -> np.ndarray:
    return outputs.reshape(len(outputs), -1).argmax(-1)


def score(outputs: np.ndarray, split: Split) -> float:
    """The share of right classes, or the root mean squared error in the units of the stored targets."""
    if not isinstance(y := split.y, Rows):
        return float((predictions(outputs) == y).mean())
    errors = ((outputs[part].reshape(-1, *y.row) - y[part]) * y.scale for part in blocks(y.shape))
    return float(np.sqrt(sum(np.square(error, dtype=np.float64).sum() for error in errors) / np.prod(y.shape)))
