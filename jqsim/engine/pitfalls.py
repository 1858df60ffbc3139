"""What TFLite Micro built with CMSIS-NN gets wrong or rejects. The targets give the intended integers there."""

from jqsim.engine.setup import Setup
from jqsim.ir.op import Site
from jqsim.numerics.dtypes import INT_TYPES
from jqsim.ops.recurrent import Lstm, Svdf
from jqsim.ops.weighted import Conv, DepthwiseConv, FullyConnected, TransposedConv


def cmsis_nn_pitfall(site: Site, setup: Setup) -> tuple[str, str] | None:
    """Describe what goes wrong with this layer on CMSIS-NN, if anything does, and how to avoid it."""
    op, types, traits = site.op, site.types, site.traits
    match op:
        case TransposedConv() if _clamps(site, setup):
            return "ignores its fused activation", "Make the activation a layer of its own"
        case TransposedConv() if types != "int8":
            return None if op.biased else ("fails without a bias", "Give it one")
        case TransposedConv() if not _tiles(op, site):
            return "misplaces its outputs", "Use a kernel no smaller than the stride, and an output of the full size"
        case DepthwiseConv() if types == "int8*int4":
            x, w = (tensor.shape for tensor in site.operands[:2])
            if x[3] % 2 and (x[0], w[3], op.dilation) != (1, x[3], (1, 1)):
                return "misreads its int4 weights", "Use an even number of input channels"
        case Conv() if types != "int8" and traits["grouped"]:
            return "has groups for int8 only", "Use int8, or no groups"
        case Conv() if types == "int16*int8" and not op.biased and not traits["int32 bias"]:
            return "sums it in 32 bits and rounds otherwise, since it has no bias", "Give it one"
        case FullyConnected() if types == "int16*int8" and (traits["per channel"] or traits["int32 bias"]):
            return "takes 16x8 only with one weight scale and an int64 bias", "Quantize it so"
        case Lstm() if op.cell_clip <= 0:
            return "clamps a cell with no clip to 0", "Give it a cell clip"
        case Lstm():
            return "starts each call from a reset state", "Pass each sequence in one call"
        case Svdf() if types == "int8":
            return "wraps an int8 state that should saturate", "Use an int16 state"
    return None


def _clamps(site: Site, setup: Setup) -> bool:
    (low, high), dtype = setup.bounds, INT_TYPES[site.result.dtype]
    return bool((low is not None and low > dtype.min) or (high is not None and high < dtype.max))


def _tiles(op: TransposedConv, site: Site) -> bool:
    """Return whether the input's windows cover the output, with no gap and with no window cut short."""
    axes = zip(site.operands[0].shape[1:3], site.operands[1].shape[1:3], op.stride, op.size, strict=True)
    return all(
        taps >= step and size == (count * step if op.padding == "same" else (count - 1) * step + taps)
        for count, taps, step, size in axes
    )
