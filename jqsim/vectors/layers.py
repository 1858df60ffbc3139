"""Every layer of a model on given inputs, as cases."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jqsim.analysis.inspection import arithmetic
from jqsim.engine.execution import Feeds, Request, execute
from jqsim.engine.hazards import Layer, examine
from jqsim.engine.model import IntegerModel, find_accumulators, numbers
from jqsim.ops.base import Tensor
from jqsim.ops.binary import Add, SquaredDifference
from jqsim.ops.pooling import AveragePool, Pool
from jqsim.ops.recurrent import Lstm, Svdf
from jqsim.ops.weighted import Conv, TransposedConv, Weighted, slide
from jqsim.vectors.case import Case
from jqsim.vectors.text import identifier

_INTERNAL = ("biased", "declares_int32", "computed_size", "general", "detach", "may_shift")
_GATES = ("input", "forget", "cell", "output")
_LSTM = [
    *(f"{gate}_gate_{part}" for part in ("weights", "recurrent_weights", "bias") for gate in _GATES),
    "hidden",
    "cell",
]


def layer_cases(model: IntegerModel, feeds: Feeds) -> Iterator[tuple[str, Layer, Case]]:
    """Each layer with a safe name of its own. What changes from row to row has the rows one after another."""
    graph, summed = model._graph, find_accumulators(model._graph, None)
    changing = (i for node in graph.nodes for i in node.inputs if i not in graph.weights(node))
    wanted = tuple(dict.fromkeys([*graph.activations, *changing]))
    found, _ = execute(Request(graph, wanted, summed), numbers(model), feeds)
    codes, sums = dict(zip(wanted, found, strict=False)), dict(zip(summed, found[len(wanted) :], strict=True))
    layers, _ = examine(graph, model.target, model._quants, model._constants)
    for number, layer in enumerate(layers):
        name = (
            f"layer{number:0{max(len(str(len(layers))), 3)}}_{layer.node.op.kind}_{identifier(layer.site.result.name)}"
        )
        yield name.rstrip("_"), layer, _case(layer, codes, sums.get(layer.node.output))


def _roles(layer: Layer) -> list[str]:
    op, count = layer.node.op, len(layer.node.inputs)
    if isinstance(op, Weighted):
        return ["input", "weights", "bias"]
    if isinstance(op, Lstm | Svdf):
        return ["input", *(_LSTM if isinstance(op, Lstm) else ["feature_weights", "time_weights", "bias", "memory"])]
    return ["input"] if count == 1 else [f"input{number}" for number in range(1, count + 1)]


def _case(layer: Layer, codes: Mapping[int, np.ndarray], totals: np.ndarray | None) -> Case:
    (node, site, constants, setup, _), case = layer, Case()
    assert setup is not None
    case.defines = {"operator": node.op.kind, "rows": len(codes[node.output])} | _options(layer)

    def add(role: str, tensor: Tensor, zero_point: Any, values: np.ndarray) -> None:
        case.add(role, values, "int8" if tensor.dtype == "int4" else tensor.dtype)
        case.defines |= {f"{role}_dims": list(tensor.shape) or [1], f"{role}_size": values.size}
        if tensor.scaled:
            case.defines[f"{role}_zero_point"] = int(zero_point)

    for position, (role, index) in enumerate(zip(_roles(layer), node.inputs, strict=True)):
        values = constants[position] if position in constants else codes[index]
        add(role, site.operands[position], site.inputs[position].zero_point, values)
    if totals is not None:
        case.add("accumulator", totals, totals.dtype.name)
    add("output", site.result, site.output.zero_point, codes[node.output])

    pairs, rule = [scale.programmed for scale in setup.multipliers], arithmetic(setup)
    if isinstance(node.op, AveragePool) and site.rule.kernel != "plain":
        pairs, rule["rounding"] = [node.op.reciprocals(site)], "single"
    if pairs:
        multipliers, shifts = (np.concatenate([*map(np.ravel, part)]) for part in zip(*pairs, strict=True))
        case.add("multiplier", multipliers, multipliers.dtype.name)
        case.add("shift", shifts, "int32")
        case.defines["rounding"] = rule["rounding"]
    case.defines["kernel"] = site.rule.kernel
    if site.rule.overflow:
        case.defines |= {"accumulator_bits": site.rule.accumulator_bits, "overflow": site.rule.overflow}
    if site.result.scaled and site.result.dtype != "int64":
        whole = site.result.int_type.min, site.result.int_type.max
        low, high = (end if b is None else int(np.clip(b, *whole)) for b, end in zip(setup.bounds, whole, strict=True))
        case.defines |= {"activation_min": low, "activation_max": high}
    return case


def _options(layer: Layer) -> dict[str, Any]:
    """The operator's numeric options, and for a window its padding as top, bottom, left and right."""
    op, shapes = layer.node.op, [tensor.shape for tensor in layer.site.operands]
    found: dict[str, Any] = {}
    for key, value in dataclasses.asdict(op).items():
        if isinstance(value, int | float):
            found[key] = value
        elif isinstance(value, tuple) and value and not isinstance(value[0], range):
            found[key] = np.ravel(value).tolist()
    if isinstance(op, TransposedConv):  # What is cropped from the full output.
        found["pads"] = np.ravel(
            slide(layer.site.result.shape, shapes[1][1:3], op.stride, (1, 1), op.padding)[0].pads
        ).tolist()
    elif isinstance(op, Conv):
        found["pads"] = np.ravel(op.window(*shapes[:2]).pads).tolist()
    elif isinstance(op, Pool):
        found["pads"] = np.ravel(op.pads(shapes[0])).tolist()
    if (
        isinstance(op, Add | SquaredDifference)
        and layer.site.result.scaled
        and layer.site.rule.kernel not in ("direct", "shift")
    ):
        found["left_shift"] = op.left_shift(layer.site)
    return {key: value for key, value in found.items() if key not in _INTERNAL}
