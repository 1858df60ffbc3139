"""Load float weights from an Orbax checkpoint or a safetensors file."""

import collections
import errno
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jqsim.errors import Error, cannot_read, suggestion
from jqsim.training.messages import IF_MISSING, one_line_errors
from jqsim.training.models.orbax import read_checkpoint

Key = tuple[str, ...]
# These parts of a name do not say which layer a variable belongs to, so they are ignored.
_COLLECTIONS = {"params", "batch_stats", "variables", "value", "raw_value"}
# A name with one of these parts belongs to the optimiser or to a random stream.
_NOT_WEIGHTS = {"opt_state", "optimizer", "mu", "nu", "rngs"}


def _key(name: str) -> Key:
    return tuple(part for part in re.split(r"[./]", name) if part and part not in _COLLECTIONS)


def _read(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    if not os.path.exists(path):
        raise Error(f"model.weights: there is no {path}. Paths are relative to the config.")
    try:
        return read_checkpoint(path) if path.is_dir() else load(path.read_bytes())
    except (OSError, ValueError, KeyError, TypeError, AttributeError, json.JSONDecodeError, SafetensorError) as error:
        if isinstance(error, PermissionError):
            raise cannot_read(error.filename, error, IF_MISSING) from None
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise Error(f"There is no room for a working copy of {path}. Make room, or set TMPDIR.") from None
        raise Error(
            f"{path} is not a whole Orbax checkpoint or safetensors file ({error!s:.200}). Save it again as one."
        ) from None


def _common_prefix(stored: Collection[Key], wanted: Collection[Key], path: Path) -> Key:
    """The prefix, such as ("model",), under which the file holds the most of the wanted variables."""
    matches = collections.Counter[Key]()
    for key in stored:
        for length in range(len(key)):
            prefix, rest = key[:length], key[length:]
            if rest in wanted and _NOT_WEIGHTS.isdisjoint(prefix):
                matches[prefix] += 1
    best = [prefix for prefix, count in matches.items() if count == max(matches.values())]
    if len(best) > 1:
        raise Error(f"{path} has these weights twice, under {' and '.join(map('/'.join, best))}. Save only one set.")
    return best[0] if best else ()


@one_line_errors()
def load_weights(net: nnx.Module, path: Path) -> None:
    """Set the float variables of `net` from the arrays of the same names, which may all stand under one prefix.

    The file must hold every variable, and no other weights under that prefix.
    """
    stored = {_key(name): np.asarray(array) for name, array in _read(path).items()}
    stored = {key: array for key, array in stored.items() if jnp.issubdtype(array.dtype, jnp.floating)}
    wanted = {
        _key("/".join(map(str, keys))): node
        for keys, node in nnx.iter_graph(net)
        if isinstance(node, nnx.Variable) and jnp.issubdtype(getattr(node.get_value(), "dtype", bool), jnp.floating)
    }
    prefix = _common_prefix(stored, wanted, path)
    stored = {key[len(prefix) :]: array for key, array in stored.items() if key[: len(prefix)] == prefix}
    unused = [key for key in stored if key not in wanted]

    for key, variable in wanted.items():
        name, array = "/".join(key), stored.get(key)
        if array is None:
            hint = suggestion(name, map("/".join, unused))
            raise Error(
                f"{path} has no weights for {name!r}.{hint} Save the same model, with its BatchNorm statistics."
            )
        if array.shape != variable.shape:
            raise Error(
                f"{path}: {name!r} has shape {array.shape}, and the model's {variable.shape}. Use the same model."
            )
        if not jnp.isfinite(array).all():
            raise Error(f"{path}: {name!r} has NaN or infinity. Use an earlier checkpoint.")
        variable[...] = jnp.asarray(array, variable.dtype)

    for key in unused:
        if stored[key].ndim and _NOT_WEIGHTS.isdisjoint(key):
            raise Error(f"{path} has {'/'.join(key)!r}, for which the model has no place. Use the same model.")
