"""Find a layer's multipliers, shifts and tables in what Vela makes of it."""

import dataclasses
import re

import jax
import numpy as np
import runtimes

import jqsim as jq
from jqsim.engine.execution import Request, execute
from jqsim.engine.hazards import examine
from jqsim.engine.model import contents, numbers
from jqsim.engine.setup import set_up
from jqsim.kernels.softmax import exponentials
from jqsim.ops.activations import LeakyRelu
from jqsim.ops.curves import Curve, Rsqrt
from jqsim.ops.weighted import Weighted

ACCELERATORS = {"ethos-u55": "ethos-u55-128", "ethos-u65": "ethos-u65-256", "ethos-u85": "ethos-u85-256"}


@dataclasses.dataclass
class Compiled:
    stream: str
    file: bytes

    @classmethod
    def of(cls, data, target):
        return cls(*runtimes.compile_with_vela(data, ACCELERATORS[target]))

    @property
    def on_cpu(self):
        return int(re.search(r"CPU operators = (\d+)", self.stream)[1])

    def has_scale(self, multiplier, shift, rounding=None):
        """Whether a register is set so, and the output's rounding too where that is given."""
        found = re.search(rf"_SCALE .*shift = {shift},.* scale = {multiplier}\b", self.stream)
        return bool(found) and (rounding is None or self.rounds(rounding))

    def rounds(self, rounding):
        mode = "DBL|OFM_DOUBLE_SYMMETRIC" if rounding == "double" else "NATURAL|OFM_NATURAL"
        return bool(re.search(rf"NPU_SET_OFM_(PRECISION|SCALE) .*ROUND_MODE_({mode})\b", self.stream))

    def has_data(self, values, dtype):
        return np.asarray(values).astype(dtype).tobytes() in self.file

    def has_knots(self, knots):
        """A table for int16 holds each knot with the slope to the next."""
        return self.has_data(np.stack([knots[:-1], np.diff(knots)], -1), "<i2")


def _record(target, wide, bias, multiplier, shift):
    """The ten bytes that a channel has beside its weights."""
    sizes = (5, 4) if target != "ethos-u85" else (6, 2) if wide else (4, 4)
    fields = int(bias).to_bytes(sizes[0], "little", signed=True), int(multiplier).to_bytes(sizes[1], "little")
    return b"".join(fields) + bytes([shift])


def checks(compiled, model, target, instead=None):
    """For each number or table that the target computes with, or `instead` another, whether Vela programs it."""
    model = dataclasses.replace(model, target=instead or jq.target(target))
    setups = jax.device_get(set_up(contents(model).program, model._quants))
    for layer in examine(contents(model).program, model._quants, model._constants)[0]:
        yield from _checks(compiled, model, target, layer, setups[layer.node.output][0])


def _checks(compiled, model, target, layer, setup):
    op, site, rounding = layer.node.op, layer.site, setup.arithmetic.rounding
    pairs, wide = [scale.programmed for scale in setup.multipliers], site.operands[0].dtype == "int16"
    if isinstance(op, Weighted) and 1 in layer.constants:
        yield compiled.rounds(rounding)
        for bias, multiplier, shift in np.broadcast(layer.constants[2], *pairs[0]):
            if multiplier:  # Where it counts as 0, Vela may keep a few bits that no accumulator can lift to a half.
                in_file = _record(target, wide, bias, multiplier, shift) in compiled.file
                yield in_file or (np.unique(pairs[0][0]).size == 1 and compiled.has_scale(multiplier, shift))
    elif op.kind in ("add", "sub"):
        yield not pairs[2][0] or compiled.has_scale(*pairs[2], rounding)
        left = setup.kernel.left_shift(site)
        for multiplier, shift in pairs[:2]:
            yield (
                (multiplier, shift) == (2**30, 31) or shift - left > 63 or compiled.has_scale(multiplier, shift - left)
            )
    elif op.kind in ("mean", "squared_difference"):  # A multiply by a constant, and a shift.
        for multiplier, shift in pairs:
            given = compiled.has_data(multiplier, "<i4") or f"scalar = {multiplier}" in compiled.stream
            yield not multiplier or (given and compiled.has_scale(1, shift, rounding))
    elif op.kind == "average_pool":
        multiplier, shift = setup.kernel.reciprocals(site)
        if not re.search(r"pad = [1-9]", compiled.stream) and (target != "ethos-u85" or max(op.window) > 8):
            yield compiled.has_scale(multiplier.item(0), shift.item(0), "single")
    elif op.kind == "softmax":
        if wide:
            yield all(map(compiled.has_knots, setup.kernel.knots))
            yield compiled.has_data(setup.table[0], "<i4") or f"scalar = {setup.table[0]}" in compiled.stream
        else:
            yield compiled.has_data(jax.jit(exponentials)(setup.multipliers[0])[::-1], "<i4")
    elif isinstance(op, Curve | LeakyRelu | Rsqrt) and not wide:
        (x,), size = layer.node.inputs, site.result.size
        first = int(site.inputs[0].zero_point) if op.kind == "rsqrt" else -128
        codes = np.resize(np.arange(first, 128, dtype=np.int8), (-(-256 // size), *site.result.shape))
        graph = dataclasses.replace(model._graph, nodes=(layer.node,), inputs=(x,), outputs=(layer.node.output,))
        (table,), _ = execute(Request(graph, graph.outputs), numbers(model), {x: codes})
        yield compiled.has_data(table.ravel()[: 128 - first], "i1")
    elif op.kind == "rsqrt":
        yield compiled.has_knots(setup.table)
    elif op.kind in ("logistic", "tanh"):
        yield compiled.has_scale(*setup.table)
    else:
        for multiplier, shift in pairs:
            yield (
                (multiplier, shift) == (2**30, 30) or not multiplier or compiled.has_scale(multiplier, shift, rounding)
            )
