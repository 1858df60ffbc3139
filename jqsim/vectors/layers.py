"""Turn every layer of a model, run on given inputs, into a case."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jqsim.analysis.inspection import arithmetic
from jqsim.engine.execution import Feeds, Request, execute
from jqsim.engine.hazards import ExaminedLayer, examine
from jqsim.engine.model import IntegerModel, contents, find_accumulators, numbers
from jqsim.errors import Error
from jqsim.ir.tensor import Tensor
from jqsim.kernels.binary import SquareOfDifference, StandardAdd
from jqsim.kernels.reductions import ReciprocalAverage
from jqsim.ops.movement import layer_site
from jqsim.ops.pooling import Pool
from jqsim.ops.recurrent import Lstm, Svdf
from jqsim.ops.weighted import Convolution, TransposedConv, Weighted, slide
from jqsim.vectors.case import Case
from jqsim.vectors.text import identifier

_INTERNAL = (
    "biased",
    "declares_int32",
    "declares_int64",
    "computed_size",
    "general",
    "detach",
    "may_shift",
    "computed_shape",
    "misdeclared",
)
_GATES = ("input", "forget", "cell", "output")
_LSTM = [
    *(f"{gate}_gate_{part}" for part in ("weights", "recurrent_weights", "bias") for gate in _GATES),
    "hidden",
    "cell",
]


def layer_cases(model: IntegerModel, feeds: Feeds) -> Iterator[tuple[str, ExaminedLayer, Case]]:
    """Yield each layer with a unique, safe name and its case.

    An array that depends on the input has a leading axis of rows.
    """
    parts = contents(model)
    graph, summed = parts.graph, find_accumulators(parts.graph, None)
    if len(graph.all_nodes) > len(graph.nodes):
        raise Error(
            "jqsim cannot write vectors for the layers in a loop or a branch. Export those as a model of their own."
        )
    changing = (i for node in graph.nodes for i in node.inputs if i not in graph.weights(node))
    wanted = tuple(dict.fromkeys([*graph.activations, *changing]))
    found, _ = execute(Request(graph, wanted, summed), numbers(model), feeds)
    codes, sums = dict(zip(wanted, found, strict=False)), dict(zip(summed, found[len(wanted) :], strict=True))
    quants = jax.device_get(parts.quants)
    layers, _ = examine(parts.program, parts.quants, parts.constants)
    digits = max(len(str(len(layers))), 3)
    for number, layer in enumerate(layers):
        name = f"layer{number:0{digits}}_{layer.node.op.kind}_{identifier(layer.site.result.name)}"
        layer = layer._replace(site=layer_site(graph, layer.node, quants, layer.output))
        yield name.rstrip("_"), layer, _case(layer, codes, sums.get(layer.output))


def _roles(layer: ExaminedLayer) -> list[str]:
    op, count = layer.node.op, len(layer.node.inputs)
    if isinstance(op, Weighted):
        return ["input", "weights", "bias"]
    if isinstance(op, Lstm | Svdf):
        return ["input", *(_LSTM if isinstance(op, Lstm) else ["feature_weights", "time_weights", "bias", "memory"])]
    return ["input"] if count == 1 else [f"input{number}" for number in range(1, count + 1)]


def _case(layer: ExaminedLayer, codes: Mapping[int, np.ndarray], totals: np.ndarray | None) -> Case:
    (node, output, site, constants, setup, _), case = layer, Case()
    assert setup is not None
    case.defines = {"operator": node.op.kind, "rows": len(codes[output])} | _options(layer)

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
    add("output", site.result, site.output.zero_point, codes[output])

    pairs, rule = [scale.programmed for scale in setup.multipliers], arithmetic(setup)
    if isinstance(setup.kernel, ReciprocalAverage):
        pairs, rule["rounding"] = [setup.kernel.reciprocals(site)], "single"
    if pairs:
        multipliers, shifts = (np.concatenate([*map(np.ravel, part)]) for part in zip(*pairs, strict=True))
        case.add("multiplier", multipliers, multipliers.dtype.name)
        case.add("shift", shifts, "int32")
        case.defines["rounding"] = rule["rounding"]
    case.defines["kernel"] = setup.kernel.name
    if setup.arithmetic.overflow:
        case.defines |= {"accumulator_bits": setup.arithmetic.accumulator_bits, "overflow": setup.arithmetic.overflow}
    if site.result.scaled and site.result.dtype != "int64":
        whole = site.result.int_type.min, site.result.int_type.max
        low, high = (end if b is None else int(np.clip(b, *whole)) for b, end in zip(setup.bounds, whole, strict=True))
        case.defines |= {"activation_min": low, "activation_max": high}
    return case


def _options(layer: ExaminedLayer) -> dict[str, Any]:
    """Return the operator's numeric options. The padding of a window is given as top, bottom, left and right."""
    op, shapes = layer.site.op, [tensor.shape for tensor in layer.site.operands]
    found: dict[str, Any] = {}
    for key, value in dataclasses.asdict(op).items():
        if isinstance(value, int | float):
            found[key] = value
        elif isinstance(value, tuple) and value and not isinstance(value[0], range):
            found[key] = np.ravel(value).tolist()
    if isinstance(op, TransposedConv):  # Its padding is what is cropped from the full output.
        window, _ = slide(layer.site.result.shape, shapes[1][1:3], op.stride, (1, 1), op.padding)
        found["pads"] = np.ravel(window.pads).tolist()
    elif isinstance(op, Convolution):
        found["pads"] = np.ravel(op.window(*shapes[:2]).pads).tolist()
    elif isinstance(op, Pool):
        found["pads"] = np.ravel(op.pads(shapes[0])).tolist()
    if layer.setup and isinstance(layer.setup.kernel, StandardAdd | SquareOfDifference):
        found["left_shift"] = layer.setup.kernel.left_shift(layer.site)
    return {key: value for key, value in found.items() if key not in _INTERNAL}
