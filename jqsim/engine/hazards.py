"""What a runtime accepts and may then get wrong without a word."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jqsim.engine.checks import Finding, refusals
from jqsim.engine.pitfalls import cmsis_nn_pitfall
from jqsim.engine.setup import Setup, set_up
from jqsim.ir.graph import Graph, Node
from jqsim.numerics.multiplier import Multiplier
from jqsim.ops import activations, movement, softmax, weighted
from jqsim.ops.base import Constants, Op, Quant, Site, Sums, same_quant
from jqsim.targets import Target
from jqsim.targets.arithmetic import Arithmetic

MENDED_ON_SAVE = "no_bias"  # The one fault that the writer takes away.
NOT_REPRODUCED = ("cmsis_nn", "vela_multiplier")  # Bugs in Arm's tools, which the targets do not copy.


class Layer(NamedTuple):
    """A node with its numbers on the host. One that the target refuses has no setup and no sums."""

    node: Node
    site: Site
    constants: Constants
    setup: Setup | None
    sums: Sums | None


def width(sums: Sums) -> int:
    """The bits, the sign included, that hold every value from `low` to `high`."""
    return max(max(sums.high, 0).bit_length(), max(-sums.low - 1, 0).bit_length()) + 1


def operand_bits(scale: Multiplier, rule: Arithmetic) -> np.ndarray:
    """For each channel, the widest accumulator that this multiplier surely keeps inside int32, or TOSA's range."""
    spare = scale.rule == "reduced" or not rule.strict
    return np.where((np.asarray(scale.multiplier) == 0) | (not scale.wraps), 64, np.asarray(scale.shift) + spare)


def examine(
    graph: Graph, target: Target, quants: Mapping[int, Quant], constants: Mapping[int, Any]
) -> tuple[list[Layer], list[Finding]]:
    """The layers of a well-formed graph, and all that is wrong with them on `target`."""
    found = refusals(graph, target, quants, constants)
    layers = _layers(graph, target, jax.device_get(dict(quants)), constants, {finding.layer for finding in found})
    for layer in layers:
        name = graph.name(layer.node)
        found += faults(layer.node.op, layer.site)
        if layer.setup:
            found += [Finding(level, code, name, message) for level, code, message in _hazards(layer, layer.setup)]
    return layers, found


def _layers(
    graph: Graph, target: Target, quants: Mapping[int, Quant], constants: Mapping[int, Any], refused: Collection[str]
) -> list[Layer]:
    sound = dataclasses.replace(graph, nodes=tuple(node for node in graph.nodes if graph.name(node) not in refused))
    setups, layers = set_up(sound, target, quants, tables=False), []
    for node in graph.nodes:
        site, weights = graph.site(node, quants), graph.weights(node)
        known = {position: np.asarray(constants[i]) for position, i in enumerate(node.inputs) if i in weights}
        setup = sums = None
        if node.output in setups:
            (setup,) = setups[node.output]
            site = dataclasses.replace(site, rule=setup.rule)
            sums = node.op.sums(site, known) if site.result.scaled else None
        layers.append(Layer(node, site, known, setup, sums))
    return layers


def faults(op: Op, site: Site) -> list[Finding]:
    """The forms that some runtime is known to compute wrongly, whatever the target."""
    types, traits, found = op.types(site), op.traits(site), []
    if isinstance(op, weighted.DepthwiseConv | weighted.TransposedConv) and traits["int32 bias"] and op.biased:
        found.append(
            ("int32_bias", "has a 16-bit input and an int32 bias, which TFLite Micro misreads", "an int64 bias")
        )
    if isinstance(op, weighted.DepthwiseConv) and types == "int16*int4":
        found.append(("int4_depthwise", "has a 16-bit input and int4 weights, which LiteRT misreads", "int8 weights"))
    if isinstance(op, activations.RescaledRelu6):
        found.append(("relu6_scales", "is a RELU6 that changes scale, which TFLite Micro ignores", "one scale there"))
    if isinstance(op, movement.Concatenate) and types == "int16" and not same_quant(*site.inputs, site.output):
        found.append(
            (
                "concatenation_scales",
                "is an int16 concatenation of unequal scales, which no runtime converts",
                "one scale there",
            )
        )
    findings = [Finding("fault", code, site.result.name, f"{what}. Export it with {fix}.") for code, what, fix in found]
    if isinstance(op, weighted.FullyConnected) and types.startswith("int16") and not op.biased:
        message = "is a 16x8 fully connected with no bias, on which LiteRT's default kernels can overflow."
        findings.append(Finding("fault", MENDED_ON_SAVE, site.result.name, f"{message} jq.save adds a bias of zeros."))
    return findings


