"""Checkpoints: the whole state of a phase, from which a run goes on, and a trained model for other programs."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jqsim.errors import Error
from jqsim.formats.arrays import read_arrays

FORMAT_VERSION = 1


def name_of(keys: Sequence[Any]) -> str:
    """A leaf's path in a tree of variables, joined by "/"."""
    parts = (jax.tree_util.keystr((key,), simple=True) for key in keys if key != jax.tree_util.GetAttrKey("value"))
    return "/".join(parts)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A phase after `step` steps. The order of the rows and their augmentation follow from the seed and the step."""

    state: dict[str, Any]  # Variables, random streams and the optimiser's moments.
    digest: int  # Of the data.
    steps: int  # In the whole phase.
    step: int = 0
    loss_sum: float = 0.0  # Over this epoch so far.
    losses: tuple[float, ...] = ()  # Each finished epoch's mean.
    validation: tuple[float, ...] = ()

    def to_arrays(self) -> dict[str, np.ndarray]:
        state = {f"state/{name}": np.asarray(x) for name, x in self.state.items()}
        position = json.dumps({key: value for key, value in vars(self).items() if key != "state"})
        bits = {name: x.view(f"u{x.itemsize}") for name, x in state.items() if x.dtype.kind == "V"}  # As bfloat16 is.
        return {"format_version": np.array(FORMAT_VERSION), "position": np.array(position), **state, **bits}

    def continued(self, arrays: dict[str, np.ndarray], path: Path) -> "Snapshot":
        """The stored snapshot of this same phase."""
        way_out = "Put it back as it was, or start again with --overwrite."
        stored, state = json.loads(str(arrays["position"])), {}
        if stored["digest"] != self.digest:
            raise Error(f"The training data has changed since {path} was written. {way_out}")
        for name in {*self.state, *(key[6:] for key in arrays if key.startswith("state/"))}:
            old, new = arrays.get(f"state/{name}"), self.state.get(name)
            if old is None or new is None or (old.shape, old.itemsize) != (new.shape, new.itemsize):
                raise Error(f"The model has changed at {name} since {path} was written. {way_out}")
            state[name] = np.array(old).view(new.dtype)
        lists: dict[str, Any] = {key: tuple(stored[key]) for key in ("losses", "validation")}
        return Snapshot({name: state[name] for name in self.state}, **stored | lists)


def read_snapshot(path: Path) -> dict[str, np.ndarray]:
    """Its arrays, or none if there is no such file."""
    if not path.exists():
        return {}
    way_out = "Delete it, and --resume will repeat that phase."
    try:
        arrays = read_arrays(path)
    except Error:
        raise Error(f"The checkpoint {path} is damaged. {way_out}") from None
    if not {"format_version", "position"} <= arrays.keys():
        raise Error(f"{path} is not a checkpoint of jqsim's. {way_out}")
    if arrays["format_version"] > FORMAT_VERSION:
        raise Error(f"{path} has format_version {arrays['format_version']}, which needs a newer jqsim. Upgrade jqsim.")
    return arrays


def is_complete(arrays: dict[str, np.ndarray]) -> bool:
    position = json.loads(str(arrays["position"])) if arrays else None
    return bool(position and position["step"] == position["steps"])


def orbax() -> Any:
    """A checkpointer for this process alone."""
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(primary_host=jax.process_index(), active_processes={jax.process_index()})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def write_model(path: Path, model: nnx.Module) -> None:
    """An Orbax checkpoint of every variable but the random streams, keyed by its path joined with "/"."""
    flat = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
    arrays = {"/".join(map(str, keys)): np.asarray(leaf) for keys, v in flat for leaf in jax.tree.leaves(v)}
    tree = {"format_version": FORMAT_VERSION, "state": {key: a for key, a in arrays.items() if a.size}}
    orbax().save(os.path.abspath(path), tree, force=True)
