"""Wrap a Linen module as an NNX module, which is what the training loop takes."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen, nnx
from flax.traverse_util import flatten_dict, unflatten_dict

# The arguments by which Linen modules are usually told that they train, and their values when they do.
_TRAINING = {"train": True, "training": True, "is_training": True, "deterministic": False, "use_running_average": False}


def _mode(module: linen.Module, training: bool) -> dict[str, Any]:
    """The keyword arguments that put the module into training or evaluation mode."""
    names = inspect.signature(module.__call__).parameters  # type: ignore[operator]
    return {name: value == training for name, value in _TRAINING.items() if name in names}


class LinenWrapper(nnx.Module):
    """Without `variables`, the module is initialised on the example input `x`."""

    def __init__(self, module: linen.Module, variables: Mapping[str, Any] | None, x: jax.Array, rngs: nnx.Rngs) -> None:
        if variables is None:
            variables = jax.jit(functools.partial(module.init, **_mode(module, False)))(rngs.params(), x)
        flat = flatten_dict(linen.meta.unbox(variables))
        self._apply = functools.partial(module.apply)  # A partial can be hashed even if the module cannot.
        self._training_mode = tuple(_mode(module, True).items())
        self._evaluation_mode = tuple(_mode(module, False).items())
        self.variables = nnx.data(
            unflatten_dict({path: (nnx.Param if path[0] == "params" else nnx.BatchStat)(x) for path, x in flat.items()})
        )
        self.rngs = nnx.Rngs(rngs.dropout())
        self.deterministic = True  # NNX's `train` and `eval` set this.

    def function(self) -> tuple[Any, dict[str, Any]]:
        """The module in evaluation mode, and its variables, for `jq.prepare`."""
        values = unflatten_dict({path: x[...] for path, x in flatten_dict(self.variables).items()})
        return functools.partial(self._apply, **dict(self._evaluation_mode)), values

    def __call__(self, x: jax.Array) -> jax.Array:
        apply, values = self.function()
        if self.deterministic:
            return apply(values, x)
        mutable = [collection for collection in values if collection != "params"]
        y, updates = apply(values, x, **dict(self._training_mode), rngs={"dropout": self.rngs()}, mutable=mutable)
        variables = flatten_dict(self.variables)
        for path, value in flatten_dict(updates).items():
            variables[path][...] = value
        return y
