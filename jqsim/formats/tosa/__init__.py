"""Write a model as a TOSA 1.0 graph that gives the very same integers."""

from typing import Any

import jax
import numpy as np

from jqsim.engine.model import IntegerModel
from jqsim.engine.setup import set_up
from jqsim.errors import Error
from jqsim.formats.tosa import elementwise, layout, products, softmax, windows
from jqsim.formats.tosa.block import Block, Value, constant
from jqsim.formats.tosa.encoding import encode
from jqsim.formats.tosa.step import Step
from jqsim.ops.base import ACTIVATIONS, Tensor

RULES = {**elementwise.RULES, **layout.RULES, **products.RULES, **softmax.RULES, **windows.RULES}


def write(model: IntegerModel) -> bytes:
    """The file's bytes. The inputs, the outputs and the layers' results keep their names."""
    graph, block = model._graph, Block()
    quants, constants = jax.device_get((model._quants, model._constants))
    setups = jax.device_get(set_up(graph, model.target, quants))
    values = {i: constant(np.asarray(data), _type(graph.tensors[i])) for i, data in constants.items()}
    values |= {
        i: Value(graph.tensors[i].shape, _type(graph.tensors[i]), name=graph.tensors[i].name) for i in graph.inputs
    }
    if wide := [values[i].name for i in graph.inputs if values[i].dtype == "int64"]:
        raise Error(f"The input {wide[0]!r} is int64, which TOSA 1.0 lacks. Export the model with int32 there.")
    for node in graph.nodes:
        (setup,), site, block.layer = setups[node.output], graph.site(node, quants), graph.name(node)
        fields: dict[str, Any] = vars(site) | {
            "rule": setup.rule,
            "multipliers": setup.multipliers,
            "table": setup.table,
        }
        try:
            y = RULES[node.op.kind](Step(**fields, codes=[values[i] for i in node.inputs], op=node.op, block=block))
            if node.op.activation != "none":
                y = block.clamp(y, *(setup.bounds if site.result.scaled else ACTIVATIONS[node.op.activation]))
            if site.result.narrow and not node.op.selects:
                y = block.clamp(y, site.result.int_type.min, site.result.int_type.max)
            y = values[node.output] = block.reshape(y, site.result.shape)
        except Error as error:
            raise Error(
                f"Layer {block.layer!r} ({node.op.kind}) has no legal form in TOSA 1.0: {error}. Change that layer."
            ) from None
        y.name = y.name or block.layer
    inputs, outputs = [values[i] for i in graph.inputs], list[Value]()
    for index in graph.outputs:
        y, block.layer = values[index], graph.tensors[index].name
        if y.data is not None or y in inputs or y in outputs or y.name != block.layer:
            y, taken = block.add("IDENTITY", [y], y.shape), {x.name for x in (*values.values(), *outputs)}
            y.name = "" if block.layer in taken else block.layer
        outputs.append(y)
    return encode(block.finish(inputs, outputs), inputs, outputs)


def _type(tensor: Tensor) -> str:
    return "int8" if tensor.dtype == "int4" else tensor.dtype
