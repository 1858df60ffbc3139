"""Find the layers that a runtime accepts, but may compute wrongly without reporting an error."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim.engine import pitfalls
from jqsim.engine.checks import Finding, refusals
from jqsim.engine.program import Program
from jqsim.engine.setup import Setup
from jqsim.engine.shortcuts import constant_operands
from jqsim.ir.graph import Node
from jqsim.ir.op import Site
from jqsim.ir.tensor import Quant, same_quant
from jqsim.kernels.arithmetic import Arithmetic
from jqsim.kernels.base import Constants, Kernel, Sums
from jqsim.kernels.division import NewtonDivision
from jqsim.kernels.plain import Plain, UnsetPadding
from jqsim.kernels.reductions import ShiftedSum
from jqsim.kernels.softmax import FixedPointSoftmax
from jqsim.numerics.multiplier import Multiplier
from jqsim.ops import activations, blocks, control, detection, movement, weighted
from jqsim.ops.logic import Predicate

MENDED_ON_SAVE = ("no_bias", "declared_batch", "declared_shapes")  # These are the faults that the writer repairs.
NOT_REPRODUCED = (*pitfalls.BUILDS, "vela_multiplier")  # These are bugs in vendors' code, which no target copies.

_Hazard = tuple[str, str, str]  # It has a finding's level, code and message.


class ExaminedLayer(NamedTuple):
    """One result of a node, with its numbers in NumPy. If the target refuses the node, it has no setup and no sums."""

    node: Node
    output: int
    site: Site
    constants: Constants
    setup: Setup | None
    sums: Sums | None


def width(sums: Sums) -> int:
    """Count the bits, including the sign, that are needed to hold every value from `low` to `high`."""
    return max(max(sums.high, 0).bit_length(), max(-sums.low - 1, 0).bit_length()) + 1


def operand_bits(scale: Multiplier, arithmetic: Arithmetic) -> np.ndarray:
    """Return, for each channel, the widest accumulator whose rescale is sure to fit int32, or TOSA's range."""
    spare = 1 if scale.rule == "reduced" or not arithmetic.strict else 0
    return np.where((np.asarray(scale.multiplier) == 0) | (not scale.wraps), 64, np.asarray(scale.shift) + spare)


def examine(
    program: Program, quants: Mapping[int, Quant], constants: Mapping[int, Any]
) -> tuple[list[ExaminedLayer], list[Finding]]:
    """Return the layers of a well-formed graph, including those inside loops and branches, and all their findings."""
    graph, quants, layers = program.graph, jax.device_get(dict(quants)), []
    findings, setups = refusals(program, quants, constants)
    for node in graph.all_nodes:
        known = constant_operands(graph, node, constants)
        (setup,) = setups.get(node.output, [None])
        for index in node.results:
            site = graph.site(node, quants, index)
            sums = setup.kernel.sums(site, known) if setup and site.result.scaled else None
            layers.append(ExaminedLayer(node, index, site, known, setup, sums))
            findings += faults(node, site)
            if setup:
                hazards = [*_overflows(site, setup, sums), *_faults_of_vendors(site, setup)]
                hazards += [*_faults_of_kernels(site, setup.kernel), *_unsound_numbers(site, setup, known)]
                hazards += _notes(site, setup)
                findings += [Finding(level, code, site.result.name, message) for level, code, message in hazards]
    return layers, findings


def faults(node: Node, site: Site) -> list[Finding]:
    """Find the layers that any runtime is known to compute wrongly, whatever the program's own target."""
    found = [*_faults(site), *_faults_of_bodies(node)]
    return [Finding("fault", code, site.result.name, message) for code, message in found]


def _faults_of_bodies(node: Node) -> Iterator[tuple[str, str]]:
    traits = node.op.body_traits(node) if isinstance(node.op, control.ControlFlow) else {}
    if traits.get("repeated output"):
        message = "has a branch that gives one tensor as two outputs, and LiteRT writes only one of them."
        yield "repeated_output", f"{message} Export it with that output once."
    if traits.get("moved input"):
        message = "is a loop whose body passes an input on in a later place, which LiteRT overwrites first."
        yield "moved_input", f"{message} Export it with a copy of that input, such as a RESHAPE."


def _faults(site: Site) -> Iterator[tuple[str, str]]:
    op, types = site.op, site.types
    if isinstance(op, weighted.DepthwiseConv | weighted.TransposedConv) and site.traits["int32 bias"] and op.biased:
        message = "has a 16-bit input and an int32 bias, which TFLite Micro misreads."
        yield "int32_bias", f"{message} Export it with an int64 bias."
    if isinstance(op, weighted.DepthwiseConv) and types == "int16*int4":
        message = "has a 16-bit input and int4 weights, which LiteRT misreads."
        yield "int4_depthwise", f"{message} Export it with int8 weights."
    if isinstance(op, activations.RescaledRelu6):
        message = "is a RELU6 that changes scale, which TFLite Micro ignores."
        yield "relu6_scales", f"{message} Export it with one scale there."
    if isinstance(op, movement.Concatenate) and types == "int16" and not same_quant(*site.inputs, site.output):
        message = "is an int16 concatenation of unequal scales, which no runtime converts."
        yield "concatenation_scales", f"{message} Export it with one scale there."
    if isinstance(op, weighted.FullyConnected) and types.startswith("int16") and not (op.biased or op.declares_int64):
        message = "is a 16x8 fully connected with no bias, on which LiteRT's default kernels can overflow."
        yield "no_bias", f"{message} jq.save adds a bias of zeros."
    if isinstance(op, blocks.SpaceToBatch) and op.misdeclared:
        message = "declares too small a batch, so TFLite Micro skips part of it and later reads stale memory."
        yield "declared_batch", f"{message} jqsim computes all of it, and jq.save writes the true shapes."
    if isinstance(op, detection.Detect) and not op.declared and len(site.result.shape) == 3:  # Its boxes stand for all.
        message = "is a detection post-processing whose outputs have no shapes, so TFLite Micro writes past them."
        yield "declared_shapes", f"{message} jqsim computes all of it, and jq.save writes the true shapes."


