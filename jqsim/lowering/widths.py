"""The pass that gives each tensor the integer type that the rules ask for, in a form that the target runs."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from jqsim import targets
from jqsim.engine import pitfalls
from jqsim.engine.program import find_row
from jqsim.errors import Error
from jqsim.ir.composite import TRUTH_VALUES, WHOLE_NUMBERS, Bound
from jqsim.ir.float_model import FloatModel
from jqsim.ir.graph import Node
from jqsim.ir.op import Op, Role
from jqsim.ir.tensor import Tensor
from jqsim.lowering.rules import Rule, check_widths, layer_names, settings
from jqsim.numerics.dtypes import NARROW_TYPES
from jqsim.ops.binary import Prelu
from jqsim.ops.conv_3d import Conv3d
from jqsim.ops.conversions import Requantize
from jqsim.ops.formulas import Lookup
from jqsim.ops.loops import Carry, Next
from jqsim.ops.unscaled import Cast
from jqsim.ops.weighted import DepthwiseConv
from jqsim.targets import Target

_BIAS_TYPES = {"int8": "int32", "int16": "int64"}  # The key is the type that the layer computes in.


def assign_widths(model: FloatModel, rules: Sequence[Rule], target: Target, avoids_faults: bool = True) -> FloatModel:
    """A layer computes in its output's type, int8 or int16, and gets a QUANTIZE for each operand of the other type.

    A narrower type is stored in an int8. Weights of up to 4 bits are stored in an int4 if the target runs that.
    The tensors keep their indices, and those that are added come after them.
    """
    assignment = _Assignment(model, rules, target, avoids_faults)
    for index in model.graph.inputs:
        assignment.add_input(index)
    for node in model.graph.nodes:
        assignment.add_node(node)
    return assignment.finish()


class _Assignment:
    """The typed graph, while it is built up in running order."""

    def __init__(self, model: FloatModel, rules: Sequence[Rule], target: Target, avoids_faults: bool) -> None:
        graph = model.graph
        self.model, self.target, self.avoids_faults, self.lowering = model, target, avoids_faults, model.lowering
        self.tensors, self.nodes = list(graph.tensors), list[Node]()
        self.origins, self.bounds = dict(model.origins), dict(model.bounds)
        self.conversions: dict[tuple[int, str], int] = {}  # The copy of a tensor in another type.

        # These tensors have a scale of their own, and do not take it from an operand.
        self.scale_setters = {index for index in graph.inputs if graph.tensors[index].dtype == "float32"}
        computing = (node for node in graph.nodes if not node.op.shares_quant or isinstance(node.op, Carry))
        self.scale_setters.update(node.output for node in computing if graph.tensors[node.output].dtype == "float32")
        weighted = {node.output for node in graph.nodes if Role.WEIGHT in node.op.roles}

        names = layer_names(model)
        check_widths(rules, names, weighted, self.scale_setters)
        self.asked = {index: settings(rules, found) for index, found in names.items()}
        self.powers_of_two = {index for index in self.scale_setters if self.asked[index].get("power_of_two")}

    def add_input(self, index: int) -> None:
        """Unless a rule says otherwise, an input is int16 if the rules make all of its readers int16."""
        if index in self.scale_setters:
            default = "int16" if index in self.model.wide or self._reader_types(index) == {"int16"} else "int8"
            self.tensors[index] = _with_type(self.tensors[index], self.asked[index].get("activations", default))

    def _reader_types(self, index: int) -> set[str]:
        """The types of the layers that compute with a tensor, directly or after layers that only move it."""
        reached, found = {index}, set()
        for node in self.model.graph.nodes:
            if reached.isdisjoint(node.inputs):
                continue
            if node.op.shares_quant:
                reached.add(node.output)
            else:
                found.add(self.asked[node.output].get("activations", "int8"))
        return found

    def add_node(self, node: Node) -> None:
        output, part = node.output, self.model.parts.get(node.output)
        if isinstance(node.op, Next) and self.tensors[node.inputs[0]].scaled:
            self._append(dataclasses.replace(node, inputs=self._operands(node, self.tensors[node.inputs[0]])))
            return
        if self.tensors[output].dtype != "float32":  # It gives indices or conditions.
            self._append(node)
            return
        wanted = self._output_type(node)
        computed = _wider(wanted, part.at_least) if part and part.at_least else wanted
        if part and not part.name and computed != wanted:
            # A composite's result has the type that the rules ask for, even if its last operator needs a wider one.
            wide = self._add_tensor(output, "result", computed)
            if output in self.powers_of_two:
                self.powers_of_two.add(wide)
            self.tensors[output] = _with_type(self.tensors[output], wanted)
            self._append(dataclasses.replace(node, inputs=self._operands(node, self.tensors[wide]), outputs=(wide,)))
            self._append(Node(Requantize(), (wide,), (output,)))
        else:
            self.tensors[output] = _with_type(self.tensors[output], computed)
            self._append(dataclasses.replace(node, inputs=self._operands(node, self.tensors[output])))

    def _output_type(self, node: Node) -> str:
        if (bound := self.model.bounds.get(node.output)) in (TRUTH_VALUES, WHOLE_NUMBERS):
            return "int8" if bound == TRUTH_VALUES else "int16"
        inherited = "int16" if any(self.tensors[index].dtype == "int16" for index in node.inputs) else "int8"
        part, wide = self.model.parts.get(node.output), node.output in self.model.wide
        if node.output not in self.scale_setters:  # `_share_narrow_types` may make this narrower.
            asked = self.asked[node.output].get("activations")
            return "int8" if wide and asked != "int16" and not self._runs_in_int16(node) else inherited
        default = "int16" if wide and self._runs_in_int16(node) else inherited if part and part.keeps_type else "int8"
        asked = self.asked[node.output].get("activations", default)
        if isinstance(node.op, Lookup):
            return "int8" if asked == "int16" else asked
        return "int8" if node.op.fixed_output and asked != "int16" else asked

    def _runs_in_int16(self, node: Node) -> bool:
        result, operands = _with_type(self.tensors[node.output], "int16"), []
        for position, index in enumerate(node.inputs):
            role, tensor = node.op.role(position), self.tensors[index]
            dtype = "int8" if role is Role.WEIGHT else _constant_type(node.op, position, result)
            operands.append(tensor if role is Role.INDEX else _with_type(tensor, dtype))
        return _runs(node.op, operands, result, self.target)

    def _operands(self, node: Node, result: Tensor) -> tuple[int, ...]:
        """Give the node's constants their types, and convert its other operands to the type of its result."""
        operands = []
        for position, index in enumerate(node.inputs):
            if node.op.role(position) is Role.INDEX or isinstance(node.op, Cast):
                pass
            elif index in self.model.weights:
                self.tensors[index] = _with_type(self.tensors[index], _constant_type(node.op, position, result))
                if self.asked[node.output].get("power_of_two"):
                    self.powers_of_two.add(index)
            elif self.tensors[index].dtype != result.dtype:
                index = self._converted(index, result.dtype, node)
            operands.append(index)
        if Role.WEIGHT in node.op.roles:
            tensors, asked = [self.tensors[index] for index in operands], self.asked[node.output]
            form = weights_form(node.op, tensors, result, asked, self.target, self.avoids_faults)
            self.tensors[operands[1]], self.tensors[operands[2]] = form
            if form != weights_form(node.op, tensors, result, asked, self.target, avoids_faults=False):
                self.lowering = max(self.lowering, 2)
        return tuple(operands)

    def _converted(self, index: int, dtype: str, reader: Node) -> int:
        """A copy of the tensor in another type. All readers that need that type share it."""
        if (index, dtype) not in self.conversions:
            copy = self.conversions[index, dtype] = self._add_tensor(index, dtype, dtype)
            self.nodes.append(Node(Requantize(), (index,), (copy,)))
            if index in self.powers_of_two or reader.output in self.powers_of_two:
                self.powers_of_two.add(copy)
            if dtype == "int16" and reader.output in self.bounds and index not in self.bounds:
                # The reader's bound assumes that nothing was cut.
                self.bounds[copy] = Bound(1, index)
        return self.conversions[index, dtype]

    def _add_tensor(self, like: int, suffix: str, dtype: str) -> int:
        index, tensor = len(self.tensors), self.tensors[like]
        self.tensors.append(_with_type(Tensor(f"{tensor.name}:{suffix}", tensor.shape), dtype))
        self.origins[index] = self.origins[like]
        self.scale_setters.add(index)
        return index

    def _append(self, node: Node) -> None:
        if not _runs(node.op, [self.tensors[i] for i in node.inputs], self.tensors[node.output], self.target):
            raise self._refusal(node)
        self.nodes.append(node)

    def _refusal(self, node: Node) -> Error:
        op, result = node.op, self.tensors[node.output]
        operands = [dataclasses.replace(self.tensors[index], per_channel=False) for index in node.inputs]
        part = self.model.parts.get(node.output)
        if isinstance(op, Conv3d):
            missing, advice = "3-D convolution", "use 1-D or 2-D ones"
        elif result.dtype == "int16" and not (part and part.at_least == "int16"):
            path = part.layer if part else result.name
            missing, advice = f"int16 {op.kind}", f"add jq.Rule({path!r}, activations='int8')"
        else:
            missing, advice = f"such {op.kind}", "change it"
        if others := [name for name in targets.ALIASES if _runs(op, operands, result, targets.target(name))]:
            advice = f"choose the target {' or '.join(others)}, or {advice}"
        way_out = f"{advice[0].upper()}{advice[1:]}."
        return self.origins[node.output].refuse(f"the target {self.target.name} has no {missing}", way_out)

    def _share_narrow_types(self) -> None:
        """Tensors that share a scale all take the widest type of those among them that set it."""
        group_of: dict[int, frozenset[int]] = {}
        for node in self.nodes:
            ends = [index for index in (*node.inputs, node.output) if self.tensors[index].scaled]
            if node.op.shares_quant and ends:
                members = frozenset(member for index in ends for member in group_of.get(index, [index]))
                group_of.update(dict.fromkeys(members, members))
                if all(index in self.model.weights for index in ends[:-1]):  # This is a lookup in a table.
                    self.scale_setters.add(node.output)
        for members in set(group_of.values()):
            setters = [self.tensors[index] for index in sorted(members & self.scale_setters)]
            widest = max(setters, key=lambda tensor: tensor.int_type.bits)
            for index in members:
                self.tensors[index] = dataclasses.replace(self.tensors[index], narrow=widest.narrow)

    def finish(self) -> FloatModel:
        self._share_narrow_types()
        graph = dataclasses.replace(self.model.graph, tensors=tuple(self.tensors), nodes=tuple(self.nodes))
        powers = frozenset(self.powers_of_two)
        return dataclasses.replace(
            self.model,
            graph=graph,
            origins=self.origins,
            bounds=self.bounds,
            powers_of_two=powers,
            lowering=self.lowering,
        )


