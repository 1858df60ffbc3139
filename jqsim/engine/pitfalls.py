"""What the kernel libraries of microcontrollers get wrong or reject. The targets give the intended integers there."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jqsim.engine.setup import Setup
from jqsim.ir.op import Op, Site
from jqsim.ir.tensor import Shape, Tensor
from jqsim.kernels.arithmetic import Arithmetic
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.ops.pooling import AveragePool
from jqsim.ops.recurrent import Lstm, Svdf
from jqsim.ops.weighted import Conv, DepthwiseConv, FullyConnected, TransposedConv

# For each finding's code, these are the builds that have the fault.
BUILDS = {
    "cmsis_nn": "TFLite Micro with CMSIS-NN",
    "cmsis_nn_4ab83cc": "the CMSIS-NN that TFLite Micro downloads, 4ab83cc,",
    "helium": "CMSIS-NN on a core with Helium, such as a Cortex-M55 or M85,",
    "esp_nn": "ESP-NN",
}
_Fault = tuple[str, str]  # It says what goes wrong, and how to avoid it.
_ONE_SCALE = "takes 16x8 only with one weight scale and an int64 bias", "Quantize it so"
_AS_INT8 = "Store its weights as int8, as jq.prepare does for this target"
_PREPARE = "Prepare the float model for this target"


class Pitfall(NamedTuple):
    code: str
    fault: str
    advice: str

    def __str__(self) -> str:
        return f"may differ on the device: {BUILDS[self.code]} {self.fault}. {self.advice}."


def of_layer(site: Site, setup: Setup) -> Pitfall | None:
    """Describe what goes wrong with a layer whose scales are known, if anything does."""
    if setup.arithmetic.library == "cmsis-nn" and isinstance(site.op, TransposedConv) and _clamps(site, setup):
        return Pitfall("cmsis_nn", "ignores its fused activation", "Make the activation a layer of its own")
    return of_form(site.op, site.operands, site.result, setup.arithmetic)


def of_form(op: Op, operands: Sequence[Tensor], result: Tensor, arithmetic: Arithmetic) -> Pitfall | None:
    """Describe what goes wrong with a layer of these shapes and types, whatever its scales are."""
    faults: dict[str, _Fault | None] = {}
    if arithmetic.library == "cmsis-nn":
        faults["cmsis_nn"] = _of_cmsis_nn(op, operands, result)
        faults["helium"] = _of_helium(op, operands, result, arithmetic)
        if isinstance(op, TransposedConv) and result.dtype == "int8" and shifts_rows(op, *(x.shape for x in operands)):
            advice = f"Use CMSIS-NN 4a8f5b5 or later. Or {_PREPARE.lower()}, which crops a VALID one"
            faults["cmsis_nn_4ab83cc"] = "gets nearly all of this transposed convolution wrong", advice
    if arithmetic.library == "esp-nn":
        faults["esp_nn"] = _of_esp_nn(op, operands, result)
    return next((Pitfall(code, *fault) for code, fault in faults.items() if fault), None)


def _of_cmsis_nn(op: Op, operands: Sequence[Tensor], result: Tensor) -> _Fault | None:
    types, traits = op.types(operands, result), op.traits(operands, result)
    match op:
        case TransposedConv() if types != "int8":
            return None if op.biased else ("fails without a bias", "Give it one")
        case TransposedConv() if not tiles(op, operands[0].shape, operands[1].shape):
            return "misplaces its outputs", "Use a kernel no smaller than the stride, and an output of the full size"
        case DepthwiseConv() if types == "int8*int4":
            if operands[0].shape[3] % 2 and not _is_plain_depthwise(op, operands):
                return "misreads its int4 weights", "Use an even number of input channels"
        case Conv() if types != "int8" and traits["grouped"]:
            return "has groups for int8 only", "Use int8, or no groups"
        case Conv() if traits["grouped"] and not op.biased:
            return "crashes on a grouped convolution that has no bias", "Give it one"
        case Conv() if types == "int16*int8" and not op.biased and not traits["int32 bias"]:
            return "sums it in 32 bits and rounds otherwise, since it has no bias", "Give it one"
        case FullyConnected() if types == "int16*int8" and (traits["per channel"] or traits["int32 bias"]):
            return _ONE_SCALE
        case Lstm() if op.cell_clip <= 0:
            return "clamps a cell with no clip to 0", "Give it a cell clip"
        case Lstm():
            return "starts each call from a reset state", "Pass each sequence in one call"
        case Svdf() if types == "int8":
            return "wraps an int8 state that should saturate", "Use an int16 state"
    return None


def _of_helium(op: Op, operands: Sequence[Tensor], result: Tensor, arithmetic: Arithmetic) -> _Fault | None:
    if op.types(operands, result) != "int8*int4":
        return None
    if isinstance(op, DepthwiseConv) and _is_plain_depthwise(op, operands):
        return "can get half of this int4 depthwise convolution wrong", _AS_INT8
    if isinstance(op, Conv) and arithmetic.rounding == "single" and _has_leftover_pixels(op, operands, result):
        return "rounds the last pixels of this int4 convolution twice", _AS_INT8
    return None


def _of_esp_nn(op: Op, operands: Sequence[Tensor], result: Tensor) -> _Fault | None:
    types, traits = op.types(operands, result), op.traits(operands, result)
    match op:
        case Conv() | DepthwiseConv() if types == "int8" and not op.biased:
            return "crashes on an int8 convolution that has no bias", "Give it one"
        case Conv() if types == "int8" and traits["grouped"] and op.dilation == (1, 1):
            return "ignores the groups of a convolution", f"{_PREPARE}, which gives each group a layer"
        case FullyConnected() if types == "int16*int8" and (traits["per channel"] or traits["int32 bias"]):
            return _ONE_SCALE
        case AveragePool() if types == "int8" and sums_past_int16(op, result.shape):
            fault = "can wrap this average's 16-bit sum on an ESP32-S3, unless esp-tflite-micro 1.4 is what calls it"
            return fault, "Use a multiple of 4 channels, or a window of at most 256 values"
    return None


def _clamps(site: Site, setup: Setup) -> bool:
    (low, high), dtype = setup.bounds, INT_TYPES[site.result.dtype]
    return bool((low is not None and low > dtype.min) or (high is not None and high < dtype.max))


def _is_plain_depthwise(op: DepthwiseConv, operands: Sequence[Tensor]) -> bool:
    """CMSIS-NN has a faster kernel for one image, with no channel multiplier and no dilation."""
    x, w = (tensor.shape for tensor in operands[:2])
    return (x[0], w[3], op.dilation) == (1, x[3], (1, 1))


def _has_leftover_pixels(op: Conv, operands: Sequence[Tensor], result: Tensor) -> bool:
    """Helium takes a run of output pixels four at a time, and has another rescale for two or three that are left."""
    (batch, height, width, _), kernel = result.shape, operands[1].shape[1:3]
    if kernel == (1, 1):
        run = batch * height * width if op.stride == (1, 1) else width
        return run % 4 > 1
    return operands[0].shape[1] == 1 or height * width % 4 > 1  # An image of one row is cut into runs of any length.


def tiles(op: TransposedConv, x: Shape, w: Shape) -> bool:
    """Return whether the input's windows cover the output, with no gap and with no window cut short."""
    return all(
        taps >= step and size == (count * step if op.padding == "same" else (count - 1) * step + taps)
        for count, taps, step, size in zip(x[1:3], w[1:3], op.stride, op.size, strict=True)
    )


def shifts_rows(op: TransposedConv, x: Shape, w: Shape, bias: Shape) -> bool:
    """Before 4a8f5b5, CMSIS-NN loses its place if the padding at the top is no multiple of the vertical stride."""
    is_run_as_convolution = max(op.stride) <= 2 and x[3] > 16
    return not is_run_as_convolution and op.cropped(w)[0] % op.stride[0] != 0


def sums_past_int16(op: AveragePool, shape: Shape) -> bool:
    """The S3's average pool has a narrow sum if the channels are no multiple of 4."""
    return shape[3] % 4 != 0 and math.prod(op.window) > 256
