"""The parts of a run that differ when its model is a quantized `.tflite`."""

import math

import jax

from jqsim import formats
from jqsim.engine.model import IntegerModel
from jqsim.errors import Error
from jqsim.ir.graph import Graph, Node
from jqsim.ops.softmax import Softmax
from jqsim.quantization import module
from jqsim.training.config.schema import Config
from jqsim.training.data.rows import Dataset
from jqsim.training.messages import one_line_errors

# These operators may follow a softmax, and change only the shape or the type of its values.
_PASSES_VALUES = ("reshape", "squeeze", "expand_dims", "requantize", "dequantize")


@one_line_errors()
def open_file(config: Config, data: Dataset) -> tuple[IntegerModel, Config, Dataset]:
    """Load the model, and fit the config and the data to it.

    The config gets the model's target and no float epochs. The data gets the model's shape, and reads as real values.
    """
    target = config.quantization.target if "target" in config.quantization.model_fields_set else None
    model = formats.load(str(config.model.file), target)
    formats.check_before_saving(model)
    _check_ports(model, str(config.model.file), data)

    (port,) = model.inputs
    data = data.for_outputs(math.prod(model.outputs[0].shape)).with_inputs(row_shape=port.shape[1:])
    if config.data.normalize == "auto" and port.scale:
        # Data that has the type of the file's input is taken to hold its codes.
        coded = [name for name, split in data.splits.items() if split.x.stored.dtype == port.dtype]
        data = data.with_inputs(coded, offset=port.zero_point, scale=1 / port.scale)
    quantization = config.quantization.model_copy(update={"target": model.target.name})
    train = config.train.model_copy(update={"float_epochs": 0})
    return model, config.model_copy(update={"quantization": quantization, "train": train}), data


def _check_ports(model: IntegerModel, file: str, data: Dataset) -> None:
    ports = [*model.inputs, *model.outputs]
    if len(ports) != 2 or any(port.shape[:1] != (1,) for port in ports):
        raise Error(f"{file} must have one input and one output, for one row. Fine-tune it with jq.prepare.")
    input_port, output_port = ports
    count = math.prod(output_port.shape)
    fits = data.outputs <= count == output_port.shape[-1] if data.classes else count == data.outputs
    if not fits or (output_port.scale is None and output_port.dtype != "float32"):
        raise Error(
            f"For this data, {file} must give {data.outputs} {'scores' if data.classes else 'values'}, but it gives "
            f"{output_port.dtype} of shape {output_port.shape}. Check data.task, or fine-tune it with jq.prepare."
        )
    if [size for size in data.shape if size != 1] != [size for size in input_port.shape if size != 1]:
        raise Error(f"The data's rows have shape {data.shape}, and {file} takes {input_port.shape[1:]}. Reshape them.")


def final_softmax(graph: Graph) -> Node | None:
    """The softmax that the model ends in, if it does."""
    producers = {node.output: node for node in graph.nodes}
    node = producers.get(graph.outputs[0])
    while node and node.op.kind in _PASSES_VALUES:
        node = producers.get(node.inputs[0])
    return node if node and isinstance(node.op, Softmax) else None


def place_of_logits(graph: Graph) -> tuple[int, float]:
    """The tensor that holds the scores, which is before any final softmax, and the factor that makes them logits."""
    node = final_softmax(graph)
    return (node.inputs[0], node.op.beta) if node and isinstance(node.op, Softmax) else (graph.outputs[0], 1.0)


def logits(qat: module.TrainableModel, x: jax.Array) -> jax.Array:
    """The model's scores, from before its softmax if it ends in one."""
    index, factor = place_of_logits(qat._plan.graph)
    (value,) = module.run(qat, [x], (index,))
    assert value.real is not None
    return factor * value.real.reshape(len(x), -1)
