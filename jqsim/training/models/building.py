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

from jqsim.errors import Error, suggestion
from jqsim.ir.tensor import Shape
from jqsim.training.config import schema
from jqsim.training.models.linen import Linen
from jqsim.training.models.networks import NETWORKS
from jqsim.training.models.weights import load_weights

_MOST_WEIGHTS = 2**28


def build_model(model: schema.Model, shape: Shape, outputs: int, seed: int) -> nnx.Module:
    if model.source:
        net = _from_source(model.source, {"rngs": nnx.Rngs(seed), "shape": shape, "outputs": outputs})
    else:
        net = _built_in(model, shape, outputs, seed)
    if model.weights:
        load_weights(net, Path(model.weights))
    return net


def for_capture(net: nnx.Module) -> tuple[Any, Any]:
    """The model and the variables that `jq.prepare` takes."""
    return net.function() if isinstance(net, Linen) else (net, None)


def _built_in(model: schema.Model, shape: Shape, outputs: int, seed: int) -> nnx.Module:
    image = ((2, 3), "(height, width) or (height, width, channels)")
    ranks, need = {"resnet": image, "ds_cnn": image, "cnn_1d": ((2,), "(time, channels)")}.get(
        str(model.name), ((), "")
    )
    if ranks and len(shape) not in ranks:
        raise Error(
            f"model.name = {model.name!r} needs rows of shape {need}, not {shape}. "
            'Reshape the data, give a CSV a data.window, or use "mlp".'
        )
    sizes = model.model_dump(include={"width", "depth"}, exclude_none=True)
    # One compiled initialisation is much quicker than one for each weight.
    build = jax.jit(lambda key: NETWORKS[str(model.name)](shape, outputs, nnx.Rngs(key), **sizes))
    deep = model.name == "resnet" and (model.depth or 0) > 14
    if deep or sum(x.size for x in jax.tree.leaves(build.eval_shape(jax.random.key(seed)))) > _MOST_WEIGHTS:
        raise Error("That network would have more than 2**28 weights. Lower model.width or model.depth.")
    return build(jax.random.key(seed))


@contextlib.contextmanager
def blaming(source: str | None, shape: Shape, certain: bool = True) -> Iterator[None]:
    """Turn an exception in the user's model into a message with its line. Unless `certain`, it must have one."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or not source:
            raise
        file = source.rpartition(":")[0]
        lines = [f", line {f.lineno}" for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        if not lines and not certain:
            raise
        raise Error(
            f"{file}{''.join(lines[-1:])} raised {type(error).__name__}: {error!s:.600}. "
            f"Correct the file. The data's rows have shape {shape}."
        ) from None


def _from_source(source: str, known: dict[str, Any]) -> nnx.Module:
    file, _, function = source.rpartition(":")
    spec = importlib.util.spec_from_file_location("_jqsim_model", file)
    if not Path(file).is_file() or spec is None or spec.loader is None:
        raise Error(f"model.source: there is no Python file {file}. Paths are relative to the config.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(Path(file).parent))  # As for a script, its neighbours can be imported.
    with blaming(source, known["shape"]):
        spec.loader.exec_module(module)
        net = _call(getattr(module, function), known) if hasattr(module, function) else None
        net, variables = net if isinstance(net, tuple) and len(net) == 2 else (net, None)
        if isinstance(net, linen.Module):
            net = Linen(net, variables, jnp.zeros((1, *known["shape"])), known["rngs"])
    if not isinstance(net, nnx.Module):
        hint = "" if hasattr(module, function) else suggestion(function, vars(module))
        raise Error(f"model.source: {file} must define {function}(rngs), which returns an NNX or a Linen module.{hint}")
    return net


def _call(build: Any, known: dict[str, Any]) -> Any:
    """`shape` and `outputs` go to required parameters of those names, and the random streams to the first other one."""
    if isinstance(build, linen.Module):
        return build
    is_linen = isinstance(build, type) and issubclass(build, linen.Module)
    function = functools.partial(build.__init__, None) if isinstance(build, type) else build  # type: ignore[misc]
    parameters = inspect.signature(function).parameters.values()
    named = {
        p.name: known[p.name] for p in parameters if p.name in known and (p.default is p.empty or p.name == "rngs")
    }
    takes_streams = not is_linen and "rngs" not in named and any(p.name not in named for p in parameters)
    return build(*[known["rngs"]] * takes_streams, **named)