def weights_form(
    op: Op,
    operands: Sequence[Tensor],
    result: Tensor,
    asked: Mapping[str, Any],
    target: Target,
    avoids_faults: bool = True,
) -> tuple[Tensor, Tensor]:
    """A layer's weights and bias in the smallest container that the target runs, by channel if it runs that.

    A form that the device's kernels are known to get wrong is taken only if there is no other.
    """
    x, weights, bias = operands
    name = asked.get("weights", "int8")
    name = "binary" if name == "int1" else name
    containers = ["int8"]
    wide_depthwise = isinstance(op, DepthwiseConv) and result.dtype == "int16"
    if name != "int8" and NARROW_TYPES[name].bits <= 4 and not wide_depthwise:
        containers.insert(0, "int4")
    granularities = [asked["per_channel"]] if "per_channel" in asked else [True, False]
    forms = [
        (
            dataclasses.replace(weights, dtype=dtype, narrow="" if name == dtype else name, per_channel=per_channel),
            dataclasses.replace(bias, per_channel=per_channel),
        )
        for dtype, per_channel in itertools.product(containers, granularities)
    ]
    running = [form for form in forms if _runs(op, [x, *form], result, target)]
    sound = [form for form in running if avoids_faults and not _has_pitfall(op, [x, *form], result, target)]
    return (sound or running or forms[-1:])[0]


def _has_pitfall(op: Op, operands: Sequence[Tensor], result: Tensor, target: Target) -> bool:
    row = find_row(op, operands, result, target)
    return bool(row and row.kernel and pitfalls.of_form(op, operands, result, row.kernel.arithmetic))


def _with_type(tensor: Tensor, name: str) -> Tensor:
    """The tensor with codes of this type, in an int8 if the type is narrower than that."""
    dtype = name if name in ("int16", "int32", "int64") else "int8"
    return dataclasses.replace(tensor, dtype=dtype, scaled=True, narrow="" if name == dtype else name)


def _wider(a: str, b: str) -> str:
    return max(a, b, key=lambda name: int(name.removeprefix("int")))


def _constant_type(op: Op, position: int, result: Tensor) -> str:
    if op.role(position) is Role.BIAS:
        return _BIAS_TYPES[result.dtype]
    return "int8" if isinstance(op, Prelu) else result.dtype  # The runtimes take int8 slopes at any width.


def _runs(op: Op, operands: Sequence[Tensor], result: Tensor, target: Target) -> bool:
    row = find_row(op, operands, result, target)
    return row is not None and row.kernel is not None
