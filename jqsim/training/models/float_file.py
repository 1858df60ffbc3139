"""The model in a float file, with other inputs and outputs than the file has."""

import collections
import contextlib
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jqsim.errors import Error
from jqsim.importers import load_float, tflite
from jqsim.importers.network import Network
from jqsim.ir.keys import unused_name
from jqsim.ir.tensor import Shape
from jqsim.training.data.rows import Dataset


def is_float_file(file: str) -> bool:
    """A file that cannot be read counts as quantized, and `jq.load` then says what is wrong with it."""
    if Path(file).suffix.lower() == ".onnx":
        return True
    with contextlib.suppress(OSError, Error):
        return not tflite.is_quantized(Path(file).read_bytes())
    return False


class _Adapter(nnx.Module):
    """It holds the network's variables under the same paths, since the layers are named after those."""

    def __init__(self, net: Network) -> None:
        self.params, self.batch_stats = nnx.data(net.params), nnx.data(net.batch_stats)
        self._definition = nnx.static(nnx.graphdef(net))

    def _network(self) -> Network:
        return nnx.merge(self._definition, nnx.state(self))


class WithNamedPorts(_Adapter):
    """The network with dicts at its ends, so that the quantized file's ports get its names, in its order.

    JAX sorts the keys of a dict. So each input comes in a dict of its own, and the outputs in an OrderedDict.
    """

    def __call__(self, *inputs: dict[str, Any]) -> Any:
        net, outputs = self._network(), collections.OrderedDict[str, Any]()
        results = net({name: x for entry in inputs for name, x in entry.items()})
        for name, y in zip(net.output_names, results if isinstance(results, tuple) else [results], strict=True):
            outputs[unused_name(name, outputs)] = y
        return outputs


class FittedToData(_Adapter):
    """The network on rows as the data has them. Images and windows have their channels last, whatever the file has."""

    def __init__(self, file: str, data: Dataset) -> None:
        net = load_float(file)
        super().__init__(net)
        if len(net.inputs) != 1 or len(net.output_names) != 1 or net.inputs[0].dtype == np.int32:
            raise Error(
                f"{file} must have one input of real numbers, and one output. Train it with jq.load_float and "
                "jq.prepare, or give it to `jqsim quantize`."
            )
        declared = net.inputs[0].shape[1:]
        as_stored = _fitted(data.shape, declared)
        row = as_stored if as_stored is not None else _fitted(_channels_first(data.shape), declared)
        if row is None:
            raise Error(
                f"The data's rows have shape {data.shape}, and {file} takes {declared}. Reshape them, or for images "
                "set data.image_size and data.colour."
            )
        self._row, self.moves_channels = row, as_stored is None

        output = jax.eval_shape(lambda x: net(x), jax.ShapeDtypeStruct((1, *row), np.float32))
        count = math.prod(output.shape)
        fits = data.outputs <= count == max(output.shape) if data.classes else count == data.outputs
        if not fits or output.dtype != np.float32:
            raise Error(
                f"For this data, {file} must give {data.outputs} {'scores' if data.classes else 'values'}, but it "
                f"gives {output.dtype} of shape {output.shape}. Check data.task: a single score trains as a regression."
            )
        self._gives_scores = bool(data.classes)
        self._moves_back = self.moves_channels and output.shape[1:] == _channels_first(data.train.y.shape[1:])

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, -1, 1) if self.moves_channels else x
        y = self._network()(x.reshape(len(x), *self._row))
        if self._gives_scores:
            return y.reshape(len(y), -1)
        return jnp.moveaxis(y, 1, -1) if self._moves_back else y


def _channels_first(shape: Shape) -> Shape:
    return (*shape[-1:], *shape[:-1])


def _fitted(shape: Shape, declared: tuple[int | None, ...]) -> Shape | None:
    """The declared shape, if rows get it by gaining or losing axes of length 1. The rows set its open lengths."""
    if len(shape) == len(declared) and all(size in (None, given) for size, given in zip(declared, shape, strict=True)):
        return shape
    lengths = [size for size in shape if size != 1]
    if len(lengths) != sum(size != 1 for size in declared):
        return None
    row = tuple(1 if size == 1 else lengths.pop(0) for size in declared)
    return row if all(size in (None, given) for size, given in zip(declared, row, strict=True)) else None
