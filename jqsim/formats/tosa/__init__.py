"""Write a model as a TOSA 1.0 graph that computes exactly the same integers."""

import jax
import numpy as np

from jqsim.engine.model import IntegerModel, contents
from jqsim.engine.setup import Bounds, set_up
from jqsim.errors import Error
from jqsim.formats.tosa import elementwise, layout, products, softmax, windows
from jqsim.formats.tosa.block import Block, TosaValue, constant
from jqsim.formats.tosa.encoding import encode
from jqsim.formats.tosa.layer import TosaLayer
from jqsim.ir.op import ACTIVATIONS
from jqsim.ir.tensor import Tensor
from jqsim.ops.movement import layer_site

TRANSLATORS = {
    **elementwise.TRANSLATORS,
    **layout.TRANSLATORS,
    **products.TRANSLATORS,
    **softmax.TRANSLATORS,
    **windows.TRANSLATORS,
}


def write(model: IntegerModel) -> bytes:
    """Return the bytes of the file. The inputs, the outputs and the layers' results keep their names."""
    parts, block = contents(model), Block()
    graph = parts.graph
    quants, constants = jax.device_get((parts.quants, parts.constants))
    setups = jax.device_get(set_up(parts.program, quants))
    values = {i: constant(np.asarray(data), _type(graph.tensors[i])) for i, data in constants.items()}
    values |= {
        i: TosaValue(graph.tensors[i].shape, _type(graph.tensors[i]), name=graph.tensors[i].name) for i in graph.inputs
    }
    if wide := [values[i].name for i in graph.inputs if values[i].dtype == "int64"]:
        raise Error(f"The input {wide[0]!r} is int64, which TOSA 1.0 lacks. Export the model with int32 there.")
    for node in graph.nodes:
        (setup,), operands = setups[node.output], [values[i] for i in node.inputs]
        for index in node.results:
            site, block.layer = layer_site(graph, node, quants, index), graph.tensors[index].name
            layer = TosaLayer(
                **vars(site),
                codes=operands,
                multipliers=setup.multipliers,
                table=setup.table,
                kernel=setup.kernel,
                block=block,
            )
            try:
                y = values[index] = _layer(layer, setup.bounds)
            except Error as error:
                raise Error(
                    f"Layer {block.layer!r} ({node.op.kind}) has no legal form in TOSA 1.0: {error}. Change that layer."
                ) from None
            y.name = y.name or block.layer
    inputs, outputs = [values[i] for i in graph.inputs], list[TosaValue]()
    for index in graph.outputs:
        y, block.layer = values[index], graph.tensors[index].name
        # An output needs a tensor of its own, so copy one that is a constant, an input or another layer's result.
        if y.data is not None or y in inputs or y in outputs or y.name != block.layer:
            y, taken = block.add("IDENTITY", [y], y.shape), {x.name for x in (*values.values(), *outputs)}
            y.name = "" if block.layer in taken else block.layer
        outputs.append(y)
    return encode(block.finish(inputs, outputs), inputs, outputs)


def _layer(layer: TosaLayer, bounds: Bounds) -> TosaValue:
    op, result, block = layer.op, layer.result, layer.block
    y = TRANSLATORS[op.kind](layer)
    if op.activation != "none":
        y = block.clamp(y, *(bounds if result.scaled else ACTIVATIONS[op.activation]))
    if result.narrow and not op.selects:
        y = block.clamp(y, result.int_type.min, result.int_type.max)
    return block.reshape(y, result.shape)


def _type(tensor: Tensor) -> str:
    return "int8" if tensor.dtype == "int4" else tensor.dtype
