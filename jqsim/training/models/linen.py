"""A Linen module in the NNX module that the training loop takes."""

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
    names = inspect.signature(module.__call__).parameters  # type: ignore[operator]
    return {name: value == training for name, value in _TRAINING.items() if name in names}


class Linen(nnx.Module):
    def __init__(self, module: linen.Module, variables: Mapping[str, Any] | None, x: jax.Array, rngs: nnx.Rngs) -> None:
        if variables is None:
            variables = jax.jit(functools.partial(module.init, **_mode(module, False)))(rngs.params(), x)
        flat = flatten_dict(linen.meta.unbox(variables))
        self._apply = functools.partial(module.apply)  # Hashable, whatever fields the module has.
        self._modes = tuple(tuple(_mode(module, training).items()) for training in (False, True))
        self.variables = nnx.data(
            unflatten_dict({path: (nnx.Param if path[0] == "params" else nnx.BatchStat)(x) for path, x in flat.items()})
        )
        self.rngs, self.deterministic = nnx.Rngs(rngs.dropout()), True  # `train` and `eval` set the latter.

    def function(self) -> tuple[Any, dict[str, Any]]:
        """The module in evaluation mode, and its variables, for `jq.prepare`."""
        values = unflatten_dict({path: x[...] for path, x in flatten_dict(self.variables).items()})
        return functools.partial(self._apply, **dict(self._modes[False])), values

    def __call__(self, x: jax.Array) -> jax.Array:
        apply, values = self.function()
        if self.deterministic:
            return apply(values, x)
        changing, held = [name for name in values if name != "params"], flatten_dict(self.variables)
        y, updates = apply(values, x, **dict(self._modes[True]), rngs={"dropout": self.rngs()}, mutable=changing)
        for path, value in flatten_dict(updates).items():
            held[path][...] = value
        return y
