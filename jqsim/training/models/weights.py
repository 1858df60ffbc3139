"""Float weights from an Orbax checkpoint or a safetensors file."""

import collections
import json
import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jqsim.errors import Error, suggestion
from jqsim.training.run import checkpoints

Key = tuple[str, ...]
_COLLECTIONS = {"params", "batch_stats", "variables", "value", "raw_value"}  # They say nothing of which layer it is.
_NOT_WEIGHTS = {"opt_state", "optimizer", "mu", "nu", "rngs"}


def _key(name: str) -> Key:
    return tuple(part for part in re.split(r"[./]", name) if part and part not in _COLLECTIONS)


def _orbax(path: Path) -> dict[str, Any]:
    """Also from a manager's folder: its last step, and each item there."""
    import orbax.checkpoint as ocp

    if steps := [child for child in path.iterdir() if child.name.isdecimal() and child.is_dir()]:
        path = max(steps, key=lambda step: int(step.name))
    items = [path] if (path / "_METADATA").exists() else [file.parent for file in path.glob("*/_METADATA")]
    if not items:
        raise ValueError("it has no _METADATA")
    found: dict[str, Any] = {}
    for item in items:
        reader = checkpoints.orbax()
        layout = reader.metadata(os.path.abspath(item)).item_metadata.tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
        tree = {item.name: reader.restore(os.path.abspath(item), restore_args=as_numpy)}
        found |= {checkpoints.name_of(keys): x for keys, x in jax.tree.leaves_with_path(tree)}
    return found


def _read(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    if not path.exists():
        raise Error(f"model.weights: there is no {path}. Paths are relative to the config.")
    try:
        return _orbax(path) if path.is_dir() else load_file(path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, json.JSONDecodeError, SafetensorError) as error:
        raise Error(
            f"{path} is not a whole Orbax checkpoint or safetensors file ({error!s:.200}). Save it again as one."
        ) from None


def load_weights(net: nnx.Module, path: Path) -> None:
    """By name, under any prefix that they share. Every variable must be there, and nothing else under that prefix."""
    stored = {_key(name): np.asarray(x) for name, x in _read(path).items()}
    stored = {k: x for k, x in stored.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    wanted = {
        _key("/".join(map(str, keys))): x
        for keys, x in nnx.iter_graph(net)
        if isinstance(x, nnx.Variable) and jnp.issubdtype(getattr(x.get_value(), "dtype", bool), jnp.floating)
    }
    votes = collections.Counter(
        key[:cut]
        for key in stored
        for cut in range(len(key))
        if key[cut:] in wanted and not _NOT_WEIGHTS & {*key[:cut]}
    )
    best = [prefix for prefix, count in votes.items() if count == max(votes.values())] or [()]
    if len(best) > 1:
        raise Error(f"{path} has these weights twice, under {' and '.join(map('/'.join, best))}. Save only one set.")
    (prefix,) = best
    stored = {key[len(prefix) :]: x for key, x in stored.items() if key[: len(prefix)] == prefix}
    for key, variable in wanted.items():
        name, x = "/".join(key), stored.get(key)
        if x is None:
            hint = suggestion(name, ("/".join(other) for other in stored if other not in wanted))
            raise Error(
                f"{path} has no weights for {name!r}.{hint} Save the same model, with its BatchNorm statistics."
            )
        if x.shape != variable.shape:
            raise Error(f"{path}: {name!r} has shape {x.shape}, and the model's {variable.shape}. Use the same model.")
        if not jnp.isfinite(x).all():
            raise Error(f"{path}: {name!r} has NaN or infinity. Use an earlier checkpoint.")
        variable[...] = jnp.asarray(x, variable.dtype)
    if unused := [key for key, x in stored.items() if key not in wanted and x.ndim and not _NOT_WEIGHTS & {*key}]:
        raise Error(f"{path} has {'/'.join(unused[0])!r}, for which the model has no place. Use the same model.")
