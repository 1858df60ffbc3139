"""Orbax checkpoints: write a model's variables, and read the arrays of anyone's checkpoint."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx


def leaf_name(keys: Sequence[Any]) -> str:
    """The path of a leaf in a tree of variables, joined by "/"."""
    parts = (jax.tree_util.keystr((key,), simple=True) for key in keys if key != jax.tree_util.GetAttrKey("value"))
    return "/".join(parts)


def _checkpointer() -> Any:
    """A checkpointer that works in this process alone, and does not wait for the others in a cluster."""
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(primary_host=jax.process_index(), active_processes={jax.process_index()})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def write_checkpoint(path: Path, model: nnx.Module, metadata: Mapping[str, Any]) -> None:
    """Save `metadata`, and under "state" every variable but the random streams, keyed by its path."""
    state = {}
    for keys, variable in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState))):
        for leaf in jax.tree.leaves(variable):
            if np.size(leaf):  # Orbax refuses an empty array.
                state["/".join(map(str, keys))] = np.asarray(leaf)
    _checkpointer().save(os.path.abspath(path), {**metadata, "state": state}, force=True)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """A checkpoint's arrays by their paths. From a `CheckpointManager`'s folder, it reads the last step's items."""
    import orbax.checkpoint as ocp

    steps = [child for child in path.iterdir() if child.name.isdecimal() and child.is_dir()]
    if steps:
        path = max(steps, key=lambda step: int(step.name))
    items = [path] if (path / "_METADATA").exists() else [file.parent for file in path.glob("*/_METADATA")]
    if not items:
        raise ValueError("it has no _METADATA")
    arrays: dict[str, Any] = {}
    for item in items:
        reader = _checkpointer()
        layout = reader.metadata(os.path.abspath(item)).item_metadata.tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
        tree = {item.name: reader.restore(os.path.abspath(item), restore_args=as_numpy)}
        arrays |= {leaf_name(keys): array for keys, array in jax.tree.leaves_with_path(tree)}
    return arrays
