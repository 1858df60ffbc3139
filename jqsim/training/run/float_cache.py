"""Float training that several runs of a sweep have in common, kept in a file so that it is done once."""

import hashlib
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jqsim.errors import Error
from jqsim.formats import write_atomically
from jqsim.formats.arrays import read_arrays, to_npz
from jqsim.training.config.schema import Config
from jqsim.training.data.rows import Dataset
from jqsim.training.run.folder import FORMAT_VERSION


def _variables(net: nnx.Module) -> dict[str, nnx.Variable]:
    found = (
        (path, x) for path, x in nnx.iter_graph(net) if isinstance(x, nnx.Variable) and not isinstance(x, nnx.RngState)
    )
    return {"state/" + "/".join(map(str, path)): x for path, x in found if hasattr(x.get_value(), "dtype")}


def file_for(folder: Path, config: Config, data: Dataset) -> Path:
    """Named after all that float training depends on."""
    train = config.train.model_dump(exclude={"qat_epochs", "qat_learning_rate", "checkpoint_seconds"})
    keys = [section.model_dump() for section in (config.model, config.data, config.augment)]
    source = Path(config.model.source.rpartition(":")[0]).read_bytes() if config.model.source else b""
    digest = hashlib.sha256(json.dumps([train, keys, data.digest]).encode() + source)
    return folder / f"seed{config.train.seed}-{digest.hexdigest()[:12]}.npz"


def store(path: Path, net: nnx.Module, history: dict[str, list[float]]) -> None:
    arrays = {name: np.asarray(x[...]) for name, x in _variables(net).items()}
    arrays = {name: x.astype(np.float32) if x.dtype.kind == "V" else x for name, x in arrays.items()}  # As bfloat16 is.
    arrays |= {key: np.array(values) for key, values in history.items()}
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, to_npz({"format_version": np.array(FORMAT_VERSION), **arrays}))


def restore(path: Path, net: nnx.Module) -> dict[str, list[float]]:
    """Put the trained variables into `net`, and give the losses and the validation scores."""
    arrays, variables = read_arrays(path), _variables(net)
    if any(name not in arrays or arrays[name].shape != x.shape for name, x in variables.items()):
        raise Error(f"{path} holds the float training of another model. Delete it, and the sweep will train again.")
    for name, x in variables.items():
        x[...] = jnp.asarray(arrays[name], x.dtype)
    net.eval()
    return {key: arrays[key].tolist() for key in ("losses", "validation")}
