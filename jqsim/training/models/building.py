"""Build the float model that a config names."""

import contextlib
import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from jqsim.engine.schedule import QUICK
from jqsim.errors import Error, suggestion
from jqsim.ir.tensor import Shape
from jqsim.text import printable
from jqsim.training.config import schema
from jqsim.training.models.linen import LinenWrapper
from jqsim.training.models.networks import NETWORKS
from jqsim.training.models.weights import load_weights

_MAX_WEIGHTS = 2**28
_MAX_RESNET_DEPTH = 14  # Each stage doubles the width, so a deeper ResNet has too many weights at any width.
# For the built-in networks that cannot take every shape: the ranks that a row may have, and those in words.
_IMAGE_ROWS = ((2, 3), "(height, width) or (height, width, channels)")
_STEP_ROWS = ((2, 3), "(time, channels) or (height, width, channels)")
_ROW_SHAPES = {
    "resnet": _IMAGE_ROWS,
    "ds_cnn": _IMAGE_ROWS,
    "cnn_1d": ((2,), "(time, channels)"),
    "transformer": _STEP_ROWS,
    "gru": _STEP_ROWS,
}


def build_model(model: schema.ModelSection, shape: Shape, outputs: int, seed: int) -> nnx.Module:
    if model.source:
        net = _from_source(model.source, {"rngs": nnx.Rngs(seed), "shape": shape, "outputs": outputs})
    else:
        net = _built_in(model, shape, outputs, seed)
    if model.weights:
        load_weights(net, Path(model.weights))
    return net


def for_capture(net: nnx.Module) -> tuple[Any, Any]:
    """The model and the variables that `jq.prepare` takes."""
    return net.function() if isinstance(net, LinenWrapper) else (net, None)


def _built_in(model: schema.ModelSection, shape: Shape, outputs: int, seed: int) -> nnx.Module:
    ranks, need = _ROW_SHAPES.get(str(model.name), ((), ""))
    if ranks and len(shape) not in ranks:
        raise Error(
            f"model.name = {model.name!r} needs rows of shape {need}, not {shape}. "
            'Reshape the data, give a CSV a data.window, or use "mlp".'
        )
    sizes = model.model_dump(include={"width", "depth"}, exclude_none=True)
    # One compiled initialisation is much quicker than one for each weight.
    network = NETWORKS[str(model.name)]
    build = jax.jit(lambda key: network(shape, outputs, nnx.Rngs(key), **sizes), compiler_options=dict(QUICK))
    too_deep = model.name == "resnet" and (model.depth or 0) > _MAX_RESNET_DEPTH
    if too_deep or sum(x.size for x in jax.tree.leaves(build.eval_shape(jax.random.key(seed)))) > _MAX_WEIGHTS:
        raise Error(
            f"For rows of shape {shape}, that network would have more than 2**28 weights, the limit. "
            "Lower model.width or model.depth, or make the rows smaller."
        )
    return build(jax.random.key(seed))


@contextlib.contextmanager
def explaining_errors(source: str | None, shape: Shape, always: bool = True) -> Iterator[None]:
    """Turn an exception from the user's model into an `Error` that names the line in the user's file.

    With `always=False`, an exception that did not pass through that file is left as it is.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or not source:
            raise
        file = source.rpartition(":")[0]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        if not lines and not always:
            raise
        place = f"{file}, line {lines[-1]}" if lines else file
        raise Error(
            f"{printable(place)} raised {type(error).__name__}: {error!s:.600}. "
            f"Correct the file. The data's rows have shape {shape}."
        ) from None


def _from_source(source: str, offered: dict[str, Any]) -> nnx.Module:
    """Import the user's file, and call its function with those of the `offered` arguments that it takes."""
    file, _, function = source.rpartition(":")
    spec = importlib.util.spec_from_file_location("_jqsim_model", file)
    if not Path(file).is_file() or spec is None or spec.loader is None:
        raise Error(f"model.source: there is no Python file {printable(file)}. Paths are relative to the config.")
    if file != file.encode(errors="replace").decode():
        raise Error(f"model.source: JAX cannot trace code whose path is not UTF-8. Rename or move {printable(file)}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(Path(file).parent))  # Like a script, the file can import the modules beside it.
    with explaining_errors(source, offered["shape"]):
        spec.loader.exec_module(module)
        net, variables = None, None
        if hasattr(module, function):
            net = _call(getattr(module, function), offered)
        if isinstance(net, tuple) and len(net) == 2:  # A Linen module may come with its variables.
            net, variables = net
        if isinstance(net, linen.Module):
            net = LinenWrapper(net, variables, jnp.zeros((1, *offered["shape"])), offered["rngs"])
    if not isinstance(net, nnx.Module):
        hint = "" if hasattr(module, function) else suggestion(function, vars(module))
        raise Error(
            f"model.source: {printable(file)} must define {function}(rngs), "
            f"which returns an NNX or a Linen module.{hint}"
        )
    return net


def _call(build: Any, offered: dict[str, Any]) -> Any:
    """Call the user's function or class.

    `shape` and `outputs` go to required parameters of those names. The random streams go to a parameter named `rngs`,
    or else to the first position.
    """
    if isinstance(build, linen.Module):
        return build
    is_linen = isinstance(build, type) and issubclass(build, linen.Module)
    function = functools.partial(build.__init__, None) if isinstance(build, type) else build  # type: ignore[misc]
    parameters = inspect.signature(function).parameters.values()
    named = {
        p.name: offered[p.name] for p in parameters if p.name in offered and (p.default is p.empty or p.name == "rngs")
    }
    if not is_linen and "rngs" not in named and any(p.name not in named for p in parameters):
        return build(offered["rngs"], **named)
    return build(**named)
