"""What a run needs where its model is a `.tflite`: the data in the file's units, its logits, and a float baseline."""

from collections.abc import Callable

import jax
import numpy as np

from jqsim import formats
from jqsim.errors import Error
from jqsim.graph.interpreter import evaluate_float
from jqsim.graph.model import IntegerModel
from jqsim.ops.softmax import Softmax
from jqsim.qat import module, quantizers
from jqsim.training import loop
from jqsim.training.config import Config
from jqsim.training.data import Dataset, Split

_PASSES_VALUES = ("reshape", "squeeze", "expand_dims", "requantize", "dequantize")


def open_file(config: Config, data: Dataset) -> tuple[IntegerModel, Config, Dataset]:
    """The model; the config with its target, and no float epochs; and the data as real values in its shape."""
    named = config.quantization.target if "target" in config.quantization.model_fields_set else None
    model = formats.load(str(config.model.file), named)
    formats.check_before_saving(model)
    ports = [*model.inputs, *model.outputs]
    if len(ports) != 2 or ports[0].shape[:1] != (1,) or ports[1].shape[:1] != (1,):
        raise Error(
            f"{config.model.file} must have one input and one output, for one row. Fine-tune it with jq.prepare."
        )
    port, scores = ports[0], ports[1].shape
    if (
        np.prod(scores) != scores[-1]
        or scores[-1] < data.classes
        or (ports[1].scale is None and ports[1].dtype != "float32")
    ):
        raise Error(
            f"The labels go up to {data.classes - 1}, so {config.model.file} must give {data.classes} scores, "
            f"but it gives {ports[1].dtype} of shape {scores}. For another loss, fine-tune it with jq.prepare."
        )
    if [n for n in data.shape if n != 1] != [n for n in port.shape if n != 1]:
        raise Error(
            f"The data's rows have shape {data.shape}, and {config.model.file} takes {port.shape[1:]}. Reshape them."
        )

    def real(split: Split) -> Split:
        x = np.asarray(port.dequantize(split.x)) if split.stored_as == port.dtype else split.x
        return split._replace(x=x.reshape(len(x), *port.shape[1:]))

    quantization = config.quantization.model_copy(update={"target": model.target.name})
    train = config.train.model_copy(update={"float_epochs": 0})
    return model, config.model_copy(update={"quantization": quantization, "train": train}), Dataset(*map(real, data))


def logits(qat: module.TrainableModel, x: jax.Array) -> jax.Array:
    """The model's scores, from before its softmax if it ends in one."""
    graph = qat._plan.graph
    nodes, (index,) = {node.output: node for node in graph.nodes}, graph.outputs
    node = nodes.get(index)
    while node and node.op.kind in _PASSES_VALUES:
        node = nodes.get(node.inputs[0])
    index, factor = (node.inputs[0], node.op.beta) if node and isinstance(node.op, Softmax) else (index, 1.0)
    (value,) = module.run(qat, [x], (index,))
    assert value.real is not None
    return factor * value.real.reshape(len(x), -1)


def float_outputs(qat: module.TrainableModel, x: np.ndarray) -> np.ndarray:
    """The file's graph in float, with its weights dequantized."""
    plan = qat._plan
    kept = {index: value.codes if value.real is None else value.real for index, value in plan.origin.kept.items()}
    constants = kept | quantizers.real_constants(plan, qat._state().variables)
    forward: Callable[..., jax.Array] = jax.jit(
        lambda constants, x: evaluate_float(plan.graph, constants, [x[:, None]], plan.graph.outputs)[0][:, 0]
    )
    return loop.in_batches(lambda rows: forward(constants, rows), x)