def _rounds_up(op: Op, site: Site) -> bool:
    product = np.dtype(site.rule.product).type
    ratios = (np.float64(product(a) * product(b)) / np.float64(c) for a, b, c in op.ratios(site))
    return any(np.any(np.frexp(ratio)[0] >= 1 - 2.0**-32) for ratio in ratios)


def _hazards(layer: Layer, setup: Setup) -> Iterator[tuple[str, str, str]]:
    op, site, sums = layer.node.op, layer.site, layer.sums
    if sums and width(sums) > sums.bits:
        message = f"can overflow: its accumulator needs {width(sums)} bits in the worst case, and has {sums.bits}."
        yield "warning", "overflow", f"{message} Give its weights a larger scale."
    elif sums and len(setup.multipliers) == 1 and setup.multipliers[0].rule != "short":
        bits = int(operand_bits(setup.multipliers[0], site.rule).min())
        if width(sums) > bits:
            message = f"can overflow: its accumulator needs {width(sums)} bits, and its rescale takes {bits}."
            yield "warning", "overflow", f"{message} Give its output a larger scale."
    if site.rule.library == "cmsis-nn" and (pitfall := cmsis_nn_pitfall(op, site, setup)):
        message = f"may differ on the device: TFLite Micro with CMSIS-NN {pitfall[0]}. {pitfall[1]}."
        yield "warning", "cmsis_nn", message
    if site.rule.scaling == "vela" and site.rule.quotient == "float64" and _rounds_up(op, site):
        message = "has a multiplier that rounds up to 2**31, which Vela 5.2 programs wrongly."
        yield "warning", "vela_multiplier", f"{message} Change one of its scales a little."
    for position in set(op.biases) & layer.constants.keys():
        bias = layer.constants[position]
        if count := int((np.abs(bias.astype(np.float64)) >= np.iinfo(bias.dtype).max - 128).sum()):
            message = f"has a saturated bias: {count} of its {bias.size} values are at the limit of {bias.dtype}."
            yield "warning", "saturated_bias", f"{message} Give those channels' weights a larger scale."
    if isinstance(op, weighted.FullyConnected):
        x, weights, declared = (quant.scale.astype(np.float64) for quant in site.inputs)
        if weights.ndim and site.rule.rounding == "float32" and not weights.all():
            yield "warning", "zero_scale", "has a channel with weight scale 0, which XNNPACK fails to load."
        if not weights.ndim and not abs(x * weights - declared.ravel()[0]) <= 0.02 * site.output.scale:
            message = "has a bias whose scale is not the input's times the weights', which reference kernels reject."
            yield "warning", "bias_scale", message
    copies = op.shares_quant and site.rule.kernel != "rescaling" and not isinstance(op, movement.Concatenate)
    if copies and site.result.scaled and not same_quant(*op.data(site.inputs), site.output):
        yield "warning", "unequal_scales", "passes codes on unchanged, but its inputs and output differ in scale."
    if site.result.dtype == "float32" and not op.selects and op.kind not in ("dequantize", "cast"):
        yield "note", "float", "computes in float32. That is exact on a CPU only, and denormals become zero."
    if isinstance(op, softmax.Softmax) and site.rule.kernel == "standard" and site.result.shape[-1] >= 512:
        yield "note", "wide_softmax", "makes the runtime abort if 512 or more of a row's inputs are nearly the largest."