def _overflows(site: Site, setup: Setup, sums: Sums | None) -> Iterator[_Hazard]:
    if sums and width(sums) > sums.bits:
        message = f"can overflow: its accumulator needs {width(sums)} bits in the worst case, and has {sums.bits}."
        yield "warning", "overflow", f"{message} Give its weights a larger scale."
    elif sums and len(setup.multipliers) == 1 and setup.multipliers[0].rule != "short":
        bits = int(operand_bits(setup.multipliers[0], setup.arithmetic).min())
        if width(sums) > bits:
            message = f"can overflow: its accumulator needs {width(sums)} bits, and its rescale takes {bits}."
            yield "warning", "overflow", f"{message} Give its output a larger scale."


def _rounds_up(site: Site, kernel: Kernel) -> bool:
    product = np.dtype(kernel.arithmetic.product).type
    ratios = (np.float64(product(a) * product(b)) / np.float64(c) for a, b, c in kernel.ratios(site))
    return any(np.any(np.frexp(ratio)[0] >= 1 - 2.0**-32) for ratio in ratios)


def _faults_of_vendors(site: Site, setup: Setup) -> Iterator[_Hazard]:
    arithmetic = setup.arithmetic
    if pitfall := pitfalls.of_layer(site, setup):
        yield "warning", pitfall.code, str(pitfall)
    if arithmetic.scaling == "vela" and arithmetic.quotient == "float64" and _rounds_up(site, setup.kernel):
        message = "has a multiplier that rounds up to 2**31, which Vela 5.2 programs wrongly."
        yield "warning", "vela_multiplier", f"{message} Change one of its scales a little."


def _faults_of_kernels(site: Site, kernel: Kernel) -> Iterator[_Hazard]:
    """Find what this target computes wrongly and jqsim reproduces. Other targets may compute it well."""
    if isinstance(kernel, UnsetPadding):
        message = "pads with a byte of the arena that TFLite Micro never sets, and not with the zero point."
        yield "warning", "unset_padding", f"{message} jqsim takes it for 0. Export the model with a fixed batch size."
    if isinstance(kernel, ShiftedSum) and site.inputs[0].zero_point:
        message = "subtracts its input's zero point once too often on TFLite Micro, and jqsim does the same."
        yield "warning", "extra_zero_point", f"{message} Give its input the zero point 0, or leave it in float."
    if isinstance(kernel, NewtonDivision):
        message = "shifts by over 31 bits for a quotient near 0, which gives wrong codes. jqsim gives those of x86-64."
        yield "warning", "small_quotient", f"{message} Leave the division in float."
    if isinstance(kernel, Plain) and isinstance(site.op, Predicate) and not same_quant(*site.inputs):
        yield "warning", "unequal_scales", "compares codes as they are, but its inputs differ in scale."


def _unsound_numbers(site: Site, setup: Setup, constants: Constants) -> Iterator[_Hazard]:
    op = site.op
    for position in set(op.biases) & constants.keys():
        bias = constants[position]
        if count := int((np.abs(bias.astype(np.float64)) >= np.iinfo(bias.dtype).max - 128).sum()):
            message = f"has a saturated bias: {count} of its {bias.size} values are at the limit of {bias.dtype}."
            yield "warning", "saturated_bias", f"{message} Give those channels' weights a larger scale."
    if isinstance(op, weighted.FullyConnected):
        x, weights, declared = (quant.scale.astype(np.float64) for quant in site.inputs)
        if weights.ndim and setup.arithmetic.rounding == "float32" and not weights.all():
            yield "warning", "zero_scale", "has a channel with weight scale 0, which XNNPACK fails to load."
        if not weights.ndim and not abs(x * weights - declared.ravel()[0]) <= 0.02 * site.output.scale:
            message = "has a bias whose scale is not the input's times the weights', which reference kernels reject."
            yield "warning", "bias_scale", message
    copies = op.shares_quant and not isinstance(op, movement.Concatenate)  # A concatenation has checks of its own.
    if copies and site.result.scaled and not same_quant(*op.data(site.inputs), site.output):
        yield "warning", "unequal_scales", "passes codes on unchanged, but its inputs and output differ in scale."


def _notes(site: Site, setup: Setup) -> Iterator[_Hazard]:
    if site.result.dtype == "float32" and not site.op.selects and site.op.kind not in ("dequantize", "cast"):
        yield "note", "float", "computes in float32. That is exact on a CPU only, and denormals become zero."
    if setup.kernel.runs_on_host:
        yield "note", "c_library", "calls the C library, whose last bit may differ on a device. jqsim calls this one's."
    if isinstance(setup.kernel, FixedPointSoftmax) and site.result.shape[-1] >= 512:
        yield "note", "wide_softmax", "makes the runtime abort if 512 or more of a row's inputs are nearly the largest."
