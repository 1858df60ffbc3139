"""Keep the result of float training in a file, so that the runs of a sweep that share it train only once."""

import hashlib
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jqsim.errors import Error, cannot_write
from jqsim.formats import write_atomically
from jqsim.formats.arrays import to_npz
from jqsim.training.config.schema import Config
from jqsim.training.data.rows import Dataset
from jqsim.training.messages import one_line_errors
from jqsim.training.run.checkpoints import read_stored
from jqsim.training.run.folder import FORMAT_VERSION
from jqsim.training.run.held import Held
from jqsim.training.run.loop import History


def _variables(net: nnx.Module) -> dict[str, nnx.Variable]:
    """The variables that hold arrays, apart from the random streams, by their names in the file."""
    return {
        "state/" + "/".join(map(str, path)): node
        for path, node in nnx.iter_graph(net)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState) and hasattr(node.get_value(), "dtype")
    }


def file_for(folder: Path, config: Config, data: Dataset, held: Held) -> Path:
    """The file's name is a hash of everything that float training depends on."""
    train = config.train.model_dump(exclude={"qat_epochs", "qat_learning_rate", "distillation", "checkpoint_seconds"})
    sections = [section.model_dump() for section in (config.model, config.data, config.augment)]
    source = Path(config.model.source.rpartition(":")[0]).read_bytes() if config.model.source else b""
    digest = hashlib.sha256(json.dumps([train, sections, data.digest]).encode() + source)
    for name, mask in sorted(held.items()):
        digest.update(name.encode() + mask.tobytes())
    return folder / f"seed{config.train.seed}-{digest.hexdigest()[:12]}.npz"


def store(path: Path, net: nnx.Module, history: History) -> None:
    arrays: dict[str, np.ndarray] = {"format_version": np.array(FORMAT_VERSION)}
    for name, variable in _variables(net).items():
        array = np.asarray(variable[...])
        # An .npz cannot name a type such as bfloat16. float32 holds its values exactly.
        arrays[name] = array.astype(np.float32) if array.dtype.kind == "V" else array
    arrays |= {key: np.array(values) for key, values in history.items()}
    try:
        path.parent.mkdir(exist_ok=True)
    except OSError as error:
        raise cannot_write(path.parent, error) from None
    write_atomically(path, to_npz(arrays))


@one_line_errors()
def restore(path: Path, net: nnx.Module) -> History:
    """Put the trained variables into `net`, and return the history of their training."""
    way_out = "Delete it, and the sweep will train again."
    arrays, variables = read_stored(path, way_out), _variables(net)
    if any(name not in arrays or arrays[name].shape != variable.shape for name, variable in variables.items()):
        raise Error(f"{path} holds the float training of another model. {way_out}")
    for name, variable in variables.items():
        variable[...] = jnp.asarray(arrays[name], variable.dtype)
    net.eval()
    return {key: arrays[key].tolist() for key in ("losses", "validation")}
