"""Orbax checkpoints: write a model's variables, and read the arrays of anyone's checkpoint.

Orbax takes a path for a glob pattern or a URL, so it misreads folders such as `project [v2]`. It is therefore given
only temporary folders, and the files are copied between those and the user's.
"""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jqsim.errors import Error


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
    partial = path.with_name(f".{path.name}.partial")
    with tempfile.TemporaryDirectory() as temporary:
        written = Path(temporary, "checkpoint")
        way_out = "Set TMPDIR to a folder that has room, and only letters and digits in its name."
        try:
            _checkpointer().save(written, {**metadata, "state": state})
        except (OSError, ValueError) as error:
            raise Error(f"Orbax cannot write in {temporary}: {error!s:.200}. {way_out}") from None
        if not (written / "manifest.ocdbt").exists():
            raise Error(f"Orbax left a checkpoint in {temporary} unfinished. {way_out}")
        _copy_files(written, partial)
    if path.exists():
        shutil.rmtree(path)
    partial.rename(path)


def _copy_files(source: Path, destination: Path) -> None:
    """Unlike `shutil.copytree`, this lets the system's own error through, so that its cause can be explained."""
    destination.mkdir(exist_ok=True)
    for child in source.iterdir():
        (_copy_files if child.is_dir() else shutil.copyfile)(child, destination / child.name)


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
        with tempfile.TemporaryDirectory() as copy:
            _copy_files(item, Path(copy))
            reader = _checkpointer()
            layout = reader.metadata(copy).item_metadata.tree
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
            tree = {item.name: reader.restore(copy, restore_args=as_numpy)}
        arrays |= {leaf_name(keys): array for keys, array in jax.tree.leaves_with_path(tree)}
    return arrays
