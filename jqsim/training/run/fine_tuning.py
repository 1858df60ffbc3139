"""What a run needs where its model is a `.tflite`: the data in the file's units, its logits, and a float baseline."""

import jax
import numpy as np

from jqsim import formats
from jqsim.engine.model import IntegerModel
from jqsim.errors import Error
from jqsim.ops.softmax import Softmax
from jqsim.quantization import module
from jqsim.training.config.schema import Config
from jqsim.training.data.rows import Dataset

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
    port, scores, count = ports[0], ports[1].shape, int(np.prod(ports[1].shape))
    fits = data.outputs <= count == scores[-1] if data.classes else count == data.outputs
    if not fits or (ports[1].scale is None and ports[1].dtype != "float32"):
        raise Error(
            f"For this data, {config.model.file} must give {data.outputs} {'scores' if data.classes else 'values'}, "
            f"but it gives {ports[1].dtype} of shape {scores}. Check data.task, or fine-tune it with jq.prepare."
        )
    if [n for n in data.shape if n != 1] != [n for n in port.shape if n != 1]:
        raise Error(
            f"The data's rows have shape {data.shape}, and {config.model.file} takes {port.shape[1:]}. Reshape them."
        )
    data = data.for_outputs(count).with_inputs(row=port.shape[1:])
    if config.data.normalize == "auto" and port.scale:  # What has the type of the file's input holds its codes.
        coded = [name for name, split in data.splits.items() if split.x.stored.dtype == port.dtype]
        data = data.with_inputs(coded, offset=port.zero_point, scale=1 / port.scale)
    quantization = config.quantization.model_copy(update={"target": model.target.name})
    train = config.train.model_copy(update={"float_epochs": 0})
    return model, config.model_copy(update={"quantization": quantization, "train": train}), data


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
