"""Add tensors and nodes to a frozen graph. The tensors that it has keep their indices."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jqsim.engine.model import Contents
from jqsim.ir.graph import Graph, Node
from jqsim.ir.keys import unused_name
from jqsim.ir.op import Op
from jqsim.ir.tensor import Quant, Shape, Tensor
from jqsim.ops.movement import Reshape

_UNSCALED: Any = np.zeros((), np.float32), np.zeros((), np.int32)


class Editor:
    """A copy of a model's tensors and numbers, with a list of nodes that starts empty."""

    def __init__(self, model: Contents) -> None:
        self.model, self.tensors, self.nodes = model, list(model.graph.tensors), list[Node]()
        self.quants, self.constants = dict(model.quants), dict(model.constants)
        self.states = list(model.graph.states)
        self._names = {tensor.name for tensor in self.tensors}

    def like(self, index: int, name: str, shape: Shape | None = None) -> int:
        """A new tensor with the type and the scale of another, and by default with its shape."""
        old = self.tensors[index]
        new = dataclasses.replace(
            old, name=f"{old.name}:{name}", shape=old.shape if shape is None else shape, keyed=False
        )
        return self._add(new, self.quants[index])

    def plain(self, owner: int, name: str, shape: Shape, dtype: str = "int32") -> int:
        """A new tensor that has no scale. It is named after the tensor `owner`."""
        return self._add(Tensor(f"{self.tensors[owner].name}:{name}", shape, dtype, scaled=False), Quant(*_UNSCALED))

    def _add(self, tensor: Tensor, quant: Quant) -> int:
        name = unused_name(tensor.name, self._names)
        self._names.add(name)
        self.tensors.append(dataclasses.replace(tensor, name=name))
        self.quants[len(self.tensors) - 1] = quant
        return len(self.tensors) - 1

    def holding(self, index: int, values: Any) -> int:
        """Make a new tensor a constant."""
        self.constants[index] = values.astype(self.tensors[index].storage)
        return index

    def integers(self, owner: int, name: str, values: Any) -> int:
        return self.holding(self.plain(owner, name, np.shape(values)), np.asarray(values))

    def zeros(self, like: int, name: str, shape: Shape) -> int:
        """A constant of real zeros, with the type and the scale of another tensor."""
        return self.holding(self.like(like, name, shape), self.quants[like].zero_point + np.zeros(shape, np.int32))

    def node(self, op: Op, inputs: Iterable[int], output: int) -> int:
        self.nodes.append(Node(op, tuple(inputs), (output,)))
        return output

    def move(self, op: Op, name: str, *inputs: int) -> int:
        """Apply an operator whose result has the type and the scale of its first operand."""
        return self.node(op, inputs, self.like(inputs[0], name, op.shape(*(self.tensors[i].shape for i in inputs))))

    def reshaped(self, index: int, name: str, shape: Shape) -> int:
        return index if self.tensors[index].shape == shape else self.move(Reshape(shape), name, index)

    def finish(self) -> Contents:
        """The model with the new nodes. It keeps the numbers only of the tensors that those use."""
        old = self.model.graph
        graph = Graph(tuple(self.tensors), tuple(self.nodes), old.inputs, old.outputs, tuple(self.states))
        used = {*graph.changing, *graph.outputs, *(index for node in graph.all_nodes for index in node.inputs)}
        used.update(index for node in graph.all_nodes for body in node.bodies for index in body.outputs)
        quants, constants = ({i: x for i, x in part.items() if i in used} for part in (self.quants, self.constants))
        return self.model._replace(graph=graph, quants=quants, constants=constants)
