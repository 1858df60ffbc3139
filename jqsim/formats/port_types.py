"""Give a model the input and output types that its firmware expects, by a conversion at each end."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jqsim.engine.model import IntegerModel, contents
from jqsim.engine.program import find_row
from jqsim.errors import Error, choose
from jqsim.formats.tflite import editing, reader, writer
from jqsim.formats.tflite.tables import NO_SCALE
from jqsim.ir.graph import Node
from jqsim.ir.tensor import Quant, Tensor
from jqsim.ops.conversions import Conversion, Dequantize, Quantize, Requantize

PORT_TYPES = ("int8", "uint8", "int16", "float32")
_LOWEST_CODE = {"int8": -128, "uint8": 0}


def with_port_types(model: IntegerModel, input_type: str | None = None, output_type: str | None = None) -> IntegerModel:
    """The model with inputs and outputs of these types, under the same names. None leaves a side as it is.

    A conversion that a port already has is replaced. Ports that hold indices or truth values are left alone.
    """
    for what, dtype in (("input type", input_type), ("output type", output_type)):
        if dtype is not None:
            choose(what, dtype, PORT_TYPES)
    old, editor = contents(model), _Editor(model)
    for side, dtype in (("input", input_type), ("output", output_type)):
        for port in dict.fromkeys(editor.ports[side]):
            tensor = editor.tensors[port]
            if dtype not in (None, tensor.dtype) and (tensor.scaled or tensor.dtype == "float32"):
                editor.convert(side, port, str(dtype))
    editor.restore_names((*old.graph.inputs, *old.graph.outputs))
    graph = dataclasses.replace(
        old.graph,
        tensors=tuple(editor.tensors),
        nodes=tuple(editor.nodes),
        inputs=editor.ports["input"],
        outputs=editor.ports["output"],
    )
    if graph == old.graph:
        return model
    if old.source is None:
        return IntegerModel(graph, model.target, jax.device_put(editor.quants), old.constants)
    # A loaded file keeps all that jqsim does not understand, so the same change is made in the file itself.
    return reader.read(editing.with_ports_of(writer.write(model), old.graph, graph, editor.quants), model.target)


class _Editor:
    """A graph whose ends are being changed. Each tensor keeps its id, and new ones come last."""

    def __init__(self, model: IntegerModel) -> None:
        parts = contents(model)
        self.target, self.quants = model.target, jax.device_get(dict(parts.quants))
        self.tensors, self.nodes = list(parts.graph.tensors), list(parts.graph.nodes)
        self.ports = {"input": parts.graph.inputs, "output": parts.graph.outputs}
        self.originals = parts.graph.tensors
        self.states = {index for pair in parts.graph.states for index in pair}

    def convert(self, side: str, port: int, dtype: str) -> None:
        inner, name = self.remove_conversion(side, port), self.tensors[port].name
        outer = inner if self.tensors[inner].dtype == dtype else self.add_conversion(side, inner, dtype, name)
        self.ports[side] = tuple(outer if index == port else index for index in self.ports[side])

    def restore_names(self, old_ports: Sequence[int]) -> None:
        """Each new port takes the name of the one that it replaces, which gets its type as a suffix."""
        for old, new in dict.fromkeys(zip(old_ports, (*self.ports["input"], *self.ports["output"]), strict=True)):
            if not self.is_port(old):
                original = self.originals[old]
                self.rename(old, f"{original.name}:{original.dtype}")
                self.rename(new, original.name, original.keyed)

    def is_port(self, index: int) -> bool:
        return index in (*self.ports["input"], *self.ports["output"])

    def rename(self, index: int, name: str, keyed: bool = False) -> None:
        while any(tensor.name == name for i, tensor in enumerate(self.tensors) if i != index):
            name = f"{name}#{index}"
        self.tensors[index] = dataclasses.replace(self.tensors[index], name=name, keyed=keyed)

    def remove_conversion(self, side: str, port: int) -> int:
        """If a layer only changes the port's type, remove it and return the tensor behind it. Else return the port."""
        users = [node for node in self.nodes if port in (*node.inputs, *node.outputs)]
        if len(users) != 1 or not isinstance(users[0].op, Conversion):
            return port
        (inner,) = {*users[0].inputs, users[0].output} - {port}
        on_both_sides = port in self.ports["input"] and port in self.ports["output"]
        if on_both_sides or self.is_port(inner) or self.states & {port, inner}:
            return port
        if isinstance(users[0].op, Requantize) and not self.hold_the_same_values(port, inner):
            return port
        self.nodes.remove(users[0])
        del self.quants[port]
        return inner

    def hold_the_same_values(self, a: int, b: int) -> bool:
        if {self.tensors[a].dtype, self.tensors[b].dtype} != {"int8", "uint8"}:
            return False
        return self.quant_as(a, self.tensors[b].dtype) == self.quants[b]

    def quant_as(self, index: int, dtype: str) -> Any:
        """The scale and zero point with which the other 8-bit type holds the same values as this tensor."""
        (scale, zero_point), own = self.quants[index], self.tensors[index].dtype
        return Quant(scale, np.asarray(zero_point + _LOWEST_CODE[dtype] - _LOWEST_CODE[own], np.int32))  # type: ignore[arg-type]

    def add_conversion(self, side: str, inner: int, dtype: str, name: str) -> int:
        """Add a port of this type, with a layer that converts between it and `inner`. Return the port."""
        tensor, outer = self.tensors[inner], len(self.tensors)
        cannot = f"The {side} {name!r} cannot be {dtype}"
        op: Conversion
        if not tensor.scaled:
            raise Error(
                f"{cannot}: the model computes with it as floats, so it has no scale. Leave the {side} type out."
            )
        if dtype == "float32":
            op, self.quants[outer] = Quantize() if side == "input" else Dequantize(), NO_SCALE
        elif {dtype, tensor.dtype} == {"int8", "uint8"}:
            op, self.quants[outer] = Requantize(), self.quant_as(inner, dtype)
        else:
            raise Error(f"{cannot}: its codes are {tensor.dtype}. Choose float32, or leave the {side} type out.")
        self.tensors.append(Tensor("", tensor.shape, dtype, scaled=dtype != "float32"))
        self.rename(outer, f"{name}:{dtype}")
        operand, result = (outer, inner) if side == "input" else (inner, outer)
        row = find_row(op, [self.tensors[operand]], self.tensors[result], self.target)
        if row is None or row.kernel is None:
            raise Error(
                f"{cannot}: {self.target.name} has no exact conversion from {self.tensors[operand].dtype} to "
                f"{self.tensors[result].dtype}. Leave the {side} type out, and convert in your own code."
            )
        self.nodes.insert(0 if side == "input" else len(self.nodes), Node(op, (operand,), (result,)))
        return outer
