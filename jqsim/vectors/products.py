"""Cases for convolutions, fully connected and batched matrix products."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jqsim.engine.model import contents
from jqsim.errors import require
from jqsim.ir.tensor import Shape
from jqsim.ops import weighted
from jqsim.ops.matmul import BatchMatmul
from jqsim.ops.windows import Window
from jqsim.targets import Target
from jqsim.vectors import specs
from jqsim.vectors.bench import Bench, Operand, fusing
from jqsim.vectors.case import Bounds, Case, Random, bounds, codes, stored, zero_point
from jqsim.vectors.rules import OutputStage
from jqsim.vectors.steering import Products, steer, windows

_LARGEST_RATIO = 0.45  # For a ratio of one half or more, double rounding equals single rounding.


class _WeightedLayer(NamedTuple):
    op: weighted.Weighted
    x: Shape
    w: Shape
    # It takes the input less its zero point, and the value to pad with.
    patches: Callable[[np.ndarray, int], np.ndarray]
    per_channel: bool = True


def _ratios(totals: np.ndarray, room: Bounds, random: Random) -> np.ndarray:
    """Choose a ratio for each channel at which a few accumulators are clamped.

    `room` holds the clamp's bounds, relative to the output's zero point.
    """
    low, high = room
    if low > 0 or high < 0:  # Zero is outside the clamp, so aim each channel at the middle of the range.
        return np.minimum(abs(low + high) / 2 / np.abs(np.median(totals, 0)).clip(min=1), _LARGEST_RATIO)
    ends = np.quantile(totals, [0.05, 0.95])
    fits = [bound / end for bound, end in zip(room, ends, strict=True) if bound * end > 0]
    return min([*fits, _LARGEST_RATIO]) * (0.6 + 0.4 * random.random_sample(totals.shape[1:]))


def _scales(spec: specs.WeightedSpec, ratios: np.ndarray, output: float | None, random: Random) -> tuple[Any, Any, Any]:
    """Return the scales of the input, the weights and the output. Those that the plan leaves open suit `ratios`."""
    x, w = spec.input_scale or random.uniform(0.01, 0.1), spec.w_scale
    if isinstance(w, list):
        need = f"one for each of {ratios.size} output channels" if ratios.ndim else "one, without per_channel_quant"
        require(len(w) == ratios.size, f"w_scale has {len(w)} scales, and it needs {need}")
    if w is None:
        output = output or x * random.uniform(0.001, 0.01) / ratios.max()
        return x, ratios * output / x, output
    given = np.resize(w, ratios.shape)
    if output is None:
        return x, given, x * np.median(given / ratios)
    return spec.input_scale or output * np.median(ratios / given), given, output


def _weighted(spec: specs.WeightedSpec, layer: _WeightedLayer, target: Target, random: Random) -> tuple[Case, Bench]:
    dtype, w_type, axis = spec.dtype, spec.weights_data_type.removesuffix("_t"), layer.op.channel_axis
    bias_type = (spec.bias_data_type or ("int64_t" if dtype == "int16" else "int32_t")).removesuffix("_t")
    require(spec.w_type in (None, w_type.upper()), f"w_type is {spec.w_type}, and weights_data_type is {w_type}_t")
    clamp, channels = bounds(dtype, spec.out_activation_min, spec.out_activation_max, "out_activation"), layer.w[axis]
    activation, y_zero, y_scale = fusing(clamp, dtype, spec.output_zp, spec.output_scale)
    x_zero = zero_point(random, dtype, spec.input_zp, "input_zp")
    y_zero = zero_point(random, dtype, y_zero, "output_zp")
    op = dataclasses.replace(layer.op, activation=activation, declares_int32=(dtype, bias_type) == ("int16", "int32"))
    op.shape(layer.x, layer.w, (channels,))

    x = codes(random, layer.x, bounds(dtype, spec.input_min, spec.input_max, "input"))
    w_bounds = bounds(w_type, spec.weights_min, spec.weights_max, "weights")
    bits = 32 if bias_type == "int32" else 40
    bias_bounds = bounds(bias_type, spec.bias_min, spec.bias_max, "bias") if spec.generate_bias else (0, 0)
    weights = codes(random, (channels, math.prod(layer.w) // channels), w_bounds)
    products = Products(
        layer.patches(x - x_zero, 0), weights, np.zeros(channels, np.int64), w_bounds, bias_bounds, bits
    )
    spread = max(float(products.totals().std()), (clamp[1] - clamp[0]) / _LARGEST_RATIO / 4)
    products.bias[:] = np.rint(random.normal(0, spread / 3, channels)).astype(np.int64).clip(*bias_bounds)
    ratios = _ratios(products.totals(), (clamp[0] - y_zero, clamp[1] - y_zero), random)
    x_scale, w_scale, y_scale = _scales(spec, ratios if layer.per_channel else np.median(ratios), y_scale, random)

    def bench() -> Bench:
        w = np.moveaxis(weights.reshape(channels, *np.delete(layer.w, axis)), 0, axis)
        operands = [
            Operand("input", layer.x, dtype, x_scale, x_zero),
            Operand("weights", layer.w, w_type, w_scale, 0, w),
            Operand("bias", (channels,), bias_type, np.float32(x_scale) * np.float32(w_scale), 0, products.bias),
        ]
        return Bench(op, operands, dtype, (y_scale, y_zero), target)

    (first := bench()).check()
    output = OutputStage(first.setup.multipliers[0], y_zero, clamp)
    steer(products, output, random)
    final, case = bench(), Case()
    y, totals = (part[0] for part in final.run([x[None]], sums=True))
    y, wrong = y.clip(*clamp), output.results(totals)[1]
    if not np.array_equal(unpadded := layer.patches(x - x_zero, -x_zero), products.patches):
        padded_with_zeros = dataclasses.replace(products, patches=unpadded).totals()
        wrong["zero_padding"] = output.results(padded_with_zeros.reshape(y.shape))[0]
    case.compare(y, wrong)

    # Arrays and pointers have the names of CMSIS-NN's own headers, which differ between its generators.
    if spec.op_type in ("depthwise_conv", "transpose_conv"):  # These come from its older generator.
        weight_names, bias_names = ["weights"], ["biases", "bias"]
        output_names, multiplier_names = ["output_ref", "output"], ["output_mult", "output_multiplier"]
    else:
        weight_names, bias_names = ["weights"], ["bias", "biases"]
        output_names, multiplier_names = ["output", "output_ref"], ["output_multiplier", "output_mult"]
        if w_type == "int4":
            weight_names, bias_names = ["input_weights", "weights"], ["input_bias", "biases", "bias"]
    case.add("input", x, dtype, "input", "input_tensor")
    case.add("weights", contents(final.model).constants[1], w_type, *weight_names)
    # For a missing bias, CMSIS-NN's depthwise tests take zeros, and its other tests take a null pointer.
    case.add("bias", products.bias if spec.generate_bias or axis else None, bias_type, *bias_names)
    case.add("output", y, dtype, *output_names)
    multiplier, shift = stored(output.scale)
    if layer.per_channel:
        case.add("output_multiplier", multiplier, "int32", *multiplier_names)
        case.add("output_shift", shift, "int32")
    else:
        case.defines |= {"output_multiplier": multiplier, "output_shift": shift}
    case.echo(spec, "in_ch out_ch batch_size w_type input_min input_max")
    case.defines |= {"out_activation_min": clamp[0], "out_activation_max": clamp[1], "input_batches": spec.batch_size}
    case.defines |= {"dst_size": y.size, "input_offset": -x_zero, "output_offset": y_zero}
    return final.finish(case, clamp), final


def convolution(spec: specs.TransposeConvSpec, target: Target, random: Random) -> Case:
    x, kernel = (spec.batch_size, spec.input_h, spec.input_w, spec.in_ch), (spec.filter_y, spec.filter_x)
    stride, padding = (spec.stride_y, spec.stride_x), spec.padding.lower()
    op: weighted.Convolution | weighted.TransposedConv
    if isinstance(spec, specs.DepthwiseConvSpec):
        depthwise = not isinstance(spec, specs.ConvSpec)
        groups = spec.groups if isinstance(spec, specs.ConvSpec) else spec.in_ch
        require(spec.in_ch % groups == spec.out_ch % groups == 0, f"in_ch and out_ch must be multiples of {groups}")
        kind = weighted.DepthwiseConv if depthwise else weighted.Conv
        op = kind(stride, (spec.dilation_y, spec.dilation_x), padding)
        w = (1, *kernel, spec.out_ch) if depthwise else (spec.out_ch, *kernel, spec.in_ch // groups)
    else:
        size = [n * s if padding == "same" else (n - 1) * s + k for n, s, k in zip(x[1:3], stride, kernel, strict=True)]
        op = weighted.TransposedConv((size[0], size[1]), stride, padding)
        w, groups = (spec.out_ch, *kernel, spec.in_ch), 1
    window: Window = op.window(x, w)

    def patches(centred: np.ndarray, fill: int) -> np.ndarray:
        if isinstance(op, weighted.TransposedConv):  # Its kernel is flipped, and it reads no padding.
            found = np.flip(windows(centred, kernel, *window), (3, 4))
        else:
            found = windows(centred, kernel, *window, fill=fill)
        found = found.reshape(-1, math.prod(kernel), groups, spec.in_ch // groups)
        return np.moveaxis(found, 2, 0).reshape(groups, len(found), -1)

    case, bench = _weighted(spec, _WeightedLayer(op, x, w, patches), target, random)
    case.echo(spec, "input_w input_h filter_x filter_y padding stride_x stride_y")
    pads = window.pads
    if op.kind == "transposed_conv":
        pads = weighted.slide(bench.shape, kernel, stride, (1, 1), padding)[0].pads
    case.defines |= {"output_h": bench.shape[1], "output_w": bench.shape[2], "pad_y": pads[0][0], "pad_x": pads[1][0]}
    case.defines |= {"dilation_y": window.dilation[0], "dilation_x": window.dilation[1]}
    if op.kind == "transposed_conv":
        case.defines |= {"pad_y_with_offset": pads[0][1], "pad_x_with_offset": pads[1][1]}
    elif op.kind == "depthwise_conv":
        case.defines["ch_mult"] = spec.out_ch // spec.in_ch
    elif groups > 1:
        case.defines["filter_ch"] = w[3]
    if op.kind != "conv" or not spec.tflite_generator:  # CMSIS-NN's newer generator leaves this define out.
        case.defines["input_size"] = math.prod(x[1:])
    return case


def fully_connected(spec: specs.FullyConnectedSpec, target: Target, random: Random) -> Case:
    x, w = (spec.batch_size, spec.in_ch), (spec.out_ch, spec.in_ch)
    layer = _WeightedLayer(weighted.FullyConnected(), x, w, lambda centred, _: centred[None], spec.per_channel_quant)
    case, _ = _weighted(spec, layer, target, random)
    case.defines |= {"input_w": 1, "input_h": 1, "accumulation_depth": spec.in_ch}
    if "per_channel_quant" in spec.model_fields_set:
        case.defines["per_channel_quant"] = spec.per_channel_quant
    if not spec.tflite_generator:
        case.defines |= {"input_size": spec.in_ch, "filter_offset": 0}
    return case


def batch_matmul(spec: specs.BatchMatmulSpec, target: Target, random: Random) -> Case:
    dtype, op, whole, case = spec.dtype, BatchMatmul((spec.adj_x, spec.adj_y)), bounds(spec.dtype), Case()
    axes = ("batch", "height", "rows", "cols")
    shapes = [tuple(getattr(spec, f"{side}_{axis}") for axis in axes) for side in ("lhs", "rhs")]
    shape, (lhs, rhs) = op.shape(*shapes), (codes(random, shape, whole) for shape in shapes)
    zeros = [zero_point(random, dtype, None, "") for _ in range(3)]
    # Only the first pair of matrices is steered. The columns of the right-hand matrix serve as the weights.
    rows, columns = (lhs[0, 0].T if spec.adj_x else lhs[0, 0]), (rhs[0, 0] if spec.adj_y else rhs[0, 0].T)
    room, bias = (whole[0] - zeros[1], whole[1] - zeros[1]), np.zeros(len(columns), np.int64)
    products = Products(rows[None] - zeros[0], columns - zeros[1], bias, room, (0, 0), 32 if dtype == "int8" else 48)
    ratio = np.median(_ratios(products.totals(), (whole[0] - zeros[2], whole[1] - zeros[2]), random))
    scales = random.uniform(0.01, 0.1, 2)
    operands = [*map(Operand, ("lhs", "rhs"), shapes, [dtype] * 2, scales, zeros)]
    bench = Bench(op, operands, dtype, (scales.prod() / ratio, zeros[2]), target)
    output = OutputStage(bench.setup.multipliers[0], zeros[2], whole)
    steer(products, output, random)
    columns[:] = products.weights + zeros[1]
    y, totals = (part[0] for part in bench.run([lhs[None], rhs[None]], sums=True))
    case.compare(y, output.results(totals)[1])
    for side, x in (("lhs", lhs), ("rhs", rhs)):
        case.add(f"{side}_input_tensor", x, dtype)
        case.add(f"{side}_transposed_tensor", x.swapaxes(2, 3), dtype)
        case.echo(spec, " ".join(f"{side}_{axis}" for axis in axes))
    case.add("output", y, dtype, "output", "output_ref")
    case.defines |= {"adj_x": int(spec.adj_x), "adj_y": int(spec.adj_y), "asymmetric_quantize_inputs": 0}
    case.defines |= {"dst_size": y.size} | {f"output_{axis}": size for axis, size in zip(axes, shape, strict=True)}
    case.defines |= {"lhs_offset": -zeros[0], "rhs_offset": -zeros[1], "output_offset": zeros[2]}
    case.defines |= {"activation_min": whole[0], "activation_max": whole[1]}
    case.defines["output_multiplier"], case.defines["output_shift"] = stored(output.scale)
    return bench.finish(case)
