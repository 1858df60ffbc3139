"""Build the float model that a config names."""

import importlib.util
import sys
import traceback
from pathlib import Path

import jax
from flax import nnx

from jqsim.errors import Error
from jqsim.training import config
from jqsim.training.data import Dataset
from jqsim.training.networks import NETWORKS


def build_model(model: config.Model, data: Dataset, seed: int) -> nnx.Module:
    if model.source:
        return _from_source(model.source, nnx.Rngs(seed))
    if model.name != "mlp" and len(data.shape) not in (2, 3):
        raise Error(
            f"model.name = {model.name!r} needs rows of shape (height, width) or (height, width, channels), "
            f'not {data.shape}. Reshape the data, or use "mlp".'
        )
    sizes = model.model_dump(include={"width", "depth"}, exclude_none=True)
    # One compiled initialisation is much quicker than one for each weight.
    return jax.jit(lambda key: NETWORKS[str(model.name)](data.shape, data.classes, nnx.Rngs(key), **sizes))(
        jax.random.key(seed)
    )


def _from_source(source: str, rngs: nnx.Rngs) -> nnx.Module:
    file, _, function = source.rpartition(":")
    spec = importlib.util.spec_from_file_location("_jqsim_model", file)
    if not Path(file).is_file() or spec is None or spec.loader is None:
        raise Error(f"model.source: there is no Python file {file}. Paths are relative to the config.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(Path(file).parent))  # As for a script, its neighbours can be imported.
    try:
        spec.loader.exec_module(module)
        net = getattr(module, function)(rngs) if hasattr(module, function) else None
    except Exception as error:
        lines = [
            f", line {frame.lineno}" for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        raise Error(f"{file}{''.join(lines[-1:])} raised {type(error).__name__}: {error}. Correct the file.") from None
    if not isinstance(net, nnx.Module):
        raise Error(f"model.source: {file} must define {function}(rngs), and that must return an NNX module.")
    return net
